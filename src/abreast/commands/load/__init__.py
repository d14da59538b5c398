"""`abreast load`, which load-tests an LLM server.

A *point* is one load level at one pair of lengths, and has one row for each server. A *window* is one stretch of
requests: a point has one, or several when servers take turns. A *block* is all the points with the same lengths.

`api.py` turns the options into a plan (`plan.py`) and hands the servers to a sweep (`sweep.py`). For each point, the
sweep asks a server (`server.py`) to run a window with the client (`client/`), and `rows.py` makes the row.
"""
