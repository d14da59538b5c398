"""One server under test: what it serves, which fields it accepts, and the windows of load that it is given."""

import logging
import math
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.commands.load import remote_clients
from abreast.commands.load.client import connection, discovery, processes
from abreast.commands.load.client.driver import StopMode, Tick, Watcher, WindowSpec
from abreast.commands.load.client.endpoints.dialects import Dialect
from abreast.commands.load.client.prompts import Prompts
from abreast.commands.load.client.request_writer import RequestWriter
from abreast.commands.load.client.schedule import Pacing
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.client.target import KEY_VARIABLE, ServerTarget
from abreast.commands.load.client.vocabulary import Vocabulary, load_tokenizer
from abreast.commands.load.pacing import make_pacing
from abreast.commands.load.plan import MAX_CONCURRENCY, LoadLevel, LoadPlan
from abreast.commands.load.workload import Workload
from abreast.common.errors import AbreastError, UsageError
from abreast.common.notes import Note
from abreast.results.sides import SideFacts
from abreast.worker.system import processor

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster

logger = logging.getLogger(__name__)

SATURATED = 0.9
"""A client process that works for more than this share of its time may be the bottleneck."""
_SATURATED_TICKS = 4  # One second of that makes the window start again with more processes.
_STREAMS_PER_PROCESS = 512  # to begin with
_MAX_CLUSTER_TRIES = 4
_MAX_PAUSED_TRIES = 3
_UNKNOWN_PROMPTS_USED = 10**6  # more than any file's conversations, for a lost window of no fixed length

# The search for a dialect.
_REFUSED_FIELD_CAUSES = {"HTTP 400", "HTTP 422"}
_BUSY_CAUSES = {"HTTP 429", "HTTP 502", "HTTP 503", "HTTP 504"}
_RETRY_PAUSES = (0, 0.25, 0.5, 1)  # seconds before each try at a busy server
_MAX_STOPPED_SHARE = 0.1  # If more replies than this end early, the dialect does not force their length.

# Ways to save the client's time that must not change what it measures.
_MIN_CHUNKS_TO_JUDGE_ACKS = 16
_MIN_STREAMS_TO_DELAY_ACKS = 64
_MAX_READ_INTERVAL = 1e-3
_POLLS_PER_CHUNK_GAP = 8  # so that two chunks are seldom read together
_POLLS_PER_REQUEST = 200  # so that a user's next request is at most 0.5% late


