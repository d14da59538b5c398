"""Errors, units, redaction and digests. Workers import these too, so they need only Python 3.10's standard library."""
