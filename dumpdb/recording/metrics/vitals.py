"""Stores the metrics of each step, its *vitals*, and summarises each segment for the triggers."""

import itertools
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.adapter import RESULT, MetricKey, NonFinite, Segment, StepMetrics
from dumpdb.recording.metrics.global_steps import GlobalSteps
from dumpdb.recording.metrics.growth import NEW_TASK_FACTOR
from dumpdb.recording.metrics.metric_layout import MetricLayout
from dumpdb.recording.trace.journal_writer import now
from dumpdb.recording.trace.recording_writer import MetricRow, RecordingWriter

_MAX_CACHED_LAYOUTS = 32
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class StepReport:
    """What the metrics of one segment show."""

    segment: Segment
    metrics: StepMetrics
    layout: MetricLayout | None = None  # None if nothing was measured.
    bad_losses: Mapping[str, NonFinite] = field(default_factory=dict)  # By subject.
    bad_results: Mapping[str, NonFinite] = field(default_factory=dict)  # By subject.
    bad_gradient: NonFinite = NonFinite.NONE
    # For each variable whose update is not finite, by its key: the norm that it had before the step.
    bad_updates: Mapping[str, NonFinite] = field(default_factory=dict)
    is_skipped: bool = False  # The loss or a gradient is bad, and no variable was changed.
    is_dummy: bool = False  # The program has replaced a loss that it rejected by one that gives no gradient.

    @property
    def learns(self) -> bool:
        """Whether the segment is a training step that was neither skipped nor run on a dummy loss."""
        return self.segment.trains and not (self.is_skipped or self.is_dummy)

    @property
    def variables(self) -> frozenset[str]:
        """The keys of the variables that the step trains."""
        return self.layout.variables if self.layout else frozenset()


class Vitals:
    """Counts the training steps, and passes their metrics to the writer."""

    def __init__(self, writer: RecordingWriter) -> None:
        self.steps = 0
        self.global_steps = GlobalSteps()
        self._writer = writer
        self._layouts: dict[tuple[MetricKey, ...], MetricLayout] = {}
        self._latest: tuple[tuple[MetricKey, ...], MetricLayout] | None = None
        self._written_layouts: set[int] = set()
        self._layout_ids = itertools.count()
        self._provisional: MetricRow | None = None  # The last step, while the adapter may still fill in numbers.
        self._trainings = _TrainingNumbers()
        # The raw numbers of the last few steps.
        self._recent: deque[tuple[MetricLayout, NDArray[Any]]] = deque(maxlen=3)
        self._has_rejected = False  # Whether the program has rejected a loss since the last step.

    def add(self, segment: Segment, metrics: StepMetrics) -> StepReport:
        """Gives a segment its step number, stores its metrics if it is a training step, and returns what they show."""
        self.flush()
        if segment.trains or metrics.rejected_loss or (segment.fatal_error and segment.fatal_error.is_in_step):
            segment.step = self.steps
        self._has_rejected |= bool(metrics.rejected_loss)
        if not metrics.keys:
            self.global_steps.label(segment, metrics.optimizer_counts, is_counted=False)
            return StepReport(segment, metrics)
        layout = self._layout_of(metrics.keys)
        segment.trained, segment.calls_optimizer = layout.variables, layout.has_update
        report = StepReport(segment, metrics, layout)
        # Quicker than NumPy, whose code the step has driven out of the processor's cache.
        total = sum(metrics.values.tolist())
        if not math.isfinite(total):
            _note_bad_readings(report, layout)
        # A gradient whose square overflows can make Adam's state infinite while the update stays finite.
        if total > _FLOAT32_MAX and report.learns and not (report.bad_losses or report.bad_updates):
            metrics.needs_snapshot = True  # The state is checked before each snapshot.
        self.global_steps.label(segment, metrics.optimizer_counts, layout.has_update or report.is_skipped)
        if segment.trains:
            if self._has_rejected and not report.is_skipped:
                gradients = metrics.values[layout.measures == "gradient_norm"]
                report.is_dummy = not gradients.any() and (gradients.size > 0 or not layout.variables)
            self._has_rejected = False
            self._store(segment, layout, metrics, report.is_skipped)
        return report

    def flush(self) -> None:
        """Passes the last step to the writer, if it was held back because the adapter was still filling in numbers."""
        if self._provisional:
            self._writer.add_step(self._provisional)
            self._provisional = None

    def _layout_of(self, keys: tuple[MetricKey, ...]) -> MetricLayout:
        """Returns the layout for some keys, from a least-recently-used cache."""
        if not self._latest or self._latest[0] is not keys:  # Hashing the keys would cost more than all the rest.
            if keys not in self._layouts:
                if len(self._layouts) == _MAX_CACHED_LAYOUTS:  # Each survey may have other keys.
                    del self._layouts[next(iter(self._layouts))]
                self._layouts[keys] = MetricLayout(next(self._layout_ids), keys)
            self._layouts[keys] = layout = self._layouts.pop(keys)  # Moves it to the end.
            self._latest = keys, layout
        return self._latest[1]

    def _store(self, segment: Segment, layout: MetricLayout, metrics: StepMetrics, is_skipped: bool) -> None:
        numbers = metrics.values
        if layout.id not in self._written_layouts:
            self._written_layouts.add(layout.id)
            loss_before = max((earlier.loss_in(row) for earlier, row in self._recent), default=math.inf)
            has_loss_jumped = layout.loss_in(numbers) > NEW_TASK_FACTOR * loss_before
            training = self._trainings.number_of(layout, has_loss_jumped)
            self._writer.log_event("sheet", sheet_id=layout.id, training=training, gauges=layout.stored_columns())
        self._recent.append((layout, numbers))
        self._provisional = MetricRow(
            self.steps, segment.epoch, segment.batch, now(), segment.global_step, layout, numbers, is_skipped
        )
        if not metrics.is_provisional:
            self.flush()
        self.steps += 1