class Server:
    def __init__(self, target: ServerTarget, plan: LoadPlan, timeout: float, cluster: Cluster | None) -> None:
        if cluster:
            remote_clients.check(cluster, target)
        self.target = target
        self.facts = SideFacts(label=target.label, url=target.label, endpoint=target.path.partition("?")[0])
        self.notes: list[Note] = []
        self.processes = 1  # of the client, in the last window
        self.is_dialect_settled = False  # the warm-up need not search any further
        self._plan = plan
        self._timeout = timeout
        self._cluster = cluster
        self._dialect: Dialect | None = None
        self._untried_dialects = self._allowed_dialects()
        # What the warm-up has shown.
        self._reports_usage = False
        self._reuses_connections: bool | None = None
        self._tolerates_delayed_acks = False
        self._stays_open_after_done = False
        self._chunk_gap = 0.0
        self._latency = 0.0
        self._seconds_per_token = 0.0
        self._warm_up_tokens = 0.0  # in a reply

    @property
    def name(self) -> str:
        return self.facts["label"]

    @property
    def is_launched(self) -> bool:
        return "command" in self.facts

    def _add_note(self, code: str, text: str) -> None:
        if (note := Note(code, text)) not in self.notes:
            self.notes.append(note)

    def discover(self, wait: float, while_waiting: Callable[[], object]) -> None:
        """Wait for the server, and find its model and tokenizer. Raise `Unreachable` if it cannot be tested."""
        models = discovery.wait_for_models(self.target, wait, while_waiting)
        self._model = self._plan.model or self._first_model(models)
        entry = next((entry for entry in models.entries if entry["id"] == self._model), {})
        self._record_model(entry)
        self.vocabulary = self._find_vocabulary([str(entry.get("root") or self._model), self._model])
        self._address = connection.resolve(self.target)
        logger.info(
            "%s is up. Model: %s. Software: %s. Context: %s. Tokenizer: %s. Endpoint: %s at %s.",
            self.target.label,
            *(self.facts.get(fact, "unknown") for fact in ("model", "software", "context", "tokenizer")),
            self.target.endpoint.name,
            self.facts["endpoint"],
        )

    def _first_model(self, models: discovery.ModelList) -> str:
        if models.status in (401, 403):
            raise discovery.Unreachable(
                f"{self.target.label} answers HTTP {models.status}. Put its key in {KEY_VARIABLE} or, for plain HTTP "
                "to another machine, name the variable with --api-key-env."
            )
        if not models.entries:
            raise UsageError(f"{self.target.label} lists no models. Name one with --model.")
        if len(models.entries) > 1:
            text = f"The server lists {len(models.entries)} models, and the first was taken. Name another with --model."
            self._add_note("several-models", text)
        return str(models.entries[0]["id"])

    def _record_model(self, entry: dict[str, Any]) -> None:
        self.facts["model"] = self.target.scrub(self._model)
        if software := entry.get("owned_by"):
            self.facts["software"] = self.target.scrub(str(software))
        if context := entry.get("max_model_len"):
            self.facts["context"] = self.target.scrub(str(context))

    def _find_vocabulary(self, model_names: list[str]) -> Vocabulary:
        if self._plan.tokenizer:
            self.facts["tokenizer"] = self._plan.tokenizer
            return Vocabulary(load_tokenizer(self._plan.tokenizer))
        for name in dict.fromkeys(model_names):
            is_hub_id = name.count("/") == 1 and not name.startswith(("/", ".")) and not name.endswith(".gguf")
            if is_hub_id or os.path.isfile(Path(name, "tokenizer.json")):
                try:
                    vocabulary = Vocabulary(load_tokenizer(name))
                except UsageError as error:
                    logger.info("Not using the model's tokenizer: %s", self.target.scrub(str(error)))
                    continue
                self.facts["tokenizer"] = name
                return vocabulary
        if self._plan.prompts:
            consequence = "the prompts' lengths are estimates"
        else:
            consequence = "prompts are common words of one token each"
        self._add_note("no-tokenizer", f"No tokenizer was found, so {consequence}. Name one with --tokenizer.")
        return Vocabulary()

    def _basic_spec(self, dialect: Dialect, prompts: Prompts, pacing: Pacing) -> WindowSpec:
        fields = {"model": self._model, "stream": self._plan.stream} | self._plan.extra_body
        must_count_tokens = self.vocabulary.tokenizer and not self._reports_usage
        return WindowSpec(
            target=self.target,
            address=self._address,
            writer=RequestWriter(self.target, dialect, fields),
            prompts=prompts,
            pacing=pacing,
            timeout=self._timeout,
            goodput_limits=self._plan.goodput_limits,
            count_tokens=self.vocabulary.count if must_count_tokens else None,
            reuses_connections=self._reuses_connections,
            hangs_up_at_done=self._stays_open_after_done,
        )

    def warm_up(self, workload: Workload, watch: Watcher) -> None:
        """Send the warm-up's requests. Until the server's dialect is settled, they also search for it."""
        if not (self._dialect and self.is_dialect_settled):
            self._search_dialect(workload, watch)
        elif count := self._plan.warmup:
            self._send_one_by_one(self._dialect, workload.warm_up_prompts(count), count, watch)

    def _search_dialect(self, workload: Workload, watch: Watcher) -> None:
        """Adopt the first dialect that gets whole replies, or else the first that the server accepts."""
        count = max(1, self._plan.warmup)
        while self._untried_dialects and not self.is_dialect_settled:
            dialect = self._untried_dialects[0]
            stats = self._send_one_by_one(dialect, workload.warm_up_prompts(count), count, watch)
            if not stats.counts["completed"]:
                logger.info("Requests with %s failed: %s.", dialect, ", ".join(stats.failures))
                if stats.failures.keys().isdisjoint(_REFUSED_FIELD_CAUSES):
                    return  # That says nothing about the dialect, so the search goes on before the next point.
                self._untried_dialects.remove(dialect)
                continue
            self.is_dialect_settled = not stats.counts["short"]
            if not self.is_dialect_settled:
                logger.info("Requests with %s got replies that were shorter than asked.", dialect)
            if self.is_dialect_settled or not self._dialect:
                self._adopt(dialect)
            # Now that one is accepted, only a dialect that forces the length in another way could be better.
            later = self._untried_dialects[1:]
            self._untried_dialects = [other for other in later if other.forcing_field and other.asks_for_usage]
        self.is_dialect_settled = self._dialect is not None
        if not self.is_dialect_settled:
            self._untried_dialects = self._allowed_dialects()

    def _send_one_by_one(self, dialect: Dialect, prompts: Prompts, count: int, watch: Watcher) -> RequestStatistics:
        """Send a few requests outside any point, and learn from them. They are repeated while the server is busy."""
        for pause in _RETRY_PAUSES:
            time.sleep(pause)
            spec = self._basic_spec(dialect, prompts, Pacing(concurrency=1, requests=count))._replace(delays_acks=True)
            stats = processes.run_window(spec, 1, watch)
            self._reuses_connections = stats.reuses_connections
            if stats.counts["completed"]:
                self._learn_from(stats)
                break
            if not stats.failures.keys() <= _BUSY_CAUSES:
                break
        return stats

    def _adopt(self, dialect: Dialect) -> None:
        logger.info("Requests to %s will have the fields %s.", self.target.label, dialect)
        self._dialect = dialect
        self.facts["length_forced_by"] = dialect.forcing_field or "nothing"

    def _allowed_dialects(self) -> list[Dialect]:
        return [
            dialect for dialect in self.target.endpoint.dialects if self._plan.force_length or not dialect.forcing_field
        ]

    def _learn_from(self, stats: RequestStatistics) -> None:
        counts, latencies = stats.counts, stats.latencies()
        self._reports_usage = not counts["without_usage"]
        # Acknowledgements were delayed, so a server that waits for them has just sent some chunks together.
        self._tolerates_delayed_acks = counts["chunks"] >= _MIN_CHUNKS_TO_JUDGE_ACKS and not counts["shared_reads"]
        self._stays_open_after_done |= counts["lingered"] >= counts["completed"]
        self._chunk_gap = latencies["itl"]["p25"] if "itl" in latencies else 0.0
        self._latency = latencies["e2e"]["min"]
        self._warm_up_tokens = counts["output_tokens"] / counts["completed"]
        whole_reply_pace = self._latency / max(1, self._warm_up_tokens)
        self._seconds_per_token = latencies["tpot"]["min"] if "tpot" in latencies else whole_reply_pace
        logger.debug(
            "The quickest warm-up request took %.1f ms. Reports usage: %s. Stays open after [DONE]: %s.",
            self._latency * 1e3,
            self._reports_usage,
            self._stays_open_after_done,
        )

    def run_window(
        self, workload: Workload, load: LoadLevel, count: int | None, window_number: int, watch: Watcher
    ) -> RequestStatistics:
        """Run one window. If many of its replies end early, run it again with the dialects that are left.

        The warm-up cannot always find such a fault, because its replies are short.
        """

        def run_with(dialect: Dialect) -> RequestStatistics:
            pacing = make_pacing(self._plan, workload, load, count, window_number, self._idle_latency(workload))
            run = partial(self._run_with_dialect, dialect, workload, load, pacing, window_number)
            return _run_without_pause(run, watch)

        stats = run_with(self._dialect or self._untried_dialects[0])
        while self._dialect and self._untried_dialects and _has_many_early_stops(stats):
            dialect = self._untried_dialects.pop(0)
            if _stopped_share(self._send_one_by_one(dialect, workload.full_length_prompts(), 1, watch)):
                continue
            percent = 100 * _stopped_share(stats)
            logger.info(
                "Measuring the point again with %s, because %.0f%% of its replies ended early.", dialect, percent
            )
            second_try = run_with(dialect)
            if _stopped_share(second_try) < _stopped_share(stats):
                self._adopt(dialect)
                stats = second_try
        if stats.counts["given_up"]:
            logger.info("Abandoned the point, because its requests kept hanging and none completed meanwhile.")
        return stats

    def _idle_latency(self, workload: Workload) -> float:
        """Estimate how long one of the workload's requests takes alone. The warm-up's replies were shorter."""
        return self._latency + self._seconds_per_token * max(0.0, workload.mean_output_len - self._warm_up_tokens)

    def _run_with_dialect(
        self, dialect: Dialect, workload: Workload, load: LoadLevel, pacing: Pacing, window_number: int, watch: Watcher
    ) -> RequestStatistics:
        count = pacing.requests
        max_connections = processes.raise_connection_limit()
        streams_at_rate = math.ceil((load.rate or 0) * self._idle_latency(workload))
        streams = max(1, min(load.concurrency or streams_at_rate, count or MAX_CONCURRENCY))

        def make_spec() -> WindowSpec:
            """Return the window, each time with prompts that the server has not seen."""
            spec = self._basic_spec(dialect, workload.prompts(count, window_number), pacing)
            return spec._replace(
                uncounted_prompts=workload.uncounted_prompts(count),
                keeps_records=bool(self._plan.save_requests),
                connections=min(streams, streams_at_rate, max_connections) if load.rate else streams,
                delays_acks=self._tolerates_delayed_acks and streams >= _MIN_STREAMS_TO_DELAY_ACKS,
                read_interval=min(
                    _MAX_READ_INTERVAL, self._chunk_gap / _POLLS_PER_CHUNK_GAP, self._latency / _POLLS_PER_REQUEST
                ),
            )

        # Every process needs at least one user and one request.
        max_processes = min(filter(None, [self._plan.processes, load.concurrency, count]), default=MAX_CONCURRENCY)
        if self._cluster:
            return self._run_on_cluster(self._cluster, make_spec, workload, max_processes, watch)
        if not self._plan.processes:
            spare_cores = processor.cores() - 1 if self.target.is_local else processor.cores()
            max_processes = min(max_processes, max(1, spare_cores))
        self.processes = self._starting_processes(load.concurrency or 0, streams, max_processes, max_connections)
        return self._run_locally(make_spec, workload, max_processes, watch)

    def _starting_processes(self, concurrency: int, streams: int, max_processes: int, max_connections: int) -> int:
        if concurrency > max_connections * max_processes:
            raise UsageError(f"A concurrency of {concurrency:,} is past the limit on open files. Raise `ulimit -n`.")
        if self._plan.processes:
            return max_processes
        count = min(max_processes, math.ceil(streams / _STREAMS_PER_PROCESS))
        if concurrency > max_connections * count:
            logger.info("Starting %d client processes, since each can open %d files.", max_processes, max_connections)
            return max_processes
        if count > 1:
            logger.info("Starting %d client processes, since about %d requests will be open at once.", count, streams)
        return count

    def _run_locally(
        self, make_spec: Callable[[], WindowSpec], workload: Workload, max_processes: int, watch: Watcher
    ) -> RequestStatistics:
        """Run a window, and start it again with more processes whenever the client cannot keep up."""
        while True:
            saturation = _SaturationWatcher(watch, can_grow=self.processes < max_processes)
            stats = processes.run_window(make_spec(), self.processes, saturation)
            self._mark_used(workload, stats.prompts_used)
            if not saturation.has_abandoned:
                return stats
            self.processes = min(max_processes, 2 * self.processes)
            logger.info(
                "Measuring the point again with %d client processes, because one was saturated.", self.processes
            )

    def _run_on_cluster(
        self,
        cluster: Cluster,
        make_spec: Callable[[], WindowSpec],
        workload: Workload,
        max_workers: int,
        watch: Watcher,
    ) -> RequestStatistics:
        for _ in range(_MAX_CLUSTER_TRIES):
            spec = make_spec()
            workers = cluster.workers()[:max_workers]
            self.processes = len(workers)
            if stats := remote_clients.run_window(cluster, workers, spec, watch):
                self._mark_used(workload, stats.prompts_used)
                return stats
            self._mark_used(workload, spec.pacing.requests or _UNKNOWN_PROMPTS_USED)
            logger.info("Measuring the point again, because a worker of the cluster was lost.")
            self._add_note("worker-lost", "A worker of the cluster was lost, so a point was measured again.")
        raise AbreastError(f"The cluster lost a worker in each of {_MAX_CLUSTER_TRIES} tries at one point.")

    def _mark_used(self, workload: Workload, prompts: int) -> None:
        workload.conversations_used += prompts
        if workload.has_tagged_repeats:
            text = "The file's unused prompts ran out. Each repeat got a few fresh words in front, to defeat caches."
            self._add_note("prompts-repeated", text)


