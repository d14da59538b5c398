"""`abreast bisect`."""
