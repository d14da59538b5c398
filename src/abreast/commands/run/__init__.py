"""`abreast run`."""
