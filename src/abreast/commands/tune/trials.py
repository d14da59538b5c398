"""Quick measurements of a benchmark's configurations, which rank them for a search.

Each gets a fresh process. A batch is set up in parallel, and then timed one at a time in alternation with an anchor,
so that a machine that warms up or slows down favours none.
"""

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from abreast.commands.tune.details import Outcome, Trial
from abreast.common.errors import UsageError
from abreast.common.redaction import sanitize
from abreast.engine.comparison import Comparison
from abreast.engine.output_check import beyond
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results.metrics import MEMORY_METRICS, RATES, spec_of
from abreast.results.outputs import Tolerance, differences
from abreast.worker.protocol import (
    CallFunction,
    CapturedOutputs,
    CaptureOutput,
    Failure,
    OpenCase,
    OpenedCase,
    SharedInputs,
    Snapshot,
    TimeCalls,
)
from abreast.worker.space import Config
from abreast.worker.timer import UNROLL

METRICS = {
    name: (spec_of(name).unit, spec_of(name).better)
    for name in ("time", *MEMORY_METRICS, *(rate.metric for rate in RATES.values()))
}
_ROUNDS, _LEAST_ROUNDS, _BLOCK_SECONDS, _TRIAL_SECONDS = 9, 3, 0.006, 1.0
_MOST_SAMPLES = 200
_CLEARLY = 1.5  # times the best


class Limits(NamedTuple):
    """Those that the user gave."""

    setup: float | None
    running: float | None


class _Timing:
    """Sizes a worker's blocks from the last."""

    def __init__(self, slot: int, opened: OpenedCase) -> None:
        self.slot, self._is_batchable, self.wall = slot, opened.batchable, max(opened.first.wall, 1e-4)

    def request(self, cpu: int | None) -> TimeCalls:
        calls = math.ceil(_BLOCK_SECONDS / max(self.wall, 1e-8))
        if self.wall > 0.1:
            return TimeCalls(1, 1, cpu)
        if self._is_batchable and calls > _MOST_SAMPLES:
            return TimeCalls(3, UNROLL * math.ceil(calls / 3 / UNROLL), cpu)
        return TimeCalls(min(max(calls, 3), _MOST_SAMPLES), 1, cpu)


