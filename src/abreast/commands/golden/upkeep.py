"""`abreast golden coverage` and `abreast golden prune`."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from abreast.commands.golden import actions, suite
from abreast.commands.golden.actions import GoldenOutcome, Subject
from abreast.commands.golden.result import GoldenCoverageRun, GoldenPruneRun
from abreast.commands.golden.storage.manifest import Manifest, Owner
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.run import Run
from abreast.commands.shared.settings import DEFAULT_TIMEOUT, Paths, resolve, texts
from abreast.common.errors import AbreastError, UsageError
from abreast.common.progress import ProgressCallback
from abreast.engine.pool import WorkerFailed
from abreast.results.row import new_row
from abreast.worker.protocol import CallFunction

_OPERATORS = "abreast.worker.goldens.study:all_operators"


def golden_coverage(
    path: Paths = None, *, python: str | Path | None = None, progress: ProgressCallback | None = None, **settings: Any
) -> Run:
    """A row for each torch operator. Benchmarks are run now; tests count as they were recorded."""
    home = locate(texts(path or [], "path"), prefer_git=False).home
    chosen = resolve(home, {**settings, "smoke": True})
    stored = actions.open_folder(home, chosen).manifests().values()
    used = {own.id: own.operators for own in stored if own.owner.kind == "pytest"}
    recorder = Recorder(GoldenCoverageRun, chosen, None, progress)
    if any(own.owner.kind == "benchmark" for own in stored):
        with suite.opened(path, python, progress, settings) as goldens:

            def trace(subject: Subject) -> GoldenOutcome:
                verdict = actions.check(goldens.folder, subject, traces=True)
                used[subject.id] = verdict.operators or {}
                return verdict

            if broken := [row["case"] for row in goldens.each(trace).failures()]:
                recorder.run.notes.append(f"These did not run, and are not counted: {', '.join(broken[:10])}.")
            try:
                goldens.pool.start([0], goldens.files)
                known = goldens.pool.ask(0, CallFunction(_OPERATORS, None), DEFAULT_TIMEOUT)
            except WorkerFailed as failed:
                raise UsageError(f"Coverage is of torch's operators. {failed.failure.reason}") from None
    else:
        known = _torchs_own(home, python)
    users: dict[str, dict[str, list[str]]] = {name: {} for name in known}
    for golden, ways in used.items():
        for way, name in ((way, name) for way, names in ways.items() for name in names):
            users.setdefault(name, {}).setdefault(way, []).append(golden)
    rows = [
        new_row(
            name,
            {},
            group=name.partition("::")[0],
            params={way: len(users[name].get(way, ())) for way in ("forward", "backward")},
        )
        for name in sorted(users)
    ]
    return recorder.save("complete", rows=rows)


def _interpreter(home: Path, python: str | Path | None) -> Path:
    return locate([str(home)], prefer_git=False).interpreter(python).path


def _torchs_own(home: Path, python: str | Path | None) -> list[str]:
    code = f"import pkgutil; print(*pkgutil.resolve_name({_OPERATORS!r})(None))"
    done = subprocess.run(
        [_interpreter(home, python), "-c", code], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        raise UsageError(f"Coverage is of torch's operators. {done.stderr.strip().splitlines()[-1]}")
    return [word for word in done.stdout.split() if "::" in word]


def prune_goldens(
    path: Paths = None,
    *,
    dry_run: bool = False,
    python: str | Path | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> Run:
    """Remove the goldens whose benchmark or test is gone. With a `path`, only those of the files under it."""
    if settings.get("select") or settings.get("set"):
        raise UsageError("Pruning needs a full collection, so it takes neither -k nor --set.")
    within = [Path(text).resolve() for text in texts(path or [], "path")]
    home = locate(list(map(str, within)), prefer_git=False).home
    chosen = resolve(home, {**settings, "smoke": True})
    folder = actions.open_folder(home, chosen)
    stored = {
        file: own
        for file, own in folder.manifests().items()
        if not own.owner.file.startswith("builtin:")
        and any((home / own.owner.file).is_relative_to(place) for place in within or [home])
    }
    alive: set[Owner] = set()
    if files := _existing(home, stored.values(), "benchmark"):
        alive |= _benchmarks(files, python, progress, settings, stored.values())
    if files := _existing(home, stored.values(), "pytest"):
        alive |= _tests(home, files, python, stored.values())
    orphans = {file: own for file, own in stored.items() if own.owner not in alive}
    for file in () if dry_run else orphans:
        file.unlink()
        with contextlib.suppress(OSError):
            file.parent.rmdir()
    recorder = Recorder(GoldenPruneRun, chosen, None, progress)
    if not dry_run and (freed := folder.sweep()):
        recorder.run.notes.append(f"{freed / 1e3:,.0f} kB of tensors were removed.")
    rows = [
        suite.row_of(own.id, GoldenOutcome("orphan" if dry_run else "removed"), case=own.id) for own in orphans.values()
    ]
    return recorder.save("complete", rows=rows)


def _existing(home: Path, stored: Iterable[Manifest], kind: str) -> list[Path]:
    return [
        file
        for name in sorted({own.owner.file for own in stored if own.owner.kind == kind})
        if (file := home / name).is_file()
    ]


def _benchmarks(
    files: list[Path],
    python: str | Path | None,
    progress: ProgressCallback | None,
    settings: Any,
    stored: Iterable[Manifest],
) -> set[Owner]:
    if not (files := [file for file in files if b"benchmark" in file.read_bytes()]):
        return set()
    with suite.opened(files, python, progress, {**settings, "select": [], "set": {}}) as goldens:
        skipped = set()
        for label, failure in goldens.listing.failures.items():
            if failure.status not in ("skipped", "unsupported"):
                raise AbreastError(f"Nothing was pruned, since {label} cannot be imported: {failure.reason}")
            skipped.add(goldens.files[label])
        alive = {goldens.owner(case) for case in goldens.listing.cases if case.has_golden}
        alive |= {Owner(own.kind, own.file, own.name.partition("[")[0]) for own in alive}
        return alive | {own.owner for own in stored if goldens.session.location.home / own.owner.file in skipped}


def _tests(home: Path, files: list[Path], python: str | Path | None, stored: Iterable[Manifest]) -> set[Owner]:
    """Tests that are deselected count, and so does all of a file that skips itself."""
    with tempfile.TemporaryDirectory() as scratch:
        listed = Path(scratch, "tests.json")
        command = [
            _interpreter(home, python),
            "-m",
            "pytest",
            "--collect-only",
            "-q",
            f"--golden-list={listed}",
            *files,
        ]
        done = subprocess.run(command, cwd=home, capture_output=True, text=True, stdin=subprocess.DEVNULL)  # type: ignore[arg-type]
        if done.returncode not in (0, 5) or not listed.exists():
            last = "\n  ".join((done.stdout + done.stderr).strip().splitlines()[-5:])
            raise AbreastError(f"Nothing was pruned, since pytest could not collect the tests:\n  {last}")
        found = json.loads(listed.read_text())
    alive = {Owner("pytest", file, name) for file, name in found["tests"]}
    skipped = set(files) - {home / file for file in found["files"]}
    return alive | {own.owner for own in stored if own.owner.kind == "pytest" and home / own.owner.file in skipped}
