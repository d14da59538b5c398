"""Reads the variables that this process's ancestors were started with, which only Linux shows.

`boot/sitecustomize.py` runs this file by its path, so it imports nothing that Python has not loaded anyway.
"""

import os


def inherited_variable(name: str) -> str | None:
    """Return the variable's value in the nearest ancestor that has it."""
    entry = os.fsencode(f"\0{name}=")
    process = os.getppid()
    try:
        while process > 1:
            with open(f"/proc/{process}/environ", "rb") as variables:
                if value := (b"\0" + variables.read()).partition(entry)[2]:
                    return os.fsdecode(value.partition(b"\0")[0])
            with open(f"/proc/{process}/stat", "rb") as status:
                process = int(status.read().rpartition(b")")[2].split()[1])
    except OSError:
        pass
    return None
