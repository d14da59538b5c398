"""The messages that the engine and a worker process exchange.

The engine sends one request and waits for its reply. The first request is always `LoadSuite`.

    Request         Reply          The worker
    LoadSuite       CaseListing    imports the benchmark files

  While no case is open:
    OpenCase        OpenedCase     sets a case up and calls it once; the case is then open
    Replay          ReplayResult   sets a case up, runs it on a golden's inputs, and cleans up
    QuerySpace      any value      calls a method of a case's space of knobs

  While a case is open:
    TimeCalls       Block          times some calls
    CaptureOutput   Snapshot       makes one more call and returns its output
    Profile         ProfileTimes   makes some calls under a profiler
    CloseCase       ClosedCase     cleans up after the case

  At either time:
    CallFunction    any value      calls one of abreast's own functions, such as a model's export

The reply to any request may be a `Failure`. If the open case caused it, that case is closed. The worker exits when
the engine closes the pipe of requests. `serve.py` is the worker's end, and `engine/worker_process.py` is the engine's.

Messages are pickled. They hold only builtins and abreast's own types, so the two ends may run different versions of
Python and of any library.
"""

import pickle
from collections.abc import Sequence
from typing import IO, Any, Literal, NamedTuple, TypedDict

from abreast.common.notes import Note

_PICKLE_PROTOCOL = 5  # The default differs between the versions of Python that the two ends may run.


def send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, protocol=_PICKLE_PROTOCOL)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return pickle.load(pipe)


# Failures, which may answer any request.

Status = Literal["ok", "failed", "timeout", "unsupported", "skipped"]
FailureCode = Literal[
    "error",  # the case raised an exception
    "crash",  # its process died
    "timeout",
    "memory",  # it ran out of memory
    "usage",  # the benchmark uses abreast wrongly
    "origin",  # a module came from another side's code
    "absent",  # this side has no such case
    "missing-package",  # it imports a package that the environment lacks
    "missing-module",  # it imports a module that this version of the code lacks
    "missing-name",  # it imports a name that a module lacks
    "skipped",  # it cannot or should not run here
    "not-finite",  # the value that it tracks is NaN or infinite
    "not-measured",  # the run ended before its turn
    "requests",  # no request of a load test succeeded
]


class Failure(NamedTuple):
    """Programs test the `status` and the `code`. Only people read the `reason`."""

    status: Status
    reason: str
    code: FailureCode = "error"


# The user's values, in a form that needs none of the user's libraries.

Tree = Any
"""A value as builtin scalars, `Tensor` and `Opaque`, nested in lists and dicts. See also `nodes.py`."""


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Opaque(NamedTuple):
    """Stands for an object that abreast cannot look into."""

    kind: str  # the name of its class


Leaves = dict[str, Tensor | str]
"""A flattened `Tree`, by path. Each leaf that is not a tensor is written as text."""


StateChange = Literal["none", "changed", "created", "returned"]
"""What calls did to a variable. "created" includes replacing None. "returned" marks a result that abreast collected."""

StateScope = Literal["data", "public", "private", "memo"]
"""Whose business a variable is.

    data      an argument's own data: tensors, containers and the public fields of records
    public    a public attribute of an object
    private   a private attribute, a closure's variable or an optimizer's state, which a refactoring may change
    memo      a private dict or set that is named as a cache, which an optimisation may fill in any way
"""


class StateFact(NamedTuple):
    """Describes one variable of a work's state. See state.py."""

    change: StateChange
    scope: StateScope
    kind: str  # how it is represented, such as `list of float` or `tensor [2, 3]`


StateFacts = dict[int, dict[str, StateFact]]
"""Facts by the number of the call that they follow, and by path. Later calls leave out what has never changed."""


def state_part(path: str, call: int) -> str:
    """Return the name of the part that holds a changed variable after this call."""
    return path if call == 1 else f"{path} after call {call}"


def later_output(call: int) -> str:
    """Return the name of the part that holds the output of a call after the first."""
    return f"output of call {call}"


class Snapshot(NamedTuple):
    """Everything that a call produced, and what the calls after it did."""

    parts: dict[str, Tree]  # "output", and by name any gradients, changed state and later outputs
    has_values: bool  # whether there is anything to compare, apart from the state
    opaque: tuple[str, ...]  # the classes of the objects that were left out
    has_checksums_only: bool = False  # large tensors hold only a checksum, so they can be equal but not close
    state: StateFacts = {}  # noqa: RUF012  (It is never changed in place.)
    gaps: tuple[str, ...] = ()  # a sentence for each thing that could not be observed


# LoadSuite -> CaseListing

SuiteFormat = Literal["abreast", "asv", "pytest", "command", "model"]
"""How a benchmark file is written. Each has a module in `worker/suites/`."""
CaseMetric = Literal["time", "peak_memory", "value"]


