"""The search of `--find-capacity`: double the load until the SLO is missed, bisect, and confirm the result."""

import logging
import math
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from abreast.commands.load.plan import LoadLevel

logger = logging.getLogger(__name__)

_RESOLUTION = 1.05  # The search ends when a load that missed is within this factor of one that did not.
_MAX_CONCURRENCY = 16_384
_MIN_RATE = 0.01
_MAX_RATE = 100_000


class ProbeOutcome(Enum):
    MET = "met the SLO"
    MISSED = "missed the SLO"
    CLIENT_BOUND = "missed the SLO while the client was the bottleneck"


class CapacityEstimate(NamedTuple):
    load: LoadLevel | None  # None if no load meets the SLO
    is_limit: bool  # of the server, and not of the client or of the search


def search_capacity(
    start: LoadLevel, probe: Callable[[LoadLevel, bool], ProbeOutcome], max_connections: int
) -> CapacityEstimate:
    """Return the highest load that meets the SLO twice. The search varies the rate if `start` has one.

    `probe` measures a load. Its second argument says whether that is a confirmation, which takes more requests.
    """
    lowest, highest = (_MIN_RATE, _MAX_RATE) if start.rate else (1, min(_MAX_CONCURRENCY, max_connections))

    def load_at(level: float) -> LoadLevel:
        return start._replace(rate=level) if start.rate else LoadLevel(int(level))

    def rounded(level: float) -> float:
        return float(f"{level:.3g}") if start.rate else round(level)

    met: list[float] = []  # in rising order
    lowest_miss = math.inf
    is_limit = False
    level = start.rate or start.concurrency or 1
    reason = "the search starts there"
    while True:
        is_confirmation = level in met
        logger.info("Trying %s, because %s.", load_at(level), reason)
        outcome = probe(load_at(level), is_confirmation)
        logger.info("The server %s at %s.", outcome.value, load_at(level))
        if outcome is not ProbeOutcome.MET:
            lowest_miss = level
            is_limit = outcome is ProbeOutcome.MISSED
            met = [lower for lower in met if lower < level]
        elif is_confirmation:
            return CapacityEstimate(load_at(level), is_limit)
        else:
            met.append(level)

        if not met:
            if level <= lowest:
                return CapacityEstimate(None, is_limit)
            level = max(lowest, rounded(level / 2))
            reason = "no load has met the SLO yet"
            continue
        best = met[-1]
        if lowest_miss == math.inf:
            level = min(2 * best, highest)
            reason = "no load has missed the SLO yet"
        else:
            level = rounded(math.sqrt(best * lowest_miss))
            reason = f"the capacity lies between {best:g} and {lowest_miss:g}"
        if level == best or level >= lowest_miss or lowest_miss <= _RESOLUTION * best:
            level = best
            reason = "it is the highest load that met the SLO, and must be confirmed"
