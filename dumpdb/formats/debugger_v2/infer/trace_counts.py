"""Counts the traces of each traced tensor, and keeps its first size, first time and first bad time."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dumpdb.formats.debugger_v2.decode.records import Integers, factorize
from dumpdb.formats.debugger_v2.decode.traces import OutputKey, TracedTensor
from dumpdb.formats.debugger_v2.infer.row_encoding import identity
from dumpdb.formats.debugger_v2.infer.tensor_facts import TensorFacts, is_float

# The columns of `TraceCounts.rows`, and their values before any trace.
_COUNT, _FIRST_SIZE, _FIRST_TIME, _FIRST_BAD_TIME = range(4)
_EMPTY_ROW = (0, -1, -1, -1)


@dataclass
class TraceCounts:
    """A running summary of the traces. A tensor's *number* is its index in `tensors` and in `rows`."""

    tensors: list[TracedTensor] = field(default_factory=list)  # In order of first appearance.
    rows: Integers = field(default_factory=lambda: np.zeros((0, len(_EMPTY_ROW)), np.int64))

    def add_tensors(self, tensors: list[TracedTensor]) -> None:
        """Appends new tensors, each with a count of 0."""
        self.tensors += tensors
        self.rows = np.concatenate([self.rows, np.tile(_EMPTY_ROW, (len(tensors), 1))])

    def add_traces(self, numbers: Integers, times: Integers, sizes: Integers, is_bad: NDArray[np.bool_]) -> None:
        """Counts more traces. Each array has one element per trace, and `numbers` has the trace's tensor number."""
        counts = np.bincount(numbers, minlength=len(self.rows))
        if counts[self.rows[:, _COUNT] == 0].any():
            firsts = self._first_traces(numbers, _FIRST_TIME)
            self.rows[numbers[firsts], _FIRST_SIZE] = sizes[firsts]
            self.rows[numbers[firsts], _FIRST_TIME] = times[firsts]
        bad_numbers = numbers[is_bad]
        firsts = self._first_traces(bad_numbers, _FIRST_BAD_TIME)
        self.rows[bad_numbers[firsts], _FIRST_BAD_TIME] = times[is_bad][firsts]
        self.rows[:, _COUNT] += counts

    def snapshot(self) -> "TraceCounts":
        """Returns a copy without the tensors that have no trace yet."""
        count = np.count_nonzero(self.rows[:, _COUNT])
        return TraceCounts(self.tensors[:count], self.rows[:count].copy())

    def counts(self) -> Counter[OutputKey]:
        """Returns the number of traces of each op output."""
        counts: Counter[OutputKey] = Counter()
        for tensor, count in zip(self.tensors, self.rows[:, _COUNT].tolist(), strict=True):
            counts[tensor.output_key] += count
        return counts

    def facts(self) -> dict[OutputKey, TensorFacts]:
        """Summarises each op output's traces: whether it is a float, its sizes, and when it first ran and went bad."""
        by_output: dict[OutputKey, TensorFacts] = {}
        for tensor, (_, size, time, bad_time) in zip(self.tensors, self.rows.tolist(), strict=True):
            facts = by_output.setdefault(tensor.output_key, TensorFacts(first_time=time))
            facts.is_float = is_float(tensor.type.dtype, tensor.mode)
            if size >= 0:
                facts.sizes.add(size)
            if bad_time >= 0:
                facts.first_bad_time = min(facts.first_bad_time, bad_time)
        return by_output

    def hash_without_counts(self) -> int:
        """Returns a hash of the tensors and all their statistics except the counts: what a step's graph depends on."""
        return identity(self.tensors, self.rows[:, _COUNT + 1 :].tolist())

    def _first_traces(self, numbers: Integers, column: int) -> Integers:
        """Returns the index in `numbers` of the first trace of each tensor whose `column` is still unset."""
        firsts, _ = factorize(numbers)
        unset: Integers = firsts[self.rows[numbers[firsts], column] < 0]
        return unset
