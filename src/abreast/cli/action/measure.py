"""Runs `abreast ab`, or merges shards, and writes the job's summary."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from abreast.cli.action import job
from abreast.commands.shared.location import locate
from abreast.common.errors import UsageError


def measure() -> None:
    """The last step fails the job, after the report has been kept."""
    folder = Path(job.given("FOLDER"))
    try:
        arguments = shlex.split(job.given("ARGUMENTS"))
    except ValueError as error:
        raise UsageError(f"The input `arguments` cannot be split: {error}.") from None
    command = ["report", f"{folder}.shards"] if job.given("MERGE") else ["ab", "--store=", *_sides(arguments)]
    command += [
        "--fail-on",
        job.given("FAIL_ON") or "none",
        "-o",
        str(folder / job.RUN),
        "-o",
        str(folder / "report.html"),
    ]
    status = subprocess.call([sys.executable, "-I", "-m", "abreast", *command, *arguments])
    job.append("GITHUB_STEP_SUMMARY", job.told())
    job.append("GITHUB_OUTPUT", f"exit-status={status if status >= 0 else 3}")


def _sides(arguments: list[str]) -> list[str]:
    """abreast's own environment is the Action's here. A job that has no venv installs into the `python` on its PATH."""
    pythons, envs = (sum(word.partition("=")[0] == flag for word in arguments) for flag in ("--python", "--env"))
    found = ["--base", job.given("BASE")] if max(pythons, envs) < 2 else []
    if not pythons and locate([], prefer_git=True).interpreter().path == Path(sys.executable):
        found += ["--python", shutil.which("python") or "python3"]
    return found
