"""The choice of a winner among the finalists."""

import pytest

from abreast.commands.tune.finals import confirmed_winner
from abreast.results.row import new_metric, new_row


def default(**fields):
    return new_row("it", {"time": new_metric("time", mean=1.0)}, **fields)


def rival(low, high, **fields):
    ratio = (low + high) / 2
    time = new_metric("time", mean=ratio) | {"ratio": ratio, "interval": [low, high]}
    return new_row("it", {"time": time}, variant="rival", baseline=False, **fields)


@pytest.mark.parametrize(
    ("rows", "is_complete", "expected"),
    [
        pytest.param([default(), rival(0.8, 0.9)], True, "rival", id="surely faster"),
        pytest.param([default(), rival(0.8, 0.9)], False, "rival", id="surely faster in an unfinished run"),
        pytest.param([default(), rival(0.8, 1.1)], True, "default", id="perhaps faster"),
        pytest.param([default(), rival(0.8, 1.1)], False, None, id="perhaps faster in an unfinished run"),
        pytest.param([default(), rival(1.1, 1.2)], True, "default", id="slower"),
        pytest.param([default(), rival(0.1, 0.2, outputs="differ")], True, "default", id="faster but wrong"),
        pytest.param([default(outputs="differ"), rival(0.8, 0.9)], True, None, id="the default is wrong"),
        pytest.param([rival(0.8, 1.1)], True, "rival", id="no default"),
        pytest.param([rival(0.8, 1.1)], False, None, id="no default in an unfinished run"),
    ],
)
def test_the_default_wins_unless_another_is_surely_better(rows, is_complete, expected):
    winner = confirmed_winner(rows, "time", is_complete)
    assert (winner and winner["variant"]) == expected
