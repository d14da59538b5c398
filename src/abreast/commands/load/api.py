"""Finds the servers, and hands them to a sweep."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.commands.load import launch as launching
from abreast.commands.load.client.discovery import Unreachable
from abreast.commands.load.client.endpoint import Endpoint, endpoint
from abreast.commands.load.plan import OPTIONS, LoadPlan, plan
from abreast.commands.load.result import LoadRun
from abreast.commands.load.server import Server
from abreast.commands.load.sweep import Sweep
from abreast.commands.shared import hosts
from abreast.commands.shared.location import locate
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.run import Interrupted
from abreast.commands.shared.settings import DEFAULT_TIMEOUT, resolve, texts
from abreast.common.digests import digest
from abreast.common.errors import OutOfTime, UsageError
from abreast.common.names import distinct
from abreast.common.progress import Progress, ProgressCallback
from abreast.common.redaction import credentials
from abreast.results import store
from abreast.results.row import NO_VARIANT

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster

_WAIT, _LAUNCH_WAIT = 60.0, 1800.0
_CONNECTION = ("endpoint", "headers", "api_key_env", "ca_file", "insecure")


def load(
    url: str | Sequence[str] | None = None,
    *,
    launch: Mapping[str, str] | str | Sequence[str] | None = None,
    resume: bool = False,
    cluster: str | None = None,
    progress: ProgressCallback | None = None,
    **options: Any,
) -> LoadRun:
    """Load-test an OpenAI-compatible server. Two or more are compared in alternating windows.

    `launch` maps names to commands that each start a server at `url`, or on `{port}`. `options` are the
    command's, such as `input_len`, `output_len`, `concurrency`, `rate`, `requests` and `slo`.
    """
    given = {name: value for name, value in options.items() if value is not None}
    with contextlib.nullcontext() if cluster is None else hosts.connected(cluster) as generators:
        return _load(url, launch, resume, generators, progress, given)


def _load(
    url: str | Sequence[str] | None,
    launch: Mapping[str, str] | str | Sequence[str] | None,
    resume: bool,
    cluster: Cluster | None,
    progress: ProgressCallback | None,
    given: dict[str, Any],
) -> LoadRun:
    wanted = plan({name: given.pop(name) for name in OPTIONS if name in given})
    link = {name: given.pop(name, None) for name in _CONNECTION}
    home = locate([], prefer_git=False).home
    recorder = Recorder(LoadRun, resolve(None, given, {"store": resolve(home, {}).store}), home, progress)
    urls, commands = texts(url or [], "url"), _commands(launch)
    if len(urls) > 1 and (commands or wanted.until_stable):
        raise UsageError("--launch and --until-stable take one server at a time. Give one address.")
    if not urls and not (commands and all(launching.PORT in command for command in commands.values())):
        other = f", or put {launching.PORT} in every command of --launch" if commands else ""
        raise UsageError(f"Give the server's address, such as http://127.0.0.1:8000{other}.")
    headers = {str(key): str(value) for key, value in dict(link["headers"] or {}).items()}

    def server(name: str | None, address: str) -> Server:
        target = endpoint(
            address, link["endpoint"], headers, link["api_key_env"], link["ca_file"], bool(link["insecure"])
        )
        target = target.hiding(word for command in commands.values() for word in credentials(command))
        return Server(name or target.label, target, wanted, recorder.settings.timeout or DEFAULT_TIMEOUT, cluster)

    servers = [server(None if len(urls) > 1 else NO_VARIANT, address) for address in urls]
    for one, name in zip(servers, distinct(one.name for one in servers), strict=True):
        one.name = one.facts["label"] = name
    private = [urls, link["endpoint"], headers, commands]
    about = [wanted._replace(wait=None), recorder.run.metadata, _contents(wanted), _sealed(private)]
    recorder.update(plan=digest(*about), side_by_side=len(urls) > 1)
    recorder.run.metadata.update(_described(wanted))
    total = len(wanted.shapes) * len(wanted.loads) * max(1, len(commands))
    sweep = Sweep(wanted, recorder, total, _earlier(home, recorder) if resume else None)
    try:
        if commands:  # a fault in a file is found before a server takes minutes to start
            sweep.estimate(wanted.shapes[0], server(None, urls[0] if urls else "localhost"))
        else:
            _test(sweep, recorder, servers, _wait(wanted, recorder.settings.timeout), lambda: None)
        for name, command in commands.items():
            started = server(name, urls[0] if urls else f"http://127.0.0.1:{launching.free_port()}")
            started.facts["command"] = started.target.scrub(command)
            _test_launched(
                sweep, recorder, started, command, started.target, _LAUNCH_WAIT if wanted.wait is None else wanted.wait
            )
    except OutOfTime:
        return recorder.publish(sweep.save("out of time"))
    except KeyboardInterrupt:
        raise Interrupted(sweep.save("interrupted")) from None
    return recorder.publish(sweep.save("complete"))


def _contents(wanted: LoadPlan) -> str | None:
    """A digest of the file of requests. Its reader says what is wrong with it."""
    if (path := wanted.prompts or wanted.trace) and path.is_file():
        with contextlib.suppress(OSError), path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _sealed(private: object) -> str:
    """A slow hash, so that a saved run does not help to guess a key."""
    return hashlib.pbkdf2_hmac("sha256", digest(private).encode(), b"abreast load", 100_000).hex()


def _wait(wanted: LoadPlan, timeout: float | None) -> float:
    return min(_WAIT, timeout or _WAIT) if wanted.wait is None else wanted.wait


def _commands(launch: Mapping[str, str] | str | Sequence[str] | None) -> dict[str, str]:
    if isinstance(launch, Mapping):
        return dict(launch)
    pairs = [text.partition("=")[::2] for text in texts(launch or [], "--launch")]
    if not all(name and command and " " not in name for name, command in pairs) or len(dict(pairs)) < len(pairs):
        raise UsageError("--launch takes NAME=COMMAND, each with a name of its own.")
    return dict(pairs)


def _described(wanted: LoadPlan) -> dict[str, str]:
    """What the rows' params do not say."""
    shape, burstiness = wanted.shapes[0], wanted.burstiness
    arrivals = {1.0: "Poisson", float("inf"): "constant"}.get(burstiness, f"gamma, burstiness {burstiness:g}")
    facts = {
        "arrivals": any(load.rate for load in wanted.loads) and arrivals,
        "lengths": shape.least < shape.most and f"from {shape.least:.0%} to {shape.most:.0%} of those named",
        "slo": ", ".join(map(str, wanted.slo)),
        "gpus": wanted.gpus,
        "extra body": wanted.extra_body and ", ".join(wanted.extra_body),
    }
    return {name: str(fact) for name, fact in facts.items() if fact}


