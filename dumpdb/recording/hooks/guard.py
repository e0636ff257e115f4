"""Runs the recorder's hooks so that they do not trigger each other, and their faults never reach the program."""

import threading
from collections.abc import Callable
from typing import Any

from dumpdb.recording.adapter import Sink
from dumpdb.recording.errors import Stopped
from dumpdb.recording.hooks import signals

_SECOND_THREAD = "The program trains in a second thread, which is not watched. Use dumpdb.record in that thread."


class HookGuard:
    """Runs an adapter's hooks, and reports their exceptions to the recorder instead of raising them.

    Hooks are skipped while another hook runs, inside `with guard:`, in threads that are not watched, and once `is_open`
    is False.
    """

    def __init__(self, sink: Sink) -> None:
        self.is_open = True
        # An adapter may watch threads besides the one that created the guard.
        self.is_watched_thread: Callable[[], bool] = lambda: False
        # Recognises errors that are not the recorder's fault, such as a failed device.
        self.is_error_of_the_job: Callable[[Exception], bool] = lambda error: False
        self._sink = sink
        self._thread = threading.get_ident()
        self._depth = 0

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1

    def watches_this_thread(self) -> bool:
        """Whether the calling thread is one whose work is recorded."""
        return threading.get_ident() == self._thread or self.is_watched_thread()

    def notice_training(self) -> None:
        """Called when a thread trains. Notes a gap in the recording if that thread is not watched."""
        if self.is_open and not self.watches_this_thread():
            self._sink.on_gap("not_watched", _SECOND_THREAD)

    def run(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a hook, and returns its result, or None if it was skipped or failed."""
        if self._depth or not self.is_open or not self.watches_this_thread():
            return None
        return self.run_always(hook, args, kwargs)

    def run_always(self, hook: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a hook even if the guard is closed, and then any signal handlers that were held back meanwhile."""
        try:
            return self._call(hook, args, kwargs)
        except signals.HandlerRaised as raised:
            error = raised.error
        finally:
            if signals.pending:
                signals.deliver()
        raise error  # Outside the `except`, so that HandlerRaised does not become the error's context.

    @signals.uninterrupted
    def _call(self, hook: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._depth += 1
        try:
            return hook(*args, **kwargs)
        except Stopped:
            self.is_open = False
            raise
        except Exception as fault:
            if not self.is_error_of_the_job(fault):
                self._sink.on_fault(fault)
            return None
        finally:
            self._depth -= 1
