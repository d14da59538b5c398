"""The default strategy: a Gaussian process on the trials' ranks, asked for the largest expected improvement.

Ranks make it blind to units and outliers, and let a failure count as the worst. Its length scale is fixed, since
tens of trials are too few to fit one. benchmarks/tuners.py measures how well it does; run it after changing a constant.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from threadpoolctl import ThreadpoolController

from abreast.commands.tune.search.features import Features
from abreast.commands.tune.search.strategies import TrialCosts
from abreast.worker.space import Config, Space

_RANDOM_STARTS = 6  # Fewer trials say too little to fit a model to.
_LENGTH_SCALE = 1.4  # in units of one knob's whole range
_USUAL_FEATURES = 20  # With more, distances grow, so the length scale grows with them.
_NOISE_VARIANCE = 0.01  # of the scores, whose variance is 1
_MIN_SPREAD = 1e-9  # The predicted spread is divided by.
# These limit the work for one proposal.
_SAMPLE_SIZE = 3000  # of a space that is too large to list
_NEW_NEIGHBOURS = 150  # of the best configuration, added before each proposal in such a space
_RANDOM_CANDIDATES = 700
_NEARBY_CANDIDATES = 800
_NEARBY_KNOBS = 2  # A nearby candidate differs from the best in at most this many knobs.
_MAX_FITTED = 250  # trials, because the time to fit grows with their cube
_MAX_PENDING = 16  # proposals without a result that the model takes into account
# The importance of knobs.
_MIN_TRIALS_FOR_IMPORTANCE = 12
_FOREST_SIZE = 64

type _Indices = NDArray[np.intp]
type _Floats = NDArray[np.float64]


def _scores(costs: Sequence[float] | _Floats) -> _Floats:
    """Return the costs' ranks as a standard normal distribution, highest for the best."""
    scores = -special.ndtri((stats.rankdata(costs) - 0.5) / len(costs))
    return np.asarray((scores - scores.mean()) / (scores.std() or 1))


