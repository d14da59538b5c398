"""Two saved runs as the base and the head of one."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from abreast.commands.load.points import configurations, length_ratio, lost_share
from abreast.commands.load.result import LoadRun
from abreast.commands.saved import drift
from abreast.commands.saved.result import CompareRun
from abreast.commands.shared.run import Run
from abreast.common.errors import UsageError
from abreast.results import statistics
from abreast.results.facts import HARDWARE, FactDifference, facts
from abreast.results.metrics import judged_metrics
from abreast.results.row import Row, Samples, main_metric, new_row
from abreast.results.statistics import Question
from abreast.results.verdicts import row_verdict

_NONE = "not given"
_LIKE_LENGTHS = 0.05  # drawn lengths differ a little by chance
_UNTOLD = ("Started", "Commit")  # these differ as a matter of course
_UNLIKE = (*HARDWARE, "Measured by", "model", "tensor_parallel_size", "data_parallel_size")
_CODE = ("Commit", *_UNLIKE, "backend", "benchmark_backend")


class SavedSide:
    """A saved run's cases by id, each with a row from every time that it was run."""

    def __init__(self, label: str, run: Run, servers: Iterator[str]) -> None:
        if run.smoke:
            raise UsageError(f"{label} is a --smoke run, which holds no timings to compare.")
        self.label, self.notes = label, [*run.notes] if run.tool != "abreast" or run.sources else []
        if run.ending != "complete":
            self.notes.insert(0, f"{label} is not a whole run: it was {run.ending}.")
        self.metadata = {name for part in run.parts() for name in part.metadata}
        self.cases: dict[str, list[Row]] = {}
        self.samples: dict[str, Samples] = {}
        each: list[dict[str, str]] = []
        first_seen: dict[str, tuple[str, dict[str, str]]] = {}
        for part in run.parts():
            each.append(own := facts(part, part.sides[-1] if part.sides else {}))
            samples = {(columns["id"], columns["variant"]): columns for columns in part.samples}
            for key, row in _latest(part, servers).items():
                other, theirs = first_seen.setdefault(key, (part.label, own))
                if unlike := [name for name in _CODE if theirs.get(name) != own.get(name)]:
                    raise UsageError(
                        f"{other} and {part.label} both hold {key}, but differ in {unlike[0]}, so they are not "
                        f"repeats of one run. Give one file, or a folder of repeats, in place of {label}."
                    )
                self.cases.setdefault(key, []).append(row)
                if columns := samples.get((row["id"], row["variant"])):
                    self.samples.setdefault(key, columns)
        names = dict.fromkeys(name for own in each for name in own)
        self.facts = {name: ", ".join(sorted({own[name] for own in each if name in own})) for name in names}
        self.facts |= {"Started": min(own["Started"] for own in each if "Started" in own)} if "Started" in names else {}


def sides(labels: Sequence[str], runs: Sequence[Run]) -> list[SavedSide]:
    """Load points are paired by their server too, if a side has several."""
    points = [[row for part in run.parts() if isinstance(part, LoadRun) for row in part.rows] for run in runs]
    has_several = any(any(configurations(rows)) for rows in points)
    servers = iter(configurations([row for rows in points for row in rows])) if has_several else itertools.repeat("")
    return [SavedSide(label, run, servers) for label, run in zip(labels, runs, strict=True)]


def _latest(run: Run, servers: Iterator[str]) -> dict[str, Row]:
    """Of a test with two sides, its head. Variants join the id where that does not hold them already."""
    if isinstance(run, LoadRun):
        return {f"{row['id']} {next(servers)}".strip(): row for row in run.rows}
    rows = [row for row in run.rows if not (run.is_test and row["variant"] == "base")]
    shared = Counter(row["id"] for row in rows)
    return {row["id"] if shared[row["id"]] == 1 else f"{row['id']} {row['variant']}": row for row in rows}


def compare(base: SavedSide, head: SavedSide, known_drift: float | None) -> CompareRun:
    differences = [
        FactDifference(fact=name, base=base.facts.get(name, _NONE), head=head.facts.get(name, _NONE))
        for name in base.facts | head.facts
        if name not in _UNTOLD and base.facts.get(name) != head.facts.get(name)
        if (name in base.facts and name in head.facts) or name in base.metadata | head.metadata
    ]
    unlike = [found["fact"] for found in differences if _is_decisive(found, base, head)]
    notes = list(dict.fromkeys([*base.notes, *head.notes]))
    if unlike:
        notes.insert(0, "With such a difference between the runs, no change is put down to the code.")
    if (most := max(map(len, [*base.cases.values(), *head.cases.values()]), default=0)) > 1:
        notes.append(f"Up to {most} repeated runs of a case are pooled.")
    shared = [head.cases[key][0] for key in head.cases.keys() & base.cases.keys()]
    risk = statistics.FALSE_ALARM_RATE / max(1, sum(len(judged_metrics(row["metrics"])) for row in shared))
    rows = []
    for key, repeats in head.cases.items():
        question = Question.about_ratios(repeats[0]["threshold"], risk)
        rows += _pair(key, base.cases.get(key, []), repeats, question, known_drift, bool(unlike))
    return CompareRun(
        started=head.facts.get("Started", "").replace(" UTC", "+00:00").replace(" ", "T"),
        side_by_side=False,
        ending="complete",
        sides=[{"label": side.label, "facts": side.facts} for side in (base, head)],
        notes=notes,
        removed=[key for key in base.cases if key not in head.cases],
        differences=differences,
        rows=rows,
        samples=[
            _without(columns, "source") | {"id": key, "variant": variant}
            for variant, side in (("base", base), ("head", head))
            for key, columns in side.samples.items()
            if key in head.cases
        ],
    )