class Trials:
    def __init__(
        self, pool: ProcessPool, comparison: Comparison, metric: str, limits: Limits, home: Path, scratch: Path
    ) -> None:
        """`comparison` gives the case and its limits. Slot 0 is left to the caller."""
        self._pool, self._case, self._metric = pool, comparison.variants[0].case, metric
        self._request = OpenCase(
            self._case.id, measure_memory=metric in MEMORY_METRICS, check=True, recheck=True, meter=comparison.meter
        )
        self._timeout, self._setup_timeout = comparison.timeout, limits.setup or comparison.timeout
        self._may_shorten, self._home, self._scratch = (not limits.running, not any(limits)), home, scratch
        self._slots = itertools.count(1)
        self._expected: Snapshot | None = None
        self._noise: dict[str, bool] = {}
        self._anchor: tuple[_Timing, float] | None = None
        self._best: list[float] = []  # round by round, so that a cold start is compared with a cold start
        self._default: tuple[Config, Trial] | None = None
        self._first_stamp: dict[str, Any] | None = None
        self._is_default_right = True
        self._is_steady: bool | None = None  # right work gives the same after it has been timed
        self.is_checked = self.has_reference = False
        self.weight, self.setup_seconds = 0, 0.0

    def prepare(self, default: Config | None) -> dict[str, Any]:
        """Try the default, and return the stamp of what has been imported."""
        if default is not None:
            self._default = default, self._establish(default)
        self._is_default_right = bool(self._default and self._default[1]["value"] is not None)
        return self._first_stamp or self._stamp(0)

    def _establish(self, config: Config) -> Trial:
        """Learn the right result, and the usual times, from the first configuration that runs."""
        began = time.monotonic()
        [(slot, opened)] = self._open([config], measure_memory=True).items()
        if isinstance(opened, OpenedCase) and (evidence := opened.captured):
            self.setup_seconds = time.monotonic() - began
            if self._may_shorten[0]:
                self._timeout = min(self._timeout, max(10.0, 1000 * opened.first.wall))
            if self._may_shorten[1]:
                self._setup_timeout = min(self._setup_timeout, max(60.0, 20 * self.setup_seconds))
            self._first_stamp, self.weight = self._stamp(slot), opened.peak_memory or 0
            self.has_reference = evidence.reference is not None
            if not self.has_reference:
                self._expect(config, evidence)
            if self._request.sharing:
                self._pool.retire(slot)
                [(slot, opened)] = self._open([config]).items()
        return self._judge(config, slot, opened)

    def stamp(self, config: Config) -> dict[str, Any] | None:
        """Of all that this configuration imports."""
        [(slot, opened)] = self._open([config]).items()
        found = self._stamp(slot) if isinstance(opened, OpenedCase) else None
        self._pool.stop()
        return found

    def _stamp(self, slot: int) -> Any:
        return self._pool.ask(slot, CallFunction("abreast.worker.winners:stamp", str(self._home)), 60)

    def _expect(self, default: Config, first: CapturedOutputs) -> None:
        """A second set-up shows which inputs are random, to be handed to every trial, and which outputs."""

        def again() -> CapturedOutputs:
            [(slot, opened)] = self._open([default]).items()
            self._pool.retire(slot)
            return opened.captured if isinstance(opened, OpenedCase) and opened.captured else first

        second = again()
        if random := tuple(name for name in first.inputs if first.inputs[name] != second.inputs.get(name)):
            path = self._scratch / f"trials-{id(self)}.inputs"
            self._request = self._request._replace(sharing=SharedInputs(str(path), random))
            first, second = again(), again()
        self._expected = first.result
        self._noise = {own.path: own.structural for own in differences(first.result, second.result, self._tolerance)}

    @property
    def _tolerance(self) -> Tolerance:
        return Tolerance(self._case.rtol, self._case.atol, same_dtype=False)

    def __call__(self, configs: Sequence[Config]) -> Iterator[Trial]:
        if self._default and [self._default[0]] == list(configs):
            yield self._default[1]
            return
        configs, crowded = list(configs), []
        while configs and not (self._expected or self.has_reference):
            yield self._establish(configs.pop(0))
        for config, (slot, opened) in zip(configs, self._open(configs).items(), strict=True):
            if isinstance(opened, Failure) and opened.code == "memory" and len(configs) > 1:
                crowded.append(config)
                self._pool.retire(slot)
            else:
                yield self._judge(config, slot, opened)
        for config in crowded:
            yield from self([config])

    def _open(self, configs: Sequence[Config], **options: Any) -> dict[int, OpenedCase | Failure]:
        requests = {next(self._slots): self._request._replace(knobs=config, **options) for config in configs}
        return self._pool.ask_at_once(requests, self._case.file, self._setup_timeout)

    def _judge(self, config: Config, slot: int, opened: OpenedCase | Failure) -> Trial:
        try:
            if isinstance(opened, Failure):
                return _failed(config, opened, "set-up")
            if wrong := self._wrong(opened):
                is_sure = self.has_reference or self._is_default_right
                return Trial(knobs=config, outcome="wrong output" if is_sure else "disagrees", value=None, reason=wrong)
            outcome, value = self._measure(slot, opened)
            if outcome == "ok" and (wrong := self._changed(slot, opened)):
                return Trial(knobs=config, outcome="wrong output", value=None, reason=f"After more calls, {wrong}")
            return Trial(knobs=config, outcome=outcome, value=value, reason=None)
        except WorkerFailed as failed:
            return _failed(config, failed.failure, "run")
        finally:
            if not (self._anchor and self._anchor[0].slot == slot):
                self._pool.retire(slot)

    def _wrong(self, opened: OpenedCase) -> str | None:
        assert opened.captured
        result, expected = opened.captured.result, opened.captured.reference or self._expected
        if not expected:
            return None
        if expected.has_values and (strange := {*result.opaque} - {*expected.opaque}):
            return f"It returns an object of type {min(strange)}, which cannot be compared."
        self.is_checked |= expected.has_values and not self._noise
        found = {own.path: own for own in itertools.islice(differences(expected, result, self._tolerance), 1000)}
        return next(map(str, beyond(self._noise, found)), None)

    def _changed(self, slot: int, opened: OpenedCase) -> str | None:
        """A stale cache or an accumulator may be right at first. Work that is meant to have state is let be."""
        assert opened.captured
        if not opened.captured.repeats or self._is_steady is False:
            return None
        first = opened.captured.result._replace(parts={"output": opened.captured.result.parts["output"]})
        found = next(
            map(str, differences(first, self._pool.ask(slot, CaptureOutput(), self._timeout), self._tolerance)), None
        )
        if self._is_steady is None:
            self._is_steady = found is None
        return found if self._is_steady else None

    def _measure(self, slot: int, opened: OpenedCase) -> tuple[Outcome, float]:
        if self._metric in MEMORY_METRICS:
            if (size := getattr(opened, self._metric)) is None:
                raise UsageError(f"{self._metric} cannot be read for {self._case.name}. Choose another metric.")
            return "ok", size
        outcome, seconds = self._time(_Timing(slot, opened))
        for count, (name, per) in RATES.items():
            if name == self._metric:
                if count not in (opened.counts or {}):
                    raise UsageError(f"The metric {name} needs Work({count}=...) in {self._case.name}.")
                return outcome, (opened.counts or {})[count] / per / seconds
        return outcome, seconds

    def _block(self, timing: _Timing, cpu: int | None) -> tuple[float, int | None]:
        block = self._pool.ask(timing.slot, timing.request(cpu), self._timeout)
        timing.wall = block.wall
        return max(statistics.fmean(block.seconds), 1e-12), block.cpu

    def _round(self, own: _Timing) -> float:
        seconds, cpu = self._block(own, None)
        if self._anchor:
            anchor, usual = self._anchor
            try:
                return seconds * usual / self._block(anchor, cpu)[0]
            except WorkerFailed:  # which is not this trial's fault
                self._pool.retire(anchor.slot)
                self._anchor = None
        return seconds

    def _time(self, own: _Timing) -> tuple[Outcome, float]:
        rounds: list[float] = []
        end = time.monotonic() + _TRIAL_SECONDS
        while len(rounds) < (_ROUNDS if time.monotonic() < end else _LEAST_ROUNDS):
            rounds.append(self._round(own))
            is_losing = self._best and all(a > _CLEARLY * b for a, b in zip(rounds, self._best, strict=False))
            is_steady = len(rounds) > 1 and rounds[-1] > 0.8 * rounds[-2]
            if is_losing and is_steady and self._metric == "time":
                return "dropped", rounds[-1]
        seconds = _settled(rounds)
        if not self._best or seconds < _settled(self._best):
            self._best = rounds
        # A slow anchor would take most of the time. Each change passes one trial's luck on to the rest.
        if not self._anchor or seconds < self._anchor[1] / 2:
            if self._anchor:
                self._pool.retire(self._anchor[0].slot)
            self._anchor = own, seconds
        return "ok", seconds


def _settled(rounds: Sequence[float]) -> float:
    return statistics.median(rounds[len(rounds) // 3 :])


def _failed(config: Config, failure: Failure, stage: str) -> Trial:
    outcome: Outcome = "error"
    if failure.status == "timeout":
        outcome = "set-up timeout" if stage == "set-up" else "timeout"
    elif failure.status != "failed":
        outcome = "skipped"
    elif failure.code == "memory":
        outcome = "out of memory"
    elif failure.code == "crash":
        outcome = "crash"
    return Trial(knobs=config, outcome=outcome, value=None, reason=sanitize(failure.reason))
