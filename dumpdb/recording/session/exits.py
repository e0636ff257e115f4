"""Calls back when the program of this process has ended, with the exception that ended it."""

import atexit
import os
import signal
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from dumpdb.recording.errors import error_behind
from dumpdb.recording.hooks.patching import Patches, hide_frame
from dumpdb.recording.threads import is_main_thread


def at_exit(end: Callable[[BaseException | None], bool], fail: Callable[[], None] = lambda: None) -> None:
    """Calls `end` after the exit handlers that are registered later, or at `os._exit(0)`. A fork does not inherit it.

    `end` receives the exception that ended the program, if any, and returns True to change an exit status of 0 to 1.
    At an ordinary exit, `fail` is then called to bring that about.
    """
    process = os.getpid()
    os_exit, sys_exit = os._exit, sys.exit
    failures: list[SystemExit] = []  # The last `sys.exit`, if it had a failing status and came from an `except` block.
    inherited = getattr(sys, "last_value", None)  # A fork of a notebook has the last error of a cell.

    def run_end() -> bool:
        error = getattr(sys, "last_value", None)
        if error is inherited:
            error = next(filter(_was_uncaught, failures), None)
        return os.getpid() == process and end(error)

    def note_exit(*status: Any) -> NoReturn:
        """Replaces `sys.exit`, since Python does not tell an exit handler about a SystemExit."""
        try:
            sys_exit(*status)
        except SystemExit as error:
            hide_frame(error)
            if is_main_thread():
                failures[:] = [error] if error_behind(error) is not error else []
            raise

    def end_and_exit(status: int) -> NoReturn:
        """Replaces `os._exit`, by which a finished program may skip the teardown. Only status 0 ends the recording."""
        if status == 0 and is_main_thread():  # Any other exit must not be held up.
            status = int(run_end())
        os_exit(status)

    def on_exit() -> None:
        if run_end():
            fail()

    # The first `finalize` registers the exit handler that runs all finalizers. Registered first, it runs after `end`,
    # which matters because PyTorch's finalizers take some of its ops away.
    weakref.finalize(at_exit, int).detach()
    atexit.register(on_exit)
    Patches().replace(os, "_exit", end_and_exit)
    Patches().replace(sys, "exit", note_exit)


def kill_process_group() -> NoReturn:
    """Ends this process and its group at once. `dumpdb replay` starts the program in a session of its own for this."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    if os.getpgrp() == os.getsid(0):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _was_uncaught(error: BaseException) -> bool:
    """Whether an exception has travelled up to the top level of the program."""
    top = error.__traceback__
    return top is not None and top.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
