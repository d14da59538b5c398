"""`abreast model`."""
