"""Checks each server's replies against those of the first server, once for the whole run."""

import itertools
import logging
import re
import shlex
from collections.abc import Callable

from abreast.commands.load import agreement
from abreast.commands.load.agreement import Replies, ReplyCheck
from abreast.commands.load.client import discovery
from abreast.commands.load.plan import LoadPlan
from abreast.commands.load.replies import NoReply, ReplyCollector
from abreast.commands.load.server import Server
from abreast.results.row import Row, new_metric

logger = logging.getLogger(__name__)

# The first server answers at two concurrencies, so that its own differences include those that batching causes.
_CONCURRENCY = 8
_OTHER_CONCURRENCY = 3

_PRECISION_FLAG = re.compile(
    r"--(quantization|dtype|kv[-_]cache[-_]dtype|torchao[-_]config|cache-type-[kv])|-(q|ctk|ctv)", re.ASCII
)
"""The flags of vLLM, SGLang and llama.cpp that trade accuracy for speed."""


class ReplyChecks:
    def __init__(self, plan: LoadPlan, timeout: float) -> None:
        self._plan = plan
        self._timeout = timeout
        self._reference: tuple[Replies, Replies] | None = None
        self._first_identity: object = None
        self._checks: dict[str, ReplyCheck] = {}  # by the server's name
        self._lossy: set[str] = set()

    def add_server(self, server: Server, while_waiting: Callable[[], object]) -> None:
        """Ask a server for its replies. The first server that is added is the reference for the others."""
        is_first = not self._checks
        check = self._check(server, is_first, while_waiting)
        check = check._replace(reason=check.reason and server.target.scrub(check.reason))
        self._checks[server.name] = check
        identity = _identity(server, self._plan.model)
        if is_first:
            self._first_identity = identity
            return
        is_other_model = identity != self._first_identity
        if not check.is_garbage and (
            self._plan.replies == "lossy" or (self._plan.replies == "auto" and is_other_model)
        ):
            self._lossy.add(server.name)
        logger.info(
            "The replies of %s: %s. %s Its model and precision: %s. The first server's: %s.",
            *(server.name, check.outputs, check.reason, identity, self._first_identity),
        )

    def _check(self, server: Server, is_first: bool, while_waiting: Callable[[], object]) -> ReplyCheck:
        if not server.target.endpoint.generates:
            return ReplyCheck("unchecked", None if is_first else "Only replies of text are compared.")
        fields = {"model": self._plan.model or server.facts["model"], **self._plan.extra_body}
        collector = ReplyCollector(server.target, fields, self._timeout, while_waiting)
        try:
            replies = collector.collect(_CONCURRENCY)
            if self._reference:
                return agreement.compare(*self._reference, replies)
            if reason := agreement.garbage_reason(replies):
                return ReplyCheck("differ", reason, is_garbage=True)
            if not is_first:
                return ReplyCheck("unchecked", "The first server gave no replies to compare with.")
            self._reference = replies, collector.collect(_OTHER_CONCURRENCY)
        except NoReply as error:
            return ReplyCheck("unchecked", f"A request for a reply to compare got no answer: {error}.")
        return ReplyCheck("unchecked", None)

    def annotate(self, row: Row) -> None:
        check = self._checks.get(row["variant"])
        if not check or row["status"] != "ok":
            return
        row["outputs"] = check.outputs
        row["outputs_reason"] = check.reason
        row["metrics"] |= {name: new_metric(name, value=value) for name, value in check.figures.items()}
        if row["variant"] in self._lossy:
            row["lossy"] = True


def _identity(server: Server, model: str | None) -> list[object]:
    """Return what is known of the weights that a server runs, and of their precision."""
    name = model or server.facts["model"]
    try:
        entries = discovery.wait_for_models(server.target, 0, lambda: None).entries
    except discovery.Unreachable:
        entries = []
    # llama.cpp serves its one model under any name.
    entry = next((entry for entry in entries if entry["id"] == name), entries[0] if len(entries) == 1 else {})
    meta = entry.get("meta")
    size = meta.get("size") if isinstance(meta, dict) else None
    source = server.target.scrub(str(entry.get("root") or entry.get("id") or name))
    return [source, size, *_precision_flags(server.facts.get("command", ""))]


def _precision_flags(command: str) -> list[str]:
    try:
        words = [part for word in shlex.split(command) for part in word.split("=", 1)]
    except ValueError:  # The shell accepts some commands that `shlex` does not.
        words = command.split()
    pairs = itertools.pairwise(words)
    return sorted(f"{flag} {value}" for flag, value in pairs if _PRECISION_FLAG.fullmatch(flag) and value != "auto")
