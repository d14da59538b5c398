import logging

import pytest
import typer
from helpers import COST_BENCHMARK, cli
from typer.testing import CliRunner

from abreast.cli import verbose
from abreast.cli.app import app, wrap_commands

SECRET = "s3cret-value"
URL = f"https://me:{SECRET}@example.invalid/simple"


def runnable_commands(command, path=()):
    """Yield the words of each command and subcommand. A group counts if it also runs by itself."""
    subcommands = getattr(command, "commands", {})
    if not subcommands or command.invoke_without_command:
        yield " ".join(path)
    for name, subcommand in subcommands.items():
        yield from runnable_commands(subcommand, (*path, name))


COMMANDS = list(runnable_commands(typer.main.get_command(app)))


@pytest.fixture
def logging_app(monkeypatch):
    """Return an application whose one command logs its argument. The logger is restored afterwards."""
    logger = logging.getLogger("abreast")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level
    application = typer.Typer()

    @application.command()
    def log(text: str):
        logging.getLogger("abreast.example").info("Running %s", text)

    wrap_commands(application, verbose.with_option)
    yield application
    logger.setLevel(level)


def test_commands_subcommands_and_default_commands_are_all_listed():
    assert {"ab", "golden record", "machine", "machine quiet"} <= set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_verbose(command):
    result = CliRunner().invoke(app, [*command.split(), "--verbose", "--help"])
    assert result.exit_code == 0
    assert "--verbose" in result.stdout


def test_nothing_is_logged_without_the_option(logging_app):
    assert CliRunner().invoke(logging_app, ["text"]).output == ""


def test_the_log_goes_to_standard_error(logging_app):
    result = CliRunner().invoke(logging_app, ["--verbose", "text"])
    assert "abreast.example: Running text" in result.stderr
    assert result.stdout == ""


@pytest.mark.full
def test_a_run_logs_its_decisions_without_credentials(repo):
    repo.change(COST_BENCHMARK, "COST = 1", "COST = 2")
    commands = ["--build", f"true {URL}", "--command", f"true --api-key {SECRET}"]
    done = cli("ab", "benchmarks", "--verbose", "--smoke", *commands)
    assert "Selected 2 of the suite's 2 cases." in done.stderr
    assert "The run gives exit status 0." in done.stderr
    assert SECRET not in done.stderr
