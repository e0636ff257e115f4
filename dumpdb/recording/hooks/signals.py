"""Holds the program's signal handlers back while the recorder's own code runs.

Python runs a handler between any two lines. Inside the recorder it could see weights that are swapped for a moment,
and an exception that it raises would look like a fault of the recorder. So each handler is wrapped, and a signal that
arrives inside the recorder is delivered when the recorder returns, or as soon as it only waits.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, TypeVar

from dumpdb.recording.hooks.patching import Patches, hide_frame

Function = TypeVar("Function", bound=Callable[..., Any])

pending: dict[int, "_Handler"] = {}  # By signal number. Like the system, it keeps one of each.
_uninterrupted: list[CodeType] = []
_is_interruptible = False


class HandlerRaised(BaseException):
    """Carries the exception of a signal handler out through the recorder, past its `except Exception` clauses."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class _Handler:
    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_in_recorder = _is_in_recorder(frame)
        if is_in_recorder and not _is_interruptible:
            pending[number] = self
            return
        try:
            self.original(number, frame)
        except BaseException as error:
            hide_frame(error)
            if is_in_recorder and not isinstance(error, HandlerRaised):
                raise HandlerRaised(error) from None
            raise


def uninterrupted(function: Function) -> Function:
    """Holds handlers back during a function. Its caller must call `deliver` afterwards if any are `pending`."""
    _uninterrupted.append(function.__code__)
    return function


def deliver() -> None:
    """Runs the handlers that were held back."""
    if threading.current_thread() is threading.main_thread():
        for number in list(pending):
            if handler := pending.pop(number, None):
                handler(number, sys._getframe(1))


def interruptible() -> AbstractContextManager[None]:
    """Lets handlers run during slow work that leaves the program's objects alone. They may raise HandlerRaised."""
    return _allowing_handlers(True)


def held_back() -> AbstractContextManager[None]:
    """Holds handlers back again, within `interruptible`."""
    return _allowing_handlers(False)


@contextmanager
def _allowing_handlers(is_allowed: bool) -> Iterator[None]:
    global _is_interruptible
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    was_allowed = _is_interruptible
    try:
        _is_interruptible = is_allowed
        if is_allowed:
            deliver()
        yield
    finally:
        _is_interruptible = was_allowed


@contextmanager
def wrapped_handlers() -> Iterator[None]:
    """Wraps the handlers that the program has and those that it sets later. The program never sees a wrapper."""
    if threading.current_thread() is not threading.main_thread():  # Only that thread runs handlers.
        yield
        return
    # The functions of `signal` look these two up on each call, so it does not matter how the program imported them.
    builtin = import_module("_signal")
    set_handler, get_handler = builtin.signal, builtin.getsignal

    def change_all(change: Callable[[Any], Any]) -> None:
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                set_handler(number, change(handler))

    with ExitStack() as stack:
        patches = Patches()
        stack.callback(change_all, _unwrapped)
        stack.callback(patches.undo)
        patches.replace(builtin, "signal", lambda number, handler: _unwrapped(set_handler(number, _wrapped(handler))))
        patches.replace(builtin, "getsignal", lambda number: _unwrapped(get_handler(number)))
        change_all(_wrapped)
        yield


def _wrapped(handler: Any) -> Any:
    return _Handler(handler) if callable(handler) else handler


def _unwrapped(handler: Any) -> Any:
    return handler.original if isinstance(handler, _Handler) else handler


def _is_in_recorder(frame: FrameType | None) -> bool:
    while frame and not any(frame.f_code is code for code in _uninterrupted):
        frame = frame.f_back
    return frame is not None
