"""Runs abreast's own functions on the hosts of a Dask cluster."""
