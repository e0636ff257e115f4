"""The recent past, in memory: snapshots of the variables, and what the program did since."""

import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

State = dict[Hashable, NDArray[Any]]
_TIME_PER_SNAPSHOT = 100  # The program runs this many times as long as a snapshot took, before the next.
_LEAST_SECONDS = 1.0


@dataclass(eq=False, slots=True)
class Segment:
    """A stretch of the program that can be run again from the variables alone. It holds at most one step."""

    entries: list[Any] = field(default_factory=list)  # The adapter's.
    given: dict[Any, Any] = field(default_factory=dict)  # By their keys, the tensors that it takes and cannot make.
    made: set[Any] = field(default_factory=set)
    size: int = 0
    step: int | None = None
    epoch: int | None = None
    batch: int | None = None
    obstacle: str | None = None  # Why it cannot be run again after all.


@dataclass(eq=False)
class Window:
    state: State
    segments: list[Segment] = field(default_factory=list)
    size: int = 0


def badness(array: NDArray[Any]) -> tuple[bool, bool]:
    """Whether it holds a NaN, and whether an infinity."""
    if array.dtype.kind in "biuOSU" or np.isfinite(array).all():
        return False, False
    return bool(np.isnan(array).any()), bool(np.isinf(array).any())


def new_badness(before: NDArray[Any], after: NDArray[Any]) -> list[bool]:
    """True if it has gained a NaN, and False if an infinity."""
    if not any(now := badness(after)):
        return []
    return [is_nan for is_nan, has, had in zip((True, False), now, badness(before), strict=True) if has and not had]


def size_of(state: State) -> int:
    return sum(array.nbytes for array in state.values())


class Tape:
    """Two windows, so that the step before a failure is there too. With one that a stall pins, each has a third."""

    def __init__(self, budget: float) -> None:
        self.share = budget / 3
        self.windows = [Window({})]
        self._due = 0.0

    def add(self, segment: Segment) -> None:
        self.windows[-1].segments.append(segment)
        self.windows[-1].size += segment.size

    def meet(self, key: Hashable, value: NDArray[Any]) -> None:
        """A variable that is new to the tape had this value all along, as far as the tape's ops can tell."""
        for window in self.windows:
            window.state[key] = value
            window.size += value.nbytes

    def clear(self) -> None:
        self.windows = [Window({})]

    def is_due(self) -> bool:
        return time.perf_counter() > self._due or self.windows[-1].size > self.share

    def turn(self, state: State, started: float) -> None:
        self.windows = [self.windows[-1], Window(state, size=size_of(state))]
        ended = time.perf_counter()
        self._due = ended + max((ended - started) * _TIME_PER_SNAPSHOT, _LEAST_SECONDS)


def segments_of(windows: Iterable[Window]) -> list[Segment]:
    return [segment for window in windows for segment in window.segments]
