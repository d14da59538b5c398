from pathlib import Path

import pytest

from abreast import UsageError
from abreast.commands.shared.resume import ResumeLog

FILE = Path("logs", "trials.jsonl")


def open_log(**options):
    return ResumeLog(FILE, dict[str, str], **{"steps": "trials", "subject": "matmul"} | options)


def test_steps_are_read_back_in_order():
    assert open_log().earlier == []
    open_log().add({"name": "first"})
    open_log().add({"name": "second"})
    assert open_log().earlier == [{"name": "first"}, {"name": "second"}]


def test_a_kill_at_any_byte_loses_only_the_step_being_written():
    log = open_log()
    log.add({"name": "first"})
    start = FILE.stat().st_size
    log.add({"name": "5 µs"})
    content = FILE.read_bytes()
    for end in range(start, len(content)):
        FILE.write_bytes(content[:end])
        open_log().add({"name": "next"})
        assert open_log().earlier == [{"name": "first"}, {"name": "next"}]


def test_fresh_discards_the_earlier_steps():
    open_log().add({"name": "old"})
    assert open_log(fresh=True).earlier == []
    assert open_log().earlier == []


def test_the_log_of_another_subject_is_replaced_only_with_fresh():
    open_log().add({"name": "old"})
    with pytest.raises(UsageError, match="Choose another file"):
        open_log(subject="conv")
    assert open_log().earlier == [{"name": "old"}]
    open_log(subject="conv", fresh=True).add({"name": "new"})
    assert open_log(subject="conv").earlier == [{"name": "new"}]


@pytest.mark.parametrize(
    "content",
    [
        b"my notes",
        b"\xff\xfe",
        b'{"format": "abreast-probes", "version": 1, "of": "matmul"}',
        b'{"format": "abreast-trials", "version": 2, "of": "matmul"}',
    ],
)
def test_any_other_file_is_left_alone_even_with_fresh(content):
    FILE.parent.mkdir()
    FILE.write_bytes(content)
    with pytest.raises(UsageError, match="is not a log of trials"):
        open_log(fresh=True)
    assert FILE.read_bytes() == content


def test_a_later_version_reads_an_earlier_log():
    open_log().add({"name": "old"})
    assert open_log(version=2).earlier == [{"name": "old"}]


def test_remove_deletes_the_file():
    open_log().remove()
    assert not FILE.exists()
