"""Replaces this process by a plain Python that runs the program, and starts the recorder inside it."""

import atexit
import ctypes
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from dumpdb.recording.errors import error_behind
from dumpdb.recording.hooks.patching import Patches, hide_frame
from dumpdb.recording.session.child_processes import startup_variables
from dumpdb.recording.session.session import Session
from dumpdb.recording.settings import Settings
from dumpdb.recording.threads import is_main_thread
from dumpdb.recording.trace.journal import Journal


def launch(
    program: Sequence[str], environment: Mapping[str, str], journal: Journal, database: str, settings: Settings
) -> NoReturn:
    """Runs the program in this very process, so that it has the same id, terminal and signals as under `python`."""
    os.set_inheritable(journal.descriptor, True)
    arguments = {
        "journal_path": str(journal.path),
        "descriptor": journal.descriptor,
        "database": database,
        "settings": asdict(settings),
    }
    added = startup_variables(environment, f"{__name__}:begin", arguments)
    os.execve(sys.executable, [sys.executable, *program], {**environment, **added})


def begin(journal_path: str, descriptor: int, database: str, settings: Mapping[str, Any]) -> None:
    """Starts the session. It runs before the program does, so `end` runs after the program's own exit handlers."""
    os.set_inheritable(descriptor, False)
    session = Session(Journal(Path(journal_path), descriptor), database, Settings(**settings))

    process, exit_at_once, exit_in_order = os.getpid(), os._exit, sys.exit
    failures: list[SystemExit] = []

    def ends_spoiled() -> bool:
        error = getattr(sys, "last_value", None) or next(filter(_was_uncaught, failures), None)
        return session.finish(error, program_has_ended=True).outcome == "spoiled"

    def note_exit(*status: Any) -> NoReturn:
        """Python does not tell an exit handler of a SystemExit."""
        try:
            exit_in_order(*status)
        except SystemExit as error:
            hide_frame(error)
            if is_main_thread():
                failures[:] = [error] if error_behind(error) is not error else []
            raise

    def end() -> None:
        if ends_spoiled():
            _exit_with_1_in_place_of_0()

    def end_and_exit(status: int) -> NoReturn:
        """A program that has finished may skip Python's teardown. Any other `os._exit` must not be held up."""
        has_finished = status == 0 and os.getpid() == process and is_main_thread()
        exit_at_once(int(ends_spoiled()) if has_finished else status)

    import_module("concurrent.futures.thread")  # pyarrow may import it in `end`, when Python no longer allows that.
    weakref.finalize(session, int).detach()  # So finalizers run after `end`. PyTorch's take some of its ops away.
    atexit.register(end)
    Patches().replace(os, "_exit", end_and_exit)
    Patches().replace(sys, "exit", note_exit)
    session.start()


def _was_uncaught(error: BaseException) -> bool:
    top = error.__traceback__
    return top is not None and top.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")


def _exit_with_1_in_place_of_0() -> None:
    """Changes the exit status through C's exit handlers, which run once Python has closed every file.

    Python has settled on its status by now, and does not tell it. Handlers run in reverse order, and those of `on_exit`
    are given the status. `__cxa_finalize(0)` runs every handler of `__cxa_atexit`, and so reaches `_exit(1)`. With any
    other status it runs none, and the next handler exits with that status.
    """
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc["_exit"], None)
        libc.on_exit(libc["__cxa_finalize"], None)
    libc["__cxa_atexit"](libc["fflush"], None, None)
