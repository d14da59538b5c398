"""The search for steps, on synthetic readings."""

import random

from hypothesis import given
from hypothesis import strategies as st

from abreast.commands.bisect.search import Reading, find_steps

COMMITS = [str(number) for number in range(129)]


def fake_compare(steps, broken=(), noise=0.0, wrong_share=0.0, seed=0):
    """Return a comparison of commits with these steps, and the list of the commits that it is asked about."""
    rng = random.Random(seed)
    asked = []

    def compare(old, new, total):
        asked.append(new)
        if int(new) in broken:
            return None
        size = sum(step for at, step in steps.items() if int(old) < at <= int(new))
        if not total:
            return Reading(size > 0.02, size, noise / 2)
        return Reading(False, (0.05 - size if rng.random() < wrong_share else size) + rng.gauss(0, noise), 2 * noise)

    return compare, asked


def culprits(compare):
    return [(int(step.commits[0]), int(step.commits[-1])) for step in find_steps(COMMITS, compare, 0.02)]


@given(st.dictionaries(st.integers(1, 128), st.floats(0.03, 1), max_size=3))
def test_every_culprit_is_found_and_no_other_commit(steps):
    assert culprits(fake_compare(steps)[0]) == [(at - 1, at) for at in sorted(steps)]


@given(st.integers(1, 128), st.integers(1, 127), st.integers(1, 60))
def test_broken_commits_are_skipped(at, start, length):
    broken = range(start, min(start + length, 128))
    is_hidden = at in broken or at - 1 in broken
    assert culprits(fake_compare({at: 0.05}, broken)[0]) == [(start - 1, broken.stop) if is_hidden else (at - 1, at)]


def test_wrong_readings_are_survived_at_little_cost():
    hits = 0
    comparisons = 0
    for seed in range(200):
        at = 1 + seed * 37 % 128
        compare, asked = fake_compare({at: 0.05}, noise=0.008, wrong_share=0.1, seed=seed)
        ranges = culprits(compare)
        assert all(old < at <= new for old, new in ranges)
        hits += ranges == [(at - 1, at)]
        comparisons += len(asked)
    assert hits >= 194
    assert comparisons / 200 < 18


@given(st.lists(st.integers(1, 128), min_size=3, max_size=3, unique=True))
def test_a_change_that_was_undone_is_not_named(places):
    at, *rest = places

    def compare(old, new, total):
        before, after = (0.1 * (int(n) >= at) + (min(rest) <= int(n) < max(rest)) for n in (old, new))
        return Reading(after - before > 0.02, after - before)

    assert culprits(compare) == [(at - 1, at)]


def test_a_gradual_change_names_no_commit():
    steps = find_steps(COMMITS, fake_compare(dict.fromkeys(range(1, 129), 0.0003))[0], 0.02)
    assert steps
    assert not any(step.is_located for step in steps)
