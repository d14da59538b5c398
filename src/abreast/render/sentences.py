"""The prose of a report."""

import math

from abreast.render import culprits, goldens, models, points, tuning
from abreast.render.numbers import count, percent
from abreast.render.tables import THIN, statistic
from abreast.results.facts import HARDWARE, facts
from abreast.results.points import configurations, lost_requests
from abreast.results.run import Capacity, Row, Run, main_metric
from abreast.results.score import Score

_NAMED = 2
_LISTED = 5
_ENDINGS = {
    "unfinished": "The run had not finished when this was saved.",
    "interrupted": "The run was interrupted. This is what had been measured.",
    "out of time": "--max-time ran out. This is what had been measured.",
}


def title(run: Run) -> str:
    if run.is_test or run.kind in ("golden diff", "bisect"):
        return (" → " if len(run.sides) == 2 else ", ").join(str(side.get("label")) for side in run.sides)
    subject = None
    if run.kind == "load":
        served = ", ".join(dict.fromkeys(str(side["model"]) for side in run.sides if "model" in side))
        subject = (
            " → ".join(side["label"] for side in run.sides) if run.side_by_side else served or run.metadata.get("model")
        )
    if run.kind == "model":
        names = list(dict.fromkeys(row.get("group", "") for row in run.rows))
        subject = ", ".join(names) if len(names) <= _NAMED else count(len(names), "model")
    labels = [source.label for source in run.sources]
    return subject or run.label or (", ".join(labels) if len(labels) <= _NAMED else count(len(labels), "run"))


def caveats(run: Run) -> list[str]:
    """What must be known before any figure is read."""
    found = [_ENDINGS[run.ending]] if run.ending in _ENDINGS else []
    if run.kind == "compare":
        found.append("Not measured side by side: the machine may have changed between the runs as well as the code.")
    elif run.kind == "load" and len(run.sides) > 1 and not run.side_by_side:
        found.append("The servers ran one after another, not side by side.")
    elif run.sources and not run.is_test:
        found.append("Figures from different runs were not measured side by side.")
    hardware = [name for name in HARDWARE if len({facts(part, {}).get(name) for part in run.sources} - {None}) > 1]
    return found + ([f"The runs differ in {' and '.join(hardware)}."] if hardware else [])


def machine(run: Run) -> str:
    cores = run.machine.get("cores")
    parts = [run.machine.get("cpu"), cores and f"{cores} cores", run.machine.get("gpu"), run.started[:10]]
    parts = parts[-1:] if any("url" in side for side in run.sides) else parts  # the client's is beside the point
    return "" if run.kind == "compare" else ", ".join(map(str, filter(None, parts)))


def environment(run: Run) -> str:
    """What ran: each fact once if the sides agree on it, and side by side if they do not."""

    def told(each: list[str]) -> str:
        return each[0] if len(set(each)) == 1 else (" → " if len(each) == 2 else " / ").join(each)

    if not run.sides:
        return ""
    if "url" in run.sides[0]:
        about = [told([str(side.get(fact, "")) for side in run.sides]) for fact in ("software", "endpoint")]
        about += [run.sides[0]["url"]] * (len(run.sides) == 1)
        return ", ".join([*filter(None, about), *(f"{name}: {fact}" for name, fact in run.metadata.items())])
    why = run.sides[0].get("environment")
    parts = [] if run.tool == "abreast" else [f"Measured by {run.tool}"]
    if all(pythons := [str(side.get("python_version") or "") for side in run.sides]):
        parts.append(f"Python {told(pythons)}{f' from {why}' if why and why != '--python' else ''}")
    versions = [side.get("added_packages", {}) | side.get("versions", {}) for side in run.sides]
    for name in dict.fromkeys(name for side in versions for name in side):
        found = [side.get(name, "none") for side in versions]
        added = any(name in side.get("added_packages", {}) for side in run.sides)
        if (
            name in ("numpy", "torch", "jax")
            or run.kind == "model"
            or (len(set(found)) > 1 and (added or "none" not in found))
        ):
            parts.append(f"{name} {told([version for version in found if added or version != 'none'])}")
    return ", ".join(filter(None, [*parts, models.setting(run)]))


