"""Takes servers through a plan, point by point."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from abreast.commands.load import pacing, points
from abreast.commands.load.capacity import ProbeOutcome, search_capacity
from abreast.commands.load.client import processes, slo
from abreast.commands.load.client.discovery import Unreachable
from abreast.commands.load.client.driver import StopMode, Tick, Watcher
from abreast.commands.load.client.prompts import Lengths
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.comparison import ServerComparison
from abreast.commands.load.details import Capacity
from abreast.commands.load.diagnosis import Diagnosis
from abreast.commands.load.early_stop import EarlyStop
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.result import LoadRun
from abreast.commands.load.rows import make_row
from abreast.commands.load.server import Server
from abreast.commands.load.stability import StabilityCheck
from abreast.commands.load.sweep_results import CUT_SHORT, SweepResults
from abreast.commands.load.workload import Workload
from abreast.commands.shared.recorder import Recorder
from abreast.common.errors import OutOfTime
from abreast.common.progress import Progress
from abreast.results.row import Row, add_note, new_row

logger = logging.getLogger(__name__)

_MIN_PROBE_SECONDS = 3.0  # A probe that has surely missed still counts for this long, so that its row has figures.


class Sweep:
    def __init__(self, plan: LoadPlan, recorder: Recorder[LoadRun], results: SweepResults, launches: int) -> None:
        """`launches` is the number of servers that will be started one after another."""
        self._plan = plan
        self._recorder = recorder
        self._settings = recorder.settings
        self._results = results
        self._diagnosis = Diagnosis(plan, recorder, launches, results.is_resumed)
        self._total_points = len(plan.lengths) * len(plan.loads) * max(1, launches)
        self._finished_points = 0
        self._deadline = recorder.start_time + (self._settings.max_time or math.inf)

    def announce(self, stage: str) -> None:
        self._recorder.announce(stage)

    def check_files(self, server: Server) -> None:
        """Raise UsageError if the plan's file of requests cannot be used."""
        self._estimated_workload(self._plan.lengths[0], server)

    def test(
        self, servers: Sequence[Server], default_wait: float, check_alive: Callable[[], None] = lambda: None
    ) -> None:
        """Wait for the servers, and measure every point. If there are several servers, they take turns."""

        def while_waiting(server: Server) -> None:
            check_alive()
            self._check_time()
            self._recorder.report_progress(Progress(f"waiting for {server.target.label}", 0, 1, None, "servers ready"))

        self._results.add_servers(servers)
        wait = default_wait if self._plan.wait is None else self._plan.wait
        try:
            for server in servers:
                server.discover(wait, partial(while_waiting, server))
        except Unreachable as error:
            logger.info("Every remaining point fails: %s", error)
            self._fail_remaining_points(servers, str(error))
            return
        for server in servers:
            self._results.check_unchanged(server)
        self._diagnosis.add_servers(servers, self._check_time)
        self._measure_blocks(servers)

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def _estimated_workload(self, lengths: Lengths, server: Server) -> Workload:
        """Return the workload as far as it is known without the server's tokenizer."""
        return Workload(self._plan, lengths, Vocabulary(), server.target.endpoint)

    def _fail_remaining_points(self, servers: Sequence[Server], reason: str) -> None:
        for server, lengths in itertools.product(servers, self._plan.lengths):
            workload = self._estimated_workload(lengths, server)
            for load in self._plan.loads:
                name = workload.point_name(load)
                if self._results.row(server, name):
                    continue
                params = workload.params | load.params
                row = new_row(
                    name, {}, params=params, variant=server.name, status="failed", reason=reason, reason_code="requests"
                )
                if workload.is_from_file:
                    row["estimated_lengths"] = True
                self._results.add_row(row)

    def _measure_blocks(self, servers: Sequence[Server]) -> None:
        # A server that was running before the sweep was resumed may have cached any of a file's prompts.
        used = {server: None if self._results.is_resumed and not server.is_launched else 0 for server in servers}
        for lengths in self._plan.lengths:
            workloads = {
                server: Workload(self._plan, lengths, server.vocabulary, server.target.endpoint, used[server])
                for server in servers
            }
            self._measure_block(workloads)
            used = {server: workload.conversations_used for server, workload in workloads.items()}

    def _measure_block(self, workloads: dict[Server, Workload]) -> None:
        first_workload = next(iter(workloads.values()))
        is_warm = False
        for load in self._plan.loads:
            name = first_workload.point_name(load)
            if not self._plan.find_capacity and all(self._results.row(server, name) for server in workloads):
                logger.info("Skipping %s, which has been measured already.", name)
            else:
                for server, workload in workloads.items():
                    if not (is_warm and server.is_dialect_settled):
                        server.warm_up(workload, self._progress_watcher("warming up"))
                is_warm = True
                self._measure_point(workloads, load)
            self._finished_points += 1

    def _measure_point(self, workloads: dict[Server, Workload], load: LoadLevel) -> None:
        if self._plan.find_capacity:
            for server, workload in workloads.items():
                self._find_capacity(server, workload, load)
        elif len(workloads) > 1:
            self._compare_servers(workloads, load)
        else:
            [(server, workload)] = workloads.items()
            self._measure_one_server(server, workload, load)

    def _measure_one_server(self, server: Server, workload: Workload, load: LoadLevel) -> None:
        count = pacing.point_requests(self._plan, load)
        early_stop = EarlyStop(self._deadline, self._settings.max_time)
        with early_stop.handling_signals():
            row = self._measure_row(server, workload, load, count, early_stop)
            has_sent_all = points.sent_requests(row) >= (workload.request_count(count) or math.inf)
            has_lasted = early_stop.seconds_sent >= (self._plan.duration or math.inf)
            is_cut_short = early_stop.cause is not None and not (has_sent_all or has_lasted)
            if is_cut_short:
                logger.info("%s was cut short after %.1f s.", row["id"], early_stop.seconds_sent)
                add_note(row, *CUT_SHORT)
            self._record([row])
        if early_stop.cause and (is_cut_short or isinstance(early_stop.cause, KeyboardInterrupt)):
            raise early_stop.cause

    def _record(self, rows: Sequence[Row]) -> None:
        for row in rows:
            row["threshold"] = self._settings.threshold
            self._diagnosis.annotate(row, self._results.row)
            self._results.add_row(row)
        self._results.save("unfinished")

    def _show_progress(self, text: str) -> None:
        self._recorder.report_progress(Progress(text, self._finished_points, self._total_points, None, "points"))

    def _progress_watcher(self, activity: str, count: int | None = None) -> Watcher:
        """Return a watcher that shows the progress, and raises OutOfTime at the deadline."""

        def watch(tick: Tick) -> None:
            self._check_time()
            done = f"{tick.completed:,} of {count:,} done" if count else f"{tick.completed:,} done"
            parts = [activity, done if tick.counting_seconds else "ramping up"]
            if tick.ttft_sum:
                parts.append(f"TTFT {tick.ttft_sum / tick.completed * 1e3:,.0f} ms")
            if tick.failed:
                parts.append(f"{tick.failed:,} failed")
            self._show_progress(", ".join(parts))

        return watch

    def _measure_row(
        self,
        server: Server,
        workload: Workload,
        load: LoadLevel,
        count: int | None,
        early_stop: EarlyStop | None = None,
    ) -> Row:
        plan = self._plan
        show_progress = self._progress_watcher(_activity(workload, load), count)
        stability = None
        if plan.until_stable:
            stability = StabilityCheck(load, self._settings.threshold, plan.duration, slo.min_requests(plan.slo))

        most_not_good = math.inf
        if plan.find_capacity and count:
            most_not_good = slo.most_not_good(plan.slo, plan.goodput_limits, count)

        def watch(tick: Tick) -> StopMode | None:
            if early_stop and early_stop.should_stop(tick):
                self._show_progress("finishing the open requests; Ctrl-C drops this point")
                return "hurry"
            show_progress(tick)
            if tick.not_good > most_not_good and tick.counting_seconds > _MIN_PROBE_SECONDS:
                return "finish"
            return "finish" if stability and stability.should_stop(tick) else None

        row = make_row(plan, server, workload, load, self._run_window(server, workload, load, count, 0, watch))
        if stability and not stability.has_been_stable and row["status"] == "ok":
            add_note(row, "not-stable", "The figures had not become stable when this point ended.")
        return row

    def _run_window(
        self, server: Server, workload: Workload, load: LoadLevel, count: int | None, number: int, watch: Watcher
    ) -> RequestStatistics:
        run = partial(server.run_window, workload, load, count, number)
        return self._diagnosis.observe(server, workload.point_name(load), number, run, watch)

    def _compare_servers(self, workloads: dict[Server, Workload], load: LoadLevel) -> None:
        """Give the servers windows in turn until they can be judged. The finished rounds are kept in any case."""
        settings = self._settings
        comparison = ServerComparison(
            len(workloads), settings.threshold, self._total_points, settings.max_pairs, slo.min_requests(self._plan.slo)
        )
        pooled = {server: RequestStatistics() for server in workloads}

        def rows_from(stats: dict[Server, RequestStatistics]) -> list[Row]:
            return [make_row(self._plan, server, workloads[server], load, stats[server]) for server in workloads]

        try:
            while not comparison.rounds or comparison.needs_more:
                self._check_time()
                windows = self._run_round(workloads, load, comparison.rounds)
                comparison.add(rows_from(windows), [windows[server].times for server in workloads])
                for server, stats in windows.items():
                    pooled[server].merge(stats, is_simultaneous=False)
        finally:
            if comparison.rounds:
                self._record_comparison(comparison, rows_from(pooled))

    def _run_round(
        self, workloads: dict[Server, Workload], load: LoadLevel, round_number: int
    ) -> dict[Server, RequestStatistics]:
        count = pacing.turn_requests(self._plan, load)
        turns = list(workloads.items())
        if round_number % 2:  # The order A B B A cancels a steady drift.
            turns.reverse()
        windows = {}
        for server, workload in turns:
            activity = f"{_activity(workload, load)}, window {round_number + 1} of {server.name}"
            watch = self._progress_watcher(activity, count)
            windows[server] = self._run_window(server, workload, load, count, round_number, watch)
        return windows

    def _record_comparison(self, comparison: ServerComparison, rows: Sequence[Row]) -> None:
        baseline = rows[0]
        for row in rows:  # Servers with different tokenizers see different lengths in the same file.
            row["id"] = row["case"] = row["comparison"] = baseline["id"]
            row["params"] = baseline["params"]
        if comparison.needs_more:
            add_note(rows[-1], *CUT_SHORT)
        comparison.judge(rows)
        for row in rows[1:]:
            logger.info("%s on %s is %s after %d rounds.", row["id"], row["variant"], row["verdict"], comparison.rounds)
        self._record(rows)

    def _find_capacity(self, server: Server, workload: Workload, start: LoadLevel) -> None:
        block = points.point_name(workload.params)
        if self._results.has_capacity(server, block):
            logger.info("The capacity for %s is known already.", block)
            return
        probe = partial(self._probe, server, workload)
        load, is_limit = search_capacity(start, probe, processes.raise_connection_limit())
        self._results.add_capacity(
            Capacity(
                variant=server.name,
                block=block,
                id=workload.point_name(load) if load else None,
                concurrency=load.concurrency if load else None,
                rate=load.rate if load else None,
                is_limit=is_limit,
            )
        )

    def _probe(self, server: Server, workload: Workload, load: LoadLevel, is_confirmation: bool) -> ProbeOutcome:
        """Return whether a load meets the SLO. Only a confirmation measures a load that already has a row."""
        row = self._results.row(server, workload.point_name(load))
        if is_confirmation or not row:
            requests = pacing.confirmation_requests if is_confirmation else pacing.point_requests
            row = self._measure_row(server, workload, load, requests(self._plan, load))
            row["is_probe"] = True
            self._record([row])
        if row["status"] == "ok" and not row["slo_misses"]:
            return ProbeOutcome.MET
        logger.info("%s misses the SLO: %s", row["id"], row["reason"] or ", ".join(row["slo_misses"]))
        return ProbeOutcome.CLIENT_BOUND if row.get("client_bound") else ProbeOutcome.MISSED


def _activity(workload: Workload, load: LoadLevel) -> str:
    return f"{workload.params['input_len']}:{workload.params['output_len']} {load}".strip()
