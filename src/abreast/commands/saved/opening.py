"""Opens the saved runs in files and folders, and labels each with the name of its file."""

import gzip
import itertools
import logging
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from abreast.commands.saved.parsing import NotAResult, parse
from abreast.commands.saved.readers import asv, serving
from abreast.commands.shared.combination import combine
from abreast.commands.shared.keywords import public
from abreast.commands.shared.run import Run
from abreast.common.digests import digest
from abreast.common.errors import UsageError
from abreast.results.masking import masked_run
from abreast.results.row import metric_value

logger = logging.getLogger(__name__)

MAX_BYTES = 2**30
_BLOCK_BYTES = 2**20  # `read` reserves as much memory as it is asked for, however short the file is.
_ENDINGS = (".json", ".jsonl", ".json.gz")
_MAX_NAMED_FILES = 5  # in the note about the files that were left out


class _Group(NamedTuple):
    runs: list[Run]  # each with its label
    unknown_files: list[str]  # JSON files in folders that hold no results


@public
def open_run(path: str | os.PathLike[str]) -> Run:
    """Read a run that abreast saved, another tool's result file, or a folder of them.

    >>> run = abreast.open_run("run.json")
    >>> run.rows[0]["metrics"]["time"]["mean"]
    """
    return open_groups([[Path(path)]])[0]


def open_groups(path_groups: Sequence[Sequence[Path]]) -> list[Run]:
    """Return one run for each group of files and folders.

    The groups are opened together so that load points with estimated lengths get the same ids in all of them.
    """
    groups = [_open_group(paths) for paths in path_groups]
    serving.align_lengths([run for group in groups for run in group.runs if run.tool != "abreast"])
    runs = [combine(group.runs) for group in groups]
    for run, group in zip(runs, groups, strict=True):
        if group.unknown_files:
            names = ", ".join(group.unknown_files[:_MAX_NAMED_FILES])
            if len(group.unknown_files) > _MAX_NAMED_FILES:
                names += f" and {len(group.unknown_files) - _MAX_NAMED_FILES:,} more"
            run.add_note("unknown-files", f"These files hold no results of a known tool, and are left out: {names}.")
    return runs


def files_in(path: Path) -> list[Path]:
    """Return the JSON files under a folder, apart from hidden ones. Any other path is returned as it is."""
    if not path.is_dir():
        return [path]
    files = [file for file in path.rglob("*") if file.name.lower().endswith(_ENDINGS) and _may_be_file(file)]
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts))


def _may_be_file(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return False
    except OSError:  # `Path.is_file` would return False, and so leave out a result that cannot be read without a word.
        return True


def _open_group(paths: Sequence[Path]) -> _Group:
    """Read some files and folders. A broken file is an error, even inside a folder."""
    runs_by_file: dict[Path, list[Run]] = {}
    unknown_files = []
    for path in paths:
        has_results = False
        for file in files_in(path):
            try:
                runs_by_file[Path(os.path.abspath(file))] = list(map(masked_run, parse(file, _read_bytes(file))))
                has_results = True
            except NotAResult:
                if file == path:
                    raise
                if file.name not in asv.COMPANION_FILES:
                    unknown_files.append(str(file.relative_to(path)))
        if not has_results:
            raise UsageError(f"The folder {path} holds no result files.")
    _drop_repeated_parts(runs_by_file)
    return _Group(list(_labelled(runs_by_file)), unknown_files)


def _drop_repeated_parts(runs_by_file: dict[Path, list[Run]]) -> None:
    """Remove from each combined run the parts that another file holds too, so that no run counts twice."""
    combinations = {file: runs[0].parts() for file, runs in runs_by_file.items() if runs[0].sources}
    if not combinations:
        return
    known = {_identity(run) for file, runs in runs_by_file.items() if file not in combinations for run in runs}
    for file, parts in combinations.items():
        new_parts = [part for part in parts if _identity(part) not in known]
        known.update(map(_identity, new_parts))
        if len(new_parts) < len(parts):
            logger.info("Leaving out %d runs of %s, because other files hold them.", len(parts) - len(new_parts), file)
            if new_parts:
                runs_by_file[file] = [combine(new_parts)]
            else:
                del runs_by_file[file]


def _identity(run: Run) -> str:
    """Return what a run measured. Labels, metadata and ids are left out, because a report may have changed them."""
    figures = sorted((row["status"], [float(metric_value(row, name)) for name in row["metrics"]]) for row in run.rows)
    commits = [side.get("commit") for side in run.sides]
    numbers = [shard["number"] for shard in run.shards]
    return digest(run.kind, run.tool, run.started, run.seconds, commits, numbers, figures)


def _labelled(runs_by_file: dict[Path, list[Run]]) -> Iterator[Run]:
    """Yield each run with its file's label. The runs of a file that holds several are also numbered."""
    for label, runs in zip(short_labels(list(runs_by_file)), runs_by_file.values(), strict=True):
        for number, run in enumerate(runs, 1):
            yield replace(run, label=f"{label}:{number}" if len(runs) > 1 else label)


def short_labels(paths: Sequence[Path]) -> list[str]:
    """Return as few of the paths' last parts as tell them apart. The rest means nothing to a report's readers."""
    split_paths = [Path(os.path.abspath(path)).parts for path in paths]
    distinct_count = len(set(split_paths))
    depth = next(n for n in itertools.count(1) if len({parts[-n:] for parts in split_paths}) == distinct_count)
    return [os.path.join(*parts[-depth:]) for parts in split_paths]


def too_large_error(path: Path) -> UsageError:
    return UsageError(f"{path} is larger than the limit for a result file, {MAX_BYTES >> 30} GiB.")


def _read_bytes(path: Path) -> bytes:
    """Return a file's content, unpacked if its name ends in `.gz`."""
    data = bytearray()
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large_error(path)
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while len(data) <= MAX_BYTES and (block := file.read(_BLOCK_BYTES)):
                data += block
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(data) > MAX_BYTES:
        raise too_large_error(path)
    return bytes(data)
