import pytest

from abreast.engine import rows
from abreast.engine.comparison import Comparison, TimedBlock, Variant
from abreast.worker.protocol import Block, CaseInfo, Failure


@pytest.mark.parametrize(
    ("unit", "ratio", "verdict"),
    [("items/s", 0.5, "worse"), ("items/s", 2, "better"), ("items", 0.5, "better"), ("items", 2, "worse")],
)
def test_a_value_is_judged_in_the_direction_of_its_unit(unit, ratio, verdict):
    case = CaseInfo("case", "case", "file", {}, "case", metric="value")
    base, head = Variant(0, case, "case", "base"), Variant(1, case, "case", "head")
    for process in range(8):
        base.add_reading("value", process, 100 + process % 2, unit)
        head.add_reading("value", process, 100 * ratio, unit)
    row = rows.rows(Comparison("case", [base, head], threshold=0.02, timeout=1), False, "")[1]
    low, high = row["metrics"]["value"]["interval"]
    assert row["verdict"] == verdict
    assert low < 100 * ratio / 100.5 < high


@pytest.mark.parametrize(("head_is_slow_in", "has_two_modes"), [({0, 1, 2}, False), ({0, 4, 5}, True)])
def test_two_speeds_are_the_hosts_if_both_sides_are_slow_in_the_same_pairs(head_is_slow_in, has_two_modes):
    case = CaseInfo("case", "case", "file", {}, "case")
    base, head = Variant(0, case, "case", "base"), Variant(1, case, "case", "head")
    for variant, slow_pairs in ((base, {0, 1, 2}), (head, head_is_slow_in)):
        for pair in range(8):
            seconds = 1 + pair / 1000 + (pair in slow_pairs)
            variant.blocks.append(TimedBlock(pair, 0, "kept", Block([seconds], 1, seconds, False)))
    for row in rows.rows(Comparison("case", [base, head], threshold=0.02, timeout=1), False, ""):
        assert ("two-modes" in row.get("note_codes", [])) == has_two_modes


@pytest.mark.parametrize(("base_is_nan", "status"), [(False, "failed"), (True, "skipped")])
def test_a_value_fails_only_if_it_turns_nan(base_is_nan, status):
    case = CaseInfo("case", "case", "file", {}, "case", metric="value")
    nan = Failure("failed", "The benchmark returned nan.", "not-finite")
    variants = [Variant(0, case, "case", "base", nan if base_is_nan else None), Variant(1, case, "case", "head", nan)]
    assert rows.rows(Comparison("case", variants, threshold=0.02, timeout=1), False, "")[1]["status"] == status
