"""Hands a stream its small tensors in batches.

Receiving and writing by turns, one tensor at a time, takes a quarter longer, probably because each empties the
processor's caches for the other.
"""

import threading

from dumpdb.listening.events import looks_like_tensor
from dumpdb.listening.stream import Stream

FLUSH_SECONDS = 0.05  # The server flushes each stream this often, so that no tensor waits for long.
_BATCH_EVENTS = 64
_SMALL_EVENT_BYTES = 64 << 10


class BatchedStream:
    """Wraps a Stream, and holds back the events that need no reply. Any thread may flush it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._held: list[bytes] = []
        self._lock = threading.Lock()

    def receive(self, event: bytes) -> bytes | None:
        """Takes an event, and returns the reply if the client waits for one."""
        may_wait = len(event) <= _SMALL_EVENT_BYTES and looks_like_tensor(event) and not self._stream.answers_tensors
        if may_wait:
            with self._lock:
                self._held.append(event)
        if not may_wait or len(self._held) >= _BATCH_EVENTS:
            self.flush()
        return None if may_wait else self._stream.receive(event)

    def flush(self) -> None:
        """Hands over the events that are held back."""
        with self._lock:
            held, self._held = self._held, []
            for event in held:
                self._stream.receive(event)
