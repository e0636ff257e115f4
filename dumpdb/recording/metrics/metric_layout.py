"""Turns the raw numbers that an adapter reports for a step into *readings*, one for each subject and measure.

It adds up shards, takes the roots of sums of squares, and divides gradients by their loss scale.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.adapter import NORMS, RESULT, MetricKey

# Masks for the bits of a stored float32. Five digits of a norm are plenty, and zeros compress.
_ALL_BITS = 0xFFFFFFFF
_WITHOUT_LOW_BYTE = 0xFFFFFF00
_RECENT_STEPS = 10


@dataclass(slots=True)
class StepTotals:
    """A training step in a few numbers, over all its variables."""

    training: int
    step: int
    loss: float
    gradient: float  # The norm of the unscaled gradients. It is infinite if any is bad.
    update: float  # The norm of the update.
    rate: float  # The highest learning rate.
    differentiable_calls: int  # As in Segment.
    has_loader: bool  # Whether a loader or `fit` gave the batch.
    is_fresh_start: bool  # Whether it is the first step of a `fit` or of an optimizer.


class MetricLayout:
    """Maps an adapter's raw numbers to columns of readings, for all steps that report the same metric keys.

    The journal calls a layout a `sheet`.
    """

    def __init__(self, layout_id: int, keys: Sequence[MetricKey]) -> None:
        self.id = layout_id
        self.training: int | None = None  # The number of the training. It is set when the first step is stored.
        self._raw_positions: dict[str, list[int]] = {}  # Of an adapter's numbers, by their measure.
        for position, key in enumerate(keys):
            self._raw_positions.setdefault(key.measure, []).append(position)
        distinct = {(key.subject, key.measure): key for key in keys}
        # One for each reading. Results come last, since they are not stored.
        self.keys = sorted(distinct.values(), key=lambda key: key.measure == RESULT)
        self.variables = frozenset(key.variable for key in keys if key.measure in NORMS and key.variable)
        # The name of the optimizer that was called. If there were several, the name that sorts last.
        self.optimizer = max((key.subject for key in keys if key.measure == "learning_rate"), default=None)
        self.has_update = self.optimizer is not None
        self.results = [key.subject for key in self.keys if key.measure == RESULT]
        self.positions = {(key.subject, key.measure): position for position, key in enumerate(self.keys)}
        # For each raw number, the reading that it adds to.
        position_of_numbers = np.array([self.positions[key.subject, key.measure] for key in keys], np.intp)
        counts = np.bincount(position_of_numbers)
        self._order = np.argsort(position_of_numbers, kind="stable")  # Groups the raw numbers by reading.
        self._starts = np.cumsum(counts) - counts  # Where each group begins.
        self.measures = np.array([key.measure for key in self.keys], object)
        self._is_norm = np.isin(self.measures, NORMS)
        # Learning rates and loss scales are averaged, and all else is added.
        self._divisors = np.where(np.isin(self.measures, ("learning_rate", "loss_scale")), counts, 1)
        self._scaled = [  # For each loss scale: a mask of the readings that it multiplies, and its position.
            (np.array([key.scaled_by == subject for key in self.keys]), position)
            for (subject, measure), position in self.positions.items()
            if measure == "loss_scale"
        ]
        bits = np.where(self._is_norm, _WITHOUT_LOW_BYTE, _ALL_BITS).astype(np.uint32)
        self._stored_bits = bits[self.measures != RESULT]

    @property
    def has_loss_scale(self) -> bool:
        return bool(self._scaled)

    def has(self, measure: str) -> bool:
        return measure in self._raw_positions

    def total(self, measure: str, numbers: Sequence[float]) -> float:
        """Returns the sum of one step's numbers of a measure. For a norm it is the norm over all variables."""
        total = sum(map(numbers.__getitem__, self._raw_positions.get(measure, ())))
        if measure not in NORMS:
            return total
        return math.sqrt(total) if total >= 0 else math.inf

    def greatest(self, measure: str, numbers: Sequence[float]) -> float:
        """Returns the greatest of one step's numbers of a measure, or 0 if it has none."""
        return max(map(numbers.__getitem__, self._raw_positions.get(measure, ())), default=0)

    def readings(self, numbers: NDArray[Any]) -> NDArray[np.float64]:
        """Returns a row of readings for each row of an adapter's numbers."""
        with np.errstate(all="ignore"):
            sums = np.add.reduceat(numbers[:, self._order], self._starts, axis=1, dtype=np.float64)
            readings = sums / self._divisors
            np.sqrt(readings, out=readings, where=self._is_norm)
            for is_scaled, position in self._scaled:
                np.divide(readings, readings[:, [position]], out=readings, where=is_scaled)
        return readings

    def stored(self, numbers: NDArray[Any], skipped: Sequence[bool]) -> NDArray[np.float32]:
        """Converts rows of raw numbers to rows of the vitals file: the readings except RESULT ones, then `skipped`."""
        count = len(self._stored_bits)
        rows = np.empty((len(numbers), count + 1), np.float32)
        with np.errstate(all="ignore"):
            rows[:, :-1] = self.readings(numbers)[:, :count]
            rows[:, -1] = skipped
        rows.view(np.uint32)[:, :-1] &= self._stored_bits
        return rows

    def stored_columns(self) -> list[tuple[str, str, str | None]]:
        """Returns the subject, measure and layer of each stored reading."""
        columns = [(key.subject, key.measure, key.layer) for key in self.keys if key.measure != RESULT]
        return [*columns, ("update", "skipped", None)]

    def levels(self, rows: NDArray[np.float32]) -> dict[str, float]:
        """Returns the greatest loss and the greatest norm of each kind in the last _RECENT_STEPS of `rows`."""
        sizes = np.nan_to_num(np.abs(rows[-_RECENT_STEPS:, :-1]), posinf=0).max(axis=0)
        measures = self.measures[: len(sizes)]
        return {measure: float(sizes[measures == measure].max(initial=0)) for measure in ("loss", *NORMS)}
