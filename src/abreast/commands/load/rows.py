"""From a tally to a row, with what its reader must know."""

import math

from abreast.commands.load import points
from abreast.commands.load.client import slo
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.server import SATURATED, Server
from abreast.commands.load.workload import Workload
from abreast.results.row import Row, new_metric

_LATE = 0.005  # seconds


def row_of(plan: LoadPlan, server: Server, workload: Workload, load: LoadLevel, tally: RequestStatistics) -> Row:
    counts, latencies = tally.counts, tally.latencies()
    row = points.point(workload.params | load.params, latencies, tally.totals(plan.limits), plan.gpus)
    row["variant"], row["runtime"] = server.name, {"processes": server.processes}
    if load.rate:
        row["runtime"]["burstiness"] = plan.burstiness if plan.burstiness < math.inf else "inf"
    if workload.is_from_file:
        row["estimated_lengths"] = True
    row["failures"] = dict(tally.failures.most_common())
    causes = [
        f"{count:,} failed: {cause}: {tally.details[cause]}".rstrip(": ") for cause, count in row["failures"].items()
    ]
    causes += ["The rest were not sent."] * bool(counts["given_up"])
    if row["status"] != "ok":
        row["reason"] = " ".join([row["reason"] or "", *(f"{cause.rstrip('.')}." for cause in causes)])
        return row
    completed = counts["completed"]
    extras = {
        "asked_input_tokens": counts["asked_input_tokens"] / completed,
        "cached_tokens": counts["cached_tokens"] / completed,
        "short_replies": counts["short"],
        "shared_reads": counts["shared_reads"] / max(1, counts["chunks"]),
        "client_busy": tally.busy,
    }
    row["metrics"] |= {name: new_metric(name, value=value) for name, value in extras.items()}
    row["client_bound"] = _is_client_bound(row, load)
    if plan.slo:
        row["slo_misses"] = slo.misses(tally, plan.slo, plan.find_capacity)
    row["notes"] = causes + _notes(plan, server, workload, row, tally)
    return row


def _is_client_bound(row: Row, load: LoadLevel) -> bool:
    """It was always at work; or read so late that chunks ran together; or sent late with no limit to wait for."""
    metrics = row["metrics"]
    reads_late = metrics["read_delay"]["p90"] > _LATE and metrics["shared_reads"]["value"] > 0.01
    sends_late = "send_delay" in metrics and metrics["send_delay"]["p90"] > _LATE and not load.concurrency
    return (
        (metrics["client_busy"]["value"] > SATURATED and metrics["duration"]["value"] > 0.1)
        or reads_late
        or (sends_late and "trace" not in row["params"])
    )


def _notes(plan: LoadPlan, server: Server, workload: Workload, row: Row, tally: RequestStatistics) -> list[str]:
    def value(name: str) -> float:
        return row["metrics"][name]["value"]

    counts, asked, given = tally.counts, value("asked_input_tokens"), value("input_tokens")
    counter = "by the tokenizer" if server.vocabulary.tokenizer else "as chunks"
    is_sharing = workload.is_from_file or workload.lengths.shared
    waits = (
        row["metrics"]["send_delay"]["mean"] if "send_delay" in row["metrics"] and "concurrency" in row["params"] else 0
    )
    notes = {
        "The client was the bottleneck, so the server may do better than this. Give it more cores.": row[
            "client_bound"
        ],
        f"{counts['short']:,} replies were shorter than asked: the mean is {value('output_tokens'):,.0f} tokens.": (
            counts["short"] and plan.force_length
        ),
        f"{counts['long']:,} replies were longer than asked: the mean is {value('output_tokens'):,.0f} tokens.": counts[
            "long"
        ],
        f"With only {points.sent_requests(row):,.0f} requests, the server never saw this concurrency.": (
            points.lacks_users(row)
        ),
        f"{counts['empty']:,} replies were empty. They have no TTFT, and meet no limit.": counts["empty"],
        f"The server counts {given:,.0f} tokens in a prompt of {asked:,.0f}.": abs(given - asked) > 48 + 0.02 * asked,
        f"{value('cached_tokens') / given:.0%} of the prompts' tokens came from the server's cache.": (
            value("cached_tokens") > (0 if is_sharing else 48 + 0.02 * asked)
        ),
        f"The server does not report usage, so tokens were counted {counter}.": counts["without_usage"],
        f"Requests waited {waits * 1e3:,.0f} ms on average for a free place, which counts as latency.": waits > _LATE,
        f"{counts['unsent']:,} requests were still waiting when the time was up, and were not sent.": counts["unsent"],
        f"{counts['resent']:,} requests were sent again: the server closes a connection after its reply.": counts[
            "resent"
        ],
        f"{counts['buffered']:,} replies came all at once, so they have no TPOT. A proxy may be buffering them.": (
            counts["buffered"] and plan.stream
        ),
        "The machine's clock was set during this point, which spoils its times.": counts["clock_steps"],
        f"It misses {', '.join(row.get('slo_misses', []))}.": row.get("slo_misses"),
    }
    return [note for note, holds in notes.items() if holds]
