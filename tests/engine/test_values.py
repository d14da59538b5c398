import pytest

from abreast.engine import rows
from abreast.engine.comparison import Comparison, Variant
from abreast.worker.protocol import CaseInfo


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
