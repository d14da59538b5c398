"""Runs for the tests of the formats."""

from pathlib import Path

import abreast
from abreast.commands.ab.result import AbRun
from abreast.results.row import new_metric, new_row

SAVED = Path(__file__).parent / "runs" / "version-1.json"
MARKUP = '</script><img src="x" onerror="document.title=1"><a href="https://example.org">link</a><b>{{7*7}}%{x}'
FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(1)", "\t=1", "{=1}", "<r>rich</r>", "https://example.org", "Sheet1!A1"]


def sized(name="sort"):
    """Return an `ab` run of one benchmark at three sizes, of which the largest got slower."""
    run = AbRun(started="", ending="complete", fail_on=["regression"], metadata={name: name})
    run.sides.extend([{"label": "main"}, {"label": name}])
    for size, ratio in {10: 1.0, 100: 0.99, 1000: 1.5}.items():
        for variant, mean in {"base": size * 1e-5, "head": size * 1e-5 * ratio}.items():
            time = new_metric("time", mean=mean, mean_interval=[mean * 0.99, mean * 1.01])
            if variant == "head":
                time |= {"ratio": ratio, "interval": [ratio - 0.01, ratio + 0.01]}
                time["verdict"] = "worse" if ratio > 1 else "same"
            fields = {"variant": variant, "baseline": variant == "base", "verdict": time["verdict"], "benchmark": name}
            run.rows.append(new_row(f"{name}[{size}]", {"time": time}, params={"size": size, name: name}, **fields))
            columns = {"calls": [1] * 50, "process": [0] * 50, "round": list(range(50)), "use": ["kept"] * 50}
            seconds = [mean * (0.975 + n / 1000) for n in range(50)]
            run.samples.append({"id": f"{name}[{size}]", "variant": variant, "seconds": seconds, **columns})
    return run


def failing(text):
    """Return a run with a failed case, and with this text wherever a user's text can appear."""
    run = sized(text)
    run.rows[1] |= {"status": "failed", "reason": text, "metrics": {}, "verdict": None}
    run.add_note("other", text)
    return run


def saved():
    return abreast.open_run(SAVED)
