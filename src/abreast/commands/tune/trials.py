"""Runs the trials of a benchmark's configurations: sets each up, checks its output, and measures it quickly.

Each trial gets a fresh process. A batch is set up in parallel, and then timed one trial at a time.
"""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from abreast.commands.tune.details import Outcome, Trial
from abreast.commands.tune.plan import config_label
from abreast.commands.tune.trial_timer import TrialTimer
from abreast.common.errors import UsageError
from abreast.engine.comparison import Comparison
from abreast.engine.output_diff import RandomOutputs, diff_outputs, random_inputs
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.results.metrics import MEMORY_METRICS, RATES
from abreast.worker.protocol import (
    CallFunction,
    CapturedOutputs,
    CaptureOutput,
    Failure,
    OpenCase,
    OpenedCase,
    SharedInputs,
    Snapshot,
)
from abreast.worker.space import Config
from abreast.worker.winners import Stamp

logger = logging.getLogger(__name__)

TUNABLE_METRICS = ("time", *MEMORY_METRICS, *(rate.metric for rate in RATES.values()))

# Unless the user gives timeouts, they follow from the first trial, so that a configuration that hangs costs little.
# The factors are large, because a slow configuration must not be taken for a hung one.
_CALL_TIMEOUT_FACTOR = 1000
_MIN_CALL_TIMEOUT = 10.0
_SETUP_TIMEOUT_FACTOR = 20
_MIN_SETUP_TIMEOUT = 60.0
_STAMP_TIMEOUT = 60.0


class TrialTimeouts(NamedTuple):
    """The limits that the user gave, in seconds."""

    setup: float | None = None
    calls: float | None = None


class _Setup(NamedTuple):
    """A configuration that has been set up in a worker of its own, or has failed to."""

    config: Config
    slot: int
    reply: OpenedCase | Failure


