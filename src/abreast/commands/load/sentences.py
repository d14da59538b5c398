"""The prose of a load test's report: its headline, what limited the server, and how the replies agree."""

from collections.abc import Iterator

from abreast.commands.load import limits
from abreast.commands.load.details import Capacity
from abreast.commands.load.labels import blocks, lengths_label, load_label
from abreast.commands.load.points import failed_requests, has_too_few_requests, is_in_block, server_labels
from abreast.reporting import sentences
from abreast.reporting.numbers import count, significant
from abreast.reporting.tables import statistic
from abreast.results.metrics import spec_of
from abreast.results.row import Row, metric_value
from abreast.results.run import RunRecord
from abreast.results.verdicts import choose_winner

_MAX_LIMITS_IN_HEADLINE = 2
_NO_METRICS = (
    "The server's metrics were not read, so what limits it is not known. "
    "llama.cpp offers them with --metrics, and SGLang with --enable-metrics."
)


def closing(run: RunRecord, capacities: list[Capacity]) -> str:
    """Return the headline. Wrong replies come first, since they make any speed worthless."""
    counts = sentences.counts(run)
    searches = [_capacity_sentence(run, capacity) for capacity in capacities]
    searches += _unfinished_search_sentences(run, capacities)
    limit_sentences = list(_limit_sentences(run))
    lead = [
        *(f"The replies of {name} are wrong." for name, row in _checked_servers(run).items() if is_wrong(row)),
        " ".join(searches) or _throughput_sentence(run),
        *(limit_sentences if len(limit_sentences) <= _MAX_LIMITS_IN_HEADLINE else []),
        *_lossy_sentences(run),
    ]
    parts = [(counts["regression"], "regression"), (counts["failed"], "failed point")]
    text = sentences.closing(run, " ".join(filter(None, lead)), parts)
    if counts["slo"] and not searches:
        text += f" {count(counts['slo'], 'point misses', 'points miss')} the SLO."
    return text.strip()


def notes(run: RunRecord, capacities: list[Capacity]) -> list[str]:
    """Return what the headline has no room for: the limits of many blocks, and the details of the replies' check."""
    texts = list(_limit_sentences(run))
    if len(texts) <= _MAX_LIMITS_IN_HEADLINE:
        texts = []
    has_server_metrics = any(name.startswith("server.") for row in run.rows for name in row["metrics"])
    if any(capacity["is_limit"] for capacity in capacities) and not has_server_metrics:
        texts.append(_NO_METRICS)
    for name, row in _checked_servers(run).items():
        if not is_wrong(row):
            outcome = {"match": "match", "differ": "differ", "unchecked": "are unchecked"}[row["outputs"]]
            texts.append(f"The replies of {name} {outcome}. {row['outputs_reason']}")
    return texts


def is_wrong(row: Row) -> bool:
    """Return whether a server's replies differ, although it does not run another model or precision."""
    return row["outputs"] == "differ" and not row.get("lossy")


def _checked_servers(run: RunRecord) -> dict[str, Row]:
    """Return a row of each server about whose replies there is something to say."""
    return {row["variant"]: row for row in run.rows if row["outputs_reason"]}


def _lossy_sentences(run: RunRecord) -> Iterator[str]:
    """Put the agreement of each other model or precision beside its speed."""
    for name, row in _checked_servers(run).items():
        if not row.get("lossy") or row["outputs"] == "match" or "reply_agreement" not in row["metrics"]:
            continue
        agreement = f"a reply agreement of {metric_value(row, 'reply_agreement'):.0%}"
        if "top1_agreement" in row["metrics"]:
            agreement += f" ({metric_value(row, 'top1_agreement'):.0%} for each token)"
        throughputs = [each["metrics"].get("output_throughput") for each in run.rows if each["variant"] == name]
        ratios = sorted(metric["ratio"] for metric in throughputs if metric and metric["ratio"])
        if ratios:
            span = " to ".join(dict.fromkeys(map(significant, (ratios[0], ratios[-1]))))
            yield f"{name} gives {span} times the first server's output throughput, with {agreement}."
        else:
            yield f"{name} has {agreement}."


def _limit_sentences(run: RunRecord) -> Iterator[str]:
    """Say for each block what held back its lightest load that missed the SLO or, failing that, had a queue."""
    by_title = blocks(run)
    for rows in by_title.values():
        lightest_first = [row for row in reversed(rows) if "limit" in row and not row.get("client_bound")]
        missed = [row for row in lightest_first if row.get("slo_misses")]
        if knees := missed or list(filter(limits.has_queue, lightest_first)):
            where = f" with {_block_label(run, knees[0])}" if len(by_title) > 1 else ""
            yield limits.limit_sentence(knees[0], where)


def _belongs_to(row: Row, capacity: Capacity) -> bool:
    return row["variant"] == capacity["variant"] and is_in_block(row["id"], capacity["block"])


def _block_label(run: RunRecord, row: Row) -> str:
    return f"{lengths_label(row)} on {row['variant']}" if len(run.sides) > 1 else lengths_label(row)


def throughput_name(rows: list[Row]) -> str:
    """Return the metric that stands for the throughput. Embeddings have no output tokens, so they count requests."""
    has_output = any(metric_value(row, "output_throughput") for row in rows)
    return "output_throughput" if has_output else "request_throughput"


