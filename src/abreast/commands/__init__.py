"""One package for each command. To add a command, add its package here and a line to `COMMANDS`.

Each package has these modules, and as many others as its logic needs:

    cli.py      its options, and `register(app)`, which adds it to the command line
    api.py      its Python functions
    result.py   its subclass of `Run`, listed in `RUN_TYPES`
    report.py   its tables and sentences
    details.py  the types of the fields that it adds to a run, if it adds any

`shared/` holds what several commands use.
"""

COMMANDS = {
    "ab": ["ab"],
    "run": ["run", "measure"],
    "bisect": ["bisect"],
    "model": ["model"],
    "tune": ["tune"],
    "load": ["load"],
    "golden": ["record_goldens", "check_goldens", "diff_goldens", "golden_coverage", "prune_goldens"],
    "saved": ["report", "compare", "open_run"],
    "history": ["history"],
    "machine": ["machine"],
}
"""Each package, with the functions of its `api.py` that become attributes of `abreast`."""