def _earlier(home: Path, recorder: Recorder[LoadRun]) -> LoadRun | None:
    """The last run of the very same plan, whose file this one takes over."""
    from abreast.commands.saved.opening import open_run

    for path in sorted((home / store.FOLDER / "runs").glob("*-load-*.json"), key=lambda path: -path.stat().st_mtime):
        with contextlib.suppress(UsageError):
            if isinstance(run := open_run(path), LoadRun) and run.plan == recorder.run.plan:
                recorder.file = path
                recorder.run.notes.append(f"It was resumed from a run that started at {run.started}.")
                return run
    recorder.run.notes.append("No earlier run has these options, metadata and files, so nothing was resumed.")
    return None


def _test(
    sweep: Sweep, recorder: Recorder[LoadRun], servers: Sequence[Server], wait: float, check: Callable[[], None]
) -> None:
    sweep.enter(servers)
    try:
        for server in servers:

            def meanwhile(label: str = server.target.label) -> None:
                check()
                sweep.check_time()
                recorder.observe(Progress(f"waiting for {label}", 0, 1, None, "servers ready"))

            server.discover(wait, meanwhile)
    except Unreachable as error:
        return sweep.fail(servers, str(error))
    return sweep.run(servers)


def _test_launched(
    sweep: Sweep, recorder: Recorder[LoadRun], server: Server, command: str, target: Endpoint, wait: float
) -> None:
    recorder.announce(f"Starting {server.name}")
    with launching.launched(command, target) as check:
        _test(sweep, recorder, [server], wait, check)
