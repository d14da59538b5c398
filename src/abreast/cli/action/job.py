"""Reads a job's inputs and event, and writes its outputs and summary."""

import json
import os
from pathlib import Path
from typing import Any

from abreast.commands.saved.opening import open_run
from abreast.common.errors import UsageError

RUN_FILE = "run.json"


def read_input(name: str) -> str:
    """Return an input that action.yml passes in a variable, or an empty text."""
    return os.environ.get(f"ABREAST_{name}", "").strip()


def read_event() -> tuple[str, dict[str, Any]]:
    """Return the name and the payload of the event that started the job."""
    return os.environ["GITHUB_EVENT_NAME"], json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())


def append_line(variable: str, text: str) -> None:
    """Append a line to the file that a variable such as GITHUB_OUTPUT names."""
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(f"{text}\n")


def summary() -> str:
    """Return the report in Markdown. It is rendered here from the saved run, so a pull request cannot inject markup."""
    try:
        return open_run(Path(read_input("FOLDER"), RUN_FILE)).render("md").decode()
    except UsageError:
        return "### abreast\n\n**There is no result.** The job's log says why.\n"
