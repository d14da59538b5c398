"""`abreast golden prune`: removes orphans, which are the goldens whose benchmark or test is gone."""

import contextlib
import json
import logging
import stat
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.commands.golden.fixed_params import SourceFile
from abreast.commands.golden.outcome import GoldenOutcome, golden_row
from abreast.commands.golden.result import GoldenPruneRun
from abreast.commands.golden.storage.folder import open_folder
from abreast.commands.golden.storage.manifest import Owner, masked_owner
from abreast.commands.golden.suite import open_suite
from abreast.commands.shared.location import Location, locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import resolve, texts
from abreast.common.errors import AbreastError
from abreast.common.names import without_params
from abreast.common.progress import ProgressCallback
from abreast.environments.suite import BUILTIN_PREFIX

logger = logging.getLogger(__name__)

_PYTEST_FOUND_NO_TESTS = 5  # an exit status
_QUOTED_LINES = 5


def prune(
    settings: Mapping[str, Any], dry_run: bool, python: str | Path | None, progress: ProgressCallback | None
) -> GoldenPruneRun:
    """Return a row for each orphan, and remove the orphans unless this is a dry run."""
    paths = [Path(text).resolve() for text in texts(settings.get("path") or [], "path")]
    location = locate(list(map(str, paths)), prefer_git=False)
    home = location.project_dir
    resolved = resolve(home, {**settings, "smoke": True})
    folder = open_folder(home, resolved)
    goldens = {
        file: golden for file, golden in folder.manifests().items() if _is_under(golden.owner, home, paths or [home])
    }

    owners = {golden.owner for golden in goldens.values()}
    benchmarks = {owner for owner in owners if owner.kind == "benchmark"}
    existing = _existing_benchmarks(benchmarks, home, settings, python, progress)
    existing |= _existing_tests(owners - benchmarks, location, python)
    existing = set(map(masked_owner, existing))
    absent = {file: golden for file, golden in goldens.items() if masked_owner(golden.owner) not in existing}
    elsewhere = _may_exist_elsewhere({golden.owner for golden in absent.values()}, home)
    orphans = {file: golden for file, golden in absent.items() if golden.owner not in elsewhere}
    for golden in orphans.values():
        logger.info("%s is an orphan, because %s no longer has its benchmark or test.", golden.id, golden.owner.file)

    recorder = Recorder(GoldenPruneRun, resolved, None, progress)
    for file in sorted(absent.keys() - orphans.keys()):
        text = f"{absent[file].id} is kept, because another machine may have that case. If none has, delete {file}."
        recorder.run.add_note("golden-kept", text)
    if not dry_run:
        for file in orphans:
            file.unlink()
            with contextlib.suppress(OSError):  # The folder still holds other goldens.
                file.parent.rmdir()
        if freed_bytes := folder.remove_unused_tensors():
            recorder.run.add_note("tensors-removed", f"{freed_bytes / 1e3:,.0f} kB of tensors were removed.")
    outcome = GoldenOutcome("orphan" if dry_run else "removed")
    return recorder.save("complete", rows=[golden_row(golden.id, outcome) for golden in orphans.values()])


def _may_exist_elsewhere(owners: set[Owner], home: Path) -> set[Owner]:
    """Return the owners whose function has cases that can depend on the machine, such as one for each GPU."""
    kept = set()
    for file in _existing_files(owners, home):
        in_file = {owner for owner in owners if home / owner.file == file}
        try:
            source = SourceFile(file)
            kept |= {owner for owner in in_file if source.may_vary(without_params(owner.name))}
        except SyntaxError, RecursionError:  # It is written for a newer Python, or its constants refer to each other.
            kept |= in_file
    return kept


def _is_under(owner: Owner, home: Path, paths: list[Path]) -> bool:
    return not owner.file.startswith(BUILTIN_PREFIX) and any((home / owner.file).is_relative_to(path) for path in paths)


def _existing_files(owners: set[Owner], home: Path) -> list[Path]:
    files = [home / name for name in sorted({owner.file for owner in owners})]
    return [file for file in files if _is_file(file)]


def _is_file(path: Path) -> bool:
    """Return whether the file exists. `Path.is_file` would also say no for one that merely cannot be reached."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False
    except OSError as error:
        raise AbreastError(f"Nothing was pruned, because {path} cannot be read: {error.strerror}.") from None


def _existing_benchmarks(
    owners: set[Owner],
    home: Path,
    settings: Mapping[str, Any],
    python: str | Path | None,
    progress: ProgressCallback | None,
) -> set[Owner]:
    """Return the benchmarks that still exist in these owners' files. A file that skips itself keeps all of its own."""
    files = [file for file in _existing_files(owners, home) if b"benchmark" in file.read_bytes()]
    if not files:
        return set()
    # The listing must be complete, whatever the project's settings select.
    with open_suite({**settings, "path": files, "select": [], "set": {}}, python, progress) as suite:
        skipped_files = set()
        for label, failure in suite.import_failures.items():
            if failure.status not in ("skipped", "unsupported"):
                raise AbreastError(f"Nothing was pruned, because {label} cannot be imported: {failure.reason}")
            skipped_files.add(suite.files[label])
        cases = {suite.owner(case) for case in suite.cases}
    benchmarks = {Owner(case.kind, case.file, without_params(case.name)) for case in cases}
    return cases | benchmarks | _owners_in(skipped_files, owners, home)


def _existing_tests(owners: set[Owner], location: Location, python: str | Path | None) -> set[Owner]:
    """Return the tests that still exist in these owners' files, including deselected ones and skipped files."""
    home = location.project_dir
    files = _existing_files(owners, home)
    if not files:
        return set()
    with tempfile.TemporaryDirectory() as scratch:
        listing_file = Path(scratch, "tests.json")
        pytest = [str(location.interpreter(python).path), "-m", "pytest"]
        command = [*pytest, "--collect-only", "-q", f"--golden-list={listing_file}", *map(str, files)]
        process = subprocess.run(command, cwd=home, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if process.returncode not in (0, _PYTEST_FOUND_NO_TESTS) or not listing_file.exists():
            lines = (process.stdout + process.stderr).strip().splitlines()
            quoted = "\n  ".join(lines[-_QUOTED_LINES:])
            raise AbreastError(f"Nothing was pruned, because pytest could not collect the tests:\n  {quoted}")
        listing = json.loads(listing_file.read_text())
    tests = {Owner("pytest", file, name) for file, name in listing["tests"]}
    skipped_files = set(files) - {home / file for file in listing["files"]}
    open_ended = {tuple(test) for test in listing["open_ended"]}
    unknown = {owner for owner in owners if (owner.file, without_params(owner.name)) in open_ended}
    return tests | unknown | _owners_in(skipped_files, owners, home)


def _owners_in(skipped_files: set[Path], owners: set[Owner], home: Path) -> set[Owner]:
    for file in sorted(skipped_files):
        logger.info("Keeping the goldens of %s, because the file skips itself here.", file)
    return {owner for owner in owners if home / owner.file in skipped_files}
