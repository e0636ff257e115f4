"""Lets the recorder's code run inside the program without being heard by its own hooks, or harming the program."""

import threading
from collections.abc import Callable
from typing import Any

from dumpdb.recording.recorder import Recorder
from dumpdb.recording.settings import Stopped


class HookGuard:
    """While it is entered, hooks do nothing."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_open = True
        self.is_watched_thread: Callable[[threading.Thread], bool] = lambda _: False
        self._recorder = recorder
        self._thread = threading.get_ident()
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1

    def hears_this_thread(self) -> bool:
        return threading.get_ident() == self._thread or self.is_watched_thread(threading.current_thread())

    def notice_training(self) -> None:
        if self.is_open and not self.hears_this_thread():
            advice = "The program trains in a second thread, which is not watched. Use dumpdb.record in that thread."
            self._recorder.gap("not_watched", advice)

    def run(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._depth or not self.is_open or not self.hears_this_thread():
            return None
        self._depth += 1
        try:
            result = hook(*args, **kwargs)
        except Exception as error:
            self._recorder.on_fault(error)
            return None
        finally:
            self._depth -= 1
        if self._recorder.must_stop:
            self.is_open = False
            raise Stopped(1)
        return result
