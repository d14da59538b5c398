"""`abreast run`."""

from typing import Annotated, Any

import abreast
from abreast.cli.options import Paths, option
from abreast.cli.suite_command import suite_command


@suite_command
def command(
    path: Paths = None,
    python: Annotated[str | None, option("--python", metavar="PATH", help="The interpreter to run on.")] = None,
    **settings: Any,
) -> "abreast.Run":
    """Measure a suite, with each benchmark's variants side by side."""
    return abreast.run(path, python=python, **settings)
