"""Sends load from a cluster. Each Dask worker sends a share of the requests."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from abreast.commands.load.client import processes
from abreast.commands.load.client.driver import Watcher, WindowSpec
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.client.target import ServerTarget, is_loopback
from abreast.common.errors import UsageError

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster


def check(cluster: Cluster, target: ServerTarget) -> None:
    """Raise UsageError if the cluster's hosts cannot reach the server, or cannot safely be given its key."""
    cluster.check_workers()
    if all(map(is_loopback, [*cluster.hosts(), urlsplit(cluster.address).hostname or ""])):
        return
    if target.is_local:
        raise UsageError(
            f"On the cluster's hosts, {target.host} means each host itself. Give the server's own address."
        )
    if target.secrets and not cluster.address.startswith("tls://"):
        raise UsageError("The server's key would cross the cluster's network in the clear. Use a tls:// scheduler.")


def run_window(cluster: Cluster, workers: Sequence[str], spec: WindowSpec, watch: Watcher) -> RequestStatistics | None:
    """Return the window's statistics, or None if a worker was lost."""
    from abreast.cluster.client import WorkerLost

    count = len(workers)
    tasks = {worker: partial(processes.run_remote_share, spec, rank, count) for rank, worker in enumerate(workers)}
    try:
        with cluster.open_channel(tasks) as channel:
            return processes.coordinate(count, channel.receive, channel.send, watch, share_clock=False)
    except WorkerLost:
        return None
