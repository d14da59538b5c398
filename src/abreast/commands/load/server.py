"""One server under test: what it serves, what it accepts, and the windows of load that it is given."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.commands.load import remote_clients
from abreast.commands.load.client import connection, discovery, processes
from abreast.commands.load.client.driver import LoadOrder, Tick, Watcher
from abreast.commands.load.client.endpoint import DIALECTS, KEY_VARIABLE, Dialect, Endpoint, Writer
from abreast.commands.load.client.prompts import Prompts
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.client.vocabulary import Vocabulary, load_tokenizer
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.workload import Workload
from abreast.common.errors import AbreastError, UsageError
from abreast.worker.system import processor

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster

SATURATED = 0.9
_STREAMS = 512  # for each process, to begin with
_MOST_LOSSES = 4
_REFUSALS = {"HTTP 400", "HTTP 422"}
_BUSY = {"HTTP 429", "HTTP 502", "HTTP 503", "HTTP 504"}
_PAUSES = (0, 0.25, 0.5, 1)  # seconds before each try at a busy server


class Server:
    def __init__(self, name: str, target: Endpoint, plan: LoadPlan, timeout: float, cluster: Cluster | None) -> None:
        if cluster:
            remote_clients.check(cluster, target)
        self._cluster = cluster
        self.name, self.target, self._plan, self._timeout = name, target, plan, timeout
        self.facts: dict[str, Any] = {"label": name, "url": target.label, "endpoint": target.path.partition("?")[0]}
        self.notes: list[str] = []
        self.is_known = False  # whether the search for its dialect has ended
        self._dialect: Dialect | None = None
        self._untried = self._dialects()
        self.processes = 1
        self._has_usage = False
        self._reuses: bool | None = None
        self._gap = self._latency = 0.0
        self._needs_no_acks = self._lingers = False

    def discover(self, wait: float, meanwhile: Callable[[], object]) -> None:
        """Raises `Unreachable`."""
        status, listed = discovery.models(self.target, wait, meanwhile)
        if status in (401, 403) and not self._plan.model:
            raise discovery.Unreachable(
                f"{self.target.label} answers HTTP {status}. Put its key in {KEY_VARIABLE} or, for plain HTTP to "
                "another machine, name the variable with --api-key-env."
            )
        if not listed and not self._plan.model:
            raise UsageError(f"{self.target.label} lists no models. Name one with --model.")
        self._model = self._plan.model or listed[0]["id"]
        if len(listed) > 1 and not self._plan.model:
            self.notes.append(
                f"The server lists {len(listed)} models, and the first was taken. Name another with --model."
            )
        entry = next((entry for entry in listed if entry["id"] == self._model), {})
        about = {"model": self._model, "software": entry.get("owned_by"), "context": entry.get("max_model_len")}
        self.facts |= {name: self.target.scrub(str(fact)) for name, fact in about.items() if fact}
        self.vocabulary = self._find_vocabulary([str(entry.get("root") or self._model), self._model])
        self._address = connection.resolve(self.target)

    def _find_vocabulary(self, names: list[str]) -> Vocabulary:
        if self._plan.tokenizer:
            self.facts["tokenizer"] = self._plan.tokenizer
            return Vocabulary(load_tokenizer(self._plan.tokenizer))
        for name in dict.fromkeys(names):
            is_on_hub = name.count("/") == 1 and not name.startswith(("/", ".")) and not name.endswith(".gguf")
            if is_on_hub or os.path.isfile(Path(name, "tokenizer.json")):
                try:
                    vocabulary = Vocabulary(load_tokenizer(name))
                except UsageError:
                    continue
                self.facts["tokenizer"] = name
                return vocabulary
        kind = (
            "the prompts' lengths are estimates" if self._plan.prompts else "prompts are common words of one token each"
        )
        self.notes.append(f"No tokenizer was found, so {kind}. Name one with --tokenizer.")
        return Vocabulary()

    def _order(self, dialect: Dialect, prompts: Prompts, concurrency: int | None, count: int | None) -> LoadOrder:
        plan = self._plan
        fields = {"model": self._model, "stream": plan.stream} | (
            {"temperature": 0} if dialect.limit == "max_tokens" else {}
        )
        counter = self.vocabulary.count if self.vocabulary.tokenizer and not self._has_usage else None
        writer = Writer(self.target, dialect, fields | plan.extra_body)
        return LoadOrder(
            self.target,
            self._address,
            writer,
            prompts,
            concurrency,
            None,
            count,
            None,
            self._timeout,
            plan.limits,
            counter,
            reuses=self._reuses,
            lingers=self._lingers,
        )

    def warm_up(self, workload: Workload, watch: Watcher) -> None:
        """The first requests also find the way of asking that the server accepts, and that gets whole replies."""
        count = max(1, self._plan.warmup)
        if self.is_known and self._dialect and self._plan.warmup:
            self._probe(self._dialect, workload.warm_up(count), count, watch)
        while self._untried and not self.is_known:
            tally = self._probe(self._untried[0], workload.warm_up(count), count, watch)
            if not (tally.counts["completed"] or tally.failures.keys() & _REFUSALS):
                return  # that says nothing of the dialect, so the search goes on before the next point
            dialect = self._untried.pop(0)
            if tally.counts["completed"]:
                self.is_known = not tally.counts["short"]
                if self.is_known or not self._dialect:
                    self._adopt(dialect)
                self._untried = [other for other in self._untried if other.forcing and other.asks_for_usage]
        self.is_known = self._dialect is not None
        if not self.is_known:
            self._untried = self._dialects()

    def _probe(self, dialect: Dialect, prompts: Prompts, count: int, watch: Watcher) -> RequestStatistics:
        for pause in _PAUSES:
            time.sleep(pause)
            tally = processes.carry_out(
                self._order(dialect, prompts, 1, count)._replace(acknowledges_late=True), 1, watch
            )
            self._reuses = tally.reuses
            if tally.counts["completed"]:
                self._learn(tally)
            if tally.counts["completed"] or not tally.failures.keys() <= _BUSY:
                break
        return tally

    def _adopt(self, dialect: Dialect) -> None:
        self._dialect, self.facts["length_forced_by"] = dialect, dialect.forcing or "nothing"

    def _dialects(self) -> list[Dialect]:
        return [dialect for dialect in DIALECTS if self._plan.force_length or not dialect.forcing]

    def _learn(self, tally: RequestStatistics) -> None:
        latencies = tally.latencies()
        self._has_usage = not tally.counts["without_usage"]
        # A server that waits for acknowledgements has just shown it, by sending chunks together.
        self._needs_no_acks = tally.counts["chunks"] >= 16 and not tally.counts["shared_reads"]
        self._lingers |= tally.counts["lingered"] >= tally.counts["completed"]
        self._gap, self._latency = latencies["itl"]["p25"] if "itl" in latencies else 0.0, latencies["e2e"]["min"]

    def window(
        self, workload: Workload, load: LoadLevel, count: int | None, number: int, watch: Watcher
    ) -> RequestStatistics:
        """The warm-up's replies are too short to prove a dialect. If many stop early here, the others are tried."""
        tally = self._window(self._dialect or self._untried[0], workload, load, count, number, watch)
        while self._dialect and self._untried and tally.counts["completed"] and _stopped_share(tally) > 0.1:
            dialect = self._untried.pop(0)
            if not _stopped_share(self._probe(dialect, workload.warm_up(1, in_full=True), 1, watch)):
                again = self._window(dialect, workload, load, count, number, watch)
                if _stopped_share(again) < _stopped_share(tally):
                    self._adopt(dialect)
                    tally = again
        return tally

    def _window(
        self, dialect: Dialect, workload: Workload, load: LoadLevel, count: int | None, number: int, watch: Watcher
    ) -> RequestStatistics:
        count = workload.requests(count)
        streams = load.concurrency or math.ceil((load.rate or 0) * self._latency)
        streams, room = max(1, min(streams, count or streams)), processes.most_connections()

        def order() -> LoadOrder:
            """With prompts that the server has not seen."""
            return self._order(dialect, workload.prompts(count, number), load.concurrency, count)._replace(
                arrivals=workload.arrivals(load, number),
                duration=self._plan.duration,
                connections=streams if not load.rate else min(streams, math.ceil(load.rate * self._latency), room),
                acknowledges_late=self._needs_no_acks and streams >= 64,
                nap=min(1e-3, self._gap / 8, self._latency / 200),
            )

        most = min(filter(None, [self._plan.processes, load.concurrency, count, 10**6]))
        if self._cluster:
            return self._from_cluster(self._cluster, order, workload, most, watch)
        most = most if self._plan.processes else min(most, max(1, processor.cores() - self.target.is_local))
        self.processes = most if self._plan.processes else min(most, math.ceil(streams / _STREAMS))
        if room < (load.concurrency or 0) / self.processes:
            self.processes = most
            if room * most < (load.concurrency or 0):
                raise UsageError(
                    f"A concurrency of {load.concurrency:,} is past the limit on open files. Raise `ulimit -n`."
                )
        while True:  # it starts over with more processes if they cannot keep up and there are cores to spare
            strain = _Strain(watch, self.processes < most)
            tally = processes.carry_out(order(), self.processes, strain)
            self._use(workload, tally.drawn)
            if not strain.is_too_much:
                return tally
            self.processes = min(most, 2 * self.processes)

    def _from_cluster(
        self, cluster: Cluster, order: Callable[[], LoadOrder], workload: Workload, most: int, watch: Watcher
    ) -> RequestStatistics:
        for _ in range(_MOST_LOSSES):
            tally, self.processes = remote_clients.carry_out(cluster, made := order(), most, watch)
            self._use(workload, tally.drawn if tally else made.requests or 10**6)
            if tally:
                return tally
            self.notes.append("A worker of the cluster was lost, so a point was measured again.")
        raise AbreastError(f"The cluster lost a worker in each of {_MOST_LOSSES} tries at one point.")

    def _use(self, workload: Workload, prompts: int) -> None:
        if workload.use(prompts):
            self.notes.append(
                "The file's unused prompts ran out. Each repeat got a few fresh words in front, to defeat caches."
            )


def _stopped_share(tally: RequestStatistics) -> float:
    """Of the replies, those that the model ended early; all, if there were none."""
    return tally.counts["stopped"] / tally.counts["completed"] if tally.counts["completed"] else 1.0


class _Strain:
    """Abandons a window in which the client has been saturated for a second, if it can grow."""

    def __init__(self, watch: Watcher, can_grow: bool) -> None:
        self._watch, self._can_grow, self._ticks = watch, can_grow, 0

    @property
    def is_too_much(self) -> bool:
        return self._can_grow and self._ticks >= 4

    def __call__(self, tick: Tick) -> str | None:
        self._ticks = self._ticks + 1 if tick.busy > SATURATED else 0
        return "abandon" if self.is_too_much else self._watch(tick)
