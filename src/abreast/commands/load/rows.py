"""Makes a point's row from its statistics, with notes on whatever could mislead its reader."""

import math
from collections.abc import Iterator

from abreast.commands.load import points
from abreast.commands.load.client import slo
from abreast.commands.load.client.statistics import RequestStatistics
from abreast.commands.load.plan import LoadLevel, LoadPlan
from abreast.commands.load.server import SATURATED, Server
from abreast.commands.load.workload import Workload
from abreast.common.notes import Note
from abreast.results.row import Row, add_note, metric_value, new_metric

_LATE_SECONDS = 0.005  # A longer delay in the client is more than ordinary scheduling noise.
# The client's lateness must also be this share of the latency that it adds to.
_LATE_SEND_SHARE = 0.25
_LATE_READ_SHARE = 0.05
_MAX_SHARED_READS = 0.01
_MIN_SECONDS_TO_JUDGE_BUSY = 0.1  # A shorter window is all start-up, during which the client is always busy.
# A server may count this many more tokens in a prompt than the client, for its chat template, plus this share.
_TEMPLATE_TOKENS = 48
_TOKENIZER_TOLERANCE = 0.02


def make_row(plan: LoadPlan, server: Server, workload: Workload, load: LoadLevel, stats: RequestStatistics) -> Row:
    totals = stats.totals(has_goodput=bool(plan.goodput_limits))
    row = points.point_row(workload.params | load.params, stats.latencies(), totals, plan.gpus.get(server.name))
    row["variant"] = server.name
    row["runtime"] = {"processes": server.processes}
    if load.rate:
        row["runtime"]["burstiness"] = plan.burstiness if plan.burstiness < math.inf else "inf"
    if workload.is_from_file:
        row["estimated_lengths"] = True
    row["failures"] = dict(stats.failures.most_common())
    notes = list(_failure_notes(stats))
    if row["status"] != "ok":
        row["reason"] = " ".join([row["reason"] or "", *(f"{note.text.rstrip('.')}." for note in notes)])
        return row

    counts = stats.counts
    figures = {
        "asked_input_tokens": counts["asked_input_tokens"] / counts["completed"],
        "asked_output_tokens": counts["asked_output_tokens"] / counts["completed"],
        "cached_tokens": counts["cached_tokens"] / counts["completed"],
        "short_replies": counts["short"],
        "shared_reads": counts["shared_reads"] / max(1, counts["chunks"]),
        "client_busy": stats.busy,
    }
    row["metrics"] |= {name: new_metric(name, value=value) for name, value in figures.items()}
    if not server.target.endpoint.generates:
        row["metrics"] = {name: metric for name, metric in row["metrics"].items() if "output_" not in name}
    if stats.turns:
        row["turns"] = [stats.turns[turn].figures(turn) for turn in sorted(stats.turns)]
    row["client_bound"] = bool(counts["pauses"]) or _is_client_bound(row, load)
    if plan.slo:
        row["slo_misses"] = slo.misses(stats, plan.slo, plan.find_capacity)

    if counts["pauses"]:
        text = "The client was paused in each try at this point, so the server may do better than this."
        notes.append(Note("client-paused", text))
    elif row["client_bound"]:
        text = "The client was the bottleneck, so the server may do better than this. Give the client more cores."
        notes.append(Note("client-bound", text))
    notes += _reply_notes(plan, row, stats)
    notes += _token_notes(server, workload, row, stats)
    notes += _sending_notes(row, stats)
    notes += _timing_notes(plan, row, stats)
    for note in notes:
        add_note(row, *note)
    return row


def _is_client_bound(row: Row, load: LoadLevel) -> bool:
    metrics = row["metrics"]
    is_saturated = (
        metric_value(row, "client_busy") > SATURATED and metric_value(row, "duration") > _MIN_SECONDS_TO_JUDGE_BUSY
    )

    def is_late(delay: str, share: float, latency: str) -> bool:
        return delay in metrics and metrics[delay]["p90"] > max(_LATE_SECONDS, share * metrics[latency]["p90"])

    reads_late = (
        is_late("read_delay", _LATE_READ_SHARE, "e2e") and metric_value(row, "shared_reads") > _MAX_SHARED_READS
    )
    # A limit on concurrency, or a burst in a trace, also delays requests.
    can_send_on_time = not load.concurrency and "trace" not in row["params"]
    sends_late = can_send_on_time and is_late("send_delay", _LATE_SEND_SHARE, "ttft" if "ttft" in metrics else "e2e")
    return is_saturated or reads_late or sends_late