class Surrogate:
    """Keeps a growing list of candidate configurations, and refers to each by its index there."""

    def __init__(self, space: Space, seed: int, costs: TrialCosts) -> None:
        self._space = space
        self._costs = costs
        self._rng = np.random.default_rng(seed)
        all_configs = space.all_configs()
        self._has_all_configs = all_configs is not None
        configs = all_configs if all_configs is not None else space.sample(_SAMPLE_SIZE, seed)
        self._features = Features(configs or [config for config, _ in costs.values()])
        self._configs: list[Config] = []
        self._indices: dict[str, int] = {}  # by the configuration's `repr`
        self._value_ids: dict[str, int] = {}  # a number for each knob value, by its `repr`
        self._vectors: _Floats = np.empty((0, 0))
        self._value_rows: _Indices = np.empty((0, 0), int)  # the ids of each configuration's values
        self._proposed: list[int] = []
        self._threads = ThreadpoolController()
        self._add(configs)

    def ask(self) -> Config | None:
        self._add([config for key, (config, _) in self._costs.items() if key not in self._indices])
        tried = np.array([self._indices[key] for key in self._costs], int)
        costs = np.array([cost for _, cost in self._costs.values()])
        if not self._has_all_configs and np.isfinite(costs).any():
            best_config = self._configs[tried[costs.argmin()]]
            self._add(self._space.neighbours(best_config, _NEW_NEIGHBOURS, int(self._rng.integers(1 << 31))))

        is_untried = np.ones(len(self._configs), bool)
        is_untried[[*tried, *self._proposed]] = False
        if not is_untried.any():
            return None
        if len(tried) < _RANDOM_STARTS or costs.min() == costs.max():
            index = int(self._rng.choice(np.flatnonzero(is_untried)))
        else:
            candidates = self._candidates(is_untried, best=tried[costs.argmin()])
            with self._threads.limit(limits=1):  # Idle threads would spin beside the next timing.
                index = int(candidates[self._expected_improvements(tried, costs, candidates).argmax()])
        self._proposed.append(index)
        return self._configs[index]

    def tell(self, config: Config, cost: float | None) -> None:
        """Do nothing. `ask` reads the search's costs, which also hold the trials that it did not propose."""

    def _add(self, configs: Sequence[Config]) -> None:
        new_by_key = {key: config for config in configs if (key := repr(config)) not in self._indices}
        if not new_by_key:
            return
        new_configs = list(new_by_key.values())
        vectors = self._features.encode(new_configs)
        value_rows = np.array([list(map(self._value_id, config.values())) for config in new_configs])
        self._vectors = np.vstack([self._vectors, vectors]) if self._configs else vectors
        self._value_rows = np.vstack([self._value_rows, value_rows]) if self._configs else value_rows
        self._indices |= {key: index for index, key in enumerate(new_by_key, len(self._configs))}
        self._configs += new_configs

    def _value_id(self, value: Any) -> int:
        return self._value_ids.setdefault(repr(value), len(self._value_ids))

    def _candidates(self, is_untried: NDArray[np.bool], best: int) -> _Indices:
        """Return some untried configurations from anywhere, and some near the best."""
        untried = np.flatnonzero(is_untried)
        differing_knobs = (self._value_rows != self._value_rows[best]).sum(1)
        nearby = np.flatnonzero(is_untried & (differing_knobs <= _NEARBY_KNOBS))
        groups = [self._sample(untried, _RANDOM_CANDIDATES), self._sample(nearby, _NEARBY_CANDIDATES)]
        if not self._has_all_configs:
            groups.append(untried[-_NEW_NEIGHBOURS:])
        return np.unique(np.concatenate(groups))

    def _sample(self, indices: _Indices, size: int) -> _Indices:
        return indices if len(indices) <= size else self._rng.choice(indices, size, replace=False)

    def _expected_improvements(self, tried: _Indices, costs: _Floats, candidates: _Indices) -> _Floats:
        scores = _scores(costs)
        if len(tried) > _MAX_FITTED:
            best = np.argsort(costs)[: _MAX_FITTED // 2]
            latest = np.arange(len(tried))[-_MAX_FITTED // 2 :]
            kept = np.union1d(best, latest)
            tried = tried[kept]
            scores = scores[kept]
        # Proposals that are still being measured count as average, so that a batch spreads out.
        pending = [index for index in self._proposed[-_MAX_PENDING:] if repr(self._configs[index]) not in self._costs]
        scores = np.concatenate([scores, np.zeros(len(pending))])

        length_scale = _LENGTH_SCALE * max(1, self._vectors.shape[1] / _USUAL_FEATURES) ** 0.5
        kernel = kernels.Matern(length_scale, nu=1.5)
        model = GaussianProcessRegressor(kernel, alpha=_NOISE_VARIANCE, optimizer=None, random_state=0)
        model.fit(self._vectors[[*tried, *pending]], scores)
        mean, spread = model.predict(self._vectors[candidates], return_std=True)
        signal_deviation = np.sqrt(scores @ model.alpha_ / len(scores))  # its maximum-likelihood estimate
        spread = np.maximum(spread * signal_deviation, _MIN_SPREAD)
        z_score = (mean - scores.max()) / spread
        return np.asarray(spread * (z_score * special.ndtr(z_score) + stats.norm.pdf(z_score)))


def importance(costs: TrialCosts) -> dict[str, float]:
    """Return each knob's share of what a forest of trees can explain of the successful trials' ranks."""
    successful = [trial for trial in costs.values() if np.isfinite(trial.cost)]
    if len(successful) < _MIN_TRIALS_FOR_IMPORTANCE or len({trial.cost for trial in successful}) < 2:
        return {}
    configs = [trial.config for trial in successful]
    features = Features(configs)
    single_knob_features = features.encode(configs)[:, : len(features.knob_of_feature)]
    forest = ExtraTreesRegressor(_FOREST_SIZE, min_samples_leaf=2, random_state=0)
    forest.fit(single_knob_features, _scores([trial.cost for trial in successful]))
    shares = dict.fromkeys(features.knob_names, 0.0)
    for name, share in zip(features.knob_of_feature, forest.feature_importances_, strict=True):
        shares[name] += float(share)
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
