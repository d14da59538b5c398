import io

from abreast.commands.shared.progress import ProgressLine
from abreast.common.progress import Progress


def test_a_log_gets_each_stage_once():
    log = io.StringIO()
    line = ProgressLine(log)
    for stage in ["checking", "checking", "checking", "measuring"]:
        line.show(Progress(stage, 0, 0, None))
    assert log.getvalue() == "checking\nmeasuring\n"