def unchanged(run: Run, groups: list[list[Row]]) -> str:
    if not groups:
        return ""
    if run.kind == "golden":
        return f"{count(len(groups), 'case matches its golden', 'cases match their goldens')}."
    if run.smoke:
        return f"{count(len(groups), 'case')} ran without a fault."
    if any(rows[-1]["verdict"] == "inconclusive" for rows in groups):
        judged = [metric for rows in groups for metric in rows[-1]["metrics"].values() if metric["verdict"]]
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


def notes(run: Run, skipped: list[Row]) -> list[str]:
    found = [f"{change['fact']} differs: {change['base']} → {change['head']}" for change in run.differences]
    found += run.notes
    if run.kind == "load":
        is_thin = any("p99" in metric.get("thin", ()) for row in run.rows for metric in row["metrics"].values())
        return (
            found
            + [f"{THIN} marks a p99 of fewer than 100 requests, which is little more than their maximum."] * is_thin
        )
    if run.kind == "model":
        refused = [(row["variant"], row["reason"]) for row in run.rows if row["status"] == "unsupported"]
        unjudged = [(row["case"], row["outputs_reason"]) for row in run.rows if row["outputs"] == "unchecked"]
        return found + _by_reason("Unsupported:", refused, 12) + _by_reason("Unchecked:", unjudged) + models.notes(run)
    ran = [row for row in run.rows if row["status"] == "ok" and not row["baseline"]]
    python_cases = [row for row in ran if not row["id"].startswith("command::")]
    if run.revisions and python_cases and not any(side.get("modules") for side in run.sides):
        found.append("The benchmarks import none of the project's modules, so both sides may run the same code.")
    if any(row["status"] == "failed" and "ModuleNotFoundError" in (row["reason"] or "") for row in run.rows):
        found.append("If the benchmarks need a package that the environment lacks, add it with --with PACKAGE.")

    def excuse(case: str) -> str:
        return f". Accepted: {run.accepted[case]}" if case in run.accepted else ""

    found += [
        f"{'Removed by the head' if run.kind == 'ab' else 'Only in the base'}: {case}{excuse(case)}"
        for case in run.removed
    ]
    for change in run.loosened:
        old, new = (_setting(change["setting"], value) for value in (change["base"], change["head"]))
        verb = "Loosened" if change["setting"] in ("threshold", "rtol", "atol") else "Changed"
        what = f"{change['setting']} of {change['case']}"
        found.append(f"{verb} by the head: {what}, from {old} to {new}{excuse(change['case'])}")
    paired = {row["comparison"] for row in run.rows if row["baseline"] and row["status"] == "ok"}
    unchecked = [
        row
        for row in ran
        if row["outputs"] == "unchecked" and row["comparison"] in paired and "value" not in row["metrics"]
    ]
    found += _by_reason("Skipped", [(row["case"], row["reason"]) for row in skipped])
    return found + _by_reason("Outputs unchecked in", [(row["case"], row["outputs_reason"]) for row in unchecked])


