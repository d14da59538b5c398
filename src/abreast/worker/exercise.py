"""One set-up of one case: its first call, which is weighed and checked, and then its timed calls."""

import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from abreast.worker import gradients, inputs, origins, system, timer, trees, waiting
from abreast.worker.api import Timed, Work
from abreast.worker.errors import UsageError
from abreast.worker.protocol import Block, Evidence, Open, Opened, Snapshot, Time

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


class Exercise:
    def __init__(self, job: Job, seed: Callable[[int], None], level_heap: Callable[[], None] = lambda: None) -> None:
        self._job, self._work, self._seed, self._level_heap = job, job.work, seed, level_heap
        self._restorers: dict[str, list[Callable[[], object]]] = {}
        self._notes: list[str] = []
        self._shape = timer.Shape()
        self._renews = True
        self._restore_gradients: Callable[[], None] = lambda: None
        self.output: Any = None

    def open(self, request: Open, scale: system.Scale | None) -> Opened:
        job = self._job
        if request.sharing:
            self._work = inputs.share(self._work, request.sharing)
        arguments = inputs.named(self._work)
        waiting.drain(arguments)
        if scale:
            scale.set_up()
        given = {name: trees.checksum(value, True) for name, value in arguments.items() if request.check}
        before = self._checksums() if request.check else {}
        restored = () if job.renew else request.overwritten
        self._restorers = {name: inputs.keep(arguments[name]) for name in before or restored}
        if request.check:
            self._restore_gradients = gradients.keep(self._work)

        self._seed(request.seed)
        if scale:
            scale.before_call(copied=request.check)
        self.output, first = self._call(self._work.fn)
        peak = scale.after_call() if scale else None
        evidence = self._examine(request, given, before, first) if request.check else None
        if job.after and not evidence:
            job.after()

        prepare = self._prepare if job.renew or self._restorers else None
        self._timer = timer.Timer(self._work, self._shape, prepare, job.after)
        counts = {name: getattr(self._work, name) for name in ("items", "flops", "bytes")}
        value = job.value(self.output) if job.value else None
        if not job.keeps_output:
            self.output = None
        return Opened(
            first,
            job.peak_memory() if job.peak_memory and request.weigh else peak,
            value,
            {name: float(count) for name, count in counts.items() if count is not None},
            self._timer.batchable,
            job.repeatable,
            job.renew is not None,
            request.probe and not job.must_renew and job.repeatable and self._is_renewal_needless(first),
            evidence,
            tuple(self._notes),
        )

    def time(self, request: Time) -> Block:
        self._renews = request.renew
        if self._timer.prepare(request.batch):
            self._level_heap()  # for the buffers that the calls allocate
        cpu = system.settle_on(request.cpu)
        return self._timer.time(request.samples, request.batch)._replace(cpu=cpu)

    def restore(self) -> None:
        """Leave the arguments as they were given."""
        self._restore_gradients()
        self._restore_values()

    def _restore_values(self) -> None:
        for restorers in self._restorers.values():
            for restore in restorers:
                restore()

    def _prepare(self) -> Work:
        self._restore_values()
        if self._job.renew and self._renews:
            self._work = self._job.renew()
        for wait in waiting.device_waits():
            wait(None)
        return self._work

    def _call(self, function: Callable[..., Any]) -> tuple[Any, Block]:
        """One call of a function whose shape is not known yet."""
        arrays = waiting.jax_arrays()  # held, so that no new array takes the id of an old one
        activity = system.activity()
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
        reading = timer.block([wall], [time.thread_time() - cpu], 1, system.activity().since(activity), shape)
        if function is self._work.fn:
            self._shape = shape
            if inspect.isgenerator(result) or inspect.isasyncgen(result):
                self._notes = ["It returns a generator, whose body is not timed. Consume it in the work."]
        return result.result() if waiting.is_future(result) else result, reading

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

    def _checksums(self) -> dict[str, int]:
        return {name: trees.checksum(value) for name, value in inputs.named(self._work).items()}

    def _overwritten(self, before: dict[str, int]) -> list[str]:
        return [name for name, now in self._checksums().items() if now != before.get(name)]

    def _parts(self, output: Any, overwritten: Iterable[str]) -> dict[str, Any]:
        arguments = inputs.named(self._work)
        written = {name: arguments[name] for name in overwritten}
        if output is None and written:  # in-place work: what it wrote is its result
            return {"output": written if len(written) > 1 else next(iter(written.values()))}
        return {"output": output, **written}

    def _snapshot(self, function: Callable[..., Any], output: Any, overwritten: list[str]) -> Snapshot:
        found = gradients.gradients(self._work, function, output)
        if failed := [value for value in found.values() if isinstance(value, gradients.NoBackward)]:
            self._notes.append(f"Its backward pass raised {failed[0].reason}")
            found = dict.fromkeys(found)
        return trees.snapshot(self._parts(output, overwritten) | found)

    def _examine(self, request: Open, given: dict[str, int], before: dict[str, int], first: Block) -> Evidence:
        """Everything that the outputs are judged by. It leaves only the overwritten arguments to be restored."""
        job = self._job
        overwritten = self._overwritten(before)
        result = self._snapshot(self._work.fn, self.output, overwritten)
        reference = second = None
        repeats = False
        if self._work.reference:
            self.restore()
            self._seed(request.seed)
            expected = self._call(self._work.reference)[0]
            reference = self._snapshot(self._work.reference, expected, self._overwritten(before))
            self.restore()
        if job.after:
            job.after()
        self._restorers = {name: self._restorers[name] for name in overwritten if not job.renew}

        # A cache that is filled wrongly shows only from the second call on.
        if request.recheck and job.repeatable and result.has_values and first.wall < _RECHECK_UNDER:
            self._prepare()
            second = trees.snapshot(self._parts(self._call(self._work.fn)[0], overwritten))
            if repeats := second.parts["output"] == result.parts["output"]:
                second = None
            if job.after:
                job.after()
        if job.value:
            result = trees.snapshot({"output": None})
        return Evidence(given, tuple(overwritten), result, second, reference, origins.facts(), repeats)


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
