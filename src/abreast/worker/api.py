"""What a benchmark file uses: `benchmark`, `Work` and `Timed`."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, overload

from abreast.common import units
from abreast.common.errors import UsageError, suggest
from abreast.worker.signatures import signature_of

F = TypeVar("F", bound=Callable[..., Any])
MAX_CASES = 100_000
"""The most cases that one benchmark may have. Larger grids are refused before they fill the memory."""
COUNT_FIELDS = ("items", "flops", "bytes")
"""The fields of `Work` that count what one call does."""
Axes = Mapping[str, Iterable[Any]]


@dataclass(frozen=True)
class Work:
    """The call to time, `fn(*args, **kwargs)`, and what is known about it.

    `flops`, `bytes` and `items` count one call's work and give its rates. `reference` computes the right
    answer from the same arguments. Gradients are compared where an argument requires one; `grad` overrides that.
    """

    fn: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    flops: float | None = None
    bytes: float | None = None
    items: float | None = None
    reference: Callable[..., Any] | None = None
    grad: bool | None = None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise UsageError(
                f"Work needs a function, not a {type(self.fn).__name__}. Write Work(f, args=(x,)), not Work(f(x))."
            )
        if not isinstance(self.args, (tuple, list)):
            raise UsageError(f"args must be a tuple, not a {type(self.args).__name__}. Write args=(x,).")
        for name in COUNT_FIELDS:
            count = getattr(self, name)
            if count is not None and not 0 <= float(count) < math.inf:
                raise UsageError(f"{name} cannot be {count!r}. Give the count for one call.")


class Timed(NamedTuple):
    """Work that times itself returns this, as in `return abreast.Timed(seconds, output)`."""

    seconds: float
    output: Any = None


class BenchmarkOptions(NamedTuple):
    """The options of a decorated function, which carries them as `__abreast__`."""

    params: dict[str, list[Any]]
    variants: dict[str, list[Any]]
    knobs: dict[str, Any]
    constraint: Callable[..., object] | None
    threshold: float | None
    timeout: float | None
    rtol: float | None
    atol: float | None
    group: str | None
    weight: float | None
    golden: bool


@overload
def benchmark(function: F, /) -> F: ...


@overload
def benchmark(
    *,
    params: Axes | None = None,
    variants: Axes | None = None,
    knobs: Mapping[str, Any] | None = None,
    constraint: Callable[..., object] | None = None,
    threshold: float | str | None = None,
    timeout: float | str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    group: str | None = None,
    weight: float | None = None,
    golden: bool = True,
) -> Callable[[F], F]: ...


def benchmark(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Mark a function that sets up and returns the work to time: a callable or a `Work`.

    `params` say which problem, and make one case for each combination. `variants` say which way, and are
    compared side by side with the first as the baseline. `knobs` are for `abreast tune` to search.
    `group` and `weight` place each of its cases in the suite score. `golden=False` keeps them out of the goldens.

        @abreast.benchmark(params={"n": [1_000, 100_000]})
        def sorting(n):
            data = [random.random() for _ in range(n)]
            return abreast.Work(sorted, args=(data,), items=n)
    """
    known = BenchmarkOptions._fields
    if unknown := sorted(options.keys() - set(known)):
        raise UsageError(f"@benchmark has no option {unknown[0]!r}. {suggest(unknown[0], known)}")
    threshold = options.get("threshold")
    timeout = options.get("timeout")
    parsed = BenchmarkOptions(
        params=_axes(options.get("params"), "params"),
        variants=_axes(options.get("variants"), "variants"),
        knobs=_knobs(options.get("knobs") or {}),
        constraint=options.get("constraint"),
        threshold=None if threshold is None else units.parse_fraction(threshold),
        timeout=None if timeout is None else units.parse_duration(timeout, "timeout"),
        rtol=non_negative(options.get("rtol"), "rtol"),
        atol=non_negative(options.get("atol"), "atol"),
        group=str(options["group"]) if options.get("group") else None,
        weight=non_negative(options.get("weight"), "weight"),
        golden=bool(options.get("golden", True)),
    )

    def mark(target: F) -> F:
        _check_names(target, [*parsed.params, *parsed.variants, *parsed.knobs])
        target.__abreast__ = parsed  # type: ignore[attr-defined]
        return target

    return mark if function is None else mark(function)


def _knobs(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the knobs with each iterator read into a list, because every case needs its values."""
    return {name: bounded_list(knob, name) if isinstance(knob, Iterator) else knob for name, knob in given.items()}


def _axes(given: Axes | None, option: str) -> dict[str, list[Any]]:
    """Check the option `params` or `variants`, and return a list of values for each name."""
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"{option} must map names to lists, as in {option}={{'n': [1, 2]}}.")
    axes = {}
    for name, values in (given or {}).items():
        if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
            raise UsageError(f"{option}[{name!r}] must be a list. Write [{values!r}].")
        axes[name] = bounded_list(values, f"{option}[{name!r}]")
        if not axes[name]:
            raise UsageError(f"{option}[{name!r}] is empty. Give it at least one value.")
    return axes


def bounded_list(values: Iterable[Any], name: str) -> list[Any]:
    """Return the values as a list, or refuse them if there are too many."""
    items = list(itertools.islice(values, MAX_CASES + 1))
    if len(items) > MAX_CASES:
        raise UsageError(f"{name} has more values than the limit, {MAX_CASES:,}.")
    if isinstance(values, (set, frozenset)):
        items.sort(key=repr)  # A set's order changes from process to process.
    return items


def non_negative(given: float | None, option: str) -> float | None:
    """Return an option's value as a float, or refuse it if it is not a finite number of zero or more."""
    if given is None:
        return None
    if not (isinstance(given, (int, float)) and 0 <= given < math.inf):
        raise UsageError(f"{option} cannot be {given!r}. Give a number that is zero or more.")
    return float(given)


def _check_names(function: Callable[..., Any], names: list[str]) -> None:
    """Check that each name of a param, variant or knob is given once, and is a parameter of the function."""
    if not callable(function):
        raise UsageError("@benchmark takes its options by name, as in @benchmark(params={'n': [1, 2]}).")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{repeated[0]!r} appears in more than one of params, variants and knobs. Keep one.")
    signature = signature_of(function)
    try:
        signature.bind_partial(**dict.fromkeys(names))
    except TypeError as error:
        function_name = getattr(function, "__name__", "The benchmark")
        raise UsageError(f"{function_name}{signature} {error}. Add it as a parameter.") from None
