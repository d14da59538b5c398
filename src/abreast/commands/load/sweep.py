"""Takes servers through a plan, point by point, and saves the run after each."""

import itertools
import math
import time
from collections.abc import Sequence

from abreast.commands.load import points, searches
from abreast.commands.load.client import processes
from abreast.commands.load.client.driver import Tick, Watcher
from abreast.commands.load.client.prompts import Lengths
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.client.vocabulary import Vocabulary
from abreast.commands.load.details import Capacity
from abreast.commands.load.early_stop import WindDown
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.result import LoadRun
from abreast.commands.load.rows import row_of
from abreast.commands.load.server import Server
from abreast.commands.load.workload import Workload
from abreast.commands.shared.recorder import Recorder
from abreast.common.errors import OutOfTime, UsageError
from abreast.common.progress import Progress
from abreast.results.row import Row, new_row
from abreast.results.run import Ending
from abreast.results.sides import SideFacts

_REQUESTS, _WINDOW_REQUESTS = 10, 3  # for each user, by default
_UNSTABLE = 600.0  # seconds
_FINISHING = "finishing the open requests; Ctrl-C drops this point"
_CUT_SHORT = "It was cut short."


class Sweep:
    def __init__(
        self, plan: LoadPlan, recorder: Recorder[LoadRun], points_in_all: int, earlier: LoadRun | None
    ) -> None:
        self._plan, self._recorder, self._total = plan, recorder, points_in_all
        rows, self._capacities = _worth_keeping(earlier) if earlier else ([], [])
        self._rows = {(row["variant"], row["id"]): row for row in rows}
        self._earlier: dict[str, SideFacts] = {side["label"]: side for side in earlier.sides} if earlier else {}
        self._servers: list[Server] = []
        self._done = 0
        self._deadline = recorder.began + (recorder.settings.max_time or math.inf)

    def save(self, ending: Ending) -> LoadRun:
        notes = [*self._recorder.run.notes, *(note for server in self._servers for note in server.notes)]
        known = {server.name: self._earlier.get(server.name, {}) | server.facts for server in self._servers}
        sides = list((self._earlier | known).values())
        fields = {"rows": list(self._rows.values()), "capacities": list(self._capacities), "sides": sides}
        return self._recorder.save(ending, notes=list(dict.fromkeys(notes)), **fields)

    def enter(self, servers: Sequence[Server]) -> None:
        self._servers += servers

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTime

    def estimate(self, shape: Lengths, server: Server) -> Workload:
        """The workload, as far as it is known without the server's tokenizer."""
        return Workload(self._plan, shape, Vocabulary(), server.target.is_chat)

    def fail(self, servers: Sequence[Server], reason: str) -> None:
        """Every point that was to come."""
        for server, shape in itertools.product(servers, self._plan.shapes):
            workload = self.estimate(shape, server)
            for load in self._plan.loads:
                params = workload.params | load.params
                row = new_row(
                    points.point_name(params), {}, params=params, status="failed", reason=reason, variant=server.name
                )
                if workload.is_from_file:
                    row["estimated_lengths"] = True
                self._rows.setdefault((server.name, row["id"]), row)

    def run(self, servers: Sequence[Server]) -> None:
        """Several servers take turns."""
        for server in servers:
            self._check_unchanged(server)
        # A server that has run since before the sweep was resumed may have seen any of a file's prompts.
        used = [None if self._earlier and "command" not in server.facts else 0 for server in servers]
        for shape in self._plan.shapes:
            workloads = [
                Workload(self._plan, shape, server.vocabulary, server.target.is_chat, own)
                for server, own in zip(servers, used, strict=True)
            ]
            is_warm = False
            for load in self._plan.loads:
                name = points.point_name(workloads[0].params | load.params)
                if self._plan.find_capacity or not all((server.name, name) in self._rows for server in servers):
                    for server, workload in zip(servers, workloads, strict=True):
                        if not (is_warm and server.is_known):
                            server.warm_up(workload, self._watcher("warming up"))
                    is_warm = True
                    self._measure(servers, workloads, load)
                self._done += 1
            used = [workload.used for workload in workloads]

    def _check_unchanged(self, server: Server) -> None:
        before = self._earlier.get(server.name, {})
        for fact in ("model", "software", "context", "tokenizer") if "model" in before else ():
            if (old := before.get(fact, "unknown")) != (new := server.facts.get(fact, "unknown")):
                raise UsageError(f"Cannot resume: the server's {fact} was {old}, and is now {new}. Leave out --resume.")

    def _measure(self, servers: Sequence[Server], workloads: Sequence[Workload], load: LoadLevel) -> None:
        if self._plan.find_capacity:
            for server, workload in zip(servers, workloads, strict=True):
                self._find_capacity(server, workload, load)
        elif len(servers) > 1:
            self._duel(servers, workloads, load)
        else:
            self._single(servers[0], workloads[0], load)

    def _single(self, server: Server, workload: Workload, load: LoadLevel) -> None:
        count = self._plan.number(load, _REQUESTS)
        grace = max(1.0, (self._recorder.settings.max_time or 0) / 10)
        with (end := WindDown(self._deadline, grace)).listening():
            row = self._point(server, workload, load, count, end)
            wanted = workload.requests(count)
            is_whole = points.sent_requests(row) == wanted or end.sent_for >= (self._plan.duration or math.inf)
            is_cut = bool(end.cause) and not is_whole
            row["notes"] += [_CUT_SHORT] * is_cut
            self._record([row])
        if end.cause and (is_cut or isinstance(end.cause, KeyboardInterrupt)):
            raise end.cause

    def _record(self, rows: Sequence[Row]) -> None:
        for row in rows:
            row["threshold"] = self._recorder.settings.threshold
            self._rows[row["variant"], row["id"]] = row
        self.save("unfinished")

    def _watcher(self, doing: str, count: int | None = None) -> Watcher:
        def watch(tick: Tick) -> str | None:
            self.check_time()
            text = f"{doing}, {tick.completed:,}{f' of {count:,}' if count else ''} done"
            text += f", TTFT {tick.ttft / tick.completed * 1e3:,.0f} ms" if tick.ttft else ""
            text += f", {tick.failed:,} failed" if tick.failed else ""
            self._recorder.observe(Progress(text, self._done, self._total, None, "points"))
            return None

        return watch

    def _point(
        self, server: Server, workload: Workload, load: LoadLevel, count: int | None, end: WindDown | None = None
    ) -> Row:
        plan, show = self._plan, self._watcher(_doing(workload, load), count)
        stable: list[bool] = []
        ticks: list[Tick] = []

        def watch(tick: Tick) -> str | None:
            if end and end.is_due(tick):
                self._recorder.observe(Progress(_FINISHING, self._done, self._total, None, "points"))
                return "stop"
            show(tick)
            if not plan.until_stable:
                return None
            if ticks and tick.seconds < ticks[-1].seconds:  # the window has started over
                ticks.clear()
                stable.clear()
            ticks.append(tick)
            stable.append(searches.is_stable(ticks, max(load.concurrency or 0, 5), self._recorder.settings.threshold))
            is_hopeless = tick.failed > 100 and not tick.completed
            return "stop" if stable[-1] or is_hopeless or tick.seconds > (plan.duration or _UNSTABLE) else None

        row = row_of(plan, server, workload, load, server.window(workload, load, count, 0, watch))
        if plan.until_stable and not any(stable) and row["status"] == "ok":
            row["notes"].append("Its figures had not become stable when it ended.")
        return row

    def _duel(self, servers: Sequence[Server], workloads: Sequence[Workload], load: LoadLevel) -> None:
        """If it is cut short, the rounds that every server finished are kept."""
        plan, settings = self._plan, self._recorder.settings
        duel = searches.ServerComparison(len(servers), settings.threshold, self._total, settings.max_pairs)
        sides, pooled = list(zip(servers, workloads, strict=True)), [RequestStatistics() for _ in servers]
        count = plan.number(load, _WINDOW_REQUESTS)
        try:
            while not duel.rounds or duel.needs_more:
                self.check_time()
                tallies = {}
                for place, (server, workload) in list(enumerate(sides))[:: -1 if duel.rounds % 2 else 1]:
                    watch = self._watcher(f"{_doing(workload, load)}, window {duel.rounds + 1} of {server.name}", count)
                    tallies[place] = server.window(workload, load, count, duel.rounds, watch)
                duel.add([row_of(plan, *side, load, tallies[place]) for place, side in enumerate(sides)])
                for place, tally in tallies.items():
                    pooled[place].merge(tally, at_once=False)
        finally:
            if duel.rounds:
                whole = [row_of(plan, *side, load, tally) for side, tally in zip(sides, pooled, strict=True)]
                for row in whole:  # servers with other tokenizers see other lengths in one file
                    row["id"] = row["case"] = row["comparison"] = whole[0]["id"]
                    row["params"] = whole[0]["params"]
                whole[-1]["notes"] += [_CUT_SHORT] * duel.needs_more
                duel.judge(whole)
                self._record(whole)

    def _find_capacity(self, server: Server, workload: Workload, start: LoadLevel) -> None:
        def holds(load: LoadLevel, is_confirming: bool) -> bool | None:
            row = self._rows.get((server.name, points.point_name(workload.params | load.params)))
            if is_confirming or not row:
                count = self._plan.number(load, _REQUESTS)
                row = self._point(server, workload, load, count and count * (1 + is_confirming))
                row["is_probe"] = True
                self._record([row])
            if row["status"] == "ok" and not row["slo_misses"]:
                return True
            return None if row.get("client_bound") else False

        block = points.point_name(workload.params)
        if not any((found["variant"], found["block"]) == (server.name, block) for found in self._capacities):
            load, is_limit = searches.capacity(start, holds, processes.most_connections())
            point = points.point_name(workload.params | load.params) if load else None
            concurrency, rate = load or LoadLevel()
            self._capacities.append(
                Capacity(
                    variant=server.name, block=block, id=point, concurrency=concurrency, rate=rate, is_limit=is_limit
                )
            )


def _worth_keeping(earlier: LoadRun) -> tuple[list[Row], list[Capacity]]:
    """The points without a failure, unless they were compared with one, and the capacities that rest on no other."""

    def key(row: Row) -> tuple[str, str]:
        return "" if earlier.side_by_side else row["variant"], row["id"]

    spoilt = {
        key(row) for row in earlier.rows if row["status"] != "ok" or row.get("failures") or _CUT_SHORT in row["notes"]
    }
    capacities = [
        found
        for found in earlier.capacities
        if not any(
            name in ("", found["variant"]) and point.startswith(f"{found['block'][:-1]},") for name, point in spoilt
        )
    ]
    return [row for row in earlier.rows if key(row) not in spoilt], capacities


def _doing(workload: Workload, load: LoadLevel) -> str:
    levels = " ".join(f"{name} {level:g}" for name, level in load.params.items())
    return f"{workload.params['input_len']}:{workload.params['output_len']} {levels}".strip()
