"""The prose of a report."""

from abreast.render.numbers import count, percent
from abreast.results.run import Row, Run

_NAMED = 2
_ENDINGS = {
    "unfinished": "The run had not finished when this was saved.",
    "interrupted": "The run was interrupted. This is what had been measured.",
    "out of time": "--max-time ran out. This is what had been measured.",
}


def title(run: Run) -> str:
    if run.kind != "ab":
        return ""
    return (" → " if len(run.sides) == 2 else ", ").join(str(side.get("label")) for side in run.sides)


def environment(run: Run) -> str:
    """What ran: each fact once if the sides agree on it, and side by side if they do not."""

    def told(facts: list[str]) -> str:
        return facts[0] if len(set(facts)) == 1 else (" → " if len(facts) == 2 else " / ").join(facts)

    if not run.sides:
        return ""
    why = run.sides[0].get("environment")
    parts = [f"Python {told([str(side.get('python_version')) for side in run.sides])}"]
    parts[0] += f" from {why}" if why and why != "--python" else ""
    versions = [side.get("added_packages", {}) | side.get("versions", {}) for side in run.sides]
    for name in dict.fromkeys(name for side in versions for name in side):
        found = [side.get(name, "none") for side in versions]
        added = any(name in side.get("added_packages", {}) for side in run.sides)
        if name in ("numpy", "torch", "jax") or (len(set(found)) > 1 and (added or "none" not in found)):
            parts.append(f"{name} {told([version for version in found if added or version != 'none'])}")
    return ", ".join(parts)


def unchanged(run: Run, groups: list[list[Row]]) -> str:
    if not groups:
        return ""
    if run.smoke:
        return f"{count(len(groups), 'case')} ran without a fault."
    thresholds = {rows[-1]["threshold"] for rows in groups}
    within = percent(thresholds.pop()) if len(thresholds) == 1 else "their thresholds"
    times = [row["metrics"]["time"] for rows in groups for row in rows if "time" in row["metrics"]]
    least = min((time.get("consecutive_calls", 0) for time in times), default=0)
    covered = f", over {count(least, 'consecutive call')} or more" if least else ""
    return f"{count(len(groups), 'case is', 'cases are')} the same within {within}{covered}."


def notes(run: Run, skipped: list[Row]) -> list[str]:
    found = [_ENDINGS[run.ending]] if run.ending in _ENDINGS else []
    found += run.notes
    ran = [row for row in run.rows if row["status"] == "ok" and not row["baseline"]]
    python_cases = [row for row in ran if not row["id"].startswith("command::")]
    if run.revisions and python_cases and not any(side.get("modules") for side in run.sides):
        found.append("The benchmarks import none of the project's modules, so both sides may run the same code.")
    if any(row["status"] == "failed" and "ModuleNotFoundError" in (row["reason"] or "") for row in run.rows):
        found.append("If the benchmarks need a package that the environment lacks, add it with --with PACKAGE.")

    def excuse(case: str) -> str:
        return f". Accepted: {run.accepted[case]}" if case in run.accepted else ""

    found += [f"Removed by the head: {case}{excuse(case)}" for case in run.removed]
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


def _by_reason(lead: str, cases: list[tuple[str, str | None]]) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for name, reason in cases:
        if reason:
            names.setdefault(reason, {})[name] = None
    return [
        f"{lead} {', '.join(own) if len(own) <= _NAMED else count(len(own), 'case')}: {reason}"
        for reason, own in names.items()
    ]


def closing(run: Run, groups: list[list[Row]]) -> str:
    findings = {kind: len(set(ids)) for kind, ids in run.findings().items()}
    failed = {
        row["comparison"] if run.kind == "ab" else row["id"]
        for row in run.rows
        if row["status"] in ("failed", "timeout")
    }
    accepted = {
        row["id"] for row in run.rows if row["accepted"] and (row["verdict"] == "worse" or row["outputs"] == "differ")
    }
    counts = [
        (findings["regression"], "regression"),
        (findings["outputs"], "wrong output"),
        (len(failed), "failure"),
        (len(accepted), "accepted change"),
        (findings["improvement"] if run.kind == "ab" else 0, "improvement"),
        (findings["inconclusive"], "inconclusive case"),
        (findings["removed"], "dropped case"),
        (findings["loosened"], "loosened check"),
    ]
    parts = [count(number, noun) for number, noun in counts if number]
    if not any(row["status"] == "ok" for row in run.rows):
        lead = "Nothing was measured."
    elif run.kind == "ab" and not run.compared:
        lead = "No case ran on both sides, so nothing was compared."
    elif run.smoke or run.kind != "ab":
        lead = _fastest(groups[0]) if len(groups) == 1 and not run.smoke else ""
    else:
        sure = not any(number for number, _ in counts[:4])
        lead = ("No regression was shown." if findings["inconclusive"] else "No regressions.") if sure else ""
    text = f"{lead} {', '.join(parts)}{'.' if parts else ''}".strip()
    if findings["inconclusive"] and run.ending == "complete" and run.kind != "measure":
        text += " More --max-pairs or a wider --threshold may decide the rest."
    return text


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
