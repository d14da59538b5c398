"""The keywords of `abreast.ab` and `abreast.bisect`."""

import inspect

import pytest

import abreast
from abreast.commands.shared.settings import Settings

GOLDEN_SETTINGS = {"goldens", "golden_size", "goldens_size"}


@pytest.mark.parametrize(
    ("name", "without_effect"), [("ab", GOLDEN_SETTINGS), ("bisect", GOLDEN_SETTINGS | {"fail_on", "store", "weights"})]
)
def test_every_setting_that_has_an_effect_is_a_keyword(name, without_effect):
    keywords = inspect.signature(getattr(abreast, name)).parameters
    assert set(Settings._fields) - set(keywords) == without_effect


def test_a_misspelt_keyword_of_ab_gets_a_suggestion():
    with pytest.raises(abreast.UsageError, match="threshold"):
        abreast.ab(treshold="5%")