class SuiteFile(NamedTuple):
    suite_format: SuiteFormat
    label: str  # the part of its cases' ids before "::"
    path: str  # for a shell command, the command itself
    package: str = ""  # the benchmark folder of an asv suite
    allows_missing_imports: bool = False  # an import that this side lacks fails only the cases that use it


class LoadSuite(NamedTuple):
    """Asks the worker to import these files and list their cases."""

    files: tuple[SuiteFile, ...]
    fixed_values: dict[str, Any]  # the values that `--set` gives to knobs and params
    pytest_args: tuple[str, ...]
    scratch: str  # a temporary folder for this side, which lasts for the whole run
    tree: str  # the folder in which shell commands run
    is_tuning: bool = False  # also list the cases whose default knobs break their constraint


class CaseInfo(NamedTuple):
    """Describes a case. An option that is None is left to the run's settings."""

    id: str  # bench_attention.py::attention[seq=128,impl=tiled]
    name: str  # attention[seq=128,impl=tiled]
    file: str  # bench_attention.py
    params: dict[str, Any]  # as JSON holds them
    problem: str  # attention[seq=128], which is the name without the benchmark's variants
    variant: str | None = None  # tiled
    metric: CaseMetric = "time"
    threshold: float | None = None
    timeout: float | None = None
    rtol: float | None = None
    atol: float | None = None
    settable: tuple[str, ...] = ()  # the names that `--set` may give
    group: str | None = None  # for the suite score, like `weight`
    weight: float | None = None
    has_golden: bool = True
    has_knobs: bool = False
    knobs: dict[str, Any] | None = None  # values to use in place of the defaults
    unmasked_id: str = ""  # the id with any credentials, which identifies its golden and is never saved


class CaseListing(NamedTuple):
    cases: list[CaseInfo]
    failures: dict[str, Failure]  # the files that could not be imported, by label


# TimeCalls -> Block


class TimeCalls(NamedTuple):
    """Asks for `samples` timings, each of `batch` consecutive calls."""

    samples: int
    batch: int  # 1, or a multiple of `timer.UNROLL`
    cpu: int | None = None  # the core to start on
    repeat_setup: bool = True  # repeat the set-up before each call, in suites that ask for that


class Block(NamedTuple):
    """The samples that one request took."""

    seconds: list[float]  # the mean time of a call, for each sample
    batch: int  # the number of calls in a sample
    wall: float  # the seconds for one call, including any untimed work around it
    disturbed: bool  # other processes took time that cannot be subtracted
    cpu: int | None = None  # the core that it started on


# OpenCase -> OpenedCase


class SharedInputs(NamedTuple):
    """A file of the baseline's inputs. A worker writes its own there if the file is missing, and else reads them."""

    path: str
    random: tuple[str, ...] = ()  # the arguments that differ even between two set-ups of the baseline


class GpuTiming(NamedTuple):
    """How work on a GPU is timed."""

    timer: Literal["wall", "events", "graph"] = "wall"
    l2: Literal["warm", "cold"] = "warm"


class OpenCase(NamedTuple):
    """Asks the worker to set a case up and to call it for the first time."""

    id: str
    layout_seed: int = 0  # the seed for the padding of the heap
    seed: int = 0  # the seed of the global random generators, for the first call
    measure_memory: bool = False  # read the peak memory of the first call
    check: bool = False  # return `CapturedOutputs`
    check_second_call: bool = False  # make a second call even if the work has no state, and the call is not quick
    check_seconds: float = 60.0  # the most time for the calls after the first
    checksums_only: bool = False  # send checksums for large tensors, unless the work has a reference
    probe_setup: bool = False  # find out whether repeating the set-up changes the time of a call
    overwritten: tuple[str, ...] = ()  # the arguments to restore before each call, as an earlier check found
    shared_inputs: SharedInputs | None = None
    gpu_timing: GpuTiming = GpuTiming()
    knobs: dict[str, Any] | None = None  # values to use in place of the defaults


class ImportFacts(TypedDict, total=False):
    """What a worker has really imported. These keys become part of its side's `SideFacts`."""

    modules: dict[str, str]  # where each of the project's top-level modules came from
    versions: dict[str, str]  # of those modules, and of numpy, torch and JAX
    torch_threads: int


class CapturedOutputs(NamedTuple):
    """What the engine needs to decide whether a case's outputs are right."""

    inputs: dict[str, int]  # a checksum for each argument, taken before the call
    overwritten: tuple[str, ...]  # the arguments that the call changed, and the inputs in its closure that it used up
    result: Snapshot
    reference: Snapshot | None  # what the work's `reference` produced
    facts: ImportFacts
    repeats: bool = False  # the later calls gave exactly the same output
    has_modules: bool = False  # the work has torch modules, whose submodules can be asked for their outputs


