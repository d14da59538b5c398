"""Samples a server's own metrics while a window of requests runs, and sums them up for a point."""

import contextlib
import logging
import math
import random
import threading
import time
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from abreast.commands.load import prometheus
from abreast.commands.load.client import plain_http
from abreast.commands.load.client.target import ServerTarget
from abreast.commands.load.prometheus import Figures
from abreast.results.row import Metric, new_metric

logger = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 2.0
_MIN_PAUSE_SECONDS = 0.1
_MAX_PAUSE_SECONDS = 5.0
_PAUSE_PER_READ_TIME = 200  # so that answering takes at most 0.5% of the server's time, which a p99 does not see
_PAUSE_PER_ELAPSED = 0.002  # A long window needs no more than a few thousand readings.


class ServerReading(NamedTuple):
    time: float  # on the wall clock
    figures: Figures


class MetricsReader:
    """Reads one server's `/metrics`, until an answer shows that it has none that are known."""

    def __init__(self, target: ServerTarget) -> None:
        self._target = target
        self._has_metrics: bool | None = None
        self._quickest_read = math.inf

    @contextlib.contextmanager
    def sampling(self) -> Iterator[list[ServerReading]]:
        """Yield a list that gets a reading before the block, many during it, and one after it."""
        readings: list[ServerReading] = []
        if self._has_metrics is not False:
            self._read_into(readings)
        if not self._has_metrics:
            yield readings
            return
        is_over = threading.Event()
        thread = threading.Thread(target=self._keep_reading, args=(readings, is_over), daemon=True)
        thread.start()
        try:
            yield readings
        finally:
            is_over.set()
        thread.join()
        self._read_into(readings)

    def _keep_reading(self, readings: list[ServerReading], is_over: threading.Event) -> None:
        began = time.monotonic()
        chance = random.Random()  # Regular readings could fall into step with a server's waves of requests.
        while not is_over.wait(self._pause(time.monotonic() - began) * chance.uniform(0.5, 1.5)):
            self._read_into(readings)

    def _pause(self, elapsed: float) -> float:
        pause = max(_MIN_PAUSE_SECONDS, _PAUSE_PER_READ_TIME * self._quickest_read, _PAUSE_PER_ELAPSED * elapsed)
        return min(pause, _MAX_PAUSE_SECONDS)

    def _read_into(self, readings: list[ServerReading]) -> None:
        began = time.monotonic()
        try:
            response = plain_http.fetch(self._target, f"{self._target.root}/metrics", _TIMEOUT_SECONDS)
        except plain_http.NETWORK_ERRORS as error:
            logger.debug("The metrics of %s could not be read: %s", self._target.label, type(error).__name__)
            return
        figures = prometheus.parse(response.body.decode(errors="replace")) if response.status == 200 else {}
        if self._has_metrics is None:
            self._has_metrics = bool(figures)
            known = ", ".join(figures) or "nothing that is known"
            logger.info("%s/metrics answers HTTP %d, with %s.", self._target.label, response.status, known)
        if figures:
            self._quickest_read = min(self._quickest_read, time.monotonic() - began)
            readings.append(ServerReading(time.time(), figures))


class ServerFigures:
    """What a server reported during the counted part of a point's windows."""

    def __init__(self) -> None:
        self.moments: list[Figures] = []
        self._growth: dict[str, float] = {}  # of each counter

    def add_window(self, readings: Sequence[ServerReading], began: float, ended: float) -> None:
        """Add the readings between two times. Counters are taken from the nearest readings around them."""
        inside = [reading.figures for reading in readings if began <= reading.time <= ended]
        before = [reading.figures for reading in readings if reading.time < began]
        after = [reading.figures for reading in readings if reading.time > ended]
        self.moments += inside
        span = [*before[-1:], *inside, *after[:1]]
        if len(span) < 2:
            return
        for name, last in span[-1].items():
            growth = last - span[0].get(name, 0.0)  # An engine may list a counter only once it has grown.
            if name not in prometheus.GAUGES and growth >= 0:  # A server that was restarted counts from zero.
                self._growth[name] = self._growth.get(name, 0.0) + growth

    def metrics(self) -> dict[str, Metric]:
        metrics = {}
        for name in prometheus.GAUGES:
            if values := [moment[name] for moment in self.moments if name in moment]:
                metrics[name] = new_metric(name, mean=fmean(values), max=max(values), calls=len(values))
        # SGLang reports an acceptance of zero when it does not speculate.
        if prometheus.SPECULATIVE_ACCEPTANCE in metrics and not metrics[prometheus.SPECULATIVE_ACCEPTANCE]["max"]:
            del metrics[prometheus.SPECULATIVE_ACCEPTANCE]
        if prometheus.PREEMPTIONS in self._growth:
            metrics[prometheus.PREEMPTIONS] = new_metric(
                prometheus.PREEMPTIONS, value=self._growth[prometheus.PREEMPTIONS]
            )
        for name, (part, whole) in prometheus.SHARES_OF_COUNTERS.items():
            if self._growth.get(whole):
                metrics[name] = new_metric(name, value=min(1.0, self._growth.get(part, 0.0) / self._growth[whole]))
        return metrics
