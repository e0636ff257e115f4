"""The replay buffer: recent snapshots of the variables, and the segments that ran after each."""

import time
from dataclasses import dataclass, field

from dumpdb.recording.adapter import Segment, Snapshot

_TIME_PER_SNAPSHOT = 100  # The program runs this many times as long as a snapshot took, before the next one.
_LEAST_SECONDS = 1.0


@dataclass(eq=False)
class Window:
    """A snapshot and the segments after it."""

    snapshot: Snapshot
    segments: list[Segment] = field(default_factory=list)
    segment_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return self.snapshot.nbytes + self.segment_bytes


class ReplayBuffer:
    """Keeps the two latest windows, so that the step before a failure is there too.

    Replays that have to wait may hold on to one more, so each window gets a third of the budget.
    """

    def __init__(self, budget: float) -> None:
        self.window_budget = budget / 3
        self._windows: list[Window] = []
        self._due = 0.0

    @property
    def is_over_budget(self) -> bool:
        """Whether the variables are too large for a snapshot. Nothing can be replayed then."""
        return any(window.snapshot.nbytes > self.window_budget for window in self._windows[-1:])

    def add(self, segment: Segment) -> None:
        if self._windows and not self.is_over_budget:
            self._windows[-1].segments.append(segment)
            self._windows[-1].segment_bytes += segment.size

    def history(self) -> list[Window]:
        """Returns the windows that can be replayed. Later segments are not added to them."""
        usable = [window for window in self._windows if window.snapshot.nbytes <= self.window_budget]
        if self.is_over_budget:
            return []
        return [Window(window.snapshot, window.segments.copy(), window.segment_bytes) for window in usable]

    def is_snapshot_due(self) -> bool:
        is_full = any(window.segments and window.nbytes > self.window_budget for window in self._windows[-1:])
        return is_full or time.perf_counter() > self._due

    def rotate(self, snapshot: Snapshot, seconds: float) -> None:
        """Begins a window with a snapshot that took `seconds`, and drops the oldest."""
        self._windows = [*self._windows[-1:], Window(snapshot)]
        self._due = time.perf_counter() + max(seconds * _TIME_PER_SNAPSHOT, _LEAST_SECONDS)

    def clear(self) -> None:
        self._windows = []
