"""The worker's main loop, which answers the requests that `protocol.py` defines."""

import atexit
import contextlib
import faulthandler
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator
from typing import IO

from abreast.common.names import CaseId
from abreast.worker import seeds, suites
from abreast.worker.api import Timed
from abreast.worker.case_runner import CaseRunner, Job
from abreast.worker.failures import failure_of
from abreast.worker.goldens.replay import replay
from abreast.worker.labels import without_credentials
from abreast.worker.protocol import (
    Block,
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
    Request,
    TimeCalls,
    receive,
    send,
)
from abreast.worker.suites.case import Case
from abreast.worker.system import layout, memory, processor


class Worker:
    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests = requests
        self._replies = replies
        self._pid = os.getpid()

    def serve(self) -> None:
        """Answer requests until the engine closes the pipe."""
        request = next(self._incoming(), None)
        if request is not None:
            assert isinstance(request, LoadSuite), request
            suites.load_and_serve(request, self._serve_suite)

    def _incoming(self) -> Iterator[Request]:
        with contextlib.suppress(EOFError):
            while True:
                yield receive(self._requests)

    def _reply(self, message: object) -> None:
        if os.getpid() != self._pid:  # The work forked, and its child returned here. Only the parent may reply.
            os._exit(0)
        send(self._replies, message)

    def _serve_suite(self, cases: list[Case], failures: dict[str, Failure]) -> None:
        """Reply to `LoadSuite`, and then answer the requests that come while no case is open."""
        masked = without_credentials([case.info for case in cases])
        cases = [
            case._replace(info=info._replace(unmasked_id=case.info.id))
            for case, info in zip(cases, masked, strict=True)
        ]
        cases_by_id = {case.info.id: case for case in cases}
        self._reply(CaseListing([case.info for case in cases], failures))
        for request in self._incoming():
            if isinstance(request, CallFunction):
                self._reply(_call_function(request))
                continue
            assert isinstance(request, (OpenCase, Replay, QuerySpace)), request
            case = cases_by_id.get(request.id)
            if case is None:
                self._reply(_missing_case(request.id, failures))
            elif isinstance(request, QuerySpace):
                self._reply(_query_space(case, request))
            elif isinstance(request, Replay):
                self._reply(_replay(case, request))
            else:
                self._reply(self._run_case(case, request))

    def _run_case(self, case: Case, request: OpenCase) -> ClosedCase | Failure:
        """Set the case up, serve requests until it is closed, and return the reply to the last of them.

        The requests are served from inside the case, because a pytest test cannot be left and entered again.
        """
        skip_reason: str | None = "The test never calls its benchmark fixture."

        def measure_job(job: Job) -> Timed:
            nonlocal skip_reason
            # If the first call raises and the test still passes, this is the reason that remains.
            skip_reason = "The timed function raises an exception, which the test expects."
            runner = CaseRunner(job, seeds.seed, heap.realign)
            opened = runner.open(request, memory_meter)
            self._reply(opened)
            skip_reason = None
            last_block = self._serve_open_case(runner) or opened.first
            return Timed(last_block.seconds[-1], runner.output)

        heap = layout.HeapPadding(request.layout_seed)
        heap.realign()
        memory_meter = memory.PeakMemoryMeter.if_possible() if request.measure_memory else None
        folder = os.getcwd()
        try:
            seeds.seed(0)
            if request.knobs and case.run_with_knobs:
                case.run_with_knobs(request.knobs, measure_job)
            else:
                case.run(measure_job)
        except BaseException as error:
            return failure_of(error)
        finally:
            os.chdir(folder)
            heap.release()
        return Failure("skipped", skip_reason, "skipped") if skip_reason else ClosedCase()

    def _serve_open_case(self, runner: CaseRunner) -> Block | None:
        """Answer requests until `CloseCase`, and return the last block that was timed."""
        block = None
        for request in self._incoming():
            if isinstance(request, CloseCase):
                break
            if isinstance(request, TimeCalls):
                block = runner.time(request)
                self._reply(block)
            elif isinstance(request, CaptureOutput):
                self._reply(runner.capture_output(request))
            elif isinstance(request, Profile):
                self._reply(runner.profile(request.calls))
            else:
                assert isinstance(request, CallFunction), request
                self._reply(_call_function(request))
        return block


def _missing_case(case_id: str, failures: dict[str, Failure]) -> Failure:
    """Return why this process lacks a case that an earlier one listed."""
    file, name = CaseId.parse(case_id)
    if import_failure := failures.get(file or name):  # The id of a whole file has only one part.
        return import_failure
    return Failure("failed", "The case is missing in a new process, because its name is not stable.")


def _replay(case: Case, request: Replay) -> ReplayResult | Failure:
    results = []

    def replay_job(job: Job) -> Timed:
        results.append(replay(job.work, request))
        return Timed(0.0)

    try:
        seeds.seed(0)
        case.run(replay_job)
    except BaseException as error:
        return failure_of(error)
    return results[0]


def _query_space(case: Case, request: QuerySpace) -> object:
    try:
        return getattr(case.space, request.method)(*request.arguments)
    except BaseException as error:
        return failure_of(error)


def _call_function(request: CallFunction) -> object:
    try:
        return pkgutil.resolve_name(request.function)(request.argument)
    except BaseException as error:
        return failure_of(error)


def _prepare_process(layout_seed: int) -> None:
    sys.path[:] = [entry for entry in sys.path if entry]  # `python -c` adds the current folder, as "".
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=False)  # The engine sends this to learn where a case hangs.
    memory.yield_to_out_of_memory_killer()
    if cpus := os.environ.get("ABREAST_CPUS"):
        processor.pin(map(int, cpus.split(",")))
    layout.shift_addresses(layout_seed)
    sys.meta_path.insert(0, seeds.SeedOnImport())


def main() -> None:
    """Run a worker. Its arguments are the seed of its memory layout and the descriptors of its two pipes."""
    layout_seed, requests, replies = map(int, sys.argv[1:])
    del sys.argv[1:]
    os.set_inheritable(requests, False)
    os.set_inheritable(replies, False)
    _prepare_process(layout_seed)
    with contextlib.suppress(BrokenPipeError):
        Worker(os.fdopen(requests, "rb"), os.fdopen(replies, "wb")).serve()
    # Run the benchmarks' clean-ups, but wait neither for their threads nor for the interpreter's slow teardown.
    atexit._run_exitfuncs()
    os._exit(0)
