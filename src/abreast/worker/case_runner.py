"""One set-up of one case: its first call, which is weighed and checked, and then its timed calls."""

import inspect
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from abreast.common.errors import UsageError
from abreast.common.notes import Note
from abreast.worker import capture, gpu, gradients, inputs, origins, restoring, tensors, timer, trees, waiting
from abreast.worker.api import Timed, Work
from abreast.worker.capture import OutputCapture
from abreast.worker.protocol import Block, CapturedOutputs, GpuTiming, OpenCase, OpenedCase, Snapshot, TimeCalls
from abreast.worker.system import memory, processor

SECOND_OUTPUT = "second call's output"
_RECHECK_UNDER = 1.0  # seconds
_DEAR_RENEWAL = 0.01  # seconds
_ALIKE = 1.25


class Job(NamedTuple):
    """A work, with what other tools' suites ask of it besides."""

    work: Work
    renew: Callable[[], Work] | None = None  # before each call but the first
    after: Callable[[], object] | None = None  # after each call
    must_renew: bool = True  # even where that is dear and changes nothing
    keeps_output: bool = False  # its first result is wanted afterwards
    repeatable: bool = True  # may be called more than once for a set-up
    peak_memory: Callable[[], int] | None = None  # for work in another process
    value: Callable[[Any], tuple[float, str]] | None = None  # reads a figure and its unit off the result