def _is_decisive(difference: FactDifference, base: SavedSide, head: SavedSide) -> bool:
    """Where a file names no CPU, another host with another clock speed is taken for another machine."""
    if _NONE in (difference["base"], difference["head"]):
        return False
    if difference["fact"] == "Mhz per cpu":
        return base.facts.get("Host") != head.facts.get("Host")
    return difference["fact"] in _UNLIKE


def _slack_for_lengths(old: Row, new: Row) -> dict[str, float]:
    """By metric. A cost may go with the square of a length. Unlike lengths get a note."""
    slack: defaultdict[str, float] = defaultdict(float)
    for name, noun, swayed in (("input_tokens", "prompts", "ttft"), ("output_tokens", "replies", "e2e")):
        if abs((ratio := length_ratio(old, new, name)) - 1) > _LIKE_LENGTHS:
            new["notes"].append(f"Its {noun} were {ratio:.2f} times the base's length.")
            for metric in (swayed, "output_throughput"):
                slack[metric] += 2 * abs(math.log(ratio))
    return slack


def _without(fields: Any, name: str) -> Any:
    return {key: value for key, value in fields.items() if key != name}


def _pair(
    key: str, base: Sequence[Row], head: Sequence[Row], question: Question, known_drift: float | None, unlike: bool
) -> list[Row]:
    absent = new_row(
        key, {}, params=head[0]["params"], status="skipped", reason="The base has no such case.", is_new=True
    )
    old, new = _row(key, base or [absent], "base"), _row(key, head, "head")
    old["threshold"] = new["threshold"]
    if old["status"] != "ok" or new["status"] != "ok":
        return [old, new]
    for fact in ("timer", "l2"):
        if len(modes := {row["runtime"][fact] for row in [*base, *head] if fact in row.get("runtime", {})}) > 1:
            raise UsageError(
                f"{key} was measured with --{fact} {' and with '.join(sorted(modes))}. Measure both alike."
            )
    if recoded := old.get("code", new.get("code")) != new.get("code", old.get("code")):
        new["notes"].append("The benchmark's own code differs between the runs.")
    judged, slack = judged_metrics(old["metrics"].keys() & new["metrics"].keys()), _slack_for_lengths(old, new)
    for name in old["metrics"].keys() & new["metrics"].keys():
        before, after = ([row["metrics"][name] for row in side if name in row["metrics"]] for side in (base, head))
        if statistic := drift.common_statistic([*before, *after]):
            old["metrics"][name] = drift.pooled(before, statistic)
            metric = new["metrics"][name] = drift.compare(
                name, before, after, statistic, question, known_drift, slack[name]
            )
            if name not in judged:
                metric["verdict"] = "inconclusive" if name == main_metric(new) else None
            elif unlike or recoded:
                metric["verdict"] = "inconclusive"
    if "failed" in new["metrics"] and fmean(map(lost_share, head)) > fmean(map(lost_share, base)):
        for metric in new["metrics"].values():  # what is refused takes no time
            metric["verdict"] = "inconclusive" if metric["verdict"] == "better" else metric["verdict"]
        new["metrics"]["failed"]["verdict"] = "worse"
    main = new["metrics"].get(main_metric(new))
    if not main or (main["verdict"], main["ratio"]) == (None, None):
        new["notes"].append("The runs hold no figure of the same kind for it.")
    new["verdict"] = row_verdict(new["metrics"]) or "inconclusive"
    return [old, new]


def _row(key: str, repeats: Sequence[Row], variant: str) -> Row:
    """Free of what its own run said about it beside other rows. One failure among repeats is the case's result."""
    row = next((row for row in repeats if row["status"] in ("failed", "timeout")), None)
    row = row or next((row for row in repeats if row["status"] == "ok"), repeats[0])
    wrong = row["outputs"] == "differ" and not row["accepted"]
    made: Row = _without(row, "source") | {
        "id": key,
        "case": key.partition("::")[2] or key,
        "variant": variant,
        "metrics": {name: drift.pooled([metric], "") for name, metric in row["metrics"].items()},
        "verdict": None,
        "outputs": "differ" if wrong else "unchecked",
        "outputs_reason": row["outputs_reason"] if wrong else None,
        "comparison": key,
        "baseline": variant == "base",
        "accepted": None,
        "notes": list(row["notes"]),
    }
    return made