def _setting(name: str, value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return "the default" if value is None else value
    return percent(value) if name == "threshold" else f"{value:g}"


def _by_reason(lead: str, cases: list[tuple[str, str | None]], most: int = _NAMED) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for name, reason in cases:
        if reason:
            names.setdefault(reason, {})[name] = None
    return [
        f"{lead} {', '.join(own) if len(own) <= most else count(len(own), 'case')}: {reason}"
        for reason, own in names.items()
    ]


def closing(run: Run, groups: list[list[Row]]) -> str:
    if run.kind.startswith("golden"):
        return goldens.closing(run)
    if run.kind == "bisect":
        return culprits.closing(run)
    if run.kind == "tune":
        return tuning.closing(run)
    each = [part.findings() for part in run.parts()]
    findings = {kind: sum(len(set(found[kind])) for found in each) for kind in each[0]}
    failed = {(row.get("source"), row["comparison"] if run.is_test else row["id"]) for row in run.failures}
    accepted = {
        row["id"] for row in run.rows if row["accepted"] and (row["verdict"] == "worse" or row["outputs"] == "differ")
    }
    counts = [
        (findings["regression"], "regression"),
        (findings["outputs"], "wrong output"),
        (len(failed), "failure"),
        (len(accepted), "accepted change"),
        (findings["improvement"] if run.is_test else 0, "improvement"),
        (findings["inconclusive"], "inconclusive case"),
        (findings["removed"], "dropped case"),
        (findings["loosened"], "loosened check"),
    ]
    parts = [count(number, noun) for number, noun in counts if number]
    if not any(row["status"] == "ok" for row in run.rows):
        lead = "Nothing was measured."
    elif run.is_test and not run.compared:
        lead = "No case ran on both sides, so nothing was compared."
    elif run.kind == "model":
        lead = " ".join(filter(None, (models.winner(rows[0]["case"], rows) for rows in groups)))
        parts = [count(number, noun) for number, noun in counts[:3] if number]
        findings["inconclusive"] = 0
    elif run.kind == "load":
        lead = " ".join(_capacity(run, found) for found in run.capacities) or _busiest(run.rows)
        parts = [count(number, noun) for number, noun in [(len(failed), "failed point")] if number]
        parts += (
            [f"{count(findings['slo'], 'point misses', 'points miss')} the SLO"]
            if findings["slo"] and not run.capacities
            else []
        )
        findings["inconclusive"] = 0
    elif run.smoke or not run.is_test:
        lead = _fastest(groups[0]) if len(groups) == 1 and not run.smoke else ""
    else:
        sure = not any(number for number, _ in counts[:4])
        lead = ("No regression was shown." if findings["inconclusive"] else "No regressions.") if sure else ""
    text = f"{lead} {', '.join(parts)}{'.' if parts else ''}".strip()
    if findings["inconclusive"] and run.kind == "compare":
        bare = any(map(_is_bare, run.rows))
        text += " A single figure has no spread to judge by: give --drift, or folders of repeated runs." if bare else ""
    elif findings["inconclusive"] and run.ending == "complete" and run.kind != "measure":
        text += " More --max-pairs or a wider --threshold may decide the rest."
    return text


def _is_bare(row: Row) -> bool:
    main = row["metrics"].get(main_metric(row))
    return bool(main and main["verdict"] == "inconclusive" and main["ratio"] and not main["interval"])


def _capacity(run: Run, found: Capacity) -> str:
    rows = [
        row
        for row in run.rows
        if row["variant"] == found["variant"] and row["id"].startswith(f"{found['block'][:-1]},")
    ]
    where = points.lengths(rows[0]) + (f" on {found['variant']}" if len(run.sides) > 1 else "")
    if not (best := next((row for row in rows if row["id"] == found["id"]), None)):
        return f"No load meets the SLO with {where}."
    speed = statistic(best["metrics"]["output_throughput"], None, "tok/s").text
    bound = "" if found["is_limit"] else "at least "
    return f"The capacity with {where} is {bound}{points.load(best)}, which gives {speed} output tokens/s."


def _busiest(rows: list[Row]) -> str:
    failed = sum(row["metrics"]["failed"]["value"] for row in rows if "failed" in row["metrics"])
    losses = f" {count(round(failed), 'request')} failed." if failed else ""
    clean = [row for row in rows if "output_throughput" in row["metrics"] and not lost_requests(row)]
    if not clean:
        return losses
    best = max(clean, key=lambda row: row["metrics"]["output_throughput"]["value"])
    speed = statistic(best["metrics"]["output_throughput"], None, "tok/s").text
    where = f"{points.load(best)} with {points.lengths(best)}"
    where += f" ({server})" if (server := configurations(rows)[rows.index(best)]) else ""
    lead = f"The highest output throughput{' without failures' if failed else ''} is" if len(rows) > 1 else "Output:"
    return f"{lead} {speed} tokens/s, at {where}.{losses}"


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


def _fastest(rows: list[Row]) -> str:
    """Names a winner only if it is right, and surely ahead of the baseline."""
    right = [row for row in rows if "time" in row["metrics"] and row["outputs"] != "differ"]
    if len(rows) < 2 or not right:
        return ""
    best = min(right, key=lambda row: row["metrics"]["time"]["mean"])
    verdicts = [row["metrics"]["time"]["verdict"] for row in right if not row["baseline"]]
    if best["metrics"]["time"]["verdict"] == "better":
        ratio = best["metrics"]["time"]["ratio"] or 1
        baseline = next(row for row in rows if row["baseline"])
        return f"{best['variant']} is {1 / ratio:.3g} times as fast as {baseline['variant']}."
    if best["baseline"] and all(verdict == "worse" for verdict in verdicts):
        return f"{best['variant']} is the fastest{'' if len(right) == len(rows) else ' that is right'}."
    return ""
