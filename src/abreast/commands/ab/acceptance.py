"""`--accept CASE --reason TEXT`: the changes that are intended."""

from collections.abc import Mapping, Sequence

from abreast.commands.ab.result import AbRun
from abreast.common.errors import UsageError, suggest
from abreast.common.names import CaseId, without_params
from abreast.engine.comparison import Comparison


def reasons_by_name(names: list[str], reasons: list[str]) -> dict[str, str]:
    """Return the reason for each name of `--accept`. A single reason stands for all of them."""
    if not names:
        if reasons:
            raise UsageError("--reason goes with --accept CASE.")
        return {}
    if len(reasons) == 1:
        reasons = reasons * len(names)
    if len(reasons) != len(names) or not all(map(str.strip, reasons)):
        raise UsageError("--accept needs --reason TEXT, which goes into the report: one for all, or one for each.")
    return dict(zip(names, reasons, strict=True))


def accepted_cases(reasons: Mapping[str, str], run: AbRun, comparisons: Sequence[Comparison]) -> dict[str, str]:
    """Return the reason for each accepted case, by its id.

    A name is a whole id, a case's name, or a benchmark's name for all its cases. Part of a name would accept too much.
    """
    case_ids = [comparison.id for comparison in comparisons] + run.removed + [change["case"] for change in run.loosened]
    ids_by_name: dict[str, list[str]] = {}
    for case_id in case_ids:
        case_name = CaseId.parse(case_id).name
        for name in {case_id, without_params(case_id), case_name, without_params(case_name)}:
            ids_by_name.setdefault(name, []).append(case_id)

    accepted: dict[str, str] = {}
    for name, reason in reasons.items():
        if name not in ids_by_name:
            raise UsageError(f"--accept {name!r} names no case. {suggest(name, ids_by_name)}")
        accepted |= dict.fromkeys(ids_by_name[name], reason)
    return accepted