class TrialMeasurer:
    def __init__(
        self, pool: ProcessPool, comparison: Comparison, metric: str, timeouts: TrialTimeouts, home: Path, scratch: Path
    ) -> None:
        """`comparison` gives the case and its timeout. Slot 0 is left to the caller."""
        self.has_checked_outputs = False
        self.has_reference = False
        self.peak_memory = 0
        self.setup_seconds = 0.0
        self._pool = pool
        self._case = comparison.variants[0].case
        self._metric = metric
        self._home = home
        self._scratch = scratch
        self._slots = itertools.count(1)
        self._timer = TrialTimer(pool, may_drop=metric == "time")
        self._request = OpenCase(
            self._case.id,
            measure_memory=metric in MEMORY_METRICS,
            check=True,
            check_second_call=True,
            gpu_timing=comparison.gpu_timing,
        )
        self._given_timeouts = timeouts
        self._call_timeout = comparison.timeout
        self._setup_timeout = timeouts.setup or comparison.timeout
        self._default_trial: Trial | None = None
        self._is_default_right = True
        self._first_stamp: Stamp | None = None
        self._expected: Snapshot | None = None  # for a case without a reference
        self._random_outputs = RandomOutputs()
        self._is_stateless: bool | None = None  # whether right work gives the same output after it has been timed

    def prepare(self, default: Config | None) -> Stamp:
        """Try the default, and return the stamp of what has been imported."""
        if default is not None:
            self._default_trial = self._run_first_trial(default)
        self._is_default_right = self._default_trial is not None and self._default_trial["value"] is not None
        return self._first_stamp or self._read_stamp(0)

    def measure(self, configs: Sequence[Config]) -> Iterator[Trial]:
        """Yield a trial of each configuration. Those that ran out of memory beside others are tried again alone."""
        remaining = list(configs)
        if self._default_trial and remaining == [self._default_trial["knobs"]]:
            yield self._default_trial
            return
        while remaining and not (self._expected or self.has_reference):
            yield self._run_first_trial(remaining.pop(0))
        out_of_memory = []
        for setup in self._set_up(remaining):
            if isinstance(setup.reply, Failure) and setup.reply.code == "memory" and len(remaining) > 1:
                logger.info("The trial %s ran out of memory, and will be set up alone.", config_label(setup.config))
                out_of_memory.append(setup.config)
                self._pool.stop_worker(setup.slot)
            else:
                yield self._run_trial(setup)
        for config in out_of_memory:
            yield from self.measure([config])

    def stamp_of(self, config: Config) -> Stamp | None:
        """Return the stamp of all that a configuration imports, or None if its set-up fails."""
        [setup] = self._set_up([config])
        stamp = self._read_stamp(setup.slot) if isinstance(setup.reply, OpenedCase) else None
        self._pool.stop()
        return stamp

    def _read_stamp(self, slot: int) -> Stamp:
        request = CallFunction("abreast.worker.winners:stamp_of_imports", str(self._home))
        stamp: Stamp = self._pool.ask(slot, request, _STAMP_TIMEOUT)
        return stamp

    def _set_up(self, configs: Sequence[Config], measure_memory: bool = False) -> list[_Setup]:
        request = self._request._replace(measure_memory=measure_memory or self._request.measure_memory)
        by_slot = {next(self._slots): config for config in configs}
        requests = {slot: request._replace(knobs=config) for slot, config in by_slot.items()}
        replies = self._pool.open_in_parallel(requests, self._case.file, self._setup_timeout)
        return [_Setup(config, slot, replies[slot]) for slot, config in by_slot.items()]

    # The first trial that runs.

    def _run_first_trial(self, config: Config) -> Trial:
        """Run a trial, and learn from it the right output and the usual times, unless its set-up fails."""
        began = time.monotonic()
        [setup] = self._set_up([config], measure_memory=True)
        opened = setup.reply
        if isinstance(opened, OpenedCase) and opened.captured:
            self.setup_seconds = time.monotonic() - began
            self._shorten_timeouts(opened.first.wall)
            self._first_stamp = self._read_stamp(setup.slot)
            self.peak_memory = opened.peak_memory or 0
            self.has_reference = opened.captured.reference is not None
            if not self.has_reference:
                self._learn_expected_output(config, opened.captured)
            if self._request.shared_inputs:  # This set-up still has random inputs of its own.
                self._pool.stop_worker(setup.slot)
                [setup] = self._set_up([config])
        return self._run_trial(setup)

    def _shorten_timeouts(self, first_call_seconds: float) -> None:
        if self._given_timeouts.calls:
            return
        call_timeout = max(_MIN_CALL_TIMEOUT, _CALL_TIMEOUT_FACTOR * first_call_seconds)
        self._call_timeout = min(self._call_timeout, call_timeout)
        if not self._given_timeouts.setup:
            setup_timeout = max(_MIN_SETUP_TIMEOUT, _SETUP_TIMEOUT_FACTOR * self.setup_seconds)
            self._setup_timeout = min(self._setup_timeout, setup_timeout)
        logger.info("A trial gets %g s for its set-up and %g s for a block.", self._setup_timeout, self._call_timeout)

    def _learn_expected_output(self, config: Config, first: CapturedOutputs) -> None:
        """Set the configuration up again to see what is random. Random inputs are then handed to every trial."""

        def capture_again() -> CapturedOutputs | None:
            [setup] = self._set_up([config])
            self._pool.stop_worker(setup.slot)
            return setup.reply.captured if isinstance(setup.reply, OpenedCase) else None

        second = capture_again() or first
        if names := random_inputs(first, second):
            path = self._scratch / f"trials-{id(self)}.inputs"
            self._request = self._request._replace(shared_inputs=SharedInputs(str(path), names))
            unshared = first
            first = capture_again() or unshared
            second = capture_again() or unshared
        self._expected = first.result
        self._random_outputs.learn(self._case, first.result, second.result)

    # Every trial.

    def _run_trial(self, setup: _Setup) -> Trial:
        """Check and measure a configuration that has been set up, and then end its worker unless it is the anchor."""
        config, slot, opened = setup
        try:
            if isinstance(opened, Failure):
                return _failed_trial(config, opened, "set-up timeout", self._setup_timeout)
            assert opened.captured
            if reason := self._output_fault(opened.captured):
                is_surely_wrong = self.has_reference or self._is_default_right
                outcome: Outcome = "wrong output" if is_surely_wrong else "disagrees"
                return Trial(knobs=config, outcome=outcome, value=None, reason=reason)
            outcome, value = self._measure_metric(config, slot, opened)
            if outcome == "ok" and (reason := self._later_output_fault(slot, opened.captured)):
                return Trial(knobs=config, outcome="wrong output", value=None, reason=f"After more calls, {reason}")
            return Trial(knobs=config, outcome=outcome, value=value, reason=None)
        except WorkerFailed as error:
            return _failed_trial(config, error.failure, "timeout", self._call_timeout)
        finally:
            if not self._timer.is_anchor(slot):
                self._pool.stop_worker(slot)

    def _output_fault(self, captured: CapturedOutputs) -> str | None:
        """Return what is wrong with a trial's first output, if anything is."""
        expected = captured.reference or self._expected
        if expected is None:
            return None
        if expected.has_values:
            # An output that escapes the comparison must not win for being fast.
            if new_types := set(captured.result.opaque) - set(expected.opaque):
                return f"The work returns an object of type {min(new_types)}, which cannot be compared."
            if not self._random_outputs.paths:
                self.has_checked_outputs = True
        differences = self._random_outputs.unexplained(diff_outputs(self._case, expected, captured.result))
        return str(differences[0]) if differences else None

    def _later_output_fault(self, slot: int, captured: CapturedOutputs) -> str | None:
        """Return how the output has changed during the timing, as with a stale cache or an accumulator.

        If that happens in the first trial, the work is meant to have state, and no trial is checked this way.
        """
        if not captured.repeats or self._is_stateless is False:
            return None
        first_output = captured.result._replace(parts={"output": captured.result.parts["output"]})
        later_output = self._pool.ask(slot, CaptureOutput(), self._call_timeout)
        differences = list(diff_outputs(self._case, first_output, later_output).values())
        if self._is_stateless is None:
            self._is_stateless = not differences
        return str(differences[0]) if differences and self._is_stateless else None

    def _measure_metric(self, config: Config, slot: int, opened: OpenedCase) -> tuple[Outcome, float]:
        if self._metric in MEMORY_METRICS:
            size = opened.peak_memory if self._metric == "peak_memory" else opened.device_memory
            if size is None:
                raise UsageError(f"{self._metric} cannot be read for {self._case.name}. Choose another metric.")
            return "ok", size
        seconds, is_dropped = self._timer.time(slot, opened, self._call_timeout, config_label(config))
        if self._metric == "time":
            return "dropped" if is_dropped else "ok", seconds
        count_name, rate = next(item for item in RATES.items() if item[1].metric == self._metric)
        counts = opened.counts or {}
        if count_name not in counts:
            raise UsageError(f"The metric {self._metric} needs Work({count_name}=...) in {self._case.name}.")
        return "ok", counts[count_name] / rate.per / seconds


def _failed_trial(config: Config, failure: Failure, timeout_outcome: Outcome, timeout: float) -> Trial:
    trial = Trial(knobs=config, outcome="error", value=None, reason=failure.reason)
    if failure.status == "timeout":
        trial["outcome"] = timeout_outcome
        trial["timeout"] = timeout
    elif failure.status != "failed":
        trial["outcome"] = "skipped"
    elif failure.code == "memory":
        trial["outcome"] = "out of memory"
    elif failure.code == "crash":
        trial["outcome"] = "crash"
    return trial
