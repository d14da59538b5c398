"""`abreast.load`: finds or starts the servers, and hands them to a sweep."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.commands.load.client.endpoints import Endpoint
from abreast.commands.load.client.target import ConnectionOptions, parse_target
from abreast.commands.load.gpus import gpus_by_server
from abreast.commands.load.launch import PORT, free_port, launched
from abreast.commands.load.plan import BURST_ARRIVALS, BURSTINESS, LoadPlan, make_plan
from abreast.commands.load.result import LoadRun
from abreast.commands.load.server import Server
from abreast.commands.load.sweep import Sweep
from abreast.commands.load.sweep_results import SweepResults
from abreast.commands.shared import hosts
from abreast.commands.shared.keywords import public
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder, keeping_partial_results
from abreast.commands.shared.settings import DEFAULT_TIMEOUT, resolve, settings_among, texts
from abreast.common.digests import digest
from abreast.common.errors import UsageError
from abreast.common.names import number_repeats
from abreast.common.progress import ProgressCallback
from abreast.common.redaction import credentials, protect
from abreast.results.row import NO_VARIANT

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster

_WAIT_SECONDS = 60.0
_LAUNCH_WAIT_SECONDS = 1800.0  # A large model can take this long to load.
_HASH_ROUNDS = 100_000

type _Counts = int | str | Sequence[int | str]
type _Launch = Mapping[str, str] | str | Sequence[str]


@public
def load(
    url: str | Sequence[str] | None = None,
    *,
    # The prompts.
    input_len: _Counts | None = None,
    output_len: _Counts | None = None,
    lengths: str | Sequence[str | Sequence[int]] | None = None,
    length_range: float | str | Sequence[float] | None = None,
    prefix_len: int | str | None = None,
    prefixes: int | str | None = None,
    prompts: str | os.PathLike[str] | None = None,
    reuse_prompts: bool = False,
    shuffle: bool = False,
    vllm_sharegpt: bool = False,
    images: int | str | None = None,
    image_size: str | Sequence[int] | None = None,
    batch_size: int | str | None = None,
    turns: int | str | None = None,
    think_time: float | str | None = None,
    seed: int | str | None = None,
    # The load.
    concurrency: _Counts | None = None,
    rate: float | str | Sequence[float | str] | None = None,
    arrivals: str | None = None,
    burstiness: float | str | None = None,
    trace: str | os.PathLike[str] | None = None,
    trace_unit: str | None = None,
    speed: float | str | None = None,
    burst: bool = False,
    requests: int | str | None = None,
    duration: float | str | None = None,
    until_stable: bool = False,
    slo: str | Sequence[str] | None = None,
    goodput: str | Sequence[str] | None = None,
    find_capacity: bool = False,
    # The server.
    model: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
    stream: bool = True,
    force_length: bool = True,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | str | None = None,
    api_key_env: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    insecure: bool = False,
    launch: _Launch | None = None,
    wait: float | str | None = None,
    warmup: int | str | None = None,
    warmup_at_load: int | str | None = None,
    gpus: _Counts | Mapping[str, int] | None = None,
    price: float | str | None = None,
    # The run.
    processes: int | str | None = None,
    cluster: str | None = None,
    resume: bool = False,
    threshold: float | str | None = None,
    timeout: float | str | None = None,
    max_time: float | str | None = None,
    max_pairs: int | None = None,
    store: str | os.PathLike[str] | None = None,
    save_requests: str | os.PathLike[str] | None = None,
    replies: str | None = None,
    server_metrics: bool = True,
    metadata: Mapping[str, Any] | None = None,
    fail_on: str | Sequence[str] | None = None,
    progress: ProgressCallback | None = None,
) -> LoadRun:
    """Load-test an OpenAI-compatible server. Two or more are compared in alternating windows.

    The keywords are the options of `abreast load`. `launch` maps names to commands that each start a server, at `url`
    or on `{port}`.

    >>> run = abreast.load("http://127.0.0.1:8000", input_len=1024, concurrency=[1, 8], slo="ttft.p99<500ms")
    >>> run.rows[0]["metrics"]["ttft"]["p99"]
    """
    given = {name: value for name, value in locals().items() if value is not None}
    urls = texts(url or [], "url")
    commands = _launch_commands(launch)
    protect(*commands.values())
    header_texts = {str(name): str(value) for name, value in dict(headers or {}).items()}
    connection = ConnectionOptions(endpoint, header_texts, api_key_env, ca_file, bool(insecure))
    names = list(commands) or _server_names(urls, connection)
    plan = make_plan(given, gpus_by_server(gpus, names, commands), _endpoint(urls, connection))
    _check_addresses(plan, urls, commands)

    home = locate([], prefer_git=False).project_dir
    # The project's other settings are meant for its benchmarks, so only its store applies here.
    settings = resolve(None, settings_among(given), {"store": resolve(home, {}).store})
    recorder = Recorder(LoadRun, settings, home, progress)
    private_options = [urls, endpoint, header_texts, commands]
    recorder.update(plan=_plan_digest(plan, recorder.run.metadata, private_options), side_by_side=len(urls) > 1)
    recorder.update(is_gate=plan.has_fail_on and "regression" in settings.fail_on)
    recorder.run.metadata.update(_plan_metadata(plan))

    with contextlib.nullcontext() if cluster is None else hosts.connect(cluster) as client_hosts:
        results = SweepResults(recorder, home, resume)
        sweep = Sweep(plan, recorder, results, launches=len(commands))
        make_server = partial(_make_server, plan, connection, commands, settings.timeout, client_hosts)
        with keeping_partial_results(results.save) as attempt:
            if commands:
                _test_launched_servers(sweep, make_server, commands, urls[0] if urls else None, home)
            else:
                _test_running_servers(sweep, make_server, dict(zip(names, urls, strict=True)), settings.timeout)
    return recorder.publish(results.save(attempt.ending))


def _make_server(
    plan: LoadPlan,
    connection: ConnectionOptions,
    commands: Mapping[str, str],
    timeout: float | None,
    cluster: Cluster | None,
    url: str,
) -> Server:
    command_secrets = [word for command in commands.values() for word in credentials(command)]
    target = parse_target(url, connection).with_secrets(command_secrets)
    return Server(target, plan, timeout or DEFAULT_TIMEOUT, cluster)


def _endpoint(urls: Sequence[str], connection: ConnectionOptions) -> Endpoint:
    """Return the servers' endpoint. If their URLs choose different ones, return the one that takes the least."""
    first, *others = (parse_target(url, connection).endpoint for url in urls or ["localhost"])
    for other in others:
        if other is not first and not (first.generates and other.generates):
            raise UsageError(f"The endpoints {first.name} and {other.name} do different work. Give one kind.")
    return next((endpoint for endpoint in others if not endpoint.has_roles), first)