def _note_bad_readings(report: StepReport, layout: MetricLayout) -> None:
    """Fills in the report's bad losses, results, gradient and updates, and whether the update was skipped."""
    readings = layout.readings(report.metrics.values[None])[0]
    losses, results, updates = {}, {}, {}
    for position in np.flatnonzero(~np.isfinite(readings)):
        key, value = layout.keys[position], NonFinite.of_number(readings[position])
        if key.measure == "loss":
            losses[key.subject] = value
        elif key.measure == RESULT:
            results[key.subject] = value
        elif key.measure == "gradient_norm":
            report.bad_gradient = max(report.bad_gradient, value)
        elif key.measure == "update_norm" and key.variable:
            updates[key.variable] = NonFinite.of_number(readings[layout.positions[key.subject, "norm"]])
    report.bad_losses, report.bad_results, report.bad_updates = losses, results, updates
    has_changed = readings[layout.measures == "update_norm"].any()
    report.is_skipped = report.segment.trains and bool(report.bad_gradient or losses) and not has_changed


class _TrainingNumbers:
    """Numbers the separate trainings of a program. Steps that share an optimizer or variables belong to one.

    The exception is a new optimizer whose first loss is far larger than the last ones: the model has been given another
    task.
    """

    def __init__(self) -> None:
        self._numbers: dict[frozenset[str | None], int] = {}  # By a set of variables, and by a set of optimizers.
        self._new = itertools.count()

    def number_of(self, layout: MetricLayout, has_loss_jumped: bool) -> int:
        """Returns the number of the training that steps with this layout belong to."""
        optimizers = frozenset(key.variable for key in layout.keys if key.measure == "learning_rate")
        if optimizers in self._numbers:
            self._numbers[layout.variables] = self._numbers[optimizers]
        elif layout.variables not in self._numbers or (optimizers and has_loss_jumped):
            self._numbers[layout.variables] = next(self._new)
        if optimizers:
            self._numbers[optimizers] = self._numbers[layout.variables]
        return self._numbers[layout.variables]
