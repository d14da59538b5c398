"""The prose of a report."""

import math
import shlex
from collections.abc import Collection, Iterable

from abreast.common.names import CaseId, without_params
from abreast.reporting.numbers import count, percent
from abreast.results.facts import HARDWARE, facts, package_versions, short_revision
from abreast.results.row import Row, main_metric
from abreast.results.run import RunRecord
from abreast.results.score import Score

_MAX_CASES_LISTED = 5
_ALWAYS_SHOWN_PACKAGES = ("numpy", "torch", "jax")
_ENDINGS = {
    "unfinished": "The run had not finished when this was saved.",
    "interrupted": "The run was interrupted. This is what had been measured.",
    "out of time": "--max-time ran out. This is what had been measured.",
}


def title(run: RunRecord) -> str:
    """Return the run's label, or the labels of the runs that it combines. Merged shards need none."""
    if run.label or run.shards:
        return run.label
    return names_or_count([source.label for source in run.sources], "run")


def sides(run: RunRecord) -> str:
    """Return the sides' labels, such as `main → working tree`."""
    return (" → " if len(run.sides) == 2 else ", ").join(str(side.get("label")) for side in run.sides)


def names_or_count(names: Collection[str], noun: str, most: int = 2) -> str:
    """Return the names if there are few, or else their number with the noun."""
    return ", ".join(names) if len(names) <= most else count(len(names), noun)


def caveats(run: RunRecord) -> list[str]:
    """Return what a reader must know before reading any figure."""
    texts = [_ENDINGS[run.ending]] if run.ending in _ENDINGS else []
    if run.is_measured_apart:
        texts.append("Not measured side by side: the machine may have changed between the runs as well as the code.")
    elif run.sources and not (run.is_test or run.shards):
        texts.append("Figures from different runs were not measured side by side.")
    if missing_shards := run.missing_shards():
        texts.append(missing_shards)
    if run.is_one_shard:
        texts.append("This is shard {number} of {of}.".format_map(run.shards[0]))
    source_facts = [facts(source, {}) for source in run.sources]
    differing = [name for name in HARDWARE if len({values[name] for values in source_facts if name in values}) > 1]
    if differing:
        texts.append(f"The runs differ in {' and '.join(differing)}.")
    return texts


def machine(run: RunRecord) -> str:
    """Return the hardware and the date of a run. Runs that were measured apart have no single answer."""
    if run.is_measured_apart:
        return ""
    date = run.started[: len("YYYY-MM-DD")]
    if any("url" in side for side in run.sides):  # A load test knows only the client's hardware.
        return date
    cores = run.machine.get("cores")
    noun = "core" if cores == 1 else "cores"
    parts = [run.machine.get("cpu"), cores and f"{cores} {noun}", run.machine.get("gpu"), date]
    return ", ".join(map(str, filter(None, parts)))


def join_side_values(each: list[str]) -> str:
    """Return the sides' common value of a fact, or each side's value if they differ."""
    if len(set(each)) == 1:
        return each[0]
    return (" → " if len(each) == 2 else " / ").join(each)


def environment(run: RunRecord, every_version: bool = False) -> str:
    """Return a line with the Python, the versions of the packages that matter, and the device."""
    if not run.sides:
        return ""
    tool = "" if run.tool == "abreast" else f"Measured by {run.tool}"
    return ", ".join(filter(None, [tool, _python(run), *_packages(run, every_version), _device_and_threads(run)]))


def _python(run: RunRecord) -> str:
    versions = [side.get("python_version", "") for side in run.sides]
    if not all(versions):
        return ""
    origin = run.sides[0].get("environment")
    if origin and origin != "--python":
        return f"Python {join_side_values(versions)} from {origin}"
    return f"Python {join_side_values(versions)}"


def _packages(run: RunRecord, every_version: bool) -> list[str]:
    """Return the main frameworks and the packages that differ between the sides, each with its versions."""
    by_side = [package_versions(side) | side.get("versions", {}) for side in run.sides]
    texts = []
    for name in dict.fromkeys(name for packages in by_side for name in packages):
        if any(name in package_versions(side) for side in run.sides):
            versions = [packages.get(name, "none") for packages in by_side]
        else:  # Only imported packages are read back, so a side that lists no version may still have the package.
            versions = [packages[name] for packages in by_side if name in packages]
        differs = len(versions) == len(by_side) and len(set(versions)) > 1
        if differs or every_version or name in _ALWAYS_SHOWN_PACKAGES:
            texts.append(f"{name} {join_side_values(versions)}")
    return texts


def _device_and_threads(run: RunRecord) -> str:
    """Return the devices that the rows ran on, and their number of threads if they all agree on it."""
    runtimes = [row["runtime"] for row in run.rows if row.get("runtime")]
    devices = {str(runtime["device"]) for runtime in runtimes if "device" in runtime}
    threads = {runtime["threads"] for runtime in runtimes if "threads" in runtime}
    parts = []
    if devices:
        parts.append(f"on {' and '.join(sorted(devices))}")
    if len(threads) == 1:
        parts.append(count(threads.pop(), "thread"))
    return " with ".join(parts)