def _failure_notes(stats: RequestStatistics) -> Iterator[Note]:
    for cause, count in stats.failures.most_common():
        yield Note("failed-requests", f"{count:,} failed: {cause}: {stats.failure_details[cause]}".rstrip(": "))
    if failures := stats.uncounted_failures:
        text = f"{failures.total():,} requests before or after the counted ones failed: {', '.join(failures)}."
        yield Note("uncounted-failures", text)
    if stats.counts["given_up"]:
        yield Note("abandoned", "The remaining requests were not sent.")


def _reply_notes(plan: LoadPlan, row: Row, stats: RequestStatistics) -> Iterator[Note]:
    counts = stats.counts
    mean = f"the mean is {metric_value(row, 'output_tokens'):,.0f} tokens"
    if counts["short"] and plan.force_length:
        yield Note("short-replies", f"{counts['short']:,} replies were shorter than asked: {mean}.")
    if counts["long"]:
        yield Note("long-replies", f"{counts['long']:,} replies were longer than asked: {mean}.")
    if counts["empty"]:
        yield Note("empty-replies", f"{counts['empty']:,} replies were empty. They have no TTFT, and meet no limit.")


def _token_notes(server: Server, workload: Workload, row: Row, stats: RequestStatistics) -> Iterator[Note]:
    asked, counted, cached = (
        metric_value(row, name) for name in ("asked_input_tokens", "input_tokens", "cached_tokens")
    )
    tolerance = _TEMPLATE_TOKENS + _TOKENIZER_TOLERANCE * asked
    if abs(counted - asked) > tolerance and not workload.has_images:  # Only the server can count an image's tokens.
        yield Note("input-length-differs", f"The server counts {counted:,.0f} tokens in a prompt of {asked:,.0f}.")
    prompts_share_text = workload.is_from_file or workload.lengths.prefix
    if cached > (0 if prompts_share_text else tolerance):
        yield Note("cached-tokens", f"{cached / counted:.0%} of the prompts' tokens came from the server's cache.")
    if stats.counts["without_usage"]:
        method = "by the tokenizer" if server.vocabulary.tokenizer else "as chunks"
        yield Note("no-usage", f"The server does not report usage, so tokens were counted {method}.")


def _sending_notes(row: Row, stats: RequestStatistics) -> Iterator[Note]:
    if points.has_too_few_requests(row):
        text = f"With only {points.sent_requests(row):,.0f} requests, the server never saw this concurrency."
        yield Note("too-few-requests", text)
    if {"concurrency", "rate"} <= row["params"].keys() and (delay := metric_value(row, "send_delay")) > _LATE_SECONDS:
        yield Note(
            "queued", f"Requests waited {delay * 1e3:,.0f} ms on average for a free slot, which counts as latency."
        )
    if stats.queue_growth:
        served = metric_value(row, "request_throughput")
        text = f"The queue kept growing, since the server finished only {served:,.3g} requests a second."
        yield Note("queue-grows", f"{text} The latencies would rise further in a longer test.")
    if unsent := stats.counts["unsent"]:
        yield Note("unsent", f"{unsent:,} requests were still waiting when the time was up, and were not sent.")
    if resent := stats.counts["resent"]:
        yield Note("resent", f"{resent:,} requests were sent again: the server closes a connection after its reply.")


def _timing_notes(plan: LoadPlan, row: Row, stats: RequestStatistics) -> Iterator[Note]:
    if plan.stream and (buffered := stats.counts["buffered"]):
        text = f"{buffered:,} replies came all at once, so they have no TPOT. A proxy may be buffering them."
        yield Note("buffered-replies", text)
    if stats.counts["clock_steps"]:
        yield Note("clock-set", "The machine's clock was set during this point, which spoils its times.")
    if misses := row.get("slo_misses"):
        yield Note("slo-missed", f"This point misses {', '.join(misses)}.")
