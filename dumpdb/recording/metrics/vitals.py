"""Turns the few numbers that an adapter reads of a step into vitals, and into signs that something is wrong."""

import itertools
import math
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.trace.writer import MetricRow, RecordingWriter, now

NORMS = ("norm", "gradient_norm", "update_norm")
RESULT = "result"
_ALL_BITS, _WITHOUT_LOW_BYTE = 0xFFFFFFFF, 0xFFFFFF00  # Five digits of a norm are plenty, and zeros compress.


class MetricKey(NamedTuple):
    """What one number means. That of a norm is half its square, and those with one subject and measure add up."""

    subject: str
    measure: str  # One of the table vitals, or RESULT for a scalar that is only checked.
    layer: str | None = None
    variable: Hashable = None  # The adapter's key for it.
    scaled_by: str | None = None  # For a gradient, the subject whose loss scale it still bears.


class Sign(NamedTuple):
    """A reason to look closer."""

    kind: str  # loss, weight, variable, result, stall or guard.
    subject: Hashable = None
    is_nan: bool = True

    @property
    def is_certain(self) -> bool:
        """An infinity elsewhere may be a bound or a mask."""
        return self.is_nan or self.kind in ("loss", "weight")


STALL, GUARD = Sign("stall"), Sign("guard")


class MetricLayout:
    """The gauges that some probes feed."""

    def __init__(self, sheet_id: int, metric_keys: Sequence[MetricKey]) -> None:
        self.id = sheet_id
        firsts = {(metric_key.subject, metric_key.measure): metric_key for metric_key in metric_keys}
        self.gauges = sorted(firsts.values(), key=lambda metric_key: metric_key.measure == RESULT)
        places = {(gauge.subject, gauge.measure): place for place, gauge in enumerate(self.gauges)}
        place_of_probes = np.array(
            [places[metric_key.subject, metric_key.measure] for metric_key in metric_keys], np.intp
        )
        counts = np.bincount(place_of_probes)
        self._order, self._starts = np.argsort(place_of_probes, kind="stable"), np.cumsum(counts) - counts
        measures = np.array([gauge.measure for gauge in self.gauges], object)
        self._is_norm = np.isin(measures, NORMS)
        self.is_gradient, self.is_update = measures == "gradient_norm", measures == "update_norm"
        self._shares = np.where(np.isin(measures, ("learning_rate", "loss_scale")), counts, 1)
        self._scaled = [
            (np.array([gauge.scaled_by == subject for gauge in self.gauges]), place)
            for (subject, measure), place in places.items()
            if measure == "loss_scale"
        ]
        self._bits = np.where(self._is_norm, _WITHOUT_LOW_BYTE, _ALL_BITS).astype(np.uint32)[measures != RESULT]

    def values(self, numbers: NDArray[Any]) -> NDArray[np.float64]:
        """A row for each row of numbers."""
        with np.errstate(all="ignore"):
            values = np.add.reduceat(numbers[:, self._order], self._starts, axis=1, dtype=np.float64) / self._shares
            np.sqrt(2 * values, out=values, where=self._is_norm)
            for is_scaled, place in self._scaled:
                np.divide(values, values[:, [place]], out=values, where=is_scaled)
        return values

    def stored(self, numbers: NDArray[Any], skipped: Sequence[bool]) -> NDArray[np.float32]:
        readings = np.empty((len(numbers), len(self._bits) + 1), np.float32)
        with np.errstate(all="ignore"):
            readings[:, :-1], readings[:, -1] = self.values(numbers)[:, : len(self._bits)], skipped
        readings.view(np.uint32)[:, :-1] &= self._bits
        return readings

    def loss_in(self, numbers: NDArray[Any]) -> float:
        return float(np.abs(self.values(numbers[None])[0, [each.measure == "loss" for each in self.gauges]]).sum())

    def levels(self, readings: NDArray[np.float32]) -> dict[str, float]:
        """For the loss and each kind of norm, the greatest of the last few steps."""
        sizes = np.nan_to_num(np.abs(readings[-10:, :-1]), posinf=0).max(axis=0)
        measures = np.array([gauge.measure for gauge in self.gauges[: len(sizes)]], object)
        return {measure: float(sizes[measures == measure].max(initial=0)) for measure in ("loss", *NORMS)}

    def described(self) -> list[tuple[str, str, str | None]]:
        return [*(gauge[:3] for gauge in self.gauges[: len(self._bits)]), ("update", "skipped", None)]


