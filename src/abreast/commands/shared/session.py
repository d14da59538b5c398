"""The steps that `run` and `ab` share: find the suite, prepare the sides, list their cases and measure them."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from abreast.commands.shared.location import locate
from abreast.commands.shared.measuring import measure_comparisons
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.run import Run
from abreast.commands.shared.settings import DEFAULT_TIMEOUT, resolve, texts
from abreast.common.errors import AbreastError, OutOfTime, UsageError, suggest
from abreast.common.names import without_params
from abreast.common.progress import ProgressCallback
from abreast.engine import pinning
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.process_pool import ProcessPool
from abreast.environments.builder import BuildOptions, SideRequest, SourceTree
from abreast.environments.cache import Cache
from abreast.environments.prepare import SidePreparer
from abreast.environments.project import Project
from abreast.environments.side import Side
from abreast.environments.suite import Suite, find_suite
from abreast.environments.supervisor import Supervisor
from abreast.results.score import check_weights
from abreast.worker.protocol import CaseInfo, CaseListing, GpuTiming, LoadSuite

logger = logging.getLogger(__name__)


class SuiteSession[R: Run = Run]:
    """Holds the project, the settings and the recorder of one command that runs a suite."""

    def __init__(
        self,
        run_type: type[R],
        given: Mapping[str, Any],
        observer: ProgressCallback | None,
        defaults: Mapping[str, Any] | None = None,
        *,
        tunes: bool = False,
    ) -> None:
        self._tunes = tunes
        self.location = locate(texts(given.get("path") or [], "path"), prefer_git=run_type.has_base_and_head)
        self.settings = resolve(self.location.project_dir, given, defaults)
        self.gpu_timing = GpuTiming(self.settings.timer, self.settings.l2)
        if given.get("command") and not given.get("path"):
            self.settings = self.settings._replace(path=())
        self.recorder: Final = Recorder(run_type, self.settings, self.location.project_dir, observer)
        self.supervisor = Supervisor(self.settings.max_time)

    @contextlib.contextmanager
    def open(self) -> Iterator[SidePreparer]:
        """Yield the object that builds sides. Leaving the block stops the workers and removes temporary files."""
        build_options = self._build_options()
        try:
            with self.supervisor:
                cache = Cache(Path(self.settings.cache_dir), self.settings.cache_size, self.supervisor.cleanup)
                yield SidePreparer(build_options, cache, self.supervisor, self.recorder.announce)
        except OutOfTime:
            raise AbreastError("--max-time ran out before anything was measured. Allow more time.") from None

    @contextlib.contextmanager
    def working_tree(self, python: str | os.PathLike[str] | None) -> Iterator[tuple[ProcessPool, CaseListing]]:
        """Yield a pool of workers for the working tree, and the selected cases."""
        root = self.location.root
        suite = self.suite_in(root)
        interpreter = self.location.interpreter(python)
        with self.open() as preparer:
            sides = self.sides(preparer, [SideRequest("the working tree", SourceTree(root), interpreter)], suite, root)
            pool = self.pool(sides, suite)
            yield pool, self.discover(pool, sides)[0]

    def suite_in(self, tree: Path) -> Suite:
        """Return the suite in `tree`, which is the checkout or a copy of it at another revision."""
        root, home, _ = self.location
        paths = [
            tree / path.relative_to(root) if path.is_relative_to(root) else path
            for path in map(Path, self.settings.path)
        ]
        return find_suite(tree, tree / home.relative_to(root), paths, self.settings.command)

    def sides(self, preparer: SidePreparer, requests: Sequence[SideRequest], suite: Suite, tree: Path) -> list[Side]:
        return preparer.sides(requests, suite, tree, self.settings.requirements)

    def _build_options(self) -> BuildOptions:
        settings = self.settings
        root, home, git = self.location
        project = Path(settings.project) if settings.project else None
        if project and not (project.is_dir() and project.is_relative_to(root)):
            raise UsageError(f"The project {project} is not a folder inside {root}.")
        if not isinstance(settings.build, str):  # A build command may create these folders.
            for path in settings.pythonpath:
                if not (home / path).is_dir():
                    raise UsageError(f"The setting pythonpath names {path!r}, which is not a folder in {home}.")
        for extra in settings.extras:
            if (known := Project.read(project or home).extras) and extra not in known:
                raise UsageError(f"The project has no extra {extra!r}. {suggest(extra, known)}")
        return BuildOptions(
            root,
            git,
            home.relative_to(root),
            project.relative_to(root) if project else None,
            settings.build or False,
            settings.pythonpath,
            settings.extras,
            pinning.variables(settings.cpus, settings.threads),
        )

    def pool(self, sides: Sequence[Side], suite: Suite) -> ProcessPool:
        settings = self.settings
        load = LoadSuite(tuple(suite.files), self._fixed_params(), tuple(settings.pytest_args), "", "", self._tunes)
        return ProcessPool(sides, load, self.supervisor, settings.timeout or DEFAULT_TIMEOUT, settings.one_at_a_time)

    def _fixed_params(self) -> dict[str, Any]:
        """Return the knobs and parameters that `--set` and `--device` fix."""
        fixed = dict(self.settings.set)
        if self.settings.device:
            fixed["device"] = self.settings.device
        return fixed

    def discover(self, pool: ProcessPool, sides: Sequence[Side], older: Iterable[int] = ()) -> list[CaseListing]:
        """Return each side's selected cases. Raise a UsageError if the last side's benchmarks are not usable."""
        self.recorder.run.sides.extend(side.facts for side in sides)
        self.recorder.announce("Importing the benchmarks")
        listings = pool.discover(older)
        cases, failures = listings[-1]
        self.all_cases = cases  # selected or not
        for file, failure in failures.items():
            if failure.code == "usage":
                raise UsageError(f"{file}: {failure.reason}")
        if not failures:
            self._check_names([case for listing in listings for case in listing.cases] if cases else [])
        selected = [self._selected(listing, listings) for listing in listings]
        logger.info("Selected %d of the suite's %d cases.", len(selected[-1].cases), len(cases))
        return selected

    def is_selected(self, case_id: str) -> bool:
        return not self.settings.select or any(text in case_id for text in self.settings.select)

    def _selected(self, listing: CaseListing, listings: list[CaseListing]) -> CaseListing:
        cases = [case for case in listing.cases if self.is_selected(case.id)]
        # A broken file may hold what was asked for, unless that has been found in another.
        selected_files = {case.file for other in listings for case in other.cases if self.is_selected(case.id)}
        failures = {
            file: failure
            for file, failure in listing.failures.items()
            if not selected_files or file in selected_files or self.is_selected(file)
        }
        return CaseListing(cases, failures)

    def _check_names(self, cases: list[CaseInfo]) -> None:
        if not cases:
            raise UsageError("The benchmark files hold no cases. Mark a function with @abreast.benchmark.")
        for text in self.settings.select:
            if not any(text in case.id for case in cases):
                names = {without_params(case.name) for case in cases}
                raise UsageError(f"-k {text!r} selects no case. {suggest(text, names)}")
        check_weights(self.settings.weights, [case.id for case in cases])
        settable = {name for case in cases for name in case.settable}
        for name in self._fixed_params():
            if name not in settable:
                raise UsageError(f"No benchmark has a parameter {name!r} to set. {suggest(name, settable)}")

    def comparison(self, name: str, variants: list[Variant], *, runs_same_benchmark: bool = False) -> Comparison:
        """Return the comparison of these variants. A benchmark's own threshold and timeout override the run's."""
        case = variants[-1].case
        threshold = case.threshold or self.settings.threshold
        timeout = case.timeout or self.settings.timeout or DEFAULT_TIMEOUT
        return Comparison(name, variants, threshold, timeout, runs_same_benchmark, gpu_timing=self.gpu_timing)

    def measure(self, comparisons: list[Comparison], pool: ProcessPool, accepted: Mapping[str, str] | None = None) -> R:
        for comparison in comparisons:
            comparison.one_at_a_time = pool.one_at_a_time and len(comparison.running) > 1
        return measure_comparisons(self.recorder, comparisons, pool, self.supervisor.scratch, accepted)


def placeholder_case(label: str) -> CaseInfo:
    """Return a placeholder for the unknown cases of a file that could not be imported."""
    return CaseInfo(label, label, label, {}, label)
