"""Reads the parts of an asv configuration that abreast follows."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from abreast.common.errors import UsageError

ASV_CONFIG_NAMES = ("asv.conf.json", "asv.conf.jsonc")
_SETTING_TYPES = {"benchmark_dir": str, "repo_subdir": str, "matrix": dict}


class AsvConfig(NamedTuple):
    """Its variables and requirements are those of the first combination of the matrix."""

    benchmark_folder: Path
    project_folder: str  # within the repository; empty for its root
    variables: dict[str, str]
    requirements: set[str]


def read_asv_config(file: Path) -> AsvConfig:
    settings = _read_settings(file)
    matrix = dict(settings.get("matrix", {}))
    variables = {"ASV": "true", "ASV_PROJECT": str(settings.get("project", "")), "ASV_ENV_TYPE": "existing"}
    variables["ASV_CONF_DIR"] = str(file.parent.resolve())
    variables |= _first_values(matrix.pop("env", {})) | _first_values(matrix.pop("env_nobuild", {}))
    packages = _first_values(matrix.pop("req", matrix))  # An older matrix lists its packages without `req`.
    return AsvConfig(
        benchmark_folder=(file.parent / settings.get("benchmark_dir", "benchmarks")).resolve(),
        project_folder=settings.get("repo_subdir", ""),
        variables=variables,
        requirements=_pip_requirements(packages, settings.get("environment_type") in ("virtualenv", "uv")),
    )


def _read_settings(file: Path) -> dict[str, Any]:
    import json5

    invalid = f"{file} is not a valid asv configuration"
    try:
        settings = json5.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{invalid}: {error}") from None
    if not isinstance(settings, dict) or any(
        name in settings and not isinstance(settings[name], expected) for name, expected in _SETTING_TYPES.items()
    ):
        raise UsageError(f"{invalid}: check {', '.join(_SETTING_TYPES)}.")
    matrix = settings.get("matrix", {})
    if not all(isinstance(matrix.get(key, {}), dict) for key in ("req", "env", "env_nobuild")):
        raise UsageError(f"{invalid}: req, env and env_nobuild must be objects.")
    return settings


def _first_values(axes: dict[str, Any]) -> dict[str, str]:
    """Return the first value of each axis. asv reads null as "leave this out", and an empty list as "any version"."""
    values = {}
    for name, value in axes.items():
        if isinstance(value, list):
            value = value[0] if value else ""
        if value is not None:
            values[name] = str(value)
    return values


def _pip_requirements(versions: dict[str, str], uses_pypi: bool) -> set[str]:
    """Return the packages as requirements. Those that may be conda's are left to the environment."""
    requirements = set()
    for name, version in versions.items():
        if (uses_pypi or name.startswith("pip+")) and re.fullmatch(r"(pip\+)?[\w.-]+", name):
            package = name.removeprefix("pip+")
            requirements.add(f"{package}=={version}" if version[:1].isdigit() else package)
    return requirements
