"""`abreast golden diff`: what a branch did to the goldens."""

import io
import logging
import subprocess
from collections.abc import Sequence

from abreast.commands.golden.outcome import GoldenOutcome, golden_row
from abreast.commands.golden.result import GoldenDiffRun
from abreast.commands.golden.storage import entries, manifest
from abreast.commands.golden.storage.entries import TensorReader
from abreast.commands.golden.storage.folder import open_folder, tensor_path, verified_values
from abreast.commands.golden.storage.manifest import Manifest, Replacement, StoredTensor
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import Paths, resolve, texts
from abreast.common.errors import UsageError
from abreast.environments.git import Git
from abreast.results.sides import SideFacts
from abreast.worker.goldens import constants, leaves
from abreast.worker.protocol import Leaves

logger = logging.getLogger(__name__)

_MAX_LISTED_TENSORS = 3
_MAX_LISTED_CHANGES = 5


def diff(path: Paths, base: str | None) -> GoldenDiffRun:
    """Return a row for each golden that differs between `base` and the working tree."""
    root, home, git = locate(texts(path or [], "path"), prefer_git=True)
    if git is None:
        raise UsageError(f"{root} is not in a git repository.")
    settings = resolve(home, {"smoke": True})
    folder = open_folder(home, settings)
    revision = git.base(base, git.revision("HEAD").commit)
    if not folder.path.is_relative_to(root):
        raise UsageError(f"The goldens in {folder.path} are outside the repository, so git has no earlier ones.")
    label = f"{revision.name} ({revision.commit[:7]})"
    logger.info("Comparing the working tree's goldens with those of %s.", label)

    committed = _CommittedGoldens(git, revision.commit, folder.path.relative_to(root).as_posix())
    old = {golden.key: golden for golden in committed.manifests()}
    new = {golden.key: golden for golden in folder.manifests().values()}
    rows = []
    for key, golden in sorted((old | new).items(), key=lambda item: item[1].id):
        if key not in new:
            outcome = GoldenOutcome("removed")
        elif key not in old:
            outcome = GoldenOutcome("added", _list_tensors(golden))
        elif old[key] != golden:
            outcome = _describe_replacement(old[key], golden, committed.values, folder.read_tensor)
        else:
            continue
        rows.append(golden_row(golden.id, outcome))
    sides = [SideFacts(label=label, commit=revision.commit), SideFacts(label="working tree")]
    return Recorder(GoldenDiffRun, settings, None, None).save("complete", rows=rows, sides=sides)


class _CommittedGoldens:
    """The folder of goldens as one commit has it."""

    def __init__(self, git: Git, commit: str, folder: str) -> None:
        self._git = git
        self._commit = commit
        self._folder = folder

    def manifests(self) -> list[Manifest]:
        names = self._git.records("ls-tree", "-r", "--name-only", self._commit, "--", self._folder)
        files = [name for name in names if name.endswith(".json")]
        return list(map(manifest.decode, self._read(files), files, strict=True))

    def values(self, name: str) -> bytes:
        [content] = self._read([f"{self._folder}/{tensor_path(name)}"])
        return verified_values(content, name)

    def _read(self, files: Sequence[str]) -> list[bytes]:
        """Return the files' contents from one git process. A file that the commit lacks is empty."""
        request = "".join(f"{self._commit}:{file}\n" for file in files).encode()
        command = ["git", "cat-file", "--batch"]
        process = subprocess.run(command, input=request, cwd=self._git.folder, capture_output=True, check=True)
        reply = io.BytesIO(process.stdout)
        contents = []
        for _ in files:
            size = reply.readline().split()[-1]  # The header ends in the size, or in "missing".
            if size.isdigit():
                contents.append(reply.read(int(size)))
                reply.readline()
            else:
                contents.append(b"")
        return contents


def _list_tensors(golden: Manifest) -> str:
    tensors = [
        f"{path} {entry.dtype}{list(entry.shape)}"
        for path, entry in golden.results.items()
        if isinstance(entry, StoredTensor)
    ]
    text = ", ".join(tensors[:_MAX_LISTED_TENSORS])
    if len(tensors) > _MAX_LISTED_TENSORS:
        text += f" and {len(tensors) - _MAX_LISTED_TENSORS} more"
    return text


def _describe_replacement(
    old: Manifest, new: Manifest, read_old: TensorReader, read_new: TensorReader
) -> GoldenOutcome:
    """Work out the changes from the files, because the manifest's own history may have been edited."""
    replacements = _new_replacements(old, new)
    sentences = [f"Reason: {replacement.reason.rstrip('.')}." for replacement in replacements]
    try:
        old_results = entries.to_leaves(old.results, read_old)
        new_results = entries.to_leaves(new.results, read_new)
    except UsageError as damage:
        sentences.append(str(damage))
    else:
        if old.inputs != new.inputs:
            sentences.append(_describe_new_inputs(old, new))
        changes = _result_changes(old, new, old_results, new_results)
        sentences += [f"{change}." for change in changes[:_MAX_LISTED_CHANGES]]
        if len(changes) > _MAX_LISTED_CHANGES:
            sentences.append(f"{len(changes) - _MAX_LISTED_CHANGES} more changed.")
    return GoldenOutcome("replaced" if replacements else "unexplained", " ".join(sentences))


def _new_replacements(old: Manifest, new: Manifest) -> list[Replacement]:
    if new.history[: len(old.history)] == old.history:
        return new.history[len(old.history) :]
    return new.history  # The golden was deleted and recorded again, so all of its history is new.


def _describe_new_inputs(old: Manifest, new: Manifest) -> str:
    def no_values(_: str) -> bytes:
        return b""

    if mismatches := leaves.mismatches(
        entries.to_leaves(old.inputs, no_values), entries.to_leaves(new.inputs, no_values)
    ):
        return f"The arguments changed: {'; '.join(mismatches[:_MAX_LISTED_TENSORS])}."
    return "The inputs are new."


def _result_changes(old: Manifest, new: Manifest, old_results: Leaves, new_results: Leaves) -> list[str]:
    # Two format versions hold different things about the same results.
    changes = leaves.mismatches(old_results, new_results) if old.version == new.version else []
    has_same_inputs = old.inputs == new.inputs  # Otherwise the values are expected to differ.
    for path, after in new.results.items():
        before = old.results.get(path)
        if not (isinstance(before, StoredTensor) and isinstance(after, StoredTensor)):
            continue
        if has_same_inputs and _has_new_fingerprint(before, after):
            changes.append(f"{path}: its fingerprint changed, and its mean from {before.mean} to {after.mean}")
        elif has_same_inputs and (before.dtype, before.shape) == (after.dtype, after.shape):
            tolerance = before.tolerance
            changes += entries.value_differences({path: old_results[path]}, new_results, {path: tolerance})
        if _has_wider_tolerance(before, after):
            changes.append(
                f"{path}: its tolerance grew from rtol {before.rtol:g}, atol {before.atol:g} "
                f"to {after.rtol:g}, {after.atol:g}"
            )
    return changes


def _has_new_fingerprint(before: StoredTensor, after: StoredTensor) -> bool:
    return bool(before.digest or after.digest) and (before.file, before.digest) != (after.file, after.digest)


def _has_wider_tolerance(before: StoredTensor, after: StoredTensor) -> bool:
    if after.rtol > before.rtol:
        return True
    if after.file == before.file:
        return after.atol > before.atol
    return after.atol > constants.TOLERANCE_GROWTH_TO_REPORT * before.atol