def _run_without_pause(run: Callable[[Watcher], RequestStatistics], watch: Watcher) -> RequestStatistics:
    """Run a window, and run it again if the client was paused, which takes the load off the server."""
    is_ending = has_paused = False

    def finish_at_pause(tick: Tick) -> StopMode | None:
        nonlocal is_ending, has_paused
        stop = watch(tick)
        is_ending |= stop == "hurry"
        has_paused |= tick.has_paused
        return stop or ("finish" if has_paused else None)

    for _ in range(_MAX_PAUSED_TRIES - 1):
        has_paused = False
        stats = run(finish_at_pause)
        if is_ending or not (has_paused or stats.counts["pauses"]):
            return stats
        logger.info("Measuring the point again, because the client was paused.")
    return run(watch)


def _stopped_share(stats: RequestStatistics) -> float:
    """Return the share of the replies that the model ended early, or 1 if there were no replies."""
    return stats.counts["stopped"] / stats.counts["completed"] if stats.counts["completed"] else 1.0


def _has_many_early_stops(stats: RequestStatistics) -> bool:
    return stats.counts["completed"] > 0 and _stopped_share(stats) > _MAX_STOPPED_SHARE


class _SaturationWatcher:
    """Wraps a watcher, and abandons the window if the client stays saturated and can have more processes."""

    def __init__(self, watch: Watcher, can_grow: bool) -> None:
        self._watch = watch
        self._can_grow = can_grow
        self._saturated_ticks = 0
        self.has_abandoned = False

    def __call__(self, tick: Tick) -> StopMode | None:
        self._saturated_ticks = self._saturated_ticks + 1 if tick.busy > SATURATED else 0
        if self._can_grow and self._saturated_ticks >= _SATURATED_TICKS:
            self.has_abandoned = True
        return "abandon" if self.has_abandoned else self._watch(tick)
