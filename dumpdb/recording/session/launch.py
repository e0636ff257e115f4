"""Replaces this process by a plain Python that runs the program, and starts the recorder inside it."""

import ctypes
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from dumpdb.recording.session import child_watcher, exits
from dumpdb.recording.session.child_environment import startup_variables
from dumpdb.recording.settings import Settings
from dumpdb.recording.trace.journal_writer import JournalWriter


def launch(
    program: Sequence[str],
    environment: Mapping[str, str],
    journal: JournalWriter,
    database: str,
    settings: Settings,
    requested: Path,
) -> NoReturn:
    """Replaces this process by the program, which keeps the process id, terminal and signals, as under `python`."""
    os.set_inheritable(journal.descriptor, True)
    variables = recording_variables(environment, journal, database, settings, requested)
    os.execve(sys.executable, [sys.executable, *program], {**environment, **variables})


def recording_variables(
    environment: Mapping[str, str], journal: JournalWriter, database: str, settings: Settings, requested: Path
) -> dict[str, str]:
    """Returns the environment variables that make a new Python record into a journal, whose descriptor it inherits."""
    arguments = {
        "journal_path": str(journal.path),
        "descriptor": journal.descriptor,
        "database": database,
        "settings": asdict(settings),
        "requested": str(requested),
    }
    return startup_variables(environment, f"{__name__}:begin", arguments)


def begin(journal_path: str, descriptor: int, database: str, settings: Mapping[str, Any], requested: str) -> None:
    """Starts the session in the new Python.

    It runs before the program, so the session ends after the program's exit handlers.
    """
    os.set_inheritable(descriptor, False)
    # Exit handlers run in reverse order, and the session imports `multiprocessing`, whose handler joins the children.
    exits.at_exit(_finish, _exit_with_1_in_place_of_0)
    from dumpdb.recording.session.recording_session import RecordingSession

    child_watcher.watch_forks()
    RecordingSession(JournalWriter(Path(journal_path), descriptor), database, Settings(**settings), requested).start()


def _finish(error: BaseException | None) -> bool:
    """Ends the session, and returns whether the job is spoiled."""
    session = child_watcher.active_session()
    return session is not None and session.finish(error, program_has_ended=True).outcome == "spoiled"


def _exit_with_1_in_place_of_0() -> None:
    """Changes the exit status through C's exit handlers, which run once Python has closed every file.

    Python offers no way to do this. It has settled on its status before its own exit handlers run, does not tell them,
    and ignores their SystemExit. `os._exit` would overwrite a failing status, and skip the teardown that flushes the
    program's open files. A parent process that set the status would take the job's process id and its signals.

    C's handlers run in reverse order, and those of `on_exit` are given the status. `__cxa_finalize(0)` runs every
    handler of `__cxa_atexit`, and so reaches `_exit(1)`. With any other status it runs none, and the next handler exits
    with that status.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc.on_exit(libc["__cxa_finalize"], None)
    libc["__cxa_atexit"](libc["fflush"], None, None)
