"""`abreast ab`."""
