"""The report of `abreast ab`: the suite's table, what the head did to the suite, and how to find the commit."""

from collections.abc import Mapping, Sequence

from abreast.commands.ab.details import Loosened
from abreast.reporting import sentences, suites
from abreast.reporting.layout import Group, Report, urgency
from abreast.reporting.numbers import percent
from abreast.results.run import RunRecord


def report(run: RunRecord, loosened: Sequence[Loosened], accepted: Mapping[str, str]) -> Report:
    def acceptance(case: str) -> str:
        return f". Accepted: {accepted[case]}" if case in accepted else ""

    changes = [f"Removed by the head: {case}{acceptance(case)}" for case in run.removed_cases()]
    changes += [_describe(change) + acceptance(change["case"]) for change in loosened]
    suite_report = suites.report(run, "Side-by-side comparison", suites.notes(run, changes))
    return suite_report._replace(advice=_bisect_advice(run, suite_report.groups))


def _describe(change: Loosened) -> str:
    old, new = (_format_setting(change["setting"], value) for value in (change["base"], change["head"]))
    verb = "Loosened" if change["setting"] in ("threshold", "rtol", "atol") else "Changed"
    return f"{verb} by the head: {change['setting']} of {change['case']}, from {old} to {new}"


def _format_setting(name: str, value: float | str | None) -> str:
    if value is None:
        return "the default"
    if isinstance(value, str):
        return value
    return percent(value) if name == "threshold" else f"{value:g}"


def _bisect_advice(run: RunRecord, groups: list[Group]) -> str:
    """Return how to bisect the most urgent change, if more than one commit could have caused it."""
    if not (run.revisions and run.sides) or run.sides[-1].get("commits_ahead", 0) < 2:
        return ""
    findings = run.findings()
    ids = {*findings["regression"], *findings["outputs"]}
    if not (changed := [group for group in groups if group.rows[-1]["id"] in ids]):
        return ""
    good, bad = (side["commit"] or "" for side in run.sides)
    return sentences.bisect_advice(good, bad, min(changed, key=urgency).rows[-1]["case"])
