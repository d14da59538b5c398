"""The steps that `run` and `ab` share: find the suite, prepare the sides, list their cases and measure them."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from abreast.engine import pinning
from abreast.engine.contest import Contest, Lane
from abreast.engine.crew import OutOfTime
from abreast.engine.processes import ProcessCrew
from abreast.engine.sides.cache import Cache
from abreast.engine.sides.draft import Code, Plan, Request
from abreast.engine.sides.prepare import Preparer
from abreast.engine.sides.project import Project
from abreast.engine.sides.side import Side
from abreast.engine.suite import Suite, find_suite
from abreast.engine.supervisor import Supervisor
from abreast.results.run import Run
from abreast.results.score import check_weights
from abreast.worker.errors import AbreastError, UsageError, suggest
from abreast.worker.protocol import CaseInfo, Listing, Load, Meter
from abreast.workflows.journal import DEFAULT_TIMEOUT, Observer
from abreast.workflows.place import locate
from abreast.workflows.recorder import Recorder
from abreast.workflows.settings import resolve, texts


class Session:
    def __init__(
        self, kind: str, given: Mapping[str, Any], observer: Observer | None, defaults: Mapping[str, Any] | None = None
    ) -> None:
        self.place = locate(texts(given.get("path") or [], "path"), prefer_git=kind in ("ab", "bisect"))
        self.settings = resolve(self.place.home, given, defaults)
        self.meter = Meter(self.settings.timer, self.settings.l2)
        if given.get("command") and not given.get("path"):
            self.settings = self.settings._replace(path=())
        self.recorder = Recorder(kind, self.settings, self.place.home, observer)
        self.supervisor = Supervisor(self.settings.max_time)

    @contextlib.contextmanager
    def open(self) -> Iterator[Preparer]:
        plan = self._plan()
        try:
            with self.supervisor:
                cache = Cache(Path(self.settings.cache_dir), self.settings.cache_size, self.supervisor.cleanup)
                yield Preparer(plan, cache, self.supervisor, self.recorder.announce)
        except OutOfTime:
            raise AbreastError("--max-time ran out before anything was measured. Allow more time.") from None

    @contextlib.contextmanager
    def working_tree(self, python: str | os.PathLike[str] | None) -> Iterator[tuple[ProcessCrew, Listing]]:
        """A crew for the code as it stands, and the selected cases."""
        root = self.place.root
        suite, interpreter = self.suite_in(root), self.place.interpreter(python)
        with self.open() as preparer:
            sides = self.sides(preparer, [Request("the working tree", Code(root), interpreter)], suite, root)
            crew = self.crew(sides, suite)
            yield crew, self.discover(crew, sides)[0]

    def suite_in(self, tree: Path) -> Suite:
        """The suite as a copy of the checkout has it."""
        root, home, _ = self.place
        paths = [tree / p.relative_to(root) if p.is_relative_to(root) else p for p in map(Path, self.settings.path)]
        return find_suite(tree, tree / home.relative_to(root), paths, self.settings.command)

    def sides(self, preparer: Preparer, requests: Sequence[Request], suite: Suite, tree: Path) -> list[Side]:
        return preparer.sides(requests, suite, tree, self.settings.requirements)

    def _plan(self) -> Plan:
        settings, (root, home, git) = self.settings, self.place
        project = Path(settings.project) if settings.project else None
        if project and not (project.is_dir() and project.is_relative_to(root)):
            raise UsageError(f"The project {project} is not a folder inside {root}.")
        for path in settings.pythonpath if not isinstance(settings.build, str) else ():
            if not (home / path).is_dir():
                raise UsageError(f"The setting pythonpath names {path!r}, which is not a folder in {home}.")
        for extra in settings.extras:
            if (known := Project.read(project or home).extras) and extra not in known:
                raise UsageError(f"The project has no extra {extra!r}. {suggest(extra, known)}")
        inside = project and project.relative_to(root)
        return Plan(
            root,
            git,
            home.relative_to(root),
            inside,
            settings.build or False,
            settings.pythonpath,
            settings.extras,
            pinning.variables(settings.cpus, settings.threads),
        )

    def crew(self, sides: Sequence[Side], suite: Suite) -> ProcessCrew:
        settings = self.settings
        fixed = dict(settings.set) | ({"device": settings.device} if settings.device else {})
        load = Load(
            tuple(suite.files), fixed, tuple(settings.pytest_args), "", "", self.recorder.heading.kind == "tune"
        )
        return ProcessCrew(sides, load, self.supervisor, settings.timeout or DEFAULT_TIMEOUT, settings.one_at_a_time)

    def discover(self, crew: ProcessCrew, sides: Sequence[Side], older: Iterable[int] = ()) -> list[Listing]:
        """Each side's selected cases. The last side's benchmarks must be usable."""
        self.recorder.heading.sides.extend(side.facts for side in sides)
        self.recorder.announce("Importing the benchmarks")
        listings = crew.discover(older)
        cases, failures = listings[-1]
        self.listed = cases  # selected or not
        for file, failure in failures.items():
            if failure.cause == "usage":
                raise UsageError(f"{file}: {failure.reason}")
        if not failures:
            self._check_names([case for listing in listings for case in listing.cases] if cases else [])
        return [self._selected(listing, listings) for listing in listings]

    def is_selected(self, case_id: str) -> bool:
        return not self.settings.select or any(text in case_id for text in self.settings.select)

    def _selected(self, listing: Listing, listings: list[Listing]) -> Listing:
        cases = [case for case in listing.cases if self.is_selected(case.id)]
        # A broken file may hold what was asked for, unless that has been found in another.
        found = {case.file for other in listings for case in other.cases if self.is_selected(case.id)}
        failures = {f: why for f, why in listing.failures.items() if not found or f in found or self.is_selected(f)}
        return Listing(cases, failures)

    def _check_names(self, cases: list[CaseInfo]) -> None:
        if not cases:
            raise UsageError("The benchmark files hold no cases. Mark a function with @abreast.benchmark.")
        for text in self.settings.select:
            if not any(text in case.id for case in cases):
                names = {case.name.partition("[")[0] for case in cases}
                raise UsageError(f"-k {text!r} selects no case. {suggest(text, names)}")
        check_weights(self.settings.weights, [case.id for case in cases])
        settable = {name for case in cases for name in case.settable}
        for name in [*self.settings.set, *(["device"] if self.settings.device else [])]:
            if name not in settable:
                raise UsageError(f"No benchmark has a parameter {name!r} to set. {suggest(name, settable)}")

    def contest(self, name: str, lanes: list[Lane], revisions: bool) -> Contest:
        """A benchmark's own threshold and timeout outrank the run's."""
        case, settings = lanes[-1].case, self.settings
        threshold = case.threshold or settings.threshold
        return Contest(
            name, lanes, threshold, case.timeout or settings.timeout or DEFAULT_TIMEOUT, revisions, meter=self.meter
        )

    def measure(self, contests: list[Contest], crew: ProcessCrew) -> Run:
        for contest in contests:
            contest.one_at_a_time = crew.one_at_a_time and len(contest.running) > 1
        return self.recorder.measure(contests, crew, self.supervisor.scratch)


def whole_file(label: str) -> CaseInfo:
    """Stands for the unknown cases of a file that could not be imported."""
    return CaseInfo(label, label, label, {}, label)
