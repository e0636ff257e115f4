"""Keeps the tensor values of a trace that matter most, within a budget of bytes."""

import heapq
import itertools
import math
from collections import Counter
from enum import IntEnum
from typing import Any, Protocol

from numpy.typing import NDArray

from dumpdb.recording.trace.traced_values import TracedValues


class CachePriority(IntEnum):
    """How much a tensor's values matter. The lowest are evicted first."""

    OTHER = 0
    LAYER_OUTPUT = 1
    LOSS_TERMS = 2  # What a loss sums up.
    ORIGIN = 3  # An input or output of an op that makes a bad value.
    BATCH = 4


class CachedOutput(Protocol):
    """The output of an op, on which the cache sets and clears the values."""

    values: NDArray[Any] | None
    priority: int


class ValueCache:
    """Decides which outputs keep their values. Among equal priorities, the latest output is evicted first.

    Several traces may share one cache.
    """

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.size = 0
        self._heap: list[tuple[int, int, CachedOutput]] = []
        self._order = itertools.count()
        self._sizes: Counter[int] = Counter()  # By priority.

    def add(self, output: CachedOutput, values: TracedValues, priority: int) -> None:
        """Stores `values` on `output`, and evicts values of lower priority to make room.

        Nothing is stored if values of the same or a higher priority leave no room. If the output has its values
        already, only its priority is raised.
        """
        if priority <= output.priority or values.dtype == "object":
            return
        if output.values is not None:
            self._sizes[output.priority] -= output.values.nbytes
        elif values.nbytes + sum(size for other, size in self._sizes.items() if other >= priority) > self.budget:
            return
        else:
            self.evict(self.budget - values.nbytes, up_to=math.inf)
            output.values = values.fetch()
            self.size += values.nbytes
        output.priority = priority
        self._sizes[priority] += output.values.nbytes
        heapq.heappush(self._heap, (priority, -next(self._order), output))

    def evict(self, size: float, up_to: float = CachePriority.OTHER) -> None:
        """Drops values whose priority is at most `up_to`, until the rest fit in `size` bytes."""
        while self.size > size and self._heap[0][0] <= up_to:
            priority, _, output = heapq.heappop(self._heap)
            if output.priority == priority and output.values is not None:
                self.size -= output.values.nbytes
                self._sizes[priority] -= output.values.nbytes
                output.values = None
                output.priority = -1
