"""The worker's main loop: answers the requests of `protocol`."""

import atexit
import contextlib
import faulthandler
import os
import pkgutil
import signal
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from abreast.worker import seeds, suites
from abreast.worker.api import Timed
from abreast.worker.case_runner import CaseRunner, Job
from abreast.worker.goldens.replay import replay
from abreast.worker.protocol import (
    CallFunction,
    CaptureOutput,
    CaseListing,
    CloseCase,
    ClosedCase,
    Failure,
    LoadSuite,
    OpenCase,
    Profile,
    QuerySpace,
    Replay,
    ReplayResult,
    receive,
    send,
)
from abreast.worker.suites.case import Case, failure
from abreast.worker.system import layout, memory, processor


class Worker:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests, self._replies = requests, replies
        self._pid = os.getpid()

    def serve(self) -> None:
        for load in self._incoming():
            assert isinstance(load, LoadSuite)
            suites.host(load, self._serve_cases)

    def _incoming(self) -> Iterator[Any]:
        with contextlib.suppress(EOFError):
            while True:
                yield receive(self._requests)

    def _reply(self, message: object) -> None:
        if os.getpid() != self._pid:  # the work forked, and its child came back here
            os._exit(0)
        send(self._replies, message)

    def _serve_cases(self, cases: list[Case], failures: dict[str, Failure]) -> None:
        by_id = {case.info.id: case for case in cases}
        self._reply(CaseListing([case.info for case in cases], failures))
        for request in self._incoming():
            if isinstance(request, CallFunction):
                self._reply(_call(request))
            elif isinstance(request, QuerySpace):
                self._reply(_attempt(getattr(by_id[request.id].space, request.method), *request.arguments))
            elif case := by_id.get(request.id):
                self._reply(_replay(case, request) if isinstance(request, Replay) else self._visit(case, request))
            elif broken := failures.get(request.id.partition("::")[0]):
                self._reply(broken)
            else:
                self._reply(Failure("failed", "It is missing in a new process: its name is not stable."))

    def _visit(self, case: Case, request: OpenCase) -> ClosedCase | Failure:
        """Set the case up and serve requests from inside it, since a pytest test cannot be left and re-entered."""
        unvisited: str | None = "The test never calls its benchmark fixture."

        def hold(job: Job) -> Timed:
            nonlocal unvisited
            unvisited = "Its work raises an exception, which the test expects."
            exercise = CaseRunner(job, seeds.seed, heap.level)
            self._reply(opened := exercise.open(request, scale))
            unvisited, block = None, opened.first
            for step in self._incoming():
                if isinstance(step, CloseCase):
                    break
                if isinstance(step, CallFunction):
                    self._reply(_call(step))
                elif isinstance(step, CaptureOutput):
                    self._reply(exercise.look())
                elif isinstance(step, Profile):
                    self._reply(exercise.profile(step.calls))
                else:
                    self._reply(block := exercise.time(step))
            return Timed(block.seconds[-1], exercise.output)

        heap = layout.Heap(request.layout)
        heap.level()
        scale = memory.PeakMemoryMeter.if_possible() if request.measure_memory else None
        folder = os.getcwd()
        try:
            seeds.seed(0)
            case.with_knobs(request.knobs, hold) if request.knobs and case.with_knobs else case.run(hold)
        except BaseException as error:
            return failure(error)
        finally:
            os.chdir(folder)
            heap.release()
        return Failure("skipped", unvisited) if unvisited else ClosedCase()


def _replay(case: Case, request: Replay) -> ReplayResult | Failure:
    found = []

    def hold(job: Job) -> Timed:
        found.append(replay(job.work, request))
        return Timed(0.0)

    try:
        seeds.seed(0)
        case.run(hold)
    except BaseException as error:
        return failure(error)
    return found[0]


def _call(request: CallFunction) -> Any:
    return _attempt(lambda: pkgutil.resolve_name(request.function)(request.argument))


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except BaseException as error:
        return failure(error)


def main() -> None:
    seed, *descriptors = map(int, sys.argv[1:])
    del sys.argv[1:]
    sys.path[:] = [entry for entry in sys.path if entry]  # not the current folder, which `-c` adds
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # asks where a hung case is
    memory.yield_to_out_of_memory_killer()
    if cpus := os.environ.get("ABREAST_CPUS"):
        processor.pin(map(int, cpus.split(",")))
    layout.begin(seed)
    sys.meta_path.insert(0, seeds.SeedOnImport())
    with contextlib.suppress(BrokenPipeError):
        Worker(os.fdopen(descriptors[0], "rb"), os.fdopen(descriptors[1], "wb")).serve()
    # Run the benchmarks' clean-ups, but wait neither for their threads nor for the interpreter's slow teardown.
    atexit._run_exitfuncs()
    os._exit(0)
