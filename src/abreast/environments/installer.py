"""Runs uv, on the package indexes that the user has set up for uv or for pip."""

import configparser
import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from abreast.environments.git import without_git_locators
from abreast.environments.supervisor import Supervisor

_FROM_PIP = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL", "find-links": "UV_FIND_LINKS"}


def uv(supervisor: Supervisor, what: str, arguments: Sequence[str | Path], cwd: Path, **variables: str) -> None:
    from uv import find_uv_bin

    pip = _pip_settings()
    offline = ["--no-index"] if pip.get("no-index", "").lower() in ("1", "true", "yes", "on") else []
    # uv does not read pip's settings, and would otherwise ask the public index for a private package.
    translated = {
        name: ("," if key == "find-links" else " ").join(pip[key].split())
        for key, name in _FROM_PIP.items()
        if pip.get(key)
    }
    if "UV_EXTRA_INDEX_URL" in translated:
        translated["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # what pip does
    environment = translated | without_git_locators(os.environ) | {"UV_PYTHON_DOWNLOADS": "never"} | variables
    supervisor.build_step(what, [find_uv_bin(), *arguments, *offline, "--color=never"], cwd, environment)


def install(supervisor: Supervisor, what: str, python: Path, target: Path, words: Sequence[str], cwd: Path) -> None:
    """Into a plain folder, without dependencies."""
    uv(supervisor, what, ["pip", "install", "--no-deps", "--python", python, "--target", target, *words], cwd)


def versions(
    supervisor: Supervisor, python: Path, paths: Sequence[Path], name: str, options: Sequence[str]
) -> list[str]:
    """uv cannot list them, so this takes pip, from the environment or from `paths`."""
    from_uv = {f"PIP_{key.upper().replace('-', '_')}": os.environ.get(name) for key, name in _FROM_PIP.items()}
    from_uv["PIP_INDEX_URL"] = os.environ.get("UV_DEFAULT_INDEX") or from_uv["PIP_INDEX_URL"]
    environment = os.environ | {name: value for name, value in from_uv.items() if value}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PIP_QUIET": "0", "PIP_NO_INPUT": "1"}
    command: list[str | Path] = [
        python,
        "-B",
        "-m",
        "pip",
        "index",
        "versions",
        "--disable-pip-version-check",
        name,
        *options,
    ]
    said = supervisor.build_step(f"Listing the versions of {name}", command, supervisor.scratch, environment)
    return said.partition("Available versions: ")[2].partition("\n")[0].replace(",", " ").split()


def _pip_settings() -> dict[str, str]:
    files = [
        Path("/etc/xdg/pip/pip.conf"),
        Path("/etc/pip.conf"),
        Path.home() / ".pip" / "pip.conf",
        platformdirs.user_config_path("pip") / "pip.conf",
        Path(os.environ.get("PIP_CONFIG_FILE", os.devnull)),
    ]
    parser = configparser.RawConfigParser(strict=False)
    parser.read(files if os.environ.get("PIP_CONFIG_FILE") != os.devnull else [])
    settings = [item for section in ("global", "install") if section in parser for item in parser.items(section)]
    settings += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in settings}
