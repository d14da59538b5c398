"""One package for each command. To add a command, add its package here and a line to `COMMANDS`.

Each package has these modules, and as many others as its logic needs:

    api.py      its Python functions, each decorated with `@public`, which return a `Run` and print nothing
    cli.py      its options, and `register(app)`; it calls the function through `shared_command` or `run_and_report`
    result.py   its subclass of `Run`, with a `kind` of its own as the default, which is how saved runs find it
    report.py   its tables and sentences, unless the report of a suite will do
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
