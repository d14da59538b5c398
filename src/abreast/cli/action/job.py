"""What GitHub tells a job, and what a job tells GitHub."""

import json
import os
from pathlib import Path
from typing import Any

from abreast.commands.saved.opening import open_run
from abreast.common.errors import UsageError

RUN = "run.json"


def given(name: str) -> str:
    return os.environ.get(f"ABREAST_{name}", "").strip()


def event() -> tuple[str, dict[str, Any]]:
    return os.environ["GITHUB_EVENT_NAME"], json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes())


def append(variable: str, text: str) -> None:
    with open(os.environ[variable], "a", encoding="utf-8") as file:
        file.write(f"{text}\n")


def told() -> str:
    """Made here from the saved run, so that a pull request's own words stay text."""
    try:
        return open_run(Path(given("FOLDER"), RUN)).render("md").decode()
    except UsageError:
        return "### abreast\n\n**There is no result.** The job's log says why.\n"
