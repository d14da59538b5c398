"""The default strategy: a Gaussian process on the trials' ranks, asked for the largest expected improvement.

Ranks make it blind to units and outliers, and let a failure count as the worst. Its length scale is fixed, since
tens of trials are too few to fit one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special, stats
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from threadpoolctl import ThreadpoolController

from abreast.commands.tune.search.features import Features
from abreast.worker.space import Config, Space

_RANDOM_STARTS = 6
_LENGTH, _NOISE, _USUAL_FEATURES = 1.4, 0.01, 20
_SAMPLED, _FAR, _NEAR, _FRESH = 3000, 700, 800, 150  # candidates
_MOST_FITTED = 250
_LEAST_FOR_IMPORTANCE = 12

Known = Mapping[str, tuple[Config, float]]
"""Each trial so far and its cost, which is infinite for a failure, by the configuration's `repr`."""


def _scores(costs: Sequence[float]) -> Any:
    """Normally distributed, and highest for the best."""
    scores = -special.ndtri((stats.rankdata(costs) - 0.5) / len(costs))
    return (scores - scores.mean()) / (scores.std() or 1)


class Surrogate:
    def __init__(self, space: Space, seed: int, known: Known) -> None:
        self._space, self._known, self._draw = space, known, np.random.default_rng(seed)
        listing = space.listing()
        self._is_listed = listing is not None
        pool = listing if listing is not None else space.sample(_SAMPLED, seed)
        self._features = Features(pool or [config for config, _ in known.values()])
        self._configs: list[Config] = []
        self._places: dict[str, int] = {}
        self._codes: dict[str, int] = {}
        self._vectors: Any = None
        self._values: Any = None  # each knob's, as a number that only equal values share
        self._asked: list[int] = []
        self._threads = ThreadpoolController()
        self._add(pool)

    def _add(self, configs: Sequence[Config]) -> None:
        new = {key: config for config in configs if (key := repr(config)) not in self._places}
        if new:
            self._places |= {key: place for place, key in enumerate(new, len(self._configs))}
            codes = [[self._codes.setdefault(repr(v), len(self._codes)) for v in c.values()] for c in new.values()]
            vectors = self._features(list(new.values()))
            self._vectors = np.vstack([self._vectors, vectors]) if self._configs else vectors
            self._values = np.vstack([self._values, codes]) if self._configs else np.array(codes)
            self._configs += new.values()

    def ask(self) -> Config | None:
        self._add([config for key, (config, _) in self._known.items() if key not in self._places])
        tried = np.array([self._places[key] for key in self._known], int)
        costs = np.array([cost for _, cost in self._known.values()])
        is_informed = len(tried) >= _RANDOM_STARTS and costs.min() < costs.max()
        if not self._is_listed and np.isfinite(costs).any():
            best = self._configs[tried[costs.argmin()]]
            self._add(self._space.neighbours(best, _FRESH, int(self._draw.integers(1 << 31))))
        is_free = np.ones(len(self._configs), bool)
        is_free[[*tried, *self._asked]] = False
        if not (free := np.flatnonzero(is_free)).size:
            return None
        if is_informed:
            near = np.flatnonzero(is_free & ((self._values != self._values[tried[costs.argmin()]]).sum(1) <= 2))
            recent = free[-_FRESH:] if not self._is_listed else free[:0]
            candidates = np.unique(np.r_[self._some(free, _FAR), self._some(near, _NEAR), recent])
            with self._threads.limit(limits=1):  # idle threads would spin beside the next timing
                place = candidates[self._improvements(tried, costs, candidates).argmax()]
        else:
            place = self._draw.choice(free)
        self._asked.append(place)
        return self._configs[place]  # type: ignore[no-any-return]

    def tell(self, config: Config, cost: float | None) -> None:
        """It reads what is known for itself, which also holds the trials that it did not ask for."""

    def _some(self, places: Any, most: int) -> Any:
        return places if len(places) <= most else self._draw.choice(places, most, replace=False)

    def _improvements(self, tried: Any, costs: Any, candidates: Any) -> Any:
        scores = _scores(costs)
        if len(tried) > _MOST_FITTED:
            kept = np.union1d(np.argsort(costs)[: _MOST_FITTED // 2], np.arange(len(tried))[-_MOST_FITTED // 2 :])
            tried, scores = tried[kept], scores[kept]
        # Those still being measured count as middling, so that a batch spreads out.
        waiting = [place for place in self._asked[-16:] if repr(self._configs[place]) not in self._known]
        tried, scores = [*tried, *waiting], np.r_[scores, np.zeros(len(waiting))]
        length = _LENGTH * max(1, self._vectors.shape[1] / _USUAL_FEATURES) ** 0.5
        model = GaussianProcessRegressor(kernels.Matern(length, nu=1.5), alpha=_NOISE, optimizer=None, random_state=0)
        mean, spread = model.fit(self._vectors[tried], scores).predict(self._vectors[candidates], return_std=True)
        spread = np.maximum(spread * np.sqrt(scores @ model.alpha_ / len(scores)), 1e-9)
        lead = (mean - scores.max()) / spread
        return spread * (lead * special.ndtr(lead) + stats.norm.pdf(lead))


def importance(known: Known) -> dict[str, float]:
    """Each knob's share of what a forest can explain of the successful trials' ranks."""
    good = [(config, cost) for config, cost in known.values() if np.isfinite(cost)]
    if len(good) < _LEAST_FOR_IMPORTANCE or len({cost for _, cost in good}) < 2:
        return {}
    configs, costs = zip(*good, strict=True)
    features = Features(configs)
    forest = ExtraTreesRegressor(64, min_samples_leaf=2, random_state=0)
    forest.fit(features(configs)[:, : len(features.owners)], _scores(costs))
    shares = dict.fromkeys(features.names, 0.0)
    for name, share in zip(features.owners, forest.feature_importances_, strict=True):
        shares[name] += float(share)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
