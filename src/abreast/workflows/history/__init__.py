"""`abreast history`."""