class CaseRunner:
    def __init__(self, job: Job, seed: Callable[[int], None], level_heap: Callable[[], None] = lambda: None) -> None:
        self._job, self._work, self._seed, self._level_heap = job, job.work, seed, level_heap
        self._keeper = restoring.Keeper(job.work, ())
        self._notes: list[Note] = []
        self._shape = timer.Shape()
        self._renews = True
        self._overwritten: Any = ()
        self._flush: Callable[[], object] = lambda: None
        self.output: Any = None

    def open(self, request: OpenCase, scale: memory.PeakMemoryMeter | None) -> OpenedCase:
        job = self._job
        work = inputs.share(job.work, request.sharing) if request.sharing else job.work
        waiting.drain(inputs.named(work))
        if scale:
            scale.set_up()
        kept = inputs.named(work) if request.check else () if job.renew else request.overwritten
        self._keeper = restoring.Keeper(work, kept, modules=request.check and work.reference is not None)
        self._work = self._keeper.work()
        evidence = None
        if request.check:
            first, peak, evidence = self._checked_call(request, scale)
        else:
            first, peak = self._first_call(request, scale)
            self._after()

        is_on_gpu = bool(gpu.devices()) and not self._shape.self_timed
        self._timer = self._make_timer(work, request.meter if is_on_gpu and job.repeatable else GpuTiming())
        counts = {name: getattr(work, name) for name in ("items", "flops", "bytes")}
        value = job.value(self.output) if job.value else None
        if not job.keeps_output:
            self.output = None
        return OpenedCase(
            first=first,
            peak_memory=job.peak_memory() if job.peak_memory and request.measure_memory else peak,
            value=value,
            counts={name: float(count) for name, count in counts.items() if count is not None},
            batchable=self._timer.batchable,
            repeatable=job.repeatable,
            renewable=job.renew is not None,
            renewal_is_needless=request.probe and not job.must_renew and self._is_renewal_needless(first),
            captured=evidence,
            notes=tuple(self._notes),
            device_memory=scale.device.peak if scale else None,
            runtime=gpu.facts(request.meter if job.repeatable else GpuTiming()) if is_on_gpu else None,
            dtype=_dtype(work),
        )

    def _make_timer(self, work: Work, meter: GpuTiming) -> timer.Timer:
        job = self._job
        prepare = self._prepare if job.renew or self._keeper else None
        if meter.timer != "wall":
            if prepare:
                prepare()
            timed = Work(gpu.metered(lambda: self._work.fn(*self._work.args, **self._work.kwargs), meter, not prepare))
            before = (lambda: self._prepare() and timed) if prepare else None
            return timer.Timer(timed, timer.Shape(self_timed=True), before, job.after)
        if meter.l2 == "cold":
            self._flush, prepare = gpu.flusher(), self._prepare
        return timer.Timer(self._work if prepare else work, self._shape, prepare, job.after)

    def time(self, request: TimeCalls) -> Block:
        self._renews = request.renew
        if self._timer.prepare(request.batch):
            self._level_heap()  # for the buffers that the calls allocate
        cpu = processor.settle_on(request.cpu)
        return self._timer.time(request.samples, request.batch)._replace(cpu=cpu)

    def profile(self, calls: int) -> dict[tuple[str, str], float]:
        from abreast.worker import profiles

        self._timer.prepare(1)
        return profiles.take(lambda: self._timer.run(calls, 1))

    def look(self, abridge: bool = False) -> Snapshot:
        again = self._prepare()
        output = capture.results(again, self._call(again.fn)[0], self._overwritten)["output"]
        found = trees.snapshot({"output": output}, abridge)
        self._after()
        return found

    def restore(self) -> None:
        """Leave the arguments as they were given."""
        self._work = self._keeper.restore()

    def _prepare(self) -> Work:
        if not self._job.renew:
            self.restore()
        elif self._renews:
            self._work = self._job.renew()
        self._flush()
        for wait in waiting.device_waits():
            wait(None)
        return self._work

    def _after(self) -> None:
        if self._job.after:
            self._job.after()

    def _call(self, function: Callable[..., Any]) -> tuple[Any, Block]:
        """One call of a function whose shape is not known yet."""
        arrays = waiting.jax_arrays()  # held, so that no new array takes the id of an old one
        activity = processor.activity()
        cpu, start = time.thread_time(), time.perf_counter()
        result = function(*self._work.args, **self._work.kwargs)
        wall = time.perf_counter() - start
        if awaited := inspect.isawaitable(result):
            result = waiting.finish(result)
        shape = timer.Shape(awaited, isinstance(result, Timed), waiting.waits_for(result, set(map(id, arrays))))
        for wait in shape.waits:
            wait(result)
        if shape.awaited or shape.waits:
            wall = time.perf_counter() - start
        if shape.self_timed:
            wall, result = timer.own_reading(result), result.output
        reading = timer.block([wall], [time.thread_time() - cpu], 1, processor.activity().since(activity), shape)
        if function is self._work.fn:
            self._shape = shape
        return result, reading

    def _first_call(self, request: OpenCase, scale: memory.PeakMemoryMeter | None) -> tuple[Block, int | None]:
        self._seed(request.seed)
        processor.settle_on(None)
        if scale:
            scale.before_call(copied=request.check)
        self.output, reading = self._call(self._work.fn)
        return reading, scale.after_call() if scale else None

    def _checked_call(
        self, request: OpenCase, scale: memory.PeakMemoryMeter | None
    ) -> tuple[Block, int | None, CapturedOutputs]:
        job, work = self._job, self._work
        given, restore_gradients = capture.checksums(work, modules=True), gradients.keep(work)
        watch = OutputCapture(work, work.fn)
        try:
            first, peak = self._first_call(request, scale)
        except BaseException:
            watch.tap.close()  # in `measure`, the tensors are the caller's
            raise
        peak = None if watch.tap.caught else peak  # the copies of its gradients are not the work's memory
        overwritten = self._overwritten = watch.overwritten()
        abridge = request.abridge and not work.reference
        result = watch.snapshot(None if job.value else self.output, overwritten, self._keeper.work, abridge)
        self._notes += watch.notes
        self._refuse_lazy_work()

        reference = None
        if work.reference:
            self.restore()
            restore_gradients()
            self._seed(request.seed)
            other = OutputCapture(self._work, work.reference)
            expected, _ = self._call(work.reference)
            reference = other.snapshot(expected, other.overwritten(), self._keeper.work)
            self.restore()
            restore_gradients()
        self._after()
        self._keeper.narrow(() if job.renew else overwritten)
        if self._keeper and job.repeatable and not watch.is_restored(self._prepare()):
            self._notes.append(
                Note(
                    "not-restored",
                    "It overwrites an argument that cannot be restored, so later calls get other inputs.",
                )
            )

        repeats = False
        # A cache that is filled wrongly, or a wrong update of state, shows only from the second call on.
        if request.recheck and job.repeatable and result.has_values and first.wall < _RECHECK_UNDER:
            second = self.look(result.is_abridged).parts["output"]
            repeats = second == result.parts["output"]
            result.parts[SECOND_OUTPUT] = result.parts["output"] if repeats else second
        return first, peak, CapturedOutputs(given, tuple(overwritten), result, reference, origins.facts(), repeats)

    def _refuse_lazy_work(self) -> None:
        """Two ways of timing nothing."""
        if inspect.isgenerator(self.output) or inspect.isasyncgen(self.output):
            self._notes.append(
                Note("generator", "It returns a generator, whose body is not timed. Consume it in the work.")
            )
        for name, value in inputs.named(self._work).items():
            if self._job.repeatable and not self._job.renew and restoring.is_used_up(value):
                raise UsageError(f"The first call uses up the iterator in {name}. Pass a list, or make it in the work.")

    def _is_renewal_needless(self, first: Block) -> bool:
        fresh, repeated = [], []
        for _ in range(2):
            began = time.perf_counter()
            self._prepare()
            if time.perf_counter() - began < max(_DEAR_RENEWAL, first.wall):
                return False
            fresh += self._call(self._work.fn)[1].seconds
            try:
                repeated += self._call(self._work.fn)[1].seconds
            except Exception:  # the call used its state up
                return False
        return 1 / _ALIKE < min(repeated) / max(min(fresh), 1e-9) < _ALIKE


def _dtype(work: Work) -> str:
    dtypes = (str(own.dtype).removeprefix("torch.") for own in inputs.named(work).values() if tensors.is_tensor(own))
    return next((dtype for dtype in dtypes if dtype.startswith(("float", "bfloat"))), "float32")


def as_work(made: object) -> Work:
    """What a benchmark returned, as a Work."""
    if isinstance(made, Work):
        return made
    if not callable(made):
        raise UsageError(
            f"The benchmark returned {type(made).__name__}, but must return the work to time. "
            "Write `return lambda: f(x)` or `return abreast.Work(f, args=(x,))`."
        )
    return Work(made)