class _Trainings:
    """Numbers the trainings of a program. Steps that share their optimizer or their variables belong together.

    A new optimizer whose first loss is of another size has been given another task.
    """

    def __init__(self) -> None:
        self._numbers: dict[frozenset[Hashable], int] = {}
        self._new = itertools.count()

    def number_of(self, gauges: Sequence[MetricKey], has_jumped: bool) -> int:
        variables = frozenset(each.variable for each in gauges if each.measure in NORMS)
        rates = frozenset(each.variable for each in gauges if each.measure == "learning_rate")
        if rates in self._numbers:
            self._numbers[variables] = self._numbers[rates]
        elif variables not in self._numbers or (rates and has_jumped):
            self._numbers[variables] = next(self._new)
        if rates:
            self._numbers[rates] = self._numbers[variables]
        return self._numbers[variables]


class Vitals:
    def __init__(self, files: RecordingWriter) -> None:
        self.steps = 0
        self._files = files
        self._sheets: dict[tuple[MetricKey, ...], MetricLayout] = {}
        self._told: set[int] = set()
        self._trainings = _Trainings()
        self._recent: deque[tuple[MetricLayout, NDArray[Any]]] = deque(maxlen=3)
        self._latest: tuple[tuple[MetricKey, ...], MetricLayout] | None = None
        self._skips: deque[int] = deque(maxlen=60)
        self._first_good: int | None = None

    def take(
        self,
        metric_keys: tuple[MetricKey, ...],
        numbers: NDArray[Any],
        trains: bool,
        epoch: int | None,
        batch: int | None,
    ) -> set[Sign]:
        sheet = self._sheet_of(metric_keys)
        if math.isfinite(sum(numbers.tolist())):  # Quicker than NumPy, whose code a step has driven out of the cache.
            if trains:
                self._store(sheet, numbers, False, epoch, batch)
            return set()
        values = sheet.values(numbers[None])[0]
        is_bad = ~np.isfinite(values)
        skipped = trains and bool(is_bad[sheet.is_gradient].any() and not values[sheet.is_update].any())
        if trains:
            self._store(sheet, numbers, skipped, epoch, batch)
        signs = {STALL} if skipped and self._has_stalled() else set()
        for place in np.flatnonzero(is_bad):
            gauge, is_nan = sheet.gauges[place], bool(np.isnan(values[place]))
            if gauge.measure == "loss" or (gauge.measure == RESULT and not skipped):
                signs.add(Sign(gauge.measure, gauge.subject, is_nan))
            elif gauge.measure == "update_norm":
                signs.add(Sign("weight", gauge.variable, is_nan))
        return signs

    def ends_in_skips(self) -> bool:
        """Whether training will have stalled, should it end here."""
        if not self._skips or self._skips[-1] != self.steps - 1:
            return False
        wanted = range(max(0, self.steps - 5), self.steps)
        return list(self._skips)[-len(wanted) :] == list(wanted)

    def _has_stalled(self) -> bool:
        """Only a trigger: the rule that counts is that of sql/library/harms.sql."""
        relapses = [step for step in self._skips if self._first_good is not None and step > self._first_good]
        in_last_20 = sum(step >= self.steps - 20 for step in relapses)
        return in_last_20 >= 12 or sum(step >= self.steps - 60 for step in self._skips) >= 30

    def _sheet_of(self, metric_keys: tuple[MetricKey, ...]) -> MetricLayout:
        if not self._latest or self._latest[0] is not metric_keys:  # To hash them would cost more than all the rest.
            if metric_keys not in self._sheets:
                self._sheets[metric_keys] = MetricLayout(len(self._sheets), metric_keys)
            self._latest = metric_keys, self._sheets[metric_keys]
        return self._latest[1]

    def _store(
        self, sheet: MetricLayout, numbers: NDArray[Any], skipped: bool, epoch: int | None, batch: int | None
    ) -> None:
        if sheet.id not in self._told:
            self._told.add(sheet.id)
            before = max((each.loss_in(row) for each, row in self._recent), default=math.inf)
            training = self._trainings.number_of(sheet.gauges, sheet.loss_in(numbers) > 10 * before)
            self._files.tell("sheet", sheet_id=sheet.id, training=training, gauges=sheet.described())
        self._recent.append((sheet, numbers))
        self._files.add(MetricRow(self.steps, epoch, batch, now(), sheet, numbers, skipped))
        if skipped:
            self._skips.append(self.steps)
        elif self._first_good is None:
            self._first_good = self.steps
        self.steps += 1
