"""Keeps the tensor values of a trace that matter most, within a budget of bytes."""

import heapq
import itertools
import math
from enum import IntEnum
from typing import Any, Protocol

from numpy.typing import NDArray


class Priority(IntEnum):
    """Values are evicted in this order."""

    OTHER, LAYER_OUTPUT, ORIGIN, BATCH = range(4)


class Holder(Protocol):
    """The output of an op, on which the cache sets and clears the values."""

    values: NDArray[Any] | None
    priority: int


class ValueCache:
    """Several traces may share one."""

    def __init__(self, budget: float) -> None:
        self.budget, self.size = budget, 0
        self._heap: list[tuple[int, int, Holder]] = []
        self._order = itertools.count()

    def add(self, output: Holder, values: NDArray[Any], priority: int) -> None:
        if priority <= output.priority or values.nbytes > self.budget or values.dtype == object:
            return
        if output.values is None:
            output.values = values if values.flags.owndata else values.copy()  # The program may yet change it.
            self.size += values.nbytes
        output.priority = priority
        heapq.heappush(self._heap, (priority, -next(self._order), output))
        self.evict(self.budget, up_to=math.inf)

    def evict(self, size: float, up_to: float = Priority.OTHER) -> None:
        """Drops values of at most a priority, until the rest fit in `size`."""
        while self.size > size and self._heap[0][0] <= up_to:
            priority, _, output = heapq.heappop(self._heap)
            if output.priority == priority and output.values is not None:
                self.size -= output.values.nbytes
                output.values, output.priority = None, -1
