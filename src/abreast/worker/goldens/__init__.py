"""The worker's part of goldens. `replay.replay` is the entry point.

replay.py     puts a golden's stored inputs into a work, and calls it
study.py      the extra calls before a golden is recorded: repeats, the reference, float64
gradcheck.py  compares gradients with finite differences
calls.py      one call that leaves the caller's tensors as they were
leaves.py     arguments and results as flat tables
constants.py  the numbers that tune goldens
"""
