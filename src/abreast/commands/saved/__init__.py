"""`abreast report` and `abreast compare`."""
