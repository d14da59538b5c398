"""Runs a case that has been set up: first one call whose memory and outputs are recorded, and then the timed calls."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from abreast.common.errors import UsageError
from abreast.common.notes import Note
from abreast.worker import (
    capture,
    gpu,
    gradients,
    inputs,
    origins,
    restoring,
    submodules,
    tensors,
    timer,
    trees,
    waiting,
)
from abreast.worker.api import COUNT_FIELDS, Timed, Work
from abreast.worker.capture import OutputCapture
from abreast.worker.later_calls import LaterCalls, Plan
from abreast.worker.protocol import (
    Block,
    CapturedOutputs,
    CaptureOutput,
    GpuTiming,
    OpenCase,
    OpenedCase,
    ProfileTimes,
    Snapshot,
    TimeCalls,
    TrackedValue,
)
from abreast.worker.system import processor
from abreast.worker.system.memory import PeakMemoryMeter

_SLOW_SETUP_SECONDS = 0.01  # A quicker set-up costs too little to be worth leaving out.
_SETUP_PROBES = 2  # The quicker of two calls is compared, so that one slow call does not decide.
_SIMILAR_TIME_RATIO = 1.25  # Single calls are noisy, so times within this ratio count as equal.


class Job(NamedTuple):
    """A `Work`, with the further rules that its suite has for calling it."""

    work: Work
    repeat_setup: Callable[[], Work] | None = None  # runs before each call but the first, and returns the new work
    after_call: Callable[[], object] | None = None
    must_repeat_setup: bool = True  # even where the set-up is slow and does not change the time of a call
    keeps_output: bool = False  # the suite wants the first call's output afterwards
    repeatable: bool = True  # it may be called more than once for each set-up
    read_peak_memory: Callable[[], int] | None = None  # for work that runs in another process
    read_value: Callable[[Any], TrackedValue] | None = None  # for a benchmark whose output is its figure


class CaseRunner:
    """Answers the requests about one open case. Call `open` first."""

    def __init__(self, job: Job, seed: Callable[[int], None], realign_heap: Callable[[], None] = lambda: None) -> None:
        self._job = job
        self._work = job.work
        self._seed = seed
        self._realign_heap = realign_heap
        self._saved_arguments = restoring.SavedArguments(job.work, ())
        self._overwritten: list[str] = []
        self._notes: list[Note] = []
        self._call_style = timer.CallStyle()
        self._repeats_setup = True
        self._flush_l2: Callable[[], object] = lambda: None
        self.output: Any = None

    def open(self, request: OpenCase, memory_meter: PeakMemoryMeter | None) -> OpenedCase:
        """Make the first call, and prepare the timer for the later ones."""
        job = self._job
        work = inputs.share(job.work, request.shared_inputs) if request.shared_inputs else job.work
        waiting.wait_for_setup(inputs.named_arguments(work))
        if memory_meter:
            memory_meter.after_setup()
        self._save_arguments(work, request)

        captured = None
        if request.check:
            first, peak_memory, captured = self._checked_first_call(request, memory_meter)
        else:
            first, peak_memory = self._first_call(request, memory_meter)
            self._after_call()

        is_on_gpu = bool(gpu.devices()) and not self._call_style.is_self_timed
        gpu_timing = request.gpu_timing if is_on_gpu and job.repeatable else GpuTiming()
        self._timer = self._make_timer(work, gpu_timing)
        value = job.read_value(self.output) if job.read_value else None
        if not job.keeps_output:
            self.output = None
        if job.read_peak_memory and request.measure_memory:
            peak_memory = job.read_peak_memory()
        return OpenedCase(
            first=first,
            peak_memory=peak_memory,
            value=value,
            counts=_stated_counts(work),
            batchable=self._timer.batchable,
            repeatable=job.repeatable,
            repeats_setup=job.repeat_setup is not None,
            can_skip_setup=request.probe_setup and not job.must_repeat_setup and self._can_skip_setup(first),
            captured=captured,
            notes=tuple(self._notes),
            device_memory=memory_meter.device.peak if memory_meter else None,
            runtime=gpu.runtime(gpu_timing) if is_on_gpu else gpu.other_runtime(self._call_style.is_self_timed),
            dtype=_first_float_dtype(work),
        )

    def time(self, request: TimeCalls) -> Block:
        self._repeats_setup = request.repeat_setup
        if self._timer.compile_loop(request.batch):
            self._realign_heap()  # Compiling has moved the place where the calls' buffers would start.
        cpu = processor.move_to_core(request.cpu)
        return self._timer.time(request.samples, request.batch)._replace(cpu=cpu)

    def profile(self, calls: int) -> ProfileTimes:
        from abreast.worker import profiles

        self._timer.compile_loop(1)
        return profiles.profile(lambda: self._timer.run(calls, 1))

    def capture_output(self, request: CaptureOutput) -> Snapshot:
        """Make one more call, and return its output or those of its submodules."""
        if not request.submodules:
            with self._next_call(restores=True) as output:
                return trees.snapshot({"output": output}, consume=["output"])
        recorder = submodules.SubmoduleRecorder()
        with contextlib.suppress(Exception), self._next_call(restores=True, around=recorder.recording(self._work)):
            pass  # This call only adds detail to a difference, so it must not fail the case.
        return Snapshot(dict(recorder.outputs), True, ())

    def restore(self) -> None:
        """Put the arguments back as they were given."""
        self._work = self._saved_arguments.restore()

    def _save_arguments(self, work: Work, request: OpenCase) -> None:
        """Copy the arguments that may have to be restored."""
        names: Iterable[str]
        if request.check:
            names = restoring.named_inputs(work)  # Only the first call will show which ones it overwrites.
        elif self._job.repeat_setup:
            names = ()
        else:
            names = request.overwritten
        self._saved_arguments = restoring.SavedArguments(
            work, names, all_state=request.check and work.reference is not None
        )
        self._work = self._saved_arguments.work()

    def _make_timer(self, work: Work, gpu_timing: GpuTiming) -> timer.CallTimer:
        needs_preparing = bool(self._job.repeat_setup) or not self._saved_arguments.is_empty
        if gpu_timing.timer != "wall":
            return self._make_device_timer(gpu_timing, needs_preparing)
        if gpu_timing.l2 == "cold":
            self._flush_l2 = gpu.make_l2_flush()
            needs_preparing = True
        if needs_preparing:
            return timer.CallTimer(self._work, self._call_style, self._before_call, self._job.after_call)
        return timer.CallTimer(work, self._call_style, None, self._job.after_call)

    def _make_device_timer(self, gpu_timing: GpuTiming, needs_preparing: bool) -> timer.CallTimer:
        def call() -> Any:
            return self._work.fn(*self._work.args, **self._work.kwargs)

        def before_call() -> Work:
            self._before_call()
            return timed_work

        if needs_preparing:
            self._before_call()
        timed_work = Work(gpu.timed_by_events(call, gpu_timing, may_repeat=not needs_preparing))
        style = timer.CallStyle(is_self_timed=True)
        return timer.CallTimer(timed_work, style, before_call if needs_preparing else None, self._job.after_call)

    def _before_call(self) -> Work:
        """Give the next call the same start as the first, and return its work."""
        if not self._job.repeat_setup:
            self.restore()
        elif self._repeats_setup:
            self._work = self._job.repeat_setup()
        self._flush_l2()
        waiting.wait_for_devices()
        return self._work

    def _after_call(self) -> None:
        if self._job.after_call:
            self._job.after_call()

    def _call(self, function: Callable[..., Any]) -> tuple[Any, Block]:
        """Call a function whose `CallStyle` is not known yet, and return its output and its time."""
        old_arrays = waiting.jax_arrays()  # They are held, so that no new array takes the id of an old one.
        activity = processor.activity()
        cpu_start = time.thread_time()
        start = time.perf_counter()
        result = function(*self._work.args, **self._work.kwargs)
        seconds = time.perf_counter() - start
        is_awaited = inspect.isawaitable(result)
        if is_awaited:
            result = waiting.run_awaitable(result)
        waits = waiting.waits_for(result, set(map(id, old_arrays)))
        style = timer.CallStyle(is_awaited, isinstance(result, Timed), waits)
        for wait in waits:
            wait(result)
        if is_awaited or waits:
            seconds = time.perf_counter() - start
        if style.is_self_timed:
            seconds = timer.reported_seconds(result)
            result = result.output
        cpu_seconds = time.thread_time() - cpu_start
        block = timer.make_block([seconds], [cpu_seconds], 1, processor.activity().since(activity), style)
        if function is self._work.fn:
            self._call_style = style
        return result, block

    def _first_call(self, request: OpenCase, memory_meter: PeakMemoryMeter | None) -> tuple[Block, int | None]:
        """Make the first call, and return its time and its peak memory."""
        self._seed(request.seed)
        processor.move_to_core(None)
        if memory_meter:
            memory_meter.before_call(trim=request.check)  # Copying the arguments has left free pages behind.
        self.output, block = self._call(self._work.fn)
        return block, memory_meter.after_call() if memory_meter else None

    def _checked_first_call(
        self, request: OpenCase, memory_meter: PeakMemoryMeter | None
    ) -> tuple[Block, int | None, CapturedOutputs]:
        """Make the first call, and return its time, its peak memory and all that it produced."""
        job = self._job
        work = self._work
        input_checksums = capture.input_checksums(work)
        restore_gradients = gradients.save_gradients(work)
        used_inputs = restoring.UsedInputs(work)
        output_capture = OutputCapture(work, work.fn)
        with contextlib.closing(output_capture):
            first, peak_memory = self._first_call(request, memory_meter)
        if output_capture.training.has_run_backward or output_capture.tap.gradients:
            peak_memory = None  # It would include our copies of the gradients and the weights.
        output_capture.look()
        self._overwritten = output_capture.overwritten
        restored = list(dict.fromkeys(self._overwritten + used_inputs.names()))
        abridge = request.checksums_only and not work.reference
        output = None if job.read_value else self.output
        self._check_for_lazy_work()
        result = output_capture.snapshot(output, self._saved_arguments.work, abridge, not job.keeps_output)
        self._notes += output_capture.notes

        reference = None
        if work.reference:
            changes_objects = any(fact.scope != "data" for fact in output_capture.changes.values())
            back_to_first_call = restoring.save_all(restoring.reachable(work) if changes_objects else [])
            reference = self._capture_reference(work.reference, request.seed, restore_gradients)
            back_to_first_call()
        self._after_call()
        self._saved_arguments.keep_only(() if job.repeat_setup else restored)
        self._check_restoring(output_capture)

        facts = origins.import_facts()
        plan = Plan(
            copy=lambda parts: trees.snapshot(parts, abridge, consume=["output"]),
            first_seconds=first.wall,
            max_seconds=request.check_seconds,
            needs_second_call=request.check_second_call,
            has_own_setup=job.repeat_setup is not None,
            project_packages=facts["modules"] if output is None and not job.read_peak_memory else (),
        )
        later_calls = LaterCalls(output_capture, result, self._next_call, plan)
        if job.repeatable:
            result = later_calls.run()
        has_modules = bool(submodules.models(work))
        captured = CapturedOutputs(
            input_checksums, tuple(restored), result, reference, facts, later_calls.repeats, has_modules
        )
        return first, peak_memory, captured

    @contextlib.contextmanager
    def _next_call(
        self, *, restores: bool, around: contextlib.AbstractContextManager[Any] | None = None
    ) -> Iterator[Any]:
        """Make one more call, and yield its output. See `later_calls.Caller`."""
        work = self._before_call() if restores else self._work
        with around or contextlib.nullcontext():
            output, _ = self._call(work.fn)
        yield capture.output_and_overwritten(work, output, self._overwritten)["output"]
        if restores:
            self._after_call()

    def _capture_reference(
        self, reference: Callable[..., Any], seed: int, restore_gradients: Callable[[], object]
    ) -> Snapshot:
        """Return what the reference produces from the state and the seed that the first call had."""
        self.restore()
        restore_gradients()
        self._seed(seed)
        output_capture = OutputCapture(self._work, reference)
        with contextlib.closing(output_capture):
            output, _ = self._call(reference)
        output_capture.look()
        snapshot = output_capture.snapshot(output, self._saved_arguments.work, abridge=False, may_consume=True)
        self.restore()
        restore_gradients()
        return snapshot

    def _check_restoring(self, output_capture: OutputCapture) -> None:
        if self._saved_arguments.is_empty or not self._job.repeatable:
            return
        if not output_capture.is_restored(self._before_call()):
            text = "The work overwrites an argument that cannot be restored, so later calls get other inputs."
            self._notes.append(Note("not-restored", text))

    def _check_for_lazy_work(self) -> None:
        """Warn of a returned generator and refuse a used-up iterator, since the timed calls would then do nothing."""
        if inspect.isgenerator(self.output) or inspect.isasyncgen(self.output):
            text = "The work returns a generator, whose body is not timed. Consume it in the work."
            self._notes.append(Note("generator", text))
        if not self._job.repeatable or self._job.repeat_setup:
            return
        for name, value in inputs.named_arguments(self._work).items():
            if restoring.is_used_up(value):
                raise UsageError(f"The first call uses up the iterator in {name}. Pass a list, or make it in the work.")

    def _can_skip_setup(self, first: Block) -> bool:
        """Return whether the set-up is slow, and a call takes as long without a new set-up as with one."""
        with_setup: list[float] = []
        without_setup: list[float] = []
        for _ in range(_SETUP_PROBES):
            start = time.perf_counter()
            self._before_call()
            if time.perf_counter() - start < max(_SLOW_SETUP_SECONDS, first.wall):
                return False
            with_setup += self._call(self._work.fn)[1].seconds
            try:
                without_setup += self._call(self._work.fn)[1].seconds
            except Exception:  # The call before it used up the state that the set-up made.
                return False
        ratio = min(without_setup) / max(min(with_setup), 1e-9)
        return 1 / _SIMILAR_TIME_RATIO < ratio < _SIMILAR_TIME_RATIO


def _stated_counts(work: Work) -> dict[str, float]:
    counts = {name: getattr(work, name) for name in COUNT_FIELDS}
    return {name: float(count) for name, count in counts.items() if count is not None}


def _first_float_dtype(work: Work) -> str:
    for argument in inputs.named_arguments(work).values():
        if tensors.is_tensor(argument):
            dtype = str(argument.dtype).removeprefix("torch.")
            if dtype.startswith(("float", "bfloat")):
                return dtype
    return "float32"
