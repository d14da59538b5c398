"""Functions marked with `@abreast.benchmark`, in `bench_*.py` files."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from abreast.common.errors import UsageError
from abreast.worker import waiting
from abreast.worker.api import Benchmark
from abreast.worker.case_runner import Job, as_work
from abreast.worker.protocol import CaseInfo, LoadSuite, SuiteFile
from abreast.worker.signatures import signature_of
from abreast.worker.space import Config, Space
from abreast.worker.suites.case import Case, Hold, case_name, combinations, import_file, label, module_name


def cases(file: SuiteFile, load: LoadSuite) -> Iterator[Case]:
    module = _import(file.path)
    for name, function in list(vars(module).items()):
        spec = getattr(function, "__dict__", {}).get("__abreast__")
        if isinstance(spec, Benchmark) and not _borrowed(function, module):
            yield from _expand(file, name, function, spec, load)


def _import(path: str) -> Any:
    name, folder = module_name(path)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if name in sys.modules and sys.modules[name].__file__ == path:
        return sys.modules[name]
    while name in sys.modules:  # a file of the same name in another folder
        name += "_"
    return import_file(name, path)


def _borrowed(function: Callable[..., Any], module: Any) -> bool:
    """Whether it was imported from another benchmark file, which lists it already."""
    home = sys.modules.get(function.__module__, module)
    return home is not module and os.path.basename(home.__file__ or "").startswith("bench_")


def _expand(
    file: SuiteFile, name: str, function: Callable[..., Any], spec: Benchmark, load: LoadSuite
) -> Iterator[Case]:
    parameters = signature_of(function).parameters
    defaults = {key: value.default for key, value in parameters.items() if value.default is not value.empty}
    fixed, knobs = load.fixed, {key: knob for key, knob in spec.knobs.items() if key not in load.fixed}
    axes = spec.params | spec.variants
    settable = {*axes, *spec.knobs, *(key for key, value in parameters.items() if value.kind is not value.VAR_KEYWORD)}
    for key in fixed.keys() & settable:
        offered = axes.get(key) or spec.knobs.get(key)
        listed = [v for v in offered if label(v) == label(fixed[key])] if isinstance(offered, (list, tuple)) else []
        # What is set joins the case's name, so that two settings never share an id.
        axes[key] = listed[:1] or [fixed[key]]
    axes = {key: axes[key] for key in [*spec.params, *spec.variants, *sorted(axes)]}

    for chosen in combinations(name, axes):
        values = {key: choice.value for key, choice in chosen.items()}
        space = Space(knobs, spec.constraint, defaults | values)
        if not (space.allows_defaults() or (load.tunes and space.sample(1, 0))):
            continue
        full_name = case_name(name, chosen)
        info = CaseInfo(
            id=f"{file.label}::{full_name}",
            name=full_name,
            file=file.label,
            params={key: choice.plain for key, choice in chosen.items()},
            problem=case_name(name, {key: chosen[key] for key in chosen if key not in spec.variants}),
            variant=",".join(chosen[key].label for key in spec.variants) if spec.variants else None,
            threshold=spec.threshold,
            timeout=spec.timeout,
            rtol=spec.rtol,
            atol=spec.atol,
            settable=tuple(settable),
            group=spec.group,
            weight=spec.weight,
            has_golden=spec.golden,
            has_knobs=bool(knobs),
        )
        yield Case(
            info, partial(_run, function, values | space.defaults()), space, partial(_tuned, function, values, space)
        )


def _tuned(function: Callable[..., Any], values: dict[str, Any], space: Space, config: Config, hold: Hold) -> None:
    _run(function, values | (space.defaults() if config == space.default() else space.values(config)), hold)


def _run(function: Callable[..., Any], values: dict[str, Any], hold: Hold) -> None:
    made = function(**values)
    if inspect.iscoroutine(made):
        made = waiting.finish(made)
    if inspect.isgenerator(made):
        advance: Callable[[], Any] = made.__next__
    elif inspect.isasyncgen(made):
        advance = lambda: waiting.finish(made.__anext__())  # noqa: E731
    else:
        hold(Job(as_work(made)))
        return
    try:
        work = advance()
    except (StopIteration, StopAsyncIteration):
        raise UsageError("The benchmark ended without yielding its work.") from None
    try:
        hold(Job(as_work(work)))
    finally:
        with contextlib.suppress(StopIteration, StopAsyncIteration):
            advance()
            raise UsageError("The benchmark yields more than once. Use params for several cases.")
