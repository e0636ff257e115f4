"""`dumpdb run`, which runs a training program under the recorder."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from dumpdb import api
from dumpdb.cli import options
from dumpdb.cli.app import Invocation, cli
from dumpdb.errors import InputError
from dumpdb.recording.ranks import LAUNCHER, launcher_rank
from dumpdb.recording.settings import MEMORY_MB, SNAPSHOT_MB, VALUES_MB, Settings

# A Python shebang, or the /bin/sh wrapper that installers write if the interpreter's path is long.
_PYTHON_SCRIPT = re.compile(rb"#!(/bin/sh\n'''exec' )?.*python")


@cli.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@options.database_path
@click.option("--out", metavar="DIR", help="Directory for the recording.  [default: dumps/ and the program's name]")
@click.option(
    "--record", "steps", metavar="STEPS", default="", help="Record every op of these steps, as in 0,100-102 or all."
)
@click.option(
    "--keep-going/--stop",
    default=True,
    help="Only observe (the default), or stop the job once NaN or infinity spoils it, with the last good weights "
    "in the model.",
)
@click.option(
    "--values-mb",
    type=click.FloatRange(0),
    default=VALUES_MB,
    show_default=True,
    help="Size limit for the tensor values in the recording, in MB.",
)
@click.option(
    "--memory-mb",
    type=click.FloatRange(1),
    help=f"Memory limit for snapshots and saved batches, in MB.  [default: {MEMORY_MB}, with no snapshot above "
    f"{SNAPSHOT_MB}]",
)
@click.option(
    "--on-alert",
    metavar="COMMAND",
    help="Start this shell command for each new incident and warning, with the row as JSON on its standard input.",
)
@options.health_rules
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="(SCRIPT | -m MODULE) [ARGS]...")
@click.pass_obj
def run(
    invocation: Invocation | None,
    /,
    program: tuple[str, ...],
    database: str,
    out: str | None,
    steps: str,
    keep_going: bool,
    values_mb: float,
    memory_mb: float | None,
    on_alert: str | None,
    **health: Any,
) -> None:
    """Run a training program unchanged, and name the cause if it fails.

    The program is only observed, unless --stop is given. The exit status is the program's own, except that it is 1
    instead of 0 if the job ends spoiled, and 2 if dumpdb could not start the program.
    """
    from dumpdb.analysis_worker import register, retry_while_busy
    from dumpdb.record_block import health_arguments
    from dumpdb.recording.session.directories import begin_recording
    from dumpdb.recording.session.launch import launch
    from dumpdb.recording.trace.journal_writer import now

    started = now()
    database = os.path.abspath(database)
    settings = Settings(steps, keep_going, values_mb, memory_mb, health_arguments(**health), on_alert)
    program = _resolve_command(program)
    name = _program_name(program)
    requested = Path(os.path.abspath(out or f"dumps/{name}"))
    if not launcher_rank():  # One rank checks for all.
        retry_while_busy(database, lambda: api.check_writable(database))
    journal, is_first = begin_recording(requested, started, program)
    if is_first:
        register(str(journal.path.parent), database)
    environment = invocation.original_environment if invocation else os.environ
    launch(program, environment, journal, database, settings, requested)


def _resolve_command(program: tuple[str, ...]) -> tuple[str, ...]:
    """Replaces a command that is a Python script, such as `torchrun` or `accelerate`, by the path of that script.

    It looks in the directory of the Python interpreter, and then on the PATH.
    """
    if program[0].startswith("-") or os.path.exists(program[0]):
        return program
    if path := shutil.which(program[0], path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])):
        with suppress(OSError), open(path, "rb") as file:
            if _PYTHON_SCRIPT.match(file.read(1024)):
                return path, *program[1:]
    return program


def _program_name(program: tuple[str, ...]) -> str:
    """Returns the name of the script or module to run. For a launcher, it is the name of the script that it starts."""
    scripts = [word for word in program[1:] if word.endswith(".py") and os.path.isfile(word)]
    is_module = program[0] == "-m"
    if scripts and LAUNCHER.fullmatch(os.path.basename(program[1] if is_module else program[0])):
        return Path(scripts[0]).stem
    if is_module:
        if len(program) < 2:
            raise click.UsageError("-m needs a module's name.")
        return program[1]
    if program[0].startswith("-"):
        raise click.UsageError(f"No such option: {program[0]}")
    if not os.path.exists(program[0]):
        raise InputError(f"{program[0]} does not exist. Name a Python script, without `python` before it.")
    return Path(os.path.abspath(program[0])).stem
