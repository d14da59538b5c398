"""Adds to each point what the client's clock cannot tell: the server's own view, the cost, and the replies' check."""

from collections.abc import Callable, Sequence

from abreast.commands.load import limits
from abreast.commands.load.client.driver import Watcher
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.launch_comparison import compare_with_first
from abreast.commands.load.plan import LoadPlan
from abreast.commands.load.reply_checks import ReplyChecks
from abreast.commands.load.request_log import RequestLog
from abreast.commands.load.result import LoadRun
from abreast.commands.load.server import Server
from abreast.commands.load.server_metrics import MetricsReader, ServerFigures
from abreast.commands.load.timeline import TickRecorder
from abreast.commands.shared.recorder import Recorder
from abreast.commands.shared.settings import DEFAULT_TIMEOUT
from abreast.common.progress import Progress
from abreast.results.row import Row, Timeline, metric_value, new_metric

_COSTS = {"cost_per_million_tokens": "total_throughput", "cost_per_million_output_tokens": "output_throughput"}
_SECONDS_PER_HOUR = 3600


class Diagnosis:
    def __init__(self, plan: LoadPlan, recorder: Recorder[LoadRun], launches: int, is_resumed: bool) -> None:
        """`launches` is the number of servers that will be started one after another."""
        self._plan = plan
        self._recorder = recorder
        self._launches = launches
        self._reply_checks = ReplyChecks(plan, recorder.settings.timeout or DEFAULT_TIMEOUT)
        self._request_log = None
        if plan.save_requests:
            self._request_log = RequestLog(plan.save_requests, [plan.prompts, plan.trace], appends=is_resumed)
        # These are by the server's name. The last two are of its current point.
        self._readers: dict[str, MetricsReader] = {}
        self._figures: dict[str, ServerFigures] = {}
        self._timelines: dict[str, Timeline | None] = {}
        self._servers: list[Server] = []

    def add_servers(self, servers: Sequence[Server], check_time: Callable[[], None]) -> None:
        """Take on servers that are up, and check their replies if the run has several."""
        self._servers += servers

        def while_waiting() -> None:
            check_time()
            self._recorder.report_progress(Progress(f"checking the replies of {server.name}", 0, 0, None))

        for server in servers:
            if self._plan.server_metrics:
                self._readers[server.name] = MetricsReader(server.target)
            if max(len(servers), self._launches) > 1 and self._plan.replies != "skip":
                self._reply_checks.add_server(server, while_waiting)

    def observe(
        self,
        server: Server,
        point: str,
        window_number: int,
        run_window: Callable[[Watcher], RequestStatistics],
        watch: Watcher,
    ) -> RequestStatistics:
        """Run a window, and watch the server meanwhile. A point starts afresh with its window number 0."""
        ticks = TickRecorder(watch)
        if reader := self._readers.get(server.name):
            with reader.sampling() as readings:
                stats = run_window(ticks)
        else:
            readings = []
            stats = run_window(ticks)
        if window_number == 0 or server.name not in self._figures:
            self._figures[server.name] = ServerFigures()
            self._timelines[server.name] = ticks.timeline(readings, stats.began, stats.ended)
        self._figures[server.name].add_window(readings, stats.began, stats.ended)
        self._save_requests(server, point, stats)
        return stats

    def _save_requests(self, server: Server, point: str, stats: RequestStatistics) -> None:
        if not self._request_log:
            return
        try:
            self._request_log.add_window(point, server.name, stats.records)
        except OSError as error:  # The figures are still worth having.
            text = f"Not every request could be saved in {self._request_log.path}: {error.strerror}."
            self._recorder.run.add_note("requests-not-saved", text)
        stats.records.clear()

    def annotate(self, row: Row, find_row: Callable[[Server, str], Row | None]) -> None:
        """Add to a point's row what was seen during its windows. `find_row` gives a server's row for a point."""
        figures = self._figures.pop(row["variant"], None)
        timeline = self._timelines.pop(row["variant"], None)
        if row["status"] != "ok":
            return
        if figures:
            row["metrics"] |= figures.metrics()
            if limit := limits.find_limit(row, figures.moments):
                row["limit"] = limit.value
        if timeline:
            row["timeline"] = timeline
        self._add_costs(row)
        self._reply_checks.annotate(row)
        first_server = self._servers[0]
        if self._launches > 1 and row["variant"] != first_server.name and not row.get("is_probe"):
            first = find_row(first_server, row["id"])
            if first and first["status"] == "ok":
                points = len(self._plan.lengths) * len(self._plan.loads)
                compare_with_first(first, row, comparisons=points * (self._launches - 1))

    def _add_costs(self, row: Row) -> None:
        if not self._plan.price:
            return
        dollars_per_second = self._plan.price * self._plan.gpus.get(row["variant"], 1) / _SECONDS_PER_HOUR
        for name, throughput in _COSTS.items():
            if tokens_per_second := metric_value(row, throughput):
                row["metrics"][name] = new_metric(name, value=1e6 * dollars_per_second / tokens_per_second)
