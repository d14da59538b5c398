"""Runs `abreast ab`, or merges shards, and writes the job's summary."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from abreast.cli.action import job
from abreast.commands.shared.location import locate
from abreast.common.errors import AbreastError, UsageError


def measure() -> None:
    """Run abreast and record its exit status. The Action's last step fails the job, once the report is uploaded."""
    folder = Path(job.read_input("FOLDER"))
    try:
        arguments = shlex.split(job.read_input("ARGUMENTS"))
    except ValueError as error:
        raise UsageError(f"The input `arguments` cannot be split: {error}.") from None
    if job.read_input("MERGE"):
        command = ["report", f"{folder}.shards"]
    else:
        command = ["ab", "--store=", *_side_options(arguments)]
    command += ["--fail-on", job.read_input("FAIL_ON") or "none"]
    command += ["-o", str(folder / job.RUN_FILE), "-o", str(folder / "report.html")]
    status = subprocess.call([sys.executable, "-I", "-m", "abreast", *command, *arguments])
    if status < 0:  # A signal ended the process.
        status = AbreastError.exit_status
    job.append_line("GITHUB_STEP_SUMMARY", job.summary())
    job.append_line("GITHUB_OUTPUT", f"exit-status={status}")


def _side_options(arguments: list[str]) -> list[str]:
    """Return the `--base` and `--python` options that the user's own arguments leave open."""
    flags = [argument.partition("=")[0] for argument in arguments]
    options = []
    compares_environments = flags.count("--python") > 1 or flags.count("--env") > 1
    if not compares_environments:
        options += ["--base", job.read_input("BASE")]
    # Without a venv, abreast would fall back on its own interpreter, which here is the Action's. Such a job has
    # installed its packages into the `python` on its PATH.
    if "--python" not in flags and locate([], prefer_git=True).interpreter().path == Path(sys.executable):
        options += ["--python", shutil.which("python") or "python3"]
    return options