def _server_names(urls: Sequence[str], connection: ConnectionOptions) -> list[str]:
    if len(urls) > 1:
        return number_repeats(parse_target(url, connection).label for url in urls)
    return [NO_VARIANT]


def _test_running_servers(
    sweep: Sweep, make_server: Callable[[str], Server], urls: Mapping[str, str], timeout: float | None
) -> None:
    servers = [make_server(url) for url in urls.values()]
    for server, name in zip(servers, urls, strict=True):
        server.facts["label"] = name
    sweep.test(servers, default_wait=min(_WAIT_SECONDS, timeout or _WAIT_SECONDS))


def _test_launched_servers(
    sweep: Sweep, make_server: Callable[[str], Server], commands: Mapping[str, str], url: str | None, home: Path
) -> None:
    # This finds a fault in a file of requests before a server takes minutes to start.
    sweep.check_files(make_server(url or "localhost"))
    for name, command in commands.items():
        server = make_server(url or f"http://127.0.0.1:{free_port()}")
        server.facts["label"] = name
        server.facts["command"] = server.target.scrub(command)
        sweep.announce(f"Starting {name}")
        with launched(command, server, home) as check_alive:
            sweep.test([server], _LAUNCH_WAIT_SECONDS, check_alive)


def _launch_commands(launch: _Launch | None) -> dict[str, str]:
    if isinstance(launch, Mapping):
        return dict(launch)
    commands: dict[str, str] = {}
    for text in texts(launch or [], "--launch"):
        name, _, command = text.partition("=")
        if not name or not command or " " in name or name in commands:
            raise UsageError("--launch takes NAME=COMMAND, with a different name each time.")
        commands[name] = command
    return commands


def _check_addresses(plan: LoadPlan, urls: Sequence[str], commands: Mapping[str, str]) -> None:
    if len(urls) > 1 and (commands or plan.until_stable):
        raise UsageError("--launch and --until-stable take one server at a time. Give one address.")
    if urls:
        return
    advice = "Give the server's address, such as http://127.0.0.1:8000"
    if not commands:
        raise UsageError(f"{advice}.")
    if not all(PORT in command for command in commands.values()):
        raise UsageError(f"{advice}, or put {PORT} in every command of --launch.")


def _plan_digest(plan: LoadPlan, metadata: Mapping[str, str], private_options: object) -> str:
    """Return a digest that is the same for the runs that can resume each other."""
    # The private options may hold a key. A slow hash keeps a saved run from helping to guess it.
    private_digest = hashlib.pbkdf2_hmac("sha256", digest(private_options).encode(), b"abreast load", _HASH_ROUNDS)
    return digest(
        plan._replace(wait=None, save_requests=None, has_fail_on=False),
        metadata,
        _file_digest(plan),
        private_digest.hex(),
    )


def _file_digest(plan: LoadPlan) -> str | None:
    """Return a digest of the file of requests. If it cannot be read, its reader says why later."""
    path = plan.prompts or plan.trace
    if path and path.is_file():
        with contextlib.suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _plan_metadata(plan: LoadPlan) -> dict[str, str]:
    """Return the facts about the plan that the rows' params do not hold."""
    facts = {}
    if any(load.rate for load in plan.loads):
        names = {BURSTINESS["poisson"]: "Poisson", BURSTINESS["constant"]: "constant"}
        facts["arrivals"] = names.get(plan.burstiness, f"gamma, burstiness {plan.burstiness:g}")
    lengths = plan.lengths[0]
    if lengths.min_share < lengths.max_share:
        facts["lengths"] = f"from {lengths.min_share:.0%} to {lengths.max_share:.0%} of those named"
    if plan.slo:
        facts["slo"] = ", ".join(map(str, plan.slo))
    if plan.gpus:
        counts = list(plan.gpus.values())
        facts["gpus"] = ", ".join(map(str, counts if len(set(counts)) > 1 else counts[:1]))
    if plan.price:
        facts["price"] = f"${plan.price:g} a GPU hour" + ("" if plan.gpus else ", for 1 GPU")
    if plan.is_burst:
        facts["arrivals"] = BURST_ARRIVALS
    if fields := [name if value is not None else f"no {name}" for name, value in plan.extra_body.items()]:
        facts["extra body"] = ", ".join(fields)
    return facts
