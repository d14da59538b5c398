"""Records and checks one golden at a time, wherever its work runs."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from abreast.commands.golden.storage import entries
from abreast.commands.golden.storage.folder import Folder, Refused
from abreast.commands.golden.storage.manifest import Manifest, Owner, Replacement, Stored
from abreast.commands.shared.settings import Settings
from abreast.common.errors import Skip, UsageError
from abreast.environments.project import read_pyproject
from abreast.results.outputs import Tolerance
from abreast.results.row import GoldenState
from abreast.worker.goldens import leaves
from abreast.worker.protocol import Replay, ReplayResult, Tensor

Player = Callable[[Replay], ReplayResult]
_TOLD = 3


class Subject(NamedTuple):
    id: str
    owner: Owner
    play: Player
    tolerance: Tolerance = Tolerance()
    play_elsewhere: Player | None = None  # in another process
    checks_gradients: bool = True


class GoldenOutcome(NamedTuple):
    state: GoldenState
    text: str = ""
    operators: dict[str, list[str]] | None = None


def open_folder(home: Path, settings: Settings) -> Folder:
    """setuptools would take a top-level goldens/ for a package, where it is left to find them by itself."""
    places = [home / "goldens", home / "tests" / "goldens"]
    usual = next(filter(Path.is_dir, places), places[_discovers_packages(home)])
    return Folder(Path(settings.goldens or usual), settings.golden_size, settings.goldens_size)


def _discovers_packages(home: Path) -> bool:
    pyproject = read_pyproject(home)
    own = pyproject.tool.get("setuptools", {})
    find = own["packages"].get("find", {}) if isinstance(own.get("packages"), dict) else None
    if (setup := home / "setup.py").is_file() and b"find_namespace_packages" in setup.read_bytes():
        return True
    if not pyproject.project or (pyproject.build_system and "setuptools" not in str(pyproject.build_system.requires)):
        return False
    if find is not None:
        return find.get("namespaces", True) and "include" not in find and "." in find.get("where", ["."])
    return not (own.keys() & {"packages", "py-modules", "package-dir"} or (home / "src").is_dir() or setup.is_file())


def _told(faults: list[str]) -> str:
    return "; ".join(faults[:_TOLD]) + (f"; and {len(faults) - _TOLD:,} more" if len(faults) > _TOLD else "")


def _request(folder: Folder, subject: Subject, stored: Manifest | None) -> Replay:
    if stored is None:
        return Replay(subject.id, {}, {})
    upstream = entries.tensors(stored.upstream, folder.values)
    return Replay(
        subject.id,
        entries.tensors(stored.inputs, folder.values),
        {k: v for k, v in upstream.items() if isinstance(v, Tensor)},
    )


def check(folder: Folder, subject: Subject, traces: bool = False) -> GoldenOutcome:
    """Raises `Skip` for work that can have no golden, and `UsageError` for a golden that is damaged."""
    stored = folder.read(subject.id)
    played = subject.play(_request(folder, subject, stored)._replace(traces=traces))
    if stored is None:
        _require_values(played)
        return GoldenOutcome("missing", "It has no golden.")
    if played.mismatches:
        return GoldenOutcome("differs", f"Its arguments are not the golden's: {_told(played.mismatches)}.")
    if stored.given != (given := _given(subject)):
        was, now = (", ".join(f"{k} {v:g}" for k, v in own.items()) or "the usual" for own in (stored.given, given))
        return GoldenOutcome("differs", f"Its tolerance is {now}, and the golden's is {was}.")
    if faults := entries.faults(stored.results, folder.values, played.results):
        return GoldenOutcome("differs", f"{_told(faults)}. {played.trouble or ''}".strip(), played.operators)
    return GoldenOutcome("matches", "", played.operators)


def _require_values(played: ReplayResult) -> None:
    """Comparing nothing is not a match."""
    if all(
        isinstance(leaf, str) and (leaf == "None" or leaf.startswith(leaves.OPAQUE)) for leaf in played.results.values()
    ):
        raise Skip("It returns nothing that can be compared.")


def record(folder: Folder, subject: Subject, reason: str | None, new_inputs: bool, how: str) -> GoldenOutcome:
    """`how` is the option that gives a reason."""
    stored = folder.read(subject.id)
    request, change = Replay(subject.id, {}, {}), "It has new inputs."
    if stored and (not new_inputs or entries.entries(subject.play(request).inputs, {}, {}) == stored.inputs):
        try:
            if (verdict := check(folder, subject)).state == "matches":
                return GoldenOutcome("unchanged")
            request, change = _request(folder, subject, stored), verdict.text
        except UsageError as damage:
            change = str(damage)
    if stored and not (reason or "").strip():
        return GoldenOutcome("differs", f"{change} To replace the golden, say why with {how}.")
    played = subject.play(request._replace(studies=True, checks_gradients=subject.checks_gradients))
    _require_values(played)
    try:
        made, files = _manifest(subject, played, [*stored.history, Replacement(reason or "", change)] if stored else [])
        folder.write(made, files)
    except Refused as refusal:
        return GoldenOutcome("refused", str(refusal))
    return GoldenOutcome("replaced", change) if stored else GoldenOutcome("recorded")


def _given(subject: Subject) -> dict[str, float]:
    return {name: own for name in ("rtol", "atol") if (own := getattr(subject.tolerance, name)) is not None}


def _manifest(subject: Subject, played: ReplayResult, history: list[Replacement]) -> tuple[Manifest, dict[str, bytes]]:
    if played.trouble:
        raise Refused(f"{played.trouble.rstrip('.')}. To leave gradients out, give Work grad=False.")
    results = played.results
    for path, leaf in results.items():
        if isinstance(leaf, str) and leaf.startswith(leaves.OPAQUE):
            raise Refused(f"{path} is {leaf}, which cannot be compared. Return its values instead.")
    tolerances = entries.calibrate(played.inputs, results, played.wide, subject.tolerance)
    repeats = list(played.repeats)
    if subject.play_elsewhere:
        if (elsewhere := subject.play_elsewhere(Replay(subject.id, played.inputs, played.upstream))).mismatches:
            raise Refused(f"Its arguments differ from process to process: {_told(elsewhere.mismatches)}.")
        repeats.append(elsewhere.results)
    results, *repeats = entries.settle_step([results, *repeats], tolerances)
    for repeat in repeats:
        if faults := leaves.mismatches(results, repeat) or entries.unlike(results, repeat, tolerances):
            raise Refused(
                f"It is nondeterministic: on the same inputs, {faults[0]}. Pass random values in as arguments."
            )
    if played.reference is not None and (faults := _against_reference(played, tolerances, subject.tolerance)):
        raise Refused(f"It contradicts its reference: {_told(faults)}.")
    if played.contradiction:
        raise Refused(f"{played.contradiction} If that is meant, turn finite differences off.")
    files: dict[str, bytes] = {}
    small = {path: tensor for path, tensor in played.upstream.items() if len(tensor.data) <= entries.WHOLE}
    upstream = entries.entries(dict(small), {}, files)
    made = Manifest(
        id=subject.id,
        owner=subject.owner,
        inputs=entries.entries(played.inputs, {}, files),
        upstream={path: entry for path, entry in upstream.items() if isinstance(entry, Stored)},
        results=entries.entries(results, tolerances, files),
        given=_given(subject),
        operators=played.operators or {},
        history=history,
    )
    return made, files


def _against_reference(played: ReplayResult, tolerances: dict[str, Tolerance], given: Tolerance) -> list[str]:
    """It may be of another dtype, and need not have gradients or the same side effects."""
    assert played.reference is not None
    wanted, got = (
        {path for path in side if re.match(r"output\b", path)} for side in (played.reference, played.results)
    )
    if wanted != got:
        return [f"{min(wanted ^ got)} is in only one of them"]
    lenient, of_reference = {}, {}
    if played.wide_reference:  # then a sloppy result need not be judged by its own errors
        tolerances = entries.calibrate(played.inputs, played.results, played.wide, given, is_trusted=False)
        of_reference = entries.calibrate(played.inputs, played.reference, played.wide_reference, given)
    for path, own in tolerances.items():
        theirs = played.reference.get(path)
        floor = entries.FLOORS.get(theirs.dtype, 0.0) if isinstance(theirs, Tensor) and given.rtol is None else 0.0
        more = max(1.0, floor / own.rtol) if own.rtol else 1.0
        atol = max((own.atol or 0) * more, of_reference.get(path, Tolerance()).atol or 0)
        lenient[path] = Tolerance((own.rtol or 0) * more, atol, False)
    return entries.unlike(played.reference, played.results, lenient)
