"""Runs inside the measured environment, on Python 3.10 or later, with the standard library alone."""
