"""Each strategy on one objective: python examples/tuners/strategies.py

It needs the extra `opentuner`.
From the command line: abreast tune examples/tuners/strategies.py:cost --strategy optuna
"""

import math

import abreast

space = {"tile": [4, 8, 16, 32, 64, 128], "unroll": range(1, 9), "order": abreast.Permutation("ijk")}


def constraint(tile, unroll):
    return unroll <= tile


def cost(tile, unroll, order):
    return 1 + math.log2(tile / 32) ** 2 + abs(unroll - 4) / 2 + (order[-1] != "j")


class Climber:
    """Any object with `ask` and `tell` is a strategy. This one doubles the tile for as long as that helps."""

    def __init__(self):
        self.next, self.least = {"tile": 4, "unroll": 4, "order": ("i", "k", "j")}, math.inf

    def ask(self):
        return self.next

    def tell(self, knobs, found):
        is_better = found is not None and found < self.least
        self.next, self.least = knobs | {"tile": 2 * knobs["tile"]} if is_better else None, found


def evolution(space, measure):
    """A tuner with a loop of its own calls `measure`, and is stopped when the trials are spent."""
    from scipy.optimize import differential_evolution

    values = {name: list(domain.each()) for name, domain in space.domains().items()}

    def at(places):
        return min(1e9, measure({name: values[name][int(n)] for name, n in zip(values, places, strict=True)}))

    differential_evolution(at, [(0, len(own) - 0.01) for own in values.values()], popsize=3, seed=0)


if __name__ == "__main__":
    for strategy in ("surrogate", "grid", "random", "optuna", "opentuner", Climber(), evolution):
        run = abreast.tune(cost, space, constraint=constraint, trials=30, strategy=strategy)
        print(f"{run.searches[0]['strategy']:10} {run.rows[0]['metrics']['value']['value']:4} {run.best['cost']}")
