import msgspec
import pytest
import samples


def run_with(ending, verdict="inconclusive", row=None, **time):
    """Return an `ab` run of three cases, in which only the last has no clear pass."""
    run = msgspec.structs.replace(samples.sized(), ending=ending)
    run.rows[-1]["metrics"]["time"] |= {"verdict": verdict, "processes": 6} | time
    run.rows[-1] |= {"verdict": verdict} | (row or {})
    return run


UNMEASURED = {"status": "skipped", "reason_code": "not-measured", "metrics": {}, "verdict": None}


@pytest.mark.parametrize(
    "doubt",
    [{"ratio": 1.5}, {"ratio": None}, {"ratio": 1.0, "processes": 2}, {"row": UNMEASURED}],
    ids=["likely regression", "no ratio", "too few pairs", "unmeasured"],
)
def test_a_case_that_time_cut_short_is_no_pass(doubt):
    run = run_with("out of time", **doubt)
    assert run.cut_short() == ["sort[1000]"]
    assert run.exit_status == 3


@pytest.mark.parametrize(
    "harmless",
    [{"ratio": 1.01}, {"ratio": 0.7}, {"ratio": 1.5, "row": {"accepted": "It is meant."}}],
    ids=["within the threshold", "likely faster", "accepted"],
)
def test_running_out_of_time_is_no_fault_in_itself(harmless):
    assert run_with("out of time", **harmless).exit_status == 0


def test_a_confirmed_regression_stays_a_finding():
    assert run_with("out of time", verdict="worse").exit_status == 1
