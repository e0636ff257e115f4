"""Threads that the program does not see. It may join or count all those that `threading` lists."""

import _thread
import threading
from collections.abc import Callable


def start_hidden(work: Callable[[], None]) -> None:
    """Starts a daemon thread. `work` must not call `threading.current_thread`, which would list it."""
    _thread.start_new_thread(work, ())


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
