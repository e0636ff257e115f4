"""Chooses the command of a replay, and runs the program with the saved step put in."""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dumpdb.errors import InputError
from dumpdb.recording.ranks import LAUNCHER
from dumpdb.recording.replay.sandbox import SCRATCH_VARIABLE
from dumpdb.recording.saved_step.program import origin_of
from dumpdb.recording.session.launch import recording_variables
from dumpdb.recording.settings import Settings
from dumpdb.recording.step_contents import SavedStep
from dumpdb.recording.trace.journal_writer import JournalWriter

_ASK_FOR_SCRIPT = "Name the program: dumpdb replay SCRIPT [ARGS]."


class ProgramCommand(NamedTuple):
    """What a replay runs."""

    arguments: Sequence[str]  # What follows `python`.
    directory: str
    is_changed: bool  # Whether the script's arguments differ from the recorded ones.

    @property
    def shown(self) -> str:
        """The command line for the user to read."""
        place = "" if os.path.samefile(self.directory, os.curdir) else f" (in {self.directory})"
        return shlex.join(["python", *self.arguments]) + place


def command_for(saved: SavedStep, path: Path, given: Sequence[str]) -> ProgramCommand:
    """Returns the given command, or else the recorded one.

    A recording from elsewhere could name any command, so its own is never run.
    """
    program = saved["program"]
    recorded = program["command"]
    if given:
        arguments = _without_launcher(list(map(os.fspath, given)))
        _check(arguments, os.curdir)
        return ProgramCommand(arguments, os.getcwd(), _own_arguments(arguments) != _own_arguments(recorded))
    if not recorded:
        raise InputError(f"The job was no script, but a notebook or the like. {_ASK_FOR_SCRIPT}")
    if program["origin"] != origin_of(path.parent) or not os.path.isdir(program["directory"]):
        raise InputError(f"The recording was made elsewhere, by `python {shlex.join(recorded)}`. {_ASK_FOR_SCRIPT}")
    _check(recorded, program["directory"])
    return ProgramCommand(recorded, program["directory"], is_changed=False)


def run_program(
    program: ProgramCommand,
    saved: SavedStep,
    path: Path,
    journal: JournalWriter,
    database: str,
    requested: Path,
    environment: Mapping[str, str],
) -> int:
    """Runs the program until it has replayed the step at `path`, and returns its status. No process of it is left."""
    settings = Settings(replayed_step=str(path))
    with tempfile.TemporaryDirectory(prefix="dumpdb-", ignore_cleanup_errors=True) as scratch:
        variables = {
            **environment,
            **_rank_variables(saved),
            **recording_variables(environment, journal, database, settings, requested),
            SCRATCH_VARIABLE: scratch,
            "TORCH_COMPILE_DISABLE": "1",  # Compiling may take minutes, and the step is measured op by op anyway.
        }
        process = subprocess.Popen(
            [sys.executable, *program.arguments],
            cwd=program.directory,
            env=variables,
            pass_fds=[journal.descriptor],
            start_new_session=True,
        )
        journal.close()
        try:
            return process.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _rank_variables(saved: SavedStep) -> dict[str, str]:
    """Returns the variables that a launcher would set. Nothing connects to the address, and any GPU will do."""
    if not (rank := saved["program"]["rank"]):
        return {}
    numbers = {name: int(rank[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}
    if saved["state"]["device"] != "cpu":
        numbers["LOCAL_RANK"] = 0
    return {name: str(number) for name, number in numbers.items()} | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
    }


def _without_launcher(arguments: list[str]) -> list[str]:
    """Returns the script of a command such as `torchrun --nproc-per-node 2 train.py`, since one rank runs alone."""
    launcher = arguments[1] if arguments[0] == "-m" and len(arguments) > 1 else arguments[0]
    if LAUNCHER.fullmatch(os.path.basename(launcher)):
        scripts = (index for index, word in enumerate(arguments) if word.endswith(".py") and os.path.isfile(word))
        return arguments[next(scripts, 0) :]
    return arguments


def _own_arguments(command: Sequence[str]) -> list[str]:
    return list(command[2:] if command[:1] == ["-m"] else command[1:])


def _check(arguments: Sequence[str], directory: str) -> None:
    """Raises InputError unless the arguments begin with a script that exists, or with a module."""
    if arguments[0] == "-m" and len(arguments) > 1:
        return
    if arguments[0].startswith("-"):
        raise InputError(f"{arguments[0]} is no script, and no option of `dumpdb replay`. {_ASK_FOR_SCRIPT}")
    if not os.path.exists(os.path.join(directory, arguments[0])):
        raise InputError(f"{arguments[0]} does not exist. {_ASK_FOR_SCRIPT}")
