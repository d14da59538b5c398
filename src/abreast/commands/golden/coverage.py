"""`abreast golden coverage`: which torch operators the goldens exercise."""

import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from abreast.commands.golden import actions
from abreast.commands.golden.actions import GoldenCall
from abreast.commands.golden.outcome import GoldenOutcome
from abreast.commands.golden.result import GoldenCoverageRun
from abreast.commands.golden.storage.folder import open_folder
from abreast.commands.golden.suite import GoldenSuite, open_suite
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import resolve, texts
from abreast.common.errors import UsageError
from abreast.common.progress import ProgressCallback
from abreast.engine.pool import WorkerFailed
from abreast.results.row import Row, new_row

_LIST_OPERATORS = "abreast.worker.goldens.study:all_operators"
_MAX_LISTED_FAILURES = 10

Operators = dict[str, list[str]]
"""The names of the operators that one golden runs, under `forward` and `backward`."""


def measure_coverage(
    settings: Mapping[str, Any], python: str | Path | None, progress: ProgressCallback | None
) -> GoldenCoverageRun:
    """Return a row for each operator. Benchmarks are run now, and tests count as they were recorded."""
    location = locate(texts(settings.get("path") or [], "path"), prefer_git=False)
    resolved = resolve(location.project_dir, {**settings, "smoke": True})
    goldens = open_folder(location.project_dir, resolved).manifests().values()
    used = {golden.id: golden.operators for golden in goldens if golden.owner.kind == "pytest"}
    recorder = Recorder(GoldenCoverageRun, resolved, None, progress)
    if any(golden.owner.kind == "benchmark" for golden in goldens):
        with open_suite(settings, python, progress) as suite:
            used_by_benchmarks, failed_cases = _trace_benchmarks(suite)
            registered = _operators_in_worker(suite)
        used |= used_by_benchmarks
        if failed_cases:
            names = ", ".join(failed_cases[:_MAX_LISTED_FAILURES])
            recorder.run.add_note("not-counted", f"These cases did not run, and are not counted: {names}.")
    else:
        registered = _operators_of_torch(location.interpreter(python).path)
    return recorder.save("complete", rows=_rows(registered, used.values()))


def _trace_benchmarks(suite: GoldenSuite) -> tuple[dict[str, Operators], list[str]]:
    """Return the operators that each benchmark's golden runs, and the cases that failed."""
    used = {}

    def trace(subject: GoldenCall) -> GoldenOutcome:
        outcome = actions.check(suite.folder, subject, lists_operators=True)
        used[subject.id] = outcome.operators or {}
        return outcome

    run = suite.run(trace)
    return used, [row["case"] for row in run.failures()]


def _operators_in_worker(suite: GoldenSuite) -> list[str]:
    """Return torch's operators, and those that the benchmark files have registered."""
    try:
        return list(suite.call_in_worker(_LIST_OPERATORS))
    except WorkerFailed as error:
        raise _cannot_list_operators(error.failure.reason) from None


def _operators_of_torch(python: Path) -> list[str]:
    code = f"import pkgutil; print(*pkgutil.resolve_name({_LIST_OPERATORS!r})(None))"
    process = subprocess.run([python, "-c", code], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if process.returncode:
        raise _cannot_list_operators(process.stderr.strip().rpartition("\n")[2])
    return [word for word in process.stdout.split() if "::" in word]


def _cannot_list_operators(cause: str) -> UsageError:
    return UsageError(f"Coverage counts torch's operators, and they could not be listed. {cause}")


def _rows(registered: Iterable[str], used: Iterable[Operators]) -> list[Row]:
    """Return a row for each operator. Its `params` count the goldens that run it forward and backward."""
    counts = Counter(
        (name, direction) for operators in used for direction in operators for name in operators[direction]
    )
    rows = []
    for name in sorted({*registered, *(name for name, _ in counts)}):
        namespace = name.partition("::")[0]
        params = {"forward": counts[name, "forward"], "backward": counts[name, "backward"]}
        rows.append(new_row(name, {}, group=namespace, params=params))
    return rows
