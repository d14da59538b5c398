"""Compares what two outputs decide: the class or token that scores pick, and the neighbors of embeddings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

Array = NDArray[Any]

SCORE_METRICS = ("top1_agreement", "kl_divergence")
EMBEDDING_METRICS = ("cosine_similarity", "neighbor_agreement")
LABEL_METRICS = ("accuracy", "accuracy_drop")
_CHUNK_ELEMENTS = 1 << 22  # Scores are widened to float64 this many at a time.
_SUM_TOLERANCE = 1e-3  # within which a row of probabilities adds up to 1
_MIN_PROBABILITY = 1e-12  # A smaller one may have been rounded to zero.
_MAX_NEIGHBORS = 10
_SAMPLES_PER_NEIGHBOR = 4  # With fewer, most samples would be among the neighbors by chance.
_MAX_QUERIES = 1024


def score_figures(expected: Array, actual: Array) -> dict[str, float]:
    """Return the top-1 agreement and the mean KL divergence in nats. Each row holds the scores of one decision."""
    are_probabilities = expected.min() >= 0 and np.allclose(expected.sum(-1), 1, atol=_SUM_TOLERANCE)

    def log_probabilities(scores: Array) -> Array:
        wide = scores.astype(float)
        result: Array = log_softmax(np.log(wide.clip(_MIN_PROBABILITY)) if are_probabilities else wide, axis=-1)
        return result

    step = max(1, _CHUNK_ELEMENTS // expected.shape[-1])
    divergence = 0.0
    for start in range(0, len(expected), step):
        log_expected = log_probabilities(expected[start : start + step])
        log_actual = log_probabilities(actual[start : start + step])
        possible = log_expected > -np.inf
        divergence += float(np.exp(log_expected[possible]) @ (log_expected[possible] - log_actual[possible]))
    return {
        "top1_agreement": float(np.mean(expected.argmax(-1) == actual.argmax(-1))),
        "kl_divergence": float(np.maximum(divergence / len(expected), 0)),
    }


def label_figures(expected: Array, actual: Array, labels: Array) -> dict[str, float]:
    """Return the accuracy of the actual scores, and how far it is below that of the expected ones."""
    right = int(np.sum(actual.argmax(-1) == labels))
    right_before = int(np.sum(expected.argmax(-1) == labels))
    return {"accuracy": right / len(labels), "accuracy_drop": (right_before - right) / len(labels)}


def embedding_figures(expected: Array, actual: Array) -> dict[str, float]:
    """Return the mean cosine similarity, and the share of each sample's nearest other samples that stay the same."""
    expected, actual = _unit_rows(expected), _unit_rows(actual)
    both_zero = ~(expected.any(-1) | actual.any(-1))
    figures = {"cosine_similarity": float(np.mean((expected * actual).sum(-1) + both_zero).clip(-1, 1))}
    _, distinct = np.unique(expected, axis=0, return_index=True)  # Equal samples are neighbors in no certain order.
    count = min(_MAX_NEIGHBORS, len(distinct) // _SAMPLES_PER_NEIGHBOR)
    if count:
        pairs = zip(_neighbors(expected[distinct], count), _neighbors(actual[distinct], count), strict=True)
        figures["neighbor_agreement"] = float(np.mean([np.isin(before, after) for before, after in pairs]))
    return figures


def _unit_rows(rows: Array) -> Array:
    wide = rows.astype(float)
    norms = np.linalg.norm(wide, axis=-1, keepdims=True)
    result: Array = wide / np.where(norms, norms, 1)
    return result


def _neighbors(unit_rows: Array, count: int) -> Array:
    similarities = unit_rows[:_MAX_QUERIES] @ unit_rows.T
    np.fill_diagonal(similarities, -np.inf)
    return np.argsort(-similarities, axis=-1, kind="stable")[:, :count]
