"""`abreast load`."""
