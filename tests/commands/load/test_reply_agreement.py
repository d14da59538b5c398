"""Whether a second server gives the first one's replies."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from servers import DONE, delta, usage

from abreast.commands.load import agreement
from abreast.commands.load.client.endpoints import ENDPOINTS
from abreast.commands.load.replies import NoReply, Reply, Token, read_reply

CHAT = ENDPOINTS["chat"]
PROMPTS = range(24)
WORDS = [f" {first}{second}" for first in "bcdfghjklm" for second in "aeiou"]


def model_reply(prompt, noise, chance, with_logprobs=True):
    """Return the greedy reply of a toy model, whose logits depend on the context and are off by some `noise`."""
    tokens = []
    for _ in range(24):
        context = random.Random(f"{prompt}{[token.text for token in tokens]}")
        logits = {word: -context.expovariate(1 / 8) + chance.gauss(0, noise) for word in context.sample(WORDS, 5)}
        best = max(logits, key=logits.get)
        tokens.append(Token(best, logits[best], logits))
    return Reply("".join(token.text for token in tokens), tokens if with_logprobs else ())


def check(own_noise, other_noise, seed=0, with_logprobs=True):
    chance = random.Random(seed)
    sets = [
        [model_reply(prompt, noise, chance, with_logprobs) for prompt in PROMPTS]
        for noise in (own_noise, own_noise, other_noise)
    ]
    return agreement.compare(*sets)


def texts(make):
    return [Reply(make(prompt)) for prompt in PROMPTS]


SOUND = texts(lambda prompt: "".join(WORDS[prompt : prompt + 24]))


@pytest.mark.parametrize("with_logprobs", [True, False])
def test_equal_replies_match(with_logprobs):
    result = check(0, 0, with_logprobs=with_logprobs)
    assert result.outputs == "match"
    assert result.figures["reply_agreement"] == 1


def test_near_ties_that_fall_the_other_way_match():
    result = check(0, 0.08)
    assert result.figures["reply_agreement"] < 0.9
    assert result.outputs == "match"


def test_without_logprobs_near_ties_are_unchecked():
    assert check(0, 0.05, with_logprobs=False).outputs == "unchecked"


@pytest.mark.parametrize("with_logprobs", [True, False])
def test_other_logits_differ(with_logprobs):
    result = check(0.01, 1.0, with_logprobs=with_logprobs)
    assert result.outputs == "differ"
    assert " became " in result.reason


@pytest.mark.parametrize("noise", [0.03, 0.15, 3])
def test_a_noisy_server_does_not_differ_from_itself(noise):
    assert "differ" not in {check(noise, noise, seed, with_logprobs=seed % 2).outputs for seed in range(4)}


def test_a_server_that_samples_earns_no_match():
    assert check(5, 5).outputs == "unchecked"


@pytest.mark.parametrize("text", ["!" * 24, "", " \n ", " the" * 24])
def test_nonsense_is_wrong_whatever_the_model(text):
    result = agreement.compare(SOUND, SOUND, texts(lambda _: text))
    assert (result.outputs, result.is_garbage) == ("differ", True)
    assert result.figures["reply_agreement"] == 0


def test_a_quarter_of_wrong_replies_differ():
    other = [Reply("Something else entirely") if prompt % 4 == 0 else SOUND[prompt] for prompt in PROMPTS]
    result = agreement.compare(SOUND, SOUND, other)
    assert result.outputs == "differ"
    assert result.figures["reply_agreement"] == approx(0.75)


def test_replies_that_all_go_wrong_late_differ():
    other = [Reply(reply.text[:54] + " and so on") for reply in SOUND]
    assert agreement.compare(SOUND, SOUND, other).outputs == "differ"


def test_a_model_that_hides_its_reasoning_is_neither_right_nor_wrong():
    empty = texts(lambda _: "")
    assert agreement.garbage_reason(empty) is None
    assert agreement.compare(empty, empty, empty).outputs == "unchecked"


def test_too_few_answers_are_unchecked():
    assert agreement.compare(SOUND, SOUND, SOUND[:5] + [None] * 19).outputs == "unchecked"


def test_a_reply_that_is_streamed_unasked():
    body = b"".join([delta(reasoning_content="a"), delta(content="b"), usage(2), DONE])
    assert read_reply(CHAT, body).text == "ab"


def test_both_forms_of_logprobs():
    chat = {"content": [{"token": "a", "logprob": -1, "top_logprobs": [{"token": "b", "logprob": -2}]}]}
    legacy = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"b": -2}]}
    for logprobs in (chat, legacy):
        body = json.dumps({"choices": [{"text": "a", "logprobs": logprobs}]}).encode()
        assert read_reply(CHAT, body).tokens == [Token("a", -1, {"b": -2})]


KEYS = st.sampled_from(["choices", "message", "content", "text", "logprobs", "tokens", "token", "logprob", "error"])
JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(JSON)
def test_any_answer_is_a_reply_or_is_refused(document):
    try:
        assert isinstance(read_reply(CHAT, json.dumps(document).encode()).text, str)
    except NoReply as error:
        assert str(error).startswith("an ")
