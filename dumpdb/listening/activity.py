"""Tells whether a job is still sending, from the pauses between its runs. A client does not signal its end."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

# A job counts as gone after twice the longest of its latest pauses, within these bounds.
MIN_QUIET_SECONDS = 2.0
_MAX_QUIET_SECONDS = 60.0
_PAUSE_FACTOR = 2
_PAUSES_KEPT = 10_000


class Activity:
    """Counts the calls that are open, and keeps the pauses between a job's runs."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._open_calls = 0
        self._idle_since: float | None = None  # None until the first call has ended.
        self._pauses: deque[float] = deque(maxlen=_PAUSES_KEPT)

    @contextmanager
    def call(self) -> Iterator[None]:
        """Counts a client's call as open inside the block."""
        with self._changed:
            self._open_calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._open_calls -= 1
                self._idle_since = time.monotonic()
                self._changed.notify_all()

    def note_pause(self, seconds: float) -> None:
        """Notes that a job has gone on after so long without a call."""
        with self._changed:
            if math.isfinite(seconds):
                self._pauses.append(seconds)

    def idle_seconds(self) -> float:
        """Returns how long no call has been open. That is infinite before the first call."""
        with self._changed:
            if self._open_calls:
                return 0
            return math.inf if self._idle_since is None else time.monotonic() - self._idle_since

    def wait_until_quiet(self, timeout: float = math.inf) -> bool:
        """Waits until the clients have gone, and returns whether that happened within `timeout` seconds."""
        deadline = time.monotonic() + timeout
        with self._changed:
            while (missing := self._quiet_seconds() - self.idle_seconds()) > 0:
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._changed.wait(min(missing, left))
        return True

    def _quiet_seconds(self) -> float:
        return min(max(_PAUSE_FACTOR * max(self._pauses, default=0), MIN_QUIET_SECONDS), _MAX_QUIET_SECONDS)
