"""Judges whether two servers give the same replies.

Greedy replies are not always repeatable. Rounding changes with the batch and the hardware, a near tie then falls the
other way, and the rest of the reply differs. So two replies are compared only up to the place where they part, and
a server is wrong only if it parts from the first server more often than rounding and that server itself explain.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from statistics import fmean, median
from typing import NamedTuple

from abreast.commands.load.replies import Reply, Token
from abreast.results.row import Agreement

MIN_REPLIES = 12
_FALSE_ALARM_RATE = 0.005  # for each of the two tests that a comparison makes

# With log-probabilities. Logits of 16 to 32 in bfloat16 are 0.125 apart, and each of two tokens may move two steps.
_ROUNDING_LOGPROB = 0.5
_NOISE_FACTOR = 3  # times the first server's own typical difference
# Without them, a near tie cannot be seen. This allows for twice the rate that is usual in bfloat16.
_ROUNDING_FLIPS_PER_WORD = 0.02
_FIRST_WORDS = 2

_WORD = re.compile(r"[A-Za-z]+|\S")  # about a token, also in languages that are written without spaces
_LOOP = re.compile(r"(.{1,12}?)\1{7,}.{0,12}", re.DOTALL)
_MIN_GARBAGE_SHARE = 0.25
_QUOTED_CHARACTERS = 40

Replies = Sequence[Reply | None]


class _Difference(NamedTuple):
    """How two replies to one prompt differ."""

    old: Reply
    new: Reply
    shared_words: int  # before they part
    words: int  # in the longer reply
    logprob_differences: list[float]  # for each token before they part
    tokens_part: bool
    tie_gap: float | None  # how far from a tie they parted; 0 if they did not, and None without log-probabilities

    @property
    def is_identical(self) -> bool:
        return self.shared_words == self.words

    @property
    def largest(self) -> float:
        return max([self.tie_gap or 0.0, *self.logprob_differences])


class ReplyCheck(NamedTuple):
    outputs: Agreement
    reason: str | None
    figures: Mapping[str, float] = {}  # by the name of a metric
    is_garbage: bool = False  # no model, however lossy, should answer like this


def garbage_reason(replies: Replies, reference: Replies = ()) -> str | None:
    """Return a sentence if many replies have no words, or are empty or loop where those of the reference are sound."""
    given = [(reply.text, sound) for reply, sound in zip_longest(replies, map(_is_sound, reference)) if reply]
    garbage = [text for text, is_sound in given if _has_no_words(text) or (is_sound and not _is_sound(Reply(text)))]
    if not garbage or len(garbage) < _MIN_GARBAGE_SHARE * len(given):
        return None
    return f"{len(garbage)} of {len(given)} replies are empty or nonsense, such as {_quote(garbage[0])}."


def _has_no_words(text: str) -> bool:
    return bool(text.strip()) and not any(map(str.isalnum, text))


def _is_sound(reply: Reply | None) -> bool:
    return reply is not None and bool(reply.text.strip()) and not _LOOP.fullmatch(reply.text)


def compare(first: Replies, first_again: Replies, other: Replies) -> ReplyCheck:
    """Compare another server's replies with the first server's, which answered every prompt twice."""
    noise, differences = _differences(first, first_again), _differences(first, other)
    figures = _figures(differences)
    if reason := garbage_reason(other, first):
        return ReplyCheck("differ", reason, figures, is_garbage=True)
    if min(len(noise), len(differences)) < MIN_REPLIES:
        answered = min(len(noise), len(differences))
        return ReplyCheck("unchecked", f"Only {answered} of {len(first)} prompts got replies that can be compared.")

    has_logprobs = all(each.tie_gap is not None for each in [*noise, *differences])
    summary = _summary(noise, differences)
    judge = _judge_logprobs if has_logprobs else _judge_texts
    outputs, explanation = judge(noise, differences)
    return ReplyCheck(outputs, f"{summary} {explanation}".strip(), figures)


def _judge_logprobs(noise: Sequence[_Difference], differences: Sequence[_Difference]) -> tuple[Agreement, str]:
    tolerance = max(_ROUNDING_LOGPROB, _NOISE_FACTOR * median(each.largest for each in noise))
    if tolerance > _NOISE_FACTOR * _ROUNDING_LOGPROB:  # The first server samples, so it gives no scale.
        return _judge_texts(noise, differences)
    beyond = [each for each in differences if each.largest > tolerance]
    own = sum(each.largest > tolerance for each in noise)
    sentence = f"In {len(beyond)}, a log-probability moved by more than {tolerance:.2g}."
    if _exceeds_own(len(beyond), len(differences), own, len(noise)):
        return "differ", f"{sentence} {_example(beyond)}".strip()
    if len(beyond) > own:
        return "unchecked", f"{sentence} That is too few to tell a fault from chance."
    return "match", "" if all(each.is_identical for each in differences) else "Rounding explains the others."


def _judge_texts(noise: Sequence[_Difference], differences: Sequence[_Difference]) -> tuple[Agreement, str]:
    def parts_within(words: float) -> Callable[[_Difference], bool]:
        return lambda each: not each.is_identical and each.shared_words < words

    for depth in (_FIRST_WORDS, math.inf):
        parted = list(filter(parts_within(depth), differences))
        own = sum(map(parts_within(depth), noise))
        by_rounding = fmean(1 - (1 - _ROUNDING_FLIPS_PER_WORD) ** min(depth, each.words) for each in differences)
        if _exceeds_own(len(parted), len(differences), own, len(noise)) and _exceeds_rate(
            len(parted), len(differences), by_rounding
        ):
            return "differ", _example(parted)
    if len(parted) == 0:
        return "match", ""
    if own > len(noise) / 2:
        return "unchecked", "The first server does not repeat its own replies."
    if len(parted) > own:
        return "unchecked", "Rounding could explain that, and only log-probabilities could tell."
    return "match", ""


def _exceeds_own(count: int, total: int, own_count: int, own_total: int) -> bool:
    """Return whether a count is too high for the rate that the first server showed, which is itself uncertain."""
    from scipy.stats import betabinom  # Importing it is slow.

    if count * own_total <= own_count * total:
        return False
    return bool(betabinom.sf(count - 1, total, own_count + 0.5, own_total - own_count + 0.5) < _FALSE_ALARM_RATE)


def _exceeds_rate(count: int, total: int, rate: float) -> bool:
    from scipy.special import bdtrc

    return bool(bdtrc(count - 1, total, rate) < _FALSE_ALARM_RATE)


def _differences(old_replies: Replies, new_replies: Replies) -> list[_Difference]:
    """Compare the replies to each prompt. An empty reference shows nothing: a model may hide all its reasoning."""
    pairs = zip(old_replies, new_replies, strict=True)
    return [_difference(old, new) for old, new in pairs if old and new and old.text.strip()]


def _difference(old: Reply, new: Reply) -> _Difference:
    old_words, new_words = _WORD.findall(old.text), _WORD.findall(new.text)
    shared_words, words = _shared_length(old_words, new_words), max(len(old_words), len(new_words))
    shared = _shared_length([token.text for token in old.tokens], [token.text for token in new.tokens])
    pairs = list(zip(old.tokens, new.tokens, strict=False))
    tokens_part = shared < len(pairs)
    tie_gap = None
    # Servers can spell the same token differently. Their tokens then part although their texts do not.
    if pairs and not (tokens_part and shared_words == words):
        tie_gap = 0.0
        if tokens_part:
            tie_gap = max(_lead(*pairs[shared]), _lead(*reversed(pairs[shared])))
        elif shared_words < words and len(old.tokens) == len(new.tokens):  # The same tokens became other text.
            tie_gap = math.inf
        elif shared_words < words:  # One ended earlier, and the other's log-probabilities do not say how narrowly.
            tie_gap = _lead_over_second(max(old.tokens, new.tokens, key=len)[shared])
    logprob_differences = [abs(first.logprob - second.logprob) for first, second in pairs[:shared]]
    return _Difference(old, new, shared_words, words, logprob_differences, tokens_part, tie_gap)


def _shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (old, new) in pairs if old != new), min(len(first), len(second)))


def _lead(chosen: Token, other: Token) -> float:
    """Return by how much a server preferred its own token to the other server's. One that it does not list is far."""
    return abs(chosen.logprob - chosen.alternatives.get(other.text, -math.inf))


