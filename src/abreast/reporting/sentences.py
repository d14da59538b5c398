"""The prose of a report."""

import math
import shlex
from collections.abc import Collection, Iterable

from abreast.reporting.numbers import count, percent
from abreast.results.facts import HARDWARE, facts, package_versions, short
from abreast.results.row import Row, main_metric
from abreast.results.run import RunRecord
from abreast.results.score import Score

_LISTED = 5
_ENDINGS = {
    "unfinished": "The run had not finished when this was saved.",
    "interrupted": "The run was interrupted. This is what had been measured.",
    "out of time": "--max-time ran out. This is what had been measured.",
}


def title(run: RunRecord) -> str:
    labels = [source.label for source in run.sources]
    return run.label or ("" if run.shards else named(labels, "run"))


def sides(run: RunRecord) -> str:
    return (" → " if len(run.sides) == 2 else ", ").join(str(side.get("label")) for side in run.sides)


def named(names: Collection[str], noun: str, most: int = 2) -> str:
    return ", ".join(names) if len(names) <= most else count(len(names), noun)


def caveats(run: RunRecord) -> list[str]:
    """What must be known before any figure is read."""
    found = [_ENDINGS[run.ending]] if run.ending in _ENDINGS else []
    if run.is_measured_apart:
        found.append("Not measured side by side: the machine may have changed between the runs as well as the code.")
    elif run.sources and not (run.is_test or run.shards):
        found.append("Figures from different runs were not measured side by side.")
    hardware = [name for name in HARDWARE if len({facts(part, {}).get(name) for part in run.sources} - {None}) > 1]
    found += filter(None, [run.missing_shards()])
    found += ["This is shard {number} of {of}.".format_map(run.shards[0])] if run.is_one_shard else []
    return found + ([f"The runs differ in {' and '.join(hardware)}."] if hardware else [])


def machine(run: RunRecord) -> str:
    cores = run.machine.get("cores")
    parts = [
        run.machine.get("cpu"),
        cores and f"{cores} core{'s' * (cores != 1)}",
        run.machine.get("gpu"),
        run.started[:10],
    ]
    parts = parts[-1:] if any("url" in side for side in run.sides) else parts  # the client's is beside the point
    return "" if run.is_measured_apart else ", ".join(map(str, filter(None, parts)))


def told(each: list[str]) -> str:
    """A fact once if the sides agree on it, and side by side if they do not."""
    return each[0] if len(set(each)) == 1 else (" → " if len(each) == 2 else " / ").join(each)


def environment(run: RunRecord, every_version: bool = False) -> str:
    if not run.sides:
        return ""
    why = run.sides[0].get("environment")
    parts = [] if run.tool == "abreast" else [f"Measured by {run.tool}"]
    if all(pythons := [str(side.get("python_version") or "") for side in run.sides]):
        parts.append(f"Python {told(pythons)}{f' from {why}' if why and why != '--python' else ''}")
    versions = [package_versions(side) | side.get("versions", {}) for side in run.sides]
    for name in dict.fromkeys(name for side in versions for name in side):
        found = [side.get(name, "none") for side in versions]
        added = any(name in package_versions(side) for side in run.sides)
        if (
            name in ("numpy", "torch", "jax")
            or every_version
            or (len(set(found)) > 1 and (added or "none" not in found))
        ):
            parts.append(f"{name} {told([version for version in found if added or version != 'none'])}")
    return ", ".join(filter(None, [*parts, _setting(run)]))


def unchanged(run: RunRecord, groups: list[list[Row]]) -> str:
    if not groups:
        return ""
    if run.smoke:
        return f"{count(len(groups), 'case')} ran without a fault."
    if any(rows[-1]["verdict"] == "inconclusive" for rows in groups):
        judged = [metric for rows in groups if (metric := rows[-1]["metrics"].get(main_metric(rows[-1])))]
        margins = sorted(math.sqrt(ends[1] / ends[0]) - 1 for metric in judged if (ends := metric["interval"]))
        typical = margins[len(margins) // 2] if len(margins) > len(groups) / 2 else None
        hidden = f" A change of about {typical:.0%} could hide in the noise." if typical else ""
        return f"In {count(len(groups), 'case')} the runs cannot be told apart.{hidden}"
    thresholds = {rows[-1]["threshold"] for rows in groups}
    within = percent(thresholds.pop()) if len(thresholds) == 1 else "their thresholds"
    times = [row["metrics"]["time"] for rows in groups for row in rows if "time" in row["metrics"]]
    least = min((time.get("consecutive_calls", 0) for time in times), default=0)
    covered = f", over {count(least, 'consecutive call')} or more" if least else ""
    return f"{count(len(groups), 'case is', 'cases are')} the same within {within}{covered}."


def by_reason(lead: str, cases: Iterable[tuple[str, str | None]], most: int = 2) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for name, reason in cases:
        if reason:
            names.setdefault(reason, {})[name] = None
    return [f"{lead} {named(own, 'case', most)}: {reason}" for reason, own in names.items()]


def counts(run: RunRecord) -> dict[str, int]:
    """Of each kind of finding, and of failures. A case counts once in each run that has it."""
    each = [part.findings() for part in ([run] if run.shards else run.parts())]
    failed = {(row.get("source"), row["comparison" if run.is_test else "id"]) for row in run.failures()}
    return {kind: sum(len(set(found[kind])) for found in each) for kind in each[0]} | {"failed": len(failed)}


def closing(run: RunRecord, lead: str, parts: Iterable[tuple[int, str]]) -> str:
    """`parts` are numbers with their nouns."""
    lead = lead if any(row["status"] == "ok" for row in run.rows) else "Nothing was measured."
    lead = "This shard has no case." if run.is_one_shard and not run.rows else lead
    listed = ", ".join(count(number, noun) for number, noun in parts if number)
    return f"{lead} {listed}{'.' if listed else ''}".strip()


def score_notes(score: Score) -> list[str]:
    """Which cases the score leaves out."""
    names: dict[str, list[str]] = {}
    for case, cause in score["missing"].items():
        names.setdefault(cause, []).append(case.partition("::")[2] or case)
    parts = [
        f"{', '.join(own[:_LISTED])}{f' and {len(own) - _LISTED:,} more' * (len(own) > _LISTED)} ({cause})"
        for cause, own in names.items()
    ]
    return [f"Not in the score: {'; '.join(parts)}."] if parts else []


def _setting(run: RunRecord) -> str:
    """What all rows read back alike."""
    runtimes = [row["runtime"] for row in run.rows if row.get("runtime")]
    devices = {str(runtime["device"]) for runtime in runtimes if "device" in runtime}
    threads = {runtime["threads"] for runtime in runtimes if "threads" in runtime}
    parts = [f"on {' and '.join(sorted(devices))}"] * bool(devices)
    return " with ".join(parts + [count(number, "thread") for number in threads if len(threads) == 1])


def bisection(good: str, bad: str, case: str) -> str:
    return f"Find the commit: abreast bisect {short(good)} {short(bad)} -k {shlex.quote(case.partition('[')[0])}"
