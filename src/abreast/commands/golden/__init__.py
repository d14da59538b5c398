"""`abreast golden`: stores a call's inputs, outputs and gradients, and checks later calls against them.

suite.py        runs the benchmarks of a suite in workers
actions.py      records or checks one golden, for the commands and for the pytest fixture
calibration.py  chooses the tolerances of a new golden
storage/        the files on disk
diff.py, coverage.py, prune.py   the commands of those names

The numbers that tune goldens are in `abreast.worker.goldens.constants`.
"""
