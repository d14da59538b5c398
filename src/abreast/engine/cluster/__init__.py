"""Runs abreast's own functions on the hosts of a Dask cluster.

`client` hands a task to a Dask worker, where `host` waits for the host's turn and starts an `agent`, a fresh process
that does the work. `parcel` brings the project to hosts that cannot see it.
"""
