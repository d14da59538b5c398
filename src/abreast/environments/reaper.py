"""A process that outlives abreast just long enough to end its workers, even after `kill -9`.

A paused worker cannot notice that its parent has gone. This script reads `+PGID` and `-PGID` lines from a pipe
that only abreast holds. At `!`, or when the pipe closes, it kills the groups still listed and removes the
scratch folder.
"""

import contextlib
import os
import shutil
import signal
import sys


def main(scratch: str) -> None:
    groups: set[int] = set()
    for line in sys.stdin:
        if line.startswith("!"):
            break
        if line.startswith("+"):
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
