"""A pytest plugin that stands in for pytest-codspeed, which would measure the tests itself and write their results."""

import argparse
import contextlib
from collections.abc import Generator
from typing import Any

import pytest

MARKERS = ("codspeed_benchmark", "benchmark")
_OPTIONS_WITH_VALUES = ("--codspeed-mode", "--codspeed-warmup-time", "--codspeed-max-time", "--codspeed-max-rounds")
_MAX_ROUNDS = pytest.StashKey[Any]()


def max_rounds(test: pytest.Item) -> int | None:
    """Return the limit that the test's marker puts on its rounds."""
    limit: int | None = test.stash.get(_MAX_ROUNDS, None)
    return limit


def marker_options(test: pytest.Item) -> dict[str, Any]:
    marker = next(filter(None, map(test.get_closest_marker, MARKERS)), None)
    return dict(marker.kwargs) if marker else {}


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None, Any, None]:
    """Accept pytest-codspeed's options. A conftest goes first, since it may define them when that plugin is absent."""
    yield
    for name in ("--codspeed", *_OPTIONS_WITH_VALUES):
        with contextlib.suppress(ValueError, argparse.ArgumentError):
            parser.addoption(name, action="store" if name in _OPTIONS_WITH_VALUES else "store_true")


def pytest_configure(config: pytest.Config) -> None:
    config.option.codspeed = True  # Projects skip their benchmarks without it.
    config.addinivalue_line("markers", "codspeed_benchmark: time the whole test")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Take `max_rounds` out of the markers, because pytest-benchmark refuses it."""
    for test in items:
        test.stash[_MAX_ROUNDS] = marker_options(test).get("max_rounds")
    for test in items:  # Tests may share a marker, so all of them were read first.
        for marker in test.iter_markers("benchmark"):
            if isinstance(marker.kwargs, dict):
                marker.kwargs.pop("max_rounds", None)


@pytest.fixture
def codspeed_benchmark(benchmark: Any) -> Any:
    return benchmark
