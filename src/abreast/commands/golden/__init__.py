"""`abreast golden`."""
