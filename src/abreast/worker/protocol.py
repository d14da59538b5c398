"""The requests that a worker answers, and its replies.

    Load  -> Listing   once, to import the benchmark files
    Open  -> Opened    set a case up and call it for the first time
    Time  -> Block     time some calls of the open case; any number of times
    Look  -> Snapshot  the output of one more call of the open case
    Profile -> dict    where some calls of the open case spend their time
    Close -> Closed    clean up after the open case
    Replay -> Replayed set a case up, run it on a golden's inputs, and clean up
    Consult -> anything  call a method of a case's space of knobs
    Call  -> anything  call one of abreast's own functions, such as a model's export

A `Failure` may answer any of them, and ends the open case. Messages are pickled over a pair of pipes. They
hold builtins and the types of this module alone, so the two ends may run different Pythons and libraries.
"""

import pickle
from collections.abc import Sequence
from typing import IO, Any, Literal, NamedTuple, TypedDict

from abreast.common.notes import Note

Form = Literal["abreast", "asv", "pytest", "command", "model"]
Status = Literal["ok", "failed", "timeout", "unsupported", "skipped"]
Tree = Any
"""A result without its classes: builtin scalars, `Tensor` and `Opaque`, in lists and dicts."""


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


Leaves = dict[str, Tensor | str]
"""A tree's tensors, and its other values as text, by their paths."""


class Opaque(NamedTuple):
    """Stands for an object that abreast cannot look into."""

    kind: str


class Snapshot(NamedTuple):
    """What a call gave: its `output`, and by name any overwritten arguments and gradients."""

    parts: dict[str, Tree]
    has_values: bool
    opaque: tuple[str, ...]
    is_abridged: bool = False  # its large tensors hold checksums, so it can only be found identical to another


class SuiteFile(NamedTuple):
    form: Form
    label: str  # starts the ids of its cases
    path: str  # the shell command, for that form
    package: str = ""  # the benchmark folder of an asv suite
    is_forgiven: bool = False  # for importing what this side lacks


class LoadSuite(NamedTuple):
    files: tuple[SuiteFile, ...]
    fixed: dict[str, Any]  # values for knobs and params
    pytest_args: tuple[str, ...]
    scratch: str  # a folder of this side's own, which lasts for the run
    tree: str  # where commands run
    tunes: bool = False  # so that a case counts even where its default knobs are forbidden


class CaseInfo(NamedTuple):
    id: str
    name: str
    file: str
    params: dict[str, Any]
    problem: str  # the name without the benchmark's own variants
    variant: str | None = None
    metric: Literal["time", "peak_memory", "value"] = "time"
    threshold: float | None = None
    timeout: float | None = None
    rtol: float | None = None
    atol: float | None = None
    settable: tuple[str, ...] = ()
    group: str | None = None
    weight: float | None = None
    has_golden: bool = True
    has_knobs: bool = False
    knobs: dict[str, Any] | None = None  # in place of its defaults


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
    "not-measured",  # the run ended before its turn
    "requests",  # no request of a load test succeeded
]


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
    inputs: Literal["real", "random"]
    processes: int  # of a load test's client
    burstiness: float | str


class Failure(NamedTuple):
    """Programs test the `status` and the `code`. Only people read the `reason`."""

    status: Status
    reason: str
    code: FailureCode = "error"


class CaseListing(NamedTuple):
    cases: list[CaseInfo]
    failures: dict[str, Failure]  # by file label


class SharedInputs(NamedTuple):
    """A file of the baseline's inputs: whoever finds it missing writes it, and the others take it over."""

    path: str
    random: tuple[str, ...] = ()  # arguments that differ even between two set-ups of the baseline


class GpuTiming(NamedTuple):
    """How work on a GPU is timed."""

    timer: Literal["wall", "events", "graph"] = "wall"
    l2: Literal["warm", "cold"] = "warm"


class CallFunction(NamedTuple):
    function: str  # module:name
    argument: object


class QuerySpace(NamedTuple):
    id: str
    method: str
    arguments: tuple[Any, ...]


class OpenCase(NamedTuple):
    id: str
    layout: int = 0  # seeds the padding of the heap
    seed: int = 0  # seeds the first call
    measure_memory: bool = False  # read peak memory
    check: bool = False  # return Evidence
    recheck: bool = False  # and look at a second call's output too
    abridge: bool = False  # unless there is a reference to compare with
    probe: bool = False  # find out whether renewal is needless
    overwritten: tuple[str, ...] = ()  # arguments to restore before each call
    sharing: SharedInputs | None = None
    meter: GpuTiming = GpuTiming()
    knobs: dict[str, Any] | None = None


class CapturedOutputs(NamedTuple):
    inputs: dict[str, int]  # a checksum for each argument
    overwritten: tuple[str, ...]
    result: Snapshot
    reference: Snapshot | None
    facts: dict[str, Any]
    repeats: bool = False  # a second call gave the very same


class Block(NamedTuple):
    seconds: list[float]  # for one call, in each sample
    batch: int  # calls in a sample
    wall: float  # for one call, with any untimed work around it
    disturbed: bool  # other processes took time that cannot be subtracted
    cpu: int | None = None  # the core that it started on


class OpenedCase(NamedTuple):
    first: Block
    peak_memory: int | None = None
    value: tuple[float, str] | None = None
    counts: dict[str, float] | None = None
    batchable: bool = True
    repeatable: bool = True
    renewable: bool = False  # its suite repeats the set-up before each call
    renewal_is_needless: bool = False  # its set-up is dear, and calls take as long without a new one
    captured: CapturedOutputs | None = None
    notes: tuple[Note, ...] = ()
    device_memory: int | None = None
    runtime: dict[str, Any] | None = None  # of work on a GPU
    dtype: str = "float32"  # of its first floating-point argument


class TimeCalls(NamedTuple):
    samples: int
    batch: int
    cpu: int | None = None  # the core to start on
    renew: bool = True  # repeat the set-up before each call, in suites that ask for it


class CaptureOutput(NamedTuple):
    pass


class Profile(NamedTuple):
    calls: int


class CloseCase(NamedTuple):
    pass


class ClosedCase(NamedTuple):
    pass


class Replay(NamedTuple):
    id: str
    inputs: Leaves  # empty: the work's own
    upstream: dict[str, Tensor]
    device: str | None = None  # to move the arguments to
    traces: bool = False  # its torch operators
    studies: bool = False  # as for recording
    checks_gradients: bool = True


class ReplayResult(NamedTuple):
    inputs: Leaves
    mismatches: list[str]  # between the work's arguments and the stored ones
    results: Leaves
    upstream: dict[str, Tensor]
    trouble: str | None  # with its gradients
    operators: dict[str, list[str]] | None = None
    repeats: Sequence[Leaves] = ()
    wide: Leaves | None = None  # in float64
    reference: Leaves | None = None
    wide_reference: Leaves | None = None
    contradiction: str | None = None  # by finite differences


def send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return pickle.load(pipe)
