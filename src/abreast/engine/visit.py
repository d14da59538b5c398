"""One visit to a comparison: set its variants up, time them in alternation, and clean up."""

import contextlib
import logging
import math
import random
from collections.abc import Iterator, Sequence
from typing import cast

from abreast.engine import constants, gpus
from abreast.engine.comparison import Comparison, TimedBlock, Variant
from abreast.engine.pool import WorkerFailed, WorkerPool
from abreast.engine.schedule import Round, Schedule, StopReason, VisitLengths
from abreast.results.row import Use
from abreast.results.sides import SideFacts
from abreast.worker.protocol import (
    Block,
    CaptureOutput,
    CloseCase,
    OpenCase,
    OpenedCase,
    Runtime,
    SharedInputs,
    Snapshot,
    TimeCalls,
)

logger = logging.getLogger(__name__)

_LATER_CALLS_TIMEOUT_SHARE = 0.25
"""The calls that follow a case's state may take this share of its timeout, which also covers its set-up."""


class NotEnoughMemory(Exception):
    """The variants do not fit in memory together. The message is a clause that says how this showed."""


class Visit:
    def __init__(self, comparison: Comparison, pool: WorkerPool, process: int, rng: random.Random) -> None:
        """Begin a visit. `process` is the number of the pair, with which its observations are tagged."""
        self.comparison = comparison
        self._pool = pool
        self._process = process
        self._rng = rng
        self._heap_layout = rng.getrandbits(32)
        self._opened: dict[Variant, OpenedCase] = {}

    def open(
        self,
        variant: Variant,
        *,
        measure_memory: bool = False,
        check: bool = False,
        check_second_call: bool = False,
        checksums_only: bool = False,
        probe_setup: bool = False,
        seed: int = 0,
        shared_inputs: SharedInputs | None = None,
    ) -> OpenedCase:
        """Set the variant up afresh, and make its first call. `OpenCase` explains the options."""
        comparison = self.comparison
        if comparison.one_at_a_time:
            self.close()
            self._pool.stop()
            self._pool.start([variant.slot], [variant.case.file])
        elif self.is_open(variant):
            self._close(variant)
        request = OpenCase(
            variant.case.id,
            layout_seed=self._heap_layout,
            seed=seed,
            measure_memory=measure_memory,
            check=check,
            check_second_call=check_second_call,
            check_seconds=_LATER_CALLS_TIMEOUT_SHARE * comparison.timeout,
            checksums_only=checksums_only,
            probe_setup=probe_setup,
            overwritten=variant.overwritten,
            shared_inputs=shared_inputs or comparison.shared_inputs,
            gpu_timing=comparison.gpu_timing,
            knobs=variant.case.knobs,
        )
        with self._detecting_lack_of_memory():
            opened = self._pool.ask(variant.slot, request, comparison.timeout)
        self._opened[variant] = opened._replace(captured=None)  # Outputs can be large.
        self._record_setup(variant, opened)
        self._require_memory_for_others(variant, opened.peak_memory or variant.memory_needed)
        return opened

    def is_open(self, variant: Variant) -> bool:
        return variant in self._opened

    def submodule_outputs(self, variant: Variant) -> Snapshot:
        """Call an open variant once more, and return the outputs of its torch submodules."""
        return self._pool.ask(variant.slot, CaptureOutput(submodules=True), self.comparison.timeout)

    def close(self) -> None:
        """Clean up after the open variants, the last one first."""
        for variant in reversed(list(self._opened)):
            self._close(variant)

    def recover(self, failed_slot: int) -> None:
        """Clean up after the variants that did not fail, and replace the workers if one has died."""
        self._opened = {variant: opened for variant, opened in self._opened.items() if variant.slot != failed_slot}
        while self._opened:
            # A variant whose clean-up fails will fail again when the visit is repeated, and be recorded then.
            with contextlib.suppress(WorkerFailed, NotEnoughMemory):
                self.close()
        self._pool.restart_if_any_died()

    def time(self, variants: Sequence[Variant], lengths: VisitLengths, is_first_visit: bool) -> bool:
        """Time open variants, given in the order in which they were opened. Return whether any round was quiet."""
        comparison = self.comparison
        calibration = comparison.calibration
        opened = [self._opened[variant] for variant in variants]
        first_calls = [case.first for case in opened]
        slots = [variant.slot for variant in variants]
        for slot, first_call in zip(slots, first_calls, strict=True):
            usual_seconds = calibration.call_seconds.get(slot, math.inf)
            if first_call.disturbed and first_call.wall > constants.DISTURBED_FIRST_CALL_FACTOR * usual_seconds:
                calibration.was_disturbed = True

        needs_no_warm_up = calibration.needs_no_warm_up.issuperset(variant.slot for variant in comparison.running)
        if needs_no_warm_up or not all(case.repeatable for case in opened):
            return self._keep_first_calls(variants, first_calls)

        schedule = Schedule(
            calibration, lengths, comparison.threshold, slots, opened, comparison.repeats_setups, self._rng
        )
        rounds: list[Round] = [first_calls]
        while schedule.stop_reason is None:
            # A B, B A, A B: a steady drift, and the effect of following oneself, then fall on all variants alike.
            rounds.append(self._time_round(slots, schedule.next_requests(), backwards=len(rounds) % 2 == 1))
            schedule.add_round(rounds[-1])
        for variant in variants:
            _record_gpu_clock(variant)
        self._log_timing(schedule, schedule.stop_reason)
        uses = schedule.finish(is_first_visit)
        self._record_rounds(variants, rounds, ["warmup", *uses])
        return "kept" in uses

    def _time_round(self, slots: Sequence[int], requests: Sequence[TimeCalls], backwards: bool) -> Round:
        """Time one block of each variant, and return the blocks in the order of `slots`."""
        turns = list(zip(slots, requests, strict=True))
        if backwards:
            turns.reverse()
        repeats_setups = self.comparison.repeats_setups
        blocks: dict[int, Block] = {}
        # Cores differ in speed from moment to moment. The kernel picks one for the first block, and the rest follow.
        cpu = None
        with self._detecting_lack_of_memory():
            for slot, request in turns:
                request = request._replace(cpu=cpu, repeat_setup=repeats_setups)
                blocks[slot] = self._pool.ask(slot, request, self.comparison.timeout)
                cpu = blocks[slot].cpu
        return [blocks[slot] for slot in slots]

    def _keep_first_calls(self, variants: Sequence[Variant], first_calls: Round) -> bool:
        """Use the first calls as the visit's only round, and return whether they were quiet."""
        logger.debug("%s keeps its first call, which needs no warm-up or cannot be repeated.", self.comparison.id)
        calibration = self.comparison.calibration
        calibration.had_long_visit.update(variant.slot for variant in variants)
        is_quiet = not any(block.disturbed for block in first_calls)
        calibration.count_visit(is_quiet, max(block.wall for block in first_calls))
        self._record_rounds(variants, [first_calls], ["kept" if is_quiet else "disturbed"])
        return is_quiet

    def _log_timing(self, schedule: Schedule, reason: StopReason) -> None:
        is_routine = reason is StopReason.COMPLETE and not schedule.is_long_visit
        level = logging.DEBUG if is_routine else logging.INFO
        if logger.isEnabledFor(level):
            warm_up = schedule.describe_warm_up()
            logger.log(level, "%s: %s. The visit ended because %s.", self.comparison.id, warm_up, reason.value)

    def _close(self, variant: Variant) -> None:
        del self._opened[variant]
        with self._detecting_lack_of_memory():
            self._pool.ask(variant.slot, CloseCase(), self.comparison.timeout)

    @contextlib.contextmanager
    def _detecting_lack_of_memory(self) -> Iterator[None]:
        """Raise `NotEnoughMemory` in place of a failure that running one at a time might avoid."""
        comparison = self.comparison
        try:
            yield
        except WorkerFailed as error:
            if error.failure.code == "memory" and len(comparison.running) > 1 and not comparison.one_at_a_time:
                raise NotEnoughMemory("a worker ran out of memory") from None
            raise

    def _require_memory_for_others(self, variant: Variant, size: int) -> None:
        """Raise `NotEnoughMemory` if the variants that are not open yet would not fit beside this one."""
        unopened = len(self.comparison.to_visit) - len(self._opened)
        if not self.comparison.one_at_a_time and unopened and self._pool.is_short_of_memory(size, unopened):
            raise NotEnoughMemory(f"{variant.label} needs {size >> 20} MiB, and {unopened} more like it would not fit")

    def _record_setup(self, variant: Variant, opened: OpenedCase) -> None:
        variant.has_run = True
        variant.counts = opened.counts or {}
        variant.dtype = opened.dtype
        variant.can_skip_setups |= opened.can_skip_setup
        for note in opened.notes:
            variant.add_note(*note)
        if opened.captured:
            variant.overwritten = tuple({*variant.overwritten, *opened.captured.overwritten})
            variant.facts = cast(SideFacts, dict(opened.captured.facts))
        variant.runtime = (opened.runtime or Runtime()) | variant.runtime
        if opened.peak_memory is not None:
            variant.add_reading("peak_memory", self._process, opened.peak_memory)
        if opened.device_memory is not None:
            variant.add_reading("device_memory", self._process, opened.device_memory)
        if opened.value:
            variant.add_reading("value", self._process, *opened.value)

    def _record_rounds(self, variants: Sequence[Variant], rounds: Sequence[Round], uses: Sequence[Use]) -> None:
        counted_uses = self.comparison.counted_uses
        for index, variant in enumerate(variants):
            first_number = variant.blocks[-1].round + 1 if variant.blocks else 0
            new_blocks = [
                TimedBlock(self._process, number, use, blocks[index])
                for number, (blocks, use) in enumerate(zip(rounds, uses, strict=True), first_number)
            ]
            variant.blocks += new_blocks
            calls = sum(len(block.seconds) * block.batch for _, _, use, block in new_blocks if use in counted_uses)
            variant.consecutive_calls = max(variant.consecutive_calls, calls)


def _record_gpu_clock(variant: Variant) -> None:
    """Read the clock of the variant's GPU. Call this right after the timing, before the GPU slows down to idle."""
    if "uuid" in variant.runtime and (clock := gpus.clock(variant.runtime["uuid"])):
        speeds = [clock.megahertz, *variant.runtime.get("sm_clock_mhz", [])]
        variant.runtime["sm_clock_mhz"] = [min(speeds), max(speeds)]
        for reason in sorted(clock.throttles):
            variant.add_note("throttled", f"The GPU was throttled: {reason}.")
