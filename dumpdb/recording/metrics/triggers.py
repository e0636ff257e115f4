"""The signs that something has gone wrong in a segment. A trigger starts an incident; SQL decides its outcome.

To add one, write a function that takes a StepReport and yields Triggers, and put it in DETECTORS. A loss spike is
judged by the steps after it, so it has a detector of its own, in spike_detector.py.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from dumpdb.recording.adapter import NonFinite
from dumpdb.recording.metrics.vitals import StepReport

# When skipped updates mean that training has stalled. A pair (n, m) means n of the last m steps. The SQL of `why`
# repeats the first three for dumps that have no incidents, and a test compares them.
STALL_AFTER_A_GOOD_STEP = (12, 20)
STALL_AT_ANY_TIME = (30, 60)
STALL_AT_THE_END = 5  # The last steps of a training, in a row.
STALL_BY_REJECTED_LOSSES = 100  # In a row, with skipped steps counted too.


class Trigger(NamedTuple):
    """One symptom of a segment, such as a NaN loss."""

    kind: str  # loss, gradient, weight, state, metric, stall, guard or error.
    subject: str | None = None  # Tells apart the losses or the metrics of a program.
    value: NonFinite = NonFinite.NONE


Detector = Callable[[StepReport], Iterable[Trigger]]


def bad_training_step(report: StepReport) -> Iterator[Trigger]:
    """Yields a trigger for the first of a step's loss, gradient and update that is NaN or infinite.

    A loss that the program rejected before the backward pass gives a trigger too.
    """
    if report.bad_losses:
        yield Trigger("loss", *min(report.bad_losses.items()))
    elif report.is_skipped:
        if report.layout and not report.layout.has_loss_scale:  # A loss scaler overflows on purpose, to find its scale.
            yield Trigger("gradient", None, report.bad_gradient)
    elif report.bad_updates:
        yield Trigger("weight")
    if report.metrics.rejected_loss:
        yield Trigger("loss", None, report.metrics.rejected_loss)


def bad_metrics(report: StepReport) -> Iterator[Trigger]:
    """Yields a trigger for each scalar that the program read and that is not finite."""
    for subject, value in report.bad_results.items():
        yield Trigger("metric", subject, value)


DETECTORS: tuple[Detector, ...] = (bad_training_step, bad_metrics)


class StallMonitor:
    """Counts skipped updates and rejected losses, to tell whether training has stalled."""

    def __init__(self) -> None:
        self._steps = 0
        self._skipped: deque[int] = deque(maxlen=STALL_AT_ANY_TIME[1])  # The numbers of the latest skipped steps.
        self._first_good_step: int | None = None
        self._left_out_in_a_row = 0  # Skipped steps and rejected losses.

    def add(self, report: StepReport) -> None:
        """Counts one segment."""
        if report.is_skipped:
            self._skipped.append(self._steps)
            self._left_out_in_a_row += 1
        elif report.learns:
            self._left_out_in_a_row = 0
            if self._first_good_step is None and report.variables:  # An update that is not measured may be spoiled.
                self._first_good_step = self._steps
        elif report.metrics.rejected_loss:
            self._left_out_in_a_row += 1
        self._steps += report.segment.trains

    @property
    def has_stalled(self) -> bool:
        """Whether so many recent updates were skipped that training has stalled."""
        if self._left_out_in_a_row >= STALL_BY_REJECTED_LOSSES or self._has_skipped(*STALL_AT_ANY_TIME):
            return True
        first_good = self._first_good_step
        return first_good is not None and self._has_skipped(*STALL_AFTER_A_GOOD_STEP, since=first_good)

    @property
    def ends_stalled(self) -> bool:
        """Whether training would count as stalled if it ended here."""
        needed = 1 if self._first_good_step is None else STALL_AT_THE_END
        return self._left_out_in_a_row >= needed

    def _has_skipped(self, count: int, of_steps: int, since: int = 0) -> bool:
        """Whether `count` of the last `of_steps` steps were skipped, leaving out the steps before `since`."""
        first = max(since, self._steps - of_steps)
        return sum(step >= first for step in self._skipped) >= count
