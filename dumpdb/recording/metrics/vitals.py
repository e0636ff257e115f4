"""Stores the metrics of each step, its *vitals*, and summarises each segment for the triggers."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dumpdb.recording.adapter import RESULT, MetricKey, NonFinite, Segment, StepMetrics
from dumpdb.recording.metrics.global_steps import GlobalSteps
from dumpdb.recording.metrics.growth import NEW_TASK_FACTOR
from dumpdb.recording.metrics.metric_layout import MetricLayout, StepTotals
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
    totals: StepTotals | None = None  # Set for a training step that has a loss, and is no trial of a line search.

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
        self._layout_ids = itertools.count()
        self._provisional: MetricRow | None = None  # The last step, while the adapter may still fill in numbers.
        self._provisional_totals: StepTotals | None = None
        self._last_counts: dict[int, int | None] = {}  # The latest global step of each training.
        self._optimizers: set[tuple[int, str | None]] = set()  # Those that have stepped, by training and name.
        self._trainings = _TrainingNumbers()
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
        numbers = metrics.values.tolist()
        total = sum(numbers)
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
            training = self._training_of(layout, numbers)
            if layout.has("loss") and not layout.has("trial"):
                report.totals = self._totals_of(segment, training, layout, numbers)
                self._trainings.recent_losses[training].append(abs(report.totals.loss))
            self._store(report, layout)
        return report

    def flush(self) -> None:
        """Passes the last step to the writer, if it was held back because the adapter was still filling in numbers."""
        if row := self._provisional:
            if totals := self._provisional_totals:
                totals.update = row.layout.total("update_norm", row.numbers.tolist())
            self._writer.add_step(row)
            self._provisional = self._provisional_totals = None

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

    def _training_of(self, layout: MetricLayout, numbers: list[float]) -> int:
        """Returns the number of a step's training. A layout's first step decides it, and enters it in the journal."""
        if layout.training is None:
            layout.training = self._trainings.number_of(layout, layout.total("loss", numbers))
            self._writer.log_event(
                "sheet", sheet_id=layout.id, training=layout.training, gauges=layout.stored_columns()
            )
        return layout.training

    def _totals_of(self, segment: Segment, training: int, layout: MetricLayout, numbers: list[float]) -> StepTotals:
        count, last_count = segment.global_step, self._last_counts.get(training)
        self._last_counts[training] = count
        has_new_count = count is not None and last_count is not None and count < last_count
        has_new_optimizer = layout.has_update and (training, layout.optimizer) not in self._optimizers
        self._optimizers.add((training, layout.optimizer))
        return StepTotals(
            training,
            self.steps,
            layout.total("loss", numbers),
            layout.total("gradient_norm", numbers) / (layout.greatest("loss_scale", numbers) or 1),
            layout.total("update_norm", numbers),
            layout.greatest("learning_rate", numbers),
            segment.differentiable_calls,
            has_loader=segment.epoch is not None,
            is_fresh_start=has_new_count or has_new_optimizer or (segment.epoch == 0 and segment.batch == 0),
        )

    def _store(self, report: StepReport, layout: MetricLayout) -> None:
        segment, numbers = report.segment, report.metrics.values
        self._provisional = MetricRow(
            self.steps, segment.epoch, segment.batch, now(), segment.global_step, layout, numbers, report.is_skipped
        )
        if report.metrics.is_provisional:
            self._provisional_totals = report.totals
        else:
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
        self.recent_losses: defaultdict[int, deque[float]] = defaultdict(partial(deque, maxlen=3))  # Of each training.
        self._new = itertools.count()

    def number_of(self, layout: MetricLayout, loss: float) -> int:
        """Returns the number of the training that steps with this layout belong to. `loss` is the first one's."""
        optimizers = frozenset(key.variable for key in layout.keys if key.measure == "learning_rate")
        earlier_losses = self.recent_losses.get(self._numbers.get(layout.variables, -1), ())
        has_loss_jumped = abs(loss) > NEW_TASK_FACTOR * max(earlier_losses, default=math.inf)
        if optimizers in self._numbers:
            self._numbers[layout.variables] = self._numbers[optimizers]
        elif layout.variables not in self._numbers or (optimizers and has_loss_jumped):
            self._numbers[layout.variables] = next(self._new)
        if optimizers:
            self._numbers[optimizers] = self._numbers[layout.variables]
        return self._numbers[layout.variables]