def _lead_over_second(chosen: Token) -> float:
    others = [logprob for text, logprob in chosen.alternatives.items() if text != chosen.text]
    return chosen.logprob - max(others, default=-math.inf)


def _figures(differences: Sequence[_Difference]) -> dict[str, float]:
    if not differences:
        return {}
    figures = {"reply_agreement": fmean(each.shared_words / each.words for each in differences)}
    shared_tokens = [value for each in differences for value in each.logprob_differences]
    if shared_tokens and all(each.tie_gap is not None for each in differences):
        partings = sum(each.tokens_part for each in differences)
        figures["top1_agreement"] = len(shared_tokens) / (len(shared_tokens) + partings)
        figures["logprob_difference"] = fmean(shared_tokens)
    return figures


def _summary(noise: Sequence[_Difference], differences: Sequence[_Difference]) -> str:
    same, own = (sum(each.is_identical for each in group) for group in (differences, noise))
    return f"{same} of {len(differences)} replies are the first server's, which repeats {own} of its own {len(noise)}."


def _example(differences: Sequence[_Difference]) -> str:
    parted = [each for each in differences if not each.is_identical]
    if not parted:
        return ""
    earliest = min(parted, key=lambda each: each.shared_words)
    old, new = earliest.old.text, earliest.new.text
    start = max(0, _shared_length(old, new) - _QUOTED_CHARACTERS // 2)
    return f"For example, {_quote(old, start)} became {_quote(new, start)}."


def _quote(text: str, start: int = 0) -> str:
    end = start + _QUOTED_CHARACTERS
    return repr(f"{'…' if start else ''}{text[start:end]}{'…' if text[end:] else ''}")
