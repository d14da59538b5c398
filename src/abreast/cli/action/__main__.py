"""Runs the step of the Action that the first argument names."""

import sys

from abreast.cli.action import base, comment, measure
from abreast.common.errors import AbreastError

_STEPS = {"fetch": base.fetch, "measure": measure.measure, "comment": comment.comment}

try:
    _STEPS[sys.argv[1]]()
except AbreastError as error:
    print(f"::error::{' '.join(str(error).split())}")
    sys.exit(error.exit_status)