class TrackedValue(NamedTuple):
    """The figure that a benchmark returns in place of being timed, as asv's `track_` benchmarks do."""

    value: float
    unit: str


class Runtime(TypedDict, total=False):
    """What a row ran on, as read back. A backend from another package may add keys of its own."""

    device: str
    gpu: str
    uuid: str  # of the GPU; it is not saved
    sm_clock_mhz: list[int]  # the lowest and the highest seen
    timer: str
    l2: str
    provider: str
    precision: str
    autocast: str
    threads: int
    cached: bool  # a model's build came from the cache
    inputs: Literal["real", "random", "example"]
    input_shapes: str  # of a model's timed batch
    samples: int  # on which a model's outputs were judged
    available_samples: int
    task: str  # what a model's outputs were judged as
    limits: list[str]
    quantiser: str
    self_timed: bool  # the work returns `Timed`
    processes: int  # of a load test's client
    burstiness: float | str


class OpenedCase(NamedTuple):
    """What the set-up and the first call showed."""

    first: Block  # the time of the first call
    peak_memory: int | None = None  # bytes
    value: TrackedValue | None = None
    counts: dict[str, float] | None = None  # the work's `items`, `flops` and `bytes`, where it states them
    batchable: bool = True  # several calls may be timed as one sample
    repeatable: bool = True  # it may be called again without a new set-up
    repeats_setup: bool = False  # its suite repeats the set-up before each call
    can_skip_setup: bool = False  # its set-up is slow, and calls take as long without a new one
    captured: CapturedOutputs | None = None
    notes: tuple[Note, ...] = ()
    device_memory: int | None = None  # bytes
    runtime: Runtime | None = None  # only for work on a GPU
    dtype: str = "float32"  # of its first floating-point argument


# The other requests about the open case.


class CaptureOutput(NamedTuple):
    """Asks for a `Snapshot` of one more call."""

    submodules: bool = False  # its parts are the outputs of the torch submodules, in the order in which they finish


class Profile(NamedTuple):
    """Asks where this many calls spend their time."""

    calls: int


ProfileTimes = dict[tuple[str, str], float]
"""The seconds for all the calls, by kind ("function" or "operator") and name."""


class CloseCase(NamedTuple):
    """Asks the worker to clean up after the open case."""


class ClosedCase(NamedTuple):
    """Says that the clean-up succeeded."""


# Replay -> ReplayResult


class Replay(NamedTuple):
    """Asks the worker to run a case on a golden's inputs."""

    id: str
    inputs: Leaves  # if empty, the work keeps its own
    upstream: dict[str, Tensor]  # the gradients that the backward pass starts from; missing ones are made
    device: str | None = None  # move the arguments there first
    trace_operators: bool = False  # list the torch operators that it runs
    is_recording: bool = False  # make the extra calls that recording a golden needs
    check_gradients: bool = True  # compare its gradients with finite differences
    version: int = 2  # of the golden's format; version 1 holds no state and no later calls
    trace_submodules: bool = False  # return only the outputs of its torch submodules


class ReplayResult(NamedTuple):
    inputs: Leaves
    mismatches: list[str]  # how the work's arguments differ from the stored ones
    results: Leaves
    upstream: dict[str, Tensor]
    gradient_error: str | None  # why its gradients could not be computed
    operators: dict[str, list[str]] | None = None
    state: StateFacts = {}  # noqa: RUF012  (It is never changed in place.)
    gaps: tuple[str, ...] = ()  # a sentence for each thing that could not be observed
    submodules: dict[str, Tensor] | None = None  # their outputs, in a recording or if they were asked for
    omits_state: bool = False  # the work changes state that the request's format version cannot hold
    # The rest come from the extra calls for recording.
    repeats: Sequence[Leaves] = ()  # the results under other seeds
    float64_results: Leaves | None = None  # the results in float64
    reference: Leaves | None = None  # the results of the work's `reference`
    float64_reference: Leaves | None = None  # and those in float64
    gradcheck_error: str | None = None  # how finite differences disagree with its gradients


# Requests whose reply is whatever the function returns.


class QuerySpace(NamedTuple):
    """Asks the worker to call a method of a case's `Space`, which may hold the user's own functions."""

    id: str
    method: str
    arguments: tuple[Any, ...]


class CallFunction(NamedTuple):
    """Asks the worker to call one of abreast's functions inside the measured environment."""

    function: str  # module:name
    argument: object


Request = LoadSuite | OpenCase | Replay | QuerySpace | TimeCalls | CaptureOutput | Profile | CloseCase | CallFunction
