"""Functions marked with `@abreast.benchmark`, in `bench_*.py` files."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from abreast.common.errors import UsageError
from abreast.common.names import CaseId
from abreast.worker import waiting
from abreast.worker.api import BenchmarkOptions, Work
from abreast.worker.case_runner import Job
from abreast.worker.importing import import_file, module_name
from abreast.worker.labels import label
from abreast.worker.protocol import CaseInfo, LoadSuite, SuiteFile
from abreast.worker.signatures import signature_of
from abreast.worker.space import Config, Space
from abreast.worker.suites.case import Case, MeasureJob, case_name, combinations


def cases(file: SuiteFile, request: LoadSuite) -> Iterator[Case]:
    module = _import(file.path)
    for name, function in list(vars(module).items()):
        options = getattr(function, "__dict__", {}).get("__abreast__")
        if isinstance(options, BenchmarkOptions) and not _is_from_other_benchmark_file(function, module):
            yield from _cases_of(file, name, function, options, request)


def _import(path: str) -> Any:
    name, folder = module_name(path)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    if name in sys.modules and sys.modules[name].__file__ == path:
        return sys.modules[name]
    while name in sys.modules:  # Another folder has a file of the same name.
        name += "_"
    return import_file(name, path)


def _is_from_other_benchmark_file(function: Callable[..., Any], module: Any) -> bool:
    """Return whether the function was imported from another benchmark file, which lists it already."""
    defining_module = sys.modules.get(function.__module__, module)
    return defining_module is not module and os.path.basename(defining_module.__file__ or "").startswith("bench_")


def _cases_of(
    file: SuiteFile, name: str, function: Callable[..., Any], options: BenchmarkOptions, request: LoadSuite
) -> Iterator[Case]:
    """Yield a case for each combination of a benchmark's params and variants that its constraint allows."""
    parameters = signature_of(function).parameters.values()
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    }
    settable = {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
    settable.update(options.params, options.variants, options.knobs)
    free_knobs = {key: knob for key, knob in options.knobs.items() if key not in request.fixed_values}

    for combination in combinations(name, _axes(options, request.fixed_values, settable)):
        arguments = {key: choice.value for key, choice in combination.items()}
        space = Space(free_knobs, options.constraint, defaults | arguments)
        if not (space.allows_defaults() or (request.is_tuning and space.sample(1, 0))):
            continue
        full_name = case_name(name, combination)
        without_variants = {key: choice for key, choice in combination.items() if key not in options.variants}
        info = CaseInfo(
            id=str(CaseId(file.label, full_name)),
            name=full_name,
            file=file.label,
            params={key: choice.for_json for key, choice in combination.items()},
            problem=case_name(name, without_variants),
            variant=",".join(combination[key].label for key in options.variants) if options.variants else None,
            threshold=options.threshold,
            timeout=options.timeout,
            rtol=options.rtol,
            atol=options.atol,
            settable=tuple(settable),
            group=options.group,
            weight=options.weight,
            has_golden=options.golden,
            has_knobs=bool(free_knobs),
        )
        run = partial(_run, function, arguments | space.defaults())
        yield Case(info, run, space, partial(_run_with_knobs, function, arguments, space))


def _axes(options: BenchmarkOptions, fixed: Mapping[str, Any], settable: Collection[str]) -> dict[str, list[Any]]:
    """Return the values of each name that is part of a case's id: params, variants, and whatever `--set` fixes.

    A fixed value joins the id, so that runs with different settings never share one.
    """
    axes = options.params | options.variants
    for key in sorted(fixed.keys() & settable):
        axes[key] = [_declared_value(fixed[key], axes.get(key) or options.knobs.get(key))]
    return axes


def _declared_value(given: Any, declared: object) -> Any:
    """Return the benchmark's own value with the same label, so that `--set dtype=float32` can select a class."""
    if isinstance(declared, (list, tuple)):
        for value in declared:
            if label(value) == label(given):
                return value
    return given


def _run_with_knobs(
    function: Callable[..., Any], arguments: dict[str, Any], space: Space, config: Config, measure: MeasureJob
) -> None:
    knobs = space.defaults() if config == space.default() else space.values(config)
    _run(function, arguments | knobs, measure)


def _run(function: Callable[..., Any], arguments: dict[str, Any], measure: MeasureJob) -> None:
    returned = function(**arguments)
    if inspect.iscoroutine(returned):
        returned = waiting.run_awaitable(returned)
    if inspect.isgenerator(returned):
        _run_generator(returned.__next__, measure)
    elif inspect.isasyncgen(returned):
        _run_generator(lambda: waiting.run_awaitable(anext(returned)), measure)
    else:
        measure(Job(_as_work(returned)))


def _run_generator(advance: Callable[[], Any], measure: MeasureJob) -> None:
    """Run a benchmark that yields its work, and cleans up after the `yield`."""
    try:
        yielded = advance()
    except (StopIteration, StopAsyncIteration):
        raise UsageError("The benchmark ended without yielding its work.") from None
    try:
        measure(Job(_as_work(yielded)))
    finally:
        with contextlib.suppress(StopIteration, StopAsyncIteration):
            advance()
            raise UsageError("The benchmark yields more than once. Use params for several cases.")


def _as_work(returned: object) -> Work:
    if isinstance(returned, Work):
        return returned
    if not callable(returned):
        raise UsageError(
            f"The benchmark returned {type(returned).__name__}, but must return the work to time. "
            "Write `return lambda: f(x)` or `return abreast.Work(f, args=(x,))`."
        )
    return Work(returned)
