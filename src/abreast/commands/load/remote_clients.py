"""Load from a cluster: each Dask worker sends a share of the requests."""

from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from abreast.commands.load.client import processes
from abreast.commands.load.client.driver import LoadOrder, Watcher
from abreast.commands.load.client.endpoint import Endpoint, is_loopback
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.common.errors import UsageError

if TYPE_CHECKING:
    from abreast.cluster.client import Cluster


def check(cluster: Cluster, target: Endpoint) -> None:
    cluster.check()
    if all(map(is_loopback, [*cluster.hosts(), urlsplit(cluster.address).hostname or ""])):
        return
    if target.is_local:
        raise UsageError(
            f"On the cluster's hosts, {target.host} means each host itself. Give the server's own address."
        )
    if target.secrets and not cluster.address.startswith("tls://"):
        raise UsageError("The server's key would cross the cluster's network in the clear. Use a tls:// scheduler.")


def carry_out(cluster: Cluster, order: LoadOrder, most: int, watch: Watcher) -> tuple[RequestStatistics | None, int]:
    """The tally, or None if a worker was lost; and how many took part."""
    from abreast.cluster.client import Lost

    workers = cluster.workers()[:most]
    tasks = {own: partial(processes.follow_elsewhere, order, share, len(workers)) for share, own in enumerate(workers)}
    try:
        with cluster.talk(tasks) as talk:
            return processes.lead(len(workers), talk.hear, talk.tell, watch, lambda: None), len(workers)
    except Lost:
        return None, len(workers)
