"""`abreast golden diff`: what a branch did to the goldens."""

import subprocess
from collections.abc import Sequence

from abreast.commands.golden.actions import GoldenOutcome, open_folder
from abreast.commands.golden.result import GoldenDiffRun
from abreast.commands.golden.storage import entries, manifest
from abreast.commands.golden.storage.folder import TENSORS, Folder, values_in
from abreast.commands.golden.storage.manifest import Manifest, Stored
from abreast.commands.golden.suite import row_of
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import Paths, resolve, texts
from abreast.common.errors import UsageError
from abreast.environments.git import Git
from abreast.results.outputs import Tolerance
from abreast.worker.goldens import leaves


def diff_goldens(path: Paths = None, *, base: str | None = None) -> GoldenDiffRun:
    """The working tree's goldens against those of `base`: by default, the merge base with the default branch."""
    root, home, git = locate(texts(path or [], "path"), prefer_git=True)
    if git is None:
        raise UsageError(f"{root} is not in a git repository.")
    settings = resolve(home, {"smoke": True})
    folder, fork = open_folder(home, settings), git.base(base, git.revision("HEAD").commit)
    if not folder.path.is_relative_to(root):
        raise UsageError(f"The goldens in {folder.path} are outside the repository, so git has no earlier ones.")
    place = folder.path.relative_to(root).as_posix()
    names = [
        name for name in git.records("ls-tree", "-r", "--name-only", fork.commit, "--", place) if name.endswith(".json")
    ]
    before = {own.id: own for own in map(manifest.decode, _contents(git, fork.commit, names), names, strict=True)}
    after = {own.id: own for own in folder.manifests().values()}

    def old_values(name: str) -> bytes:
        return values_in(_contents(git, fork.commit, [f"{place}/{TENSORS}/{name}.safetensors"])[0], name)

    verdicts = {golden: GoldenOutcome("removed") for golden in before.keys() - after.keys()}
    verdicts |= {golden: GoldenOutcome("added", _outline(after[golden])) for golden in after.keys() - before.keys()}
    for golden in before.keys() & after.keys():
        if before[golden] != after[golden]:
            verdicts[golden] = _change(before[golden], after[golden], old_values, folder)
    recorder = Recorder(GoldenDiffRun, settings, None, None)
    rows = [row_of(golden, verdicts[golden], case=golden) for golden in sorted(verdicts)]
    label = f"{fork.name} ({fork.commit[:7]})"
    return recorder.save(
        "complete", rows=rows, sides=[{"label": label, "commit": fork.commit}, {"label": "working tree"}]
    )


def _contents(git: Git, commit: str, names: Sequence[str]) -> list[bytes]:
    asked = "".join(f"{commit}:{name}\n" for name in names).encode()
    answer = subprocess.run(
        ["git", "cat-file", "--batch"], input=asked, cwd=git.folder, capture_output=True, check=True
    ).stdout
    found, start = [], 0
    for _ in names:
        end = answer.index(b"\n", start) + 1
        size = answer[start:end].split()[-1]
        found.append(answer[end : end + int(size)] if size.isdigit() else b"")
        start = end + int(size) + 1 if size.isdigit() else end
    return found


def _outline(made: Manifest) -> str:
    shown = [f"{path} {own.dtype}{list(own.shape)}" for path, own in made.results.items() if isinstance(own, Stored)]
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")


def _change(old: Manifest, new: Manifest, old_values: entries.Values, folder: Folder) -> GoldenOutcome:
    """Worked out from the files, since a manifest's own account may have been edited or left out."""
    added = new.history[len(old.history) :] if new.history[: len(old.history)] == old.history else new.history
    told = [f"Reason: {change.reason.rstrip('.')}." for change in added]
    is_explained = bool(told)
    try:
        was, now = entries.tensors(old.results, old_values), entries.tensors(new.results, folder.values)
    except UsageError as damage:
        return GoldenOutcome("replaced" if is_explained else "unexplained", " ".join([*told, str(damage)]))
    if old.inputs != new.inputs:
        shapes = leaves.mismatches(*(entries.tensors(own.inputs, lambda _: b"") for own in (old, new)))
        told.append(f"Its arguments changed: {'; '.join(shapes[:3])}." if shapes else "It has new inputs.")
    changes = leaves.mismatches(was, now)
    for path, entry in new.results.items():
        if isinstance(entry, Stored) and isinstance(earlier := old.results.get(path), Stored):
            if (
                old.inputs == new.inputs
                and (entry.digest or earlier.digest)
                and (entry.file, entry.digest) != (earlier.file, earlier.digest)
            ):
                changes.append(f"{path}: its fingerprint changed, and its mean from {earlier.mean} to {entry.mean}")
            elif old.inputs == new.inputs and (entry.dtype, entry.shape) == (earlier.dtype, earlier.shape):
                changes += entries.unlike({path: was[path]}, now, {path: Tolerance(earlier.rtol, earlier.atol)})
            if entry.rtol > earlier.rtol or (
                entry.atol > earlier.atol and (entry.file == earlier.file or entry.atol > 10 * earlier.atol)
            ):
                former = f"rtol {earlier.rtol:g}, atol {earlier.atol:g}"
                changes.append(f"{path}: its tolerance grew from {former} to {entry.rtol:g}, {entry.atol:g}")
    told += [f"{text}." for text in changes[:5]] + [f"{len(changes) - 5} more changed."] * (len(changes) > 5)
    return GoldenOutcome("replaced" if is_explained else "unexplained", " ".join(told))
