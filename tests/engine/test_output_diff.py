"""The comparison of outputs that `ab` and `tune` share."""

from abreast.engine.output_diff import RandomOutputs, diff_outputs
from abreast.worker.protocol import CaseInfo, Snapshot

CASE = CaseInfo("it", "it", "file", {}, "it")


def snapshot(output):
    return Snapshot({"output": output}, True, ())


def unexplained_paths(first, second, candidate):
    """Return where `candidate` is wrong, given two outputs of the right code."""
    random_outputs = RandomOutputs()
    random_outputs.learn(CASE, snapshot(first), snapshot(second))
    differences = diff_outputs(CASE, snapshot(first), snapshot(candidate))
    return [difference.path for difference in random_outputs.unexplained(differences)]


def test_a_random_part_does_not_excuse_another_part():
    paths = unexplained_paths({"noise": 1, "sum": 5}, {"noise": 2, "sum": 5}, {"noise": 3, "sum": 6})
    assert paths == ["output['sum']"]


def test_random_values_do_not_excuse_another_type():
    assert unexplained_paths(1, 2, "three") == ["output"]


def test_a_list_of_random_length_may_hold_anything():
    assert unexplained_paths([1], [1, 2], [3]) == []


def test_thousands_of_random_parts_do_not_hide_a_wrong_one():
    def output(noise, total):
        return dict.fromkeys(range(2000), noise) | {"total": total}

    assert unexplained_paths(output(1, 5), output(2, 5), output(3, 6)) == ["output['total']"]