def unchanged(run: RunRecord, groups: list[list[Row]]) -> str:
    """Return the sentence that stands for the folded cases. Each of `groups` holds one case's rows."""
    if not groups:
        return ""
    if run.smoke:
        return f"{count(len(groups), 'case')} ran without a fault."
    heads = [rows[-1] for rows in groups]
    if run.is_measured_apart and any(head["verdict"] == "inconclusive" for head in heads):
        text = f"In {count(len(groups), 'case')} the runs cannot be told apart."
        if margin := _typical_margin(heads):
            text += f" A change of about {margin:.0%} could hide in the noise."
        return text
    doubtful = [rows for rows in groups if _is_inconclusive(rows)]
    same = [rows for rows in groups if not _is_inconclusive(rows)]
    return " ".join(filter(None, [_same_sentence(same), _small_sentence(doubtful)]))


def _is_inconclusive(rows: list[Row]) -> bool:
    return any(row["verdict"] == "inconclusive" for row in rows)


def _small_sentence(groups: list[list[Row]]) -> str:
    """Return the sentence for inconclusive cases whose change is surely small."""
    metrics = [metric for rows in groups for row in rows if (metric := row["metrics"].get(main_metric(row)))]
    ends = [end for metric in metrics for end in metric["interval"] or ()]
    if not ends:
        return ""
    largest = math.ceil(1000 * max(abs(end - 1) for end in ends)) / 1000
    return f"{count(len(groups), 'inconclusive case')} changed by at most {percent(largest)}."


def _same_sentence(groups: list[list[Row]]) -> str:
    if not groups:
        return ""
    heads = [rows[-1] for rows in groups]
    thresholds = {head["threshold"] for head in heads}
    within = percent(thresholds.pop()) if len(thresholds) == 1 else "their thresholds"
    times = [row["metrics"]["time"] for rows in groups for row in rows if "time" in row["metrics"]]
    fewest_calls = min((time.get("consecutive_calls", 0) for time in times), default=0)
    over = f", over {count(fewest_calls, 'consecutive call')} or more" if fewest_calls else ""
    return f"{count(len(groups), 'case is', 'cases are')} the same within {within}{over}."


def _typical_margin(rows: list[Row]) -> float | None:
    """Return the median margin of the rows' ratios, or None unless most of them have an interval."""
    metrics = [metric for row in rows if (metric := row["metrics"].get(main_metric(row)))]
    margins = sorted(math.sqrt(ends[1] / ends[0]) - 1 for metric in metrics if (ends := metric["interval"]))
    return margins[len(margins) // 2] if len(margins) > len(rows) / 2 else None


def by_reason(lead: str, cases: Iterable[tuple[str, str | None]], most: int = 2) -> list[str]:
    """Return a sentence for each reason, such as `Skipped 3 cases: Needs a GPU.`, from pairs of a name and a reason."""
    names_by_reason: dict[str, dict[str, None]] = {}
    for name, reason in cases:
        if reason:
            names_by_reason.setdefault(reason, {})[name] = None
    return [f"{lead} {names_or_count(names, 'case', most)}: {reason}" for reason, names in names_by_reason.items()]


def counts(run: RunRecord) -> dict[str, int]:
    """Return the number of each kind of finding, and of `failed` cases. A case counts once in each run that has it."""
    parts = [run] if run.shards else run.parts()
    by_part = [part.findings() for part in parts]
    totals: dict[str, int] = {kind: sum(len(set(findings[kind])) for findings in by_part) for kind in by_part[0]}
    totals["failed"] = len({(row.get("source"), row["comparison" if run.is_test else "id"]) for row in run.failures()})
    return totals


def closing(run: RunRecord, lead: str, parts: Iterable[tuple[int, str]]) -> str:
    """Return a report's last line: `lead`, and then those of `parts`, numbers with their nouns, that are not zero."""
    if run.is_one_shard and not run.rows:
        lead = "This shard has no case."
    elif not any(row["status"] == "ok" for row in run.rows):
        lead = "Nothing was measured."
    listed = ", ".join(count(number, noun) for number, noun in parts if number)
    return f"{lead} {listed}.".strip() if listed else lead.strip()


def score_notes(score: Score) -> list[str]:
    """Return a note that names the cases that the score leaves out, if there are any."""
    names_by_cause: dict[str, list[str]] = {}
    for case_id, cause in score["missing"].items():
        names_by_cause.setdefault(cause, []).append(CaseId.parse(case_id).name)
    parts = []
    for cause, names in names_by_cause.items():
        listed = ", ".join(names[:_MAX_CASES_LISTED])
        if len(names) > _MAX_CASES_LISTED:
            listed += f" and {len(names) - _MAX_CASES_LISTED:,} more"
        parts.append(f"{listed} ({cause})")
    return [f"Not in the score: {'; '.join(parts)}."] if parts else []


def bisect_advice(good: str, bad: str, case: str) -> str:
    """Return the advice to run `abreast bisect`, with its command."""
    selection = shlex.quote(without_params(case))
    return f"Find the commit: abreast bisect {short_revision(good)} {short_revision(bad)} -k {selection}"
