"""The Python functions of `abreast golden`."""

from abreast.commands.golden.diff import diff_goldens
from abreast.commands.golden.suite import check_goldens, record_goldens
from abreast.commands.golden.upkeep import golden_coverage, prune_goldens

__all__ = ["check_goldens", "diff_goldens", "golden_coverage", "prune_goldens", "record_goldens"]
