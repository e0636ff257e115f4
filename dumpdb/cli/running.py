"""The command that runs a training program under the recorder."""

import os
from pathlib import Path
from typing import Any

import click

from dumpdb import api
from dumpdb.cli import options
from dumpdb.cli.app import cli
from dumpdb.errors import InputError
from dumpdb.recording.settings import MEMORY_MB, VALUES_MB, Settings

started_with: dict[str, str] = {}  # The environment, before `main` has set anything for dumpdb's own sake.


@cli.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@options.database_path
@click.option("--out", metavar="DIR", help="Where to record.  [default: dumps/ and the program's name]")
@click.option(
    "--record", "steps", metavar="STEPS", default="", help="Measure every op of these steps: 0,100-102 or all."
)
@click.option("--keep-going", is_flag=True, help="Let the program go on after harm.")
@click.option(
    "--values-mb", type=click.FloatRange(0), default=VALUES_MB, show_default=True, help="The most values to keep."
)
@click.option(
    "--memory-mb",
    type=click.FloatRange(1),
    default=MEMORY_MB,
    show_default=True,
    help="The most memory to use for going back.",
)
@options.health_rules
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE) [ARGS]...")
def run(
    program: tuple[str, ...],
    database: str,
    out: str | None,
    steps: str,
    keep_going: bool,
    values_mb: float,
    memory_mb: float,
    **health: Any,
) -> None:
    """Run a training program unchanged, and name the cause if it fails.

    The status is 1 if training was harmed, 2 if dumpdb could not start the program, and otherwise the program's own.
    """
    from dumpdb.record_block import health_arguments
    from dumpdb.recording.session.launch import launch

    settings = Settings(steps, keep_going, values_mb, memory_mb, health_arguments(**health))
    name = _name_of(program)
    api.check_writable(database)
    wanted = Path(os.path.abspath(out or f"dumps/{name}"))
    launch(program, started_with or os.environ, wanted, os.path.abspath(database), settings)


def _name_of(program: tuple[str, ...]) -> str:
    if program[0] == "-m" and program[1:]:
        return program[1]
    if program[0].startswith("-"):
        raise click.UsageError(f"No such option: {program[0]}" if program[0] != "-m" else "-m needs a module's name.")
    if not os.path.exists(program[0]):
        raise InputError(f"{program[0]} does not exist. Name a Python script, without `python` before it.")
    return Path(os.path.abspath(program[0])).stem
