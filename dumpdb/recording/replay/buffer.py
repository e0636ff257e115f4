"""The replay buffer: recent snapshots of the variables, and the segments that ran after each.

A snapshot and the segments after it are a *window*. A *partial* snapshot leaves out the large variables, and reads
their live values from the program instead.
"""

import time
from collections import deque
from dataclasses import dataclass, field

from dumpdb.recording.adapter import Segment, Snapshot

_TIME_PER_SNAPSHOT = 100  # The pause between two snapshots, as a multiple of a snapshot's duration.
_LEAST_SECONDS = 1.0  # The shortest such pause.
_FEWEST_FREED_SINGLY = 20  # The segments of a shorter window are freed together.


@dataclass(eq=False)
class ReplayWindow:
    """A snapshot and the segments after it."""

    snapshot: Snapshot
    segments: list[Segment] = field(default_factory=list)
    segment_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.snapshot.nbytes + self.segment_bytes


class ReplayBuffer:
    """Keeps the two latest windows, so that the step before a failure is there too.

    A partial snapshot lasts only until the next update, so its window holds one step, and no older one is kept.
    """

    def __init__(self, window_budget: float, segment_budget: float) -> None:
        """A window ends once it holds more than `window_budget` bytes in all, or `segment_budget` in its segments."""
        self.window_budget = window_budget
        self._segment_budget = segment_budget
        self._windows: list[ReplayWindow] = []
        self._dropped: deque[Segment] = deque()  # Those of a dropped window that have yet to be freed.
        self._due = 0.0  # The time of the next snapshot.

    @property
    def is_over_budget(self) -> bool:
        """Whether the variables are too large for a snapshot. Nothing can be replayed then."""
        return bool(self._windows) and self._windows[-1].snapshot.nbytes > self.window_budget

    @property
    def is_partial(self) -> bool:
        """Whether the latest snapshot is partial."""
        return bool(self._windows) and self._windows[-1].snapshot.is_partial

    def add(self, segment: Segment) -> None:
        """Appends a segment to the latest window, and frees as much of a dropped window as the segment takes."""
        freed = 0
        while self._dropped and freed < max(segment.size, 1):
            freed += self._dropped.popleft().size
        if self.is_partial:
            del self._windows[:-1]
            if any(earlier.trains for earlier in self._windows[0].segments):  # The snapshot has just become partial.
                self._windows = [ReplayWindow(self._windows[0].snapshot)]
        if self._windows and not self.is_over_budget:
            self._windows[-1].segments.append(segment)
            self._windows[-1].segment_bytes += segment.size

    def history(self) -> list[ReplayWindow]:
        """Returns copies of the windows that can be replayed, oldest first. Later segments are not added to them."""
        if self.is_over_budget:
            return []
        usable = [window for window in self._windows if window.snapshot.nbytes <= self.window_budget]
        return [ReplayWindow(window.snapshot, window.segments.copy(), window.segment_bytes) for window in usable]

    def is_snapshot_due(self) -> bool:
        """Whether the latest window is full, or the pause since the last snapshot is over."""
        if self._windows and self._is_full(self._windows[-1]):
            return True
        return time.perf_counter() > self._due

    def rotate(self, snapshot: Snapshot, seconds: float | None = None) -> None:
        """Begins a new window at `snapshot`, and drops the oldest window.

        `seconds` is how long the snapshot took, which sets when the next snapshot is due.
        """
        kept = [] if self.is_partial else self._windows[-1:]
        self._windows = [*kept, ReplayWindow(snapshot)]
        if seconds is not None:
            self._due = time.perf_counter() + max(seconds * _TIME_PER_SNAPSHOT, _LEAST_SECONDS)

    def drop_oldest(self) -> None:
        """Drops all windows but the latest, to make room for the next snapshot.

        The many segments of a quick job are freed one by one, as new ones come. Python's garbage collector runs when
        more objects are made than freed, and would otherwise search the program's whole heap again and again.
        """
        dropped = [segment for window in self._windows[:-1] for segment in window.segments]
        self._dropped = deque(dropped if len(dropped) >= _FEWEST_FREED_SINGLY else ())
        del self._windows[:-1]

    def clear(self) -> None:
        self._windows = []
        self._dropped.clear()

    def _is_full(self, window: ReplayWindow) -> bool:
        is_over = window.nbytes > self.window_budget or window.segment_bytes > self._segment_budget
        return bool(window.segments) and is_over
