import pytest

import abreast
from abreast.commands.ab.result import AbRun
from abreast.commands.shared.recorder import Recorder, keeping_partial_results
from abreast.commands.shared.settings import Settings
from abreast.common.errors import OutOfTime
from abreast.results.row import new_row


@pytest.fixture
def recorder(tmp_path):
    return Recorder(AbRun, Settings(), tmp_path, None)


def test_a_block_that_finishes_is_complete(recorder):
    with keeping_partial_results(recorder.save) as attempt:
        pass
    assert attempt.ending == "complete"
    assert recorder.file is None


def test_running_out_of_time_leaves_the_block(recorder):
    with keeping_partial_results(recorder.save) as attempt:
        raise OutOfTime
    assert attempt.ending == "out of time"


def test_ctrl_c_saves_what_was_measured(recorder):
    rows = []
    with pytest.raises(abreast.Interrupted) as caught:  # noqa: SIM117
        with keeping_partial_results(lambda ending: recorder.save(ending, rows=rows)):
            rows.append(new_row("measured", {}))
            raise KeyboardInterrupt
    assert caught.value.run.ending == "interrupted"
    assert caught.value.run.rows == rows
    assert abreast.open_run(recorder.file).to_dict() == caught.value.run.to_dict()


def test_other_errors_pass_through(recorder):
    with pytest.raises(ZeroDivisionError), keeping_partial_results(recorder.save):
        raise ZeroDivisionError


def test_each_save_replaces_the_last(recorder, tmp_path):
    recorder.save("unfinished")
    recorder.save("complete")
    [file] = tmp_path.glob(".abreast/runs/*")
    assert abreast.open_run(file).ending == "complete"


def test_a_run_that_cannot_be_saved_is_returned_with_a_note(recorder, tmp_path):
    (tmp_path / ".abreast").touch()
    assert recorder.save("complete").note_codes == ["not-saved"]
