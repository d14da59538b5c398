"""What a pull request did to the test itself: the cases that it removed and the limits that it loosened."""

from collections.abc import Sequence
from pathlib import Path

from abreast.engine.sides.prepare import Preparer, Request
from abreast.engine.suite import Suite
from abreast.results.run import Loosened
from abreast.worker.errors import UsageError
from abreast.worker.protocol import CaseInfo, Listing
from abreast.workflows.session import Session
from abreast.workflows.settings import resolve


def base_cases(
    session: Session, preparer: Preparer, requests: Sequence[Request], suite: Suite, tree: Path
) -> list[CaseInfo] | None:
    """The cases of the base's own benchmark code, or None where that code is the head's too."""
    base, head = (request.code for request in requests)
    assert base.source and head.source
    try:
        own = session.suite_in(base.tree)
    except UsageError:  # the head brings the first benchmarks
        return None
    places = [*_places(own, base.tree), *_places(suite, tree)]
    changed = {path for path, _ in base.source.files.items() ^ head.source.files.items()}
    if not any(path.startswith(tuple(places)) for path in changed):
        return None
    session.recorder.announce("Listing the base's benchmarks")
    crew = session.crew(session.sides(preparer, requests, own, base.tree)[:1], own)
    [listing] = crew.discover()
    crew.stop()
    return [case for case in listing.cases if session.is_selected(case.id)]


def _places(suite: Suite, tree: Path) -> list[str]:
    return [path.relative_to(tree).as_posix() for path in [*suite.folders, *suite.loose] if path.is_relative_to(tree)]


def record(
    session: Session, requests: Sequence[Request], before: list[CaseInfo] | None, listings: list[Listing], tree: Path
) -> None:
    """Put them into the run's heading."""
    heading, home = session.recorder.heading, session.place.home.relative_to(session.place.root)
    try:
        old_default, new_default = (resolve(folder / home, {}).threshold for folder in (requests[0].code.tree, tree))
    except UsageError:  # the head may be mending a typo
        old_default = new_default = session.settings.threshold
    if new_default > old_default:
        heading.loosened.append(
            Loosened(case="[tool.abreast]", setting="threshold", base=old_default, head=new_default)
        )

    now = {case.id: case for case in listings[1].cases}
    for old in {case.id: case for case in [*listings[0].cases, *(before or [])]}.values():
        new = now.get(old.id)
        if new is None:
            if old.file not in listings[1].failures:
                heading.removed.append(old.id)
            continue
        was, becomes = old.threshold or old_default, new.threshold or new_default
        if becomes > was and (old.threshold or new.threshold):
            heading.loosened.append(Loosened(case=old.id, setting="threshold", base=was, head=becomes))
        for name in ("rtol", "atol"):
            given, tolerance = getattr(old, name), getattr(new, name)
            if tolerance and tolerance > (given or 0):
                heading.loosened.append(Loosened(case=old.id, setting=name, base=given, head=tolerance))