def _throughput(row: Row, tokens: str = "tokens/s") -> str:
    name = throughput_name([row])
    metric = row["metrics"].get(name)
    figure = statistic(metric, None, metric["unit"]).text if metric else "0"
    return f"{figure} {tokens if name == 'output_throughput' else 'requests/s'}"


def _unfinished_search_sentences(run: RunRecord, capacities: list[Capacity]) -> Iterator[str]:
    """Say what is known from each search for a capacity that was cut short."""
    for rows in blocks(run).values():
        if not rows[0].get("is_probe") or any(_belongs_to(rows[0], capacity) for capacity in capacities):
            continue
        yield f"The capacity with {_block_label(run, rows[0])} is not known yet."
        met = [row for row in rows if row["status"] == "ok" and not row["slo_misses"]]
        missed = [row for row in rows if row not in met and not row.get("client_bound")]
        bounds = []
        if met:
            bounds.append(f"met at {load_label(met[0])}")
        if missed:
            bounds.append(f"missed at {load_label(missed[-1])}")
        if bounds:
            yield f"The SLO was {' and '.join(bounds)}."


def _capacity_sentence(run: RunRecord, capacity: Capacity) -> str:
    rows = [row for row in run.rows if _belongs_to(row, capacity)]
    block = _block_label(run, rows[0])
    best = next((row for row in rows if row["id"] == capacity["id"]), None)
    if not best:
        return f"No load meets the SLO with {block}."
    load = load_label(best) if capacity["is_limit"] else f"at least {load_label(best)}"
    return f"The capacity with {block} is {load}, which gives {_throughput(best, 'output tokens/s')}."


def _throughput_sentence(run: RunRecord) -> str:
    """Name the point with the highest throughput, among those without failures, wrong replies or misses of the SLO."""
    rows = run.rows
    name = throughput_name(rows)
    failed = round(sum(map(failed_requests, rows)))
    failures = f"{count(failed, 'request')} failed." if failed else ""
    clean = [
        row
        for row in rows
        if name in row["metrics"] and not (failed_requests(row) or row.get("slo_misses") or is_wrong(row))
    ]
    if not clean:
        return failures
    best = max(clean, key=lambda row: (not has_too_few_requests(row), metric_value(row, name)))
    point = f"{load_label(best)} with {lengths_label(best)}"
    if has_too_few_requests(best):
        point = f"less than {point}"
    labels = server_labels(rows)
    condition = _condition(rows)
    if ties := _ties(run, best, clean, name):
        names = " and ".join(labels[rows.index(row)] for row in clean if row in [best, *ties])
        differs = any(row["verdict"] in ("worse", "better") for row in [best, *ties])
        tie = "cannot be told apart in throughput" if differs else "cannot be told apart"
        sentence = f"{names} {tie}, and reach about {_throughput(best)}{condition}, at {point}."
    elif len(rows) == 1:
        sentence = f"{'Output' if name == 'output_throughput' else 'Throughput'}: {_throughput(best)}, at {point}."
    else:
        if server := labels[rows.index(best)]:
            point += f" ({server})"
        sentence = f"The highest {name.replace('_', ' ')}{condition} is {_throughput(best)}, at {point}."
    return " ".join(filter(None, [sentence, *_worse_sentences(rows, labels), failures]))


def _worse_sentences(rows: list[Row], labels: list[str]) -> list[str]:
    """Return a sentence for each server that is worse than the first one, which names the metrics."""
    worse: dict[str, dict[str, None]] = {}
    for row, server in zip(rows, labels, strict=True):
        for name, metric in row["metrics"].items():
            if metric["verdict"] == "worse":
                worse.setdefault(server, {})[spec_of(name).label] = None
    return [f"{server} is worse in {', '.join(metrics)}." for server, metrics in worse.items()]


def _condition(rows: list[Row]) -> str:
    """Return the words that say why some points could not be the best."""
    if any(row.get("slo_misses") for row in rows):
        return " within the SLO"
    if any(map(failed_requests, rows)):
        return " without failures"
    return " with right replies" if any(map(is_wrong, rows)) else ""


def _ties(run: RunRecord, best: Row, clean: list[Row], name: str) -> list[Row]:
    """Return the other servers that were compared with the best at its point, and cannot be told from it."""
    rivals = [row for row in clean if row["id"] == best["id"] and row.get("source") == best.get("source")]
    if all(row["baseline"] for row in rivals):
        return []

    def is_like_baseline(row: Row) -> bool:
        # Of configurations that ran one after another, only the latencies can be judged.
        verdict = row["metrics"][name]["verdict"] if run.side_by_side else row["verdict"]
        return verdict not in ("worse", "better")

    ties = [row for row in rivals if is_like_baseline(row)] if is_like_baseline(best) else []
    if run.side_by_side and (winner := choose_winner([{**row, "outputs": "unchecked"} for row in rivals], name)):
        overlapping = {row["variant"] for row in winner.ties}
        ties += [row for row in rivals if row["variant"] in overlapping and row not in ties]
    return [row for row in ties if row is not best]
