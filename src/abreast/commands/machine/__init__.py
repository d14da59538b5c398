"""`abreast machine`."""
