"""Runs uv, on the package indexes that the user has set up for uv or for pip."""

import configparser
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import platformdirs

from abreast.environments.git import without_git_locators
from abreast.environments.supervisor import Supervisor

_UV_VARIABLES = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL", "find-links": "UV_FIND_LINKS"}
"""The variable that tells uv each of pip's settings."""


def run_uv(
    supervisor: Supervisor,
    step: str,
    arguments: Sequence[str | Path],
    cwd: Path,
    variables: Mapping[str, str] | None = None,
) -> None:
    """Run uv to its end. `step` names the work in an error."""
    from uv import find_uv_bin

    pip_settings = _pip_settings()
    command = [find_uv_bin(), *arguments]
    if pip_settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        command.append("--no-index")
    environment = _uv_variables(pip_settings) | without_git_locators(os.environ) | {"UV_PYTHON_DOWNLOADS": "never"}
    environment.update(variables or {})
    supervisor.run_step(step, [*command, "--color=never"], cwd, environment)


def install(supervisor: Supervisor, step: str, python: Path, target: Path, arguments: Sequence[str], cwd: Path) -> None:
    """Install packages into a plain folder, without their dependencies."""
    run_uv(supervisor, step, ["pip", "install", "--no-deps", "--python", python, "--target", target, *arguments], cwd)


def list_versions(
    supervisor: Supervisor, python: Path, paths: Sequence[Path], name: str, options: Sequence[str]
) -> list[str]:
    """Return a package's versions in the index. uv cannot list them, so pip must be installed or in `paths`."""
    environment = os.environ | _pip_variables()
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PIP_QUIET": "0", "PIP_NO_INPUT": "1"}
    command = [str(python), "-B", "-m", "pip", "index", "versions", "--disable-pip-version-check", name, *options]
    output = supervisor.run_step(f"Listing the versions of {name}", command, supervisor.scratch, environment)
    line = output.partition("Available versions: ")[2].partition("\n")[0]
    return line.replace(",", " ").split()


def _uv_variables(pip_settings: dict[str, str]) -> dict[str, str]:
    """Return pip's indexes as uv's variables. Without them, uv would ask the public index for a private package."""
    variables = {}
    for setting, variable in _UV_VARIABLES.items():
        if value := pip_settings.get(setting):
            separator = "," if setting == "find-links" else " "
            variables[variable] = separator.join(value.split())
    if "UV_EXTRA_INDEX_URL" in variables:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # This is what pip does.
    return variables


def _pip_variables() -> dict[str, str]:
    """Return uv's indexes as pip's variables."""
    variables = {}
    for setting, variable in _UV_VARIABLES.items():
        if value := os.environ.get(variable):
            variables[f"PIP_{setting.upper().replace('-', '_')}"] = value
    if default_index := os.environ.get("UV_DEFAULT_INDEX"):
        variables["PIP_INDEX_URL"] = default_index
    return variables


def _pip_settings() -> dict[str, str]:
    """Return pip's settings, from its files and then from its variables."""
    files = [
        Path("/etc/xdg/pip/pip.conf"),
        Path("/etc/pip.conf"),
        Path.home() / ".pip" / "pip.conf",
        platformdirs.user_config_path("pip") / "pip.conf",
        Path(os.environ.get("PIP_CONFIG_FILE", os.devnull)),
    ]
    parser = configparser.RawConfigParser(strict=False)
    if os.environ.get("PIP_CONFIG_FILE") != os.devnull:  # That value tells pip to read no files.
        parser.read(files)
    settings = [item for section in ("global", "install") if section in parser for item in parser.items(section)]
    settings += [(name.removeprefix("PIP_"), value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {name.lower().replace("_", "-"): value for name, value in settings}
