"""Replaces this process by a plain Python that runs the program, and starts the recorder inside it."""

import atexit
import json
import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from dumpdb.recording.session.directories import claim
from dumpdb.recording.session.session import Session
from dumpdb.recording.settings import Settings

_STARTUP = Path(__file__).with_name("startup")


def launch(
    arguments: Sequence[str], environment: Mapping[str, str], wanted: Path, database: str, settings: Settings
) -> NoReturn:
    orders = {
        "directory": str(claim(wanted)),
        "wanted": str(wanted),
        "database": database,
        "settings": asdict(settings),
    }
    search_path = environment.get("PYTHONPATH")
    told = {"orders": orders, "search_path": search_path, "home": str(Path(__file__).parents[3])}
    added = {"DUMPDB_RUN": json.dumps(told), "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), search_path]))}
    os.execve(sys.executable, [sys.executable, *arguments], {**environment, **added})


def begin(directory: str, wanted: str, database: str, settings: Mapping[str, object]) -> None:
    """Runs before the program does, so `end` runs after the program's own exit handlers."""
    session = Session(Path(directory), Path(wanted), Settings(**settings))  # type: ignore[arg-type]

    def end() -> None:
        session.finish(getattr(sys, "last_value", None), database, speaks_when_healthy=True)
        if session.is_harmed:
            _exit_with(1)

    import_module("concurrent.futures.thread")  # pyarrow may import it in `end`, when Python no longer allows that.
    weakref.finalize(session, int).detach()  # So finalizers run after `end`. PyTorch's take some of its ops away.
    atexit.register(end)
    session.start()


def _exit_with(status: int) -> None:
    """Python has settled on its status by now. C's last handlers change it, once Python has closed every file."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(status), None)
    libc["__cxa_atexit"](libc["fflush"], None, None)
