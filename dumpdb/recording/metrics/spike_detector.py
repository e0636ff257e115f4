"""Finds the loss spikes of one training from the numbers that each step reports anyway.

docs/spikes.md explains the definition. sql/library/health/rules/02_loss_spike.sql applies the same one to stored
steps, and tests/recording/test_spikes.py checks that the two agree.

A loss's *excess* is how far it lies above the usual loss. The *noise* is how much the loss changes from step to step.
"""

import itertools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from dumpdb.recording.metrics.metric_layout import StepTotals

DEFAULT_THRESHOLD = 2.0  # The least excess of a high loss, as a multiple of the noise.
LATER_STEPS = 10  # A high loss is judged by this many steps after it.
_FIRST_STEPS = 5  # Their largest loss is the initial loss.
_USUAL_STEPS = 20  # Their median is the usual loss.
_WINDOW = 100
_RECENT_STEPS = 10  # An update among these may be to blame for a loss.
_LONGEST_RUN = 4  # Of bad batches in a row. A loss that stays high for longer shows a change of task.


@dataclass(eq=False)
class Jump:
    """A high loss after ordinary ones. The steps after it show whether it is a spike."""

    step: int
    loss: float
    usual_loss: float
    update_step: int | None  # The step of an unusually large update just before, if there was one.
    has_extra_term: bool = False  # The step computed more than the earlier ones, as for a penalty now and then.
    later_losses: list[float] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether enough steps have followed to judge it."""
        return len(self.later_losses) >= LATER_STEPS

    @property
    def is_spike(self) -> bool:
        """Whether it follows a large update, ends abruptly or gets far worse. A change of task does none of these."""
        if self.has_extra_term:
            return False
        if self.update_step is not None or not self.later_losses:
            return True
        shares = [(loss - self.usual_loss) / (self.loss - self.usual_loss) for loss in self.later_losses]
        pairs = itertools.pairwise([1.0, *shares[:_LONGEST_RUN]])
        drops = any(before >= 0.5 and after <= before / 3 for before, after in pairs)
        return (drops and _quantile(shares, 0.5) <= 0.25) or max(shares) >= 5


class SpikeDetector:
    """Compares each loss of a training with a window of the steps before it."""

    def __init__(self, threshold: float = DEFAULT_THRESHOLD) -> None:
        self.jump: Jump | None = None  # The latest, until the caller has judged it and clears it.
        self._threshold = threshold
        self._steps: deque[StepTotals] = deque(maxlen=_WINDOW + _RECENT_STEPS)
        self._losses: deque[float] = deque(maxlen=_USUAL_STEPS)
        self._changes: deque[float] = deque(maxlen=_WINDOW)  # Of the loss, from one step to the next.
        self._log_changes: deque[float] = deque(maxlen=_WINDOW)  # The same for its logarithm.
        self._count = 0
        self._initial_loss = 0.0
        self._aftermath_end = 0  # Until `_count` has passed this, a high loss belongs to an earlier jump.
        self._damaged_above = math.inf  # A usual loss above this shows that a large update has done lasting damage.
        self._earlier_peak_rate = 0.0  # Of the steps that have left `_steps`.

    def add(self, step: StepTotals) -> bool:
        """Takes a step with a finite loss, and returns whether that loss is high. The first high one sets `jump`."""
        if self.jump:
            self.jump.later_losses.append(step.loss)
        jump = self._jump_at(step) if self._count >= _USUAL_STEPS else None
        if jump:
            self._on_high_loss(jump)
        self._remember(step)
        return jump is not None

    def _on_high_loss(self, jump: Jump) -> None:
        """Sets `jump`, unless the loss is an effect of an earlier jump. A damaged model fails on innocent rows."""
        follows_update = jump.update_step is not None
        if self._count > self._aftermath_end and (follows_update or jump.usual_loss <= self._damaged_above):
            self.jump = jump
        self._aftermath_end = max(self._aftermath_end, self._count + (_WINDOW if follows_update else LATER_STEPS))
        if follows_update:
            self._damaged_above = min(self._damaged_above, jump.usual_loss + abs(jump.usual_loss))

    def _remember(self, step: StepTotals) -> None:
        if self._count < _FIRST_STEPS:
            self._initial_loss = max(self._initial_loss, abs(step.loss))
        if self._count:
            before = self._losses[-1]
            self._changes.append(abs(step.loss - before))
            self._log_changes.append(abs(math.log(step.loss / before)) if min(before, step.loss) > 0 else math.inf)
        if len(self._steps) == self._steps.maxlen:
            self._earlier_peak_rate = max(self._earlier_peak_rate, self._steps[0].rate)
        self._steps.append(step)
        self._losses.append(step.loss)
        self._count += 1

    def _jump_at(self, step: StepTotals) -> Jump | None:
        """Returns a Jump if a step's loss is high. The cheap tests come first, since every step runs them."""
        initial = self._initial_loss
        usual = _quantile(self._losses, 0.5)
        excess = step.loss - usual
        # An agent's loss starts near 0, and its first reward is no spike. Its batches come from no loader.
        if excess <= max(0.05 * initial, 0.2 * abs(usual)) or not (step.has_loader or initial >= 0.05):
            return None
        log_noise = _quantile(self._log_changes, 0.95)
        noise = _quantile(self._changes, 0.95)
        if usual > 0 and log_noise < 1:  # The changes of a loss that was far higher say nothing of it now.
            noise = min(noise, usual * math.expm1(log_noise))
        if excess < self._threshold * noise:
            return None

        log_score = math.log(step.loss / usual) / max(log_noise, 1e-9) if usual > 0 else 0
        update_step = self._large_update()
        if update_step is not None and (log_score >= 1.5 or excess >= 4 * noise):
            return Jump(step.step, step.loss, usual, update_step)

        stands_out = log_score >= 3.3 and excess >= 5 * noise
        # Near 0 a loss is noisy in its logarithm. There a spike must undo most of the training.
        largest_change = max(self._changes)
        gradients = [earlier.gradient for earlier in self._steps][-_WINDOW:]
        undoes_training = (
            largest_change <= initial / 2
            and excess >= max(10 * largest_change, 0.75 * initial)
            and (log_score >= 1.5 or log_noise == math.inf)
            and step.gradient >= 2 * _quantile(gradients, 0.95)
        )
        if not (stands_out or undoes_training):
            return None
        calls = {earlier.differentiable_calls for earlier in list(self._steps)[-_RECENT_STEPS:]}
        has_extra_term = len(calls) == 1 and step.differentiable_calls > min(calls)
        return Jump(step.step, step.loss, usual, None, has_extra_term)

    def _large_update(self) -> int | None:
        """Returns the first recent step whose update was far larger than any before, unless it was a restart."""
        steps = list(self._steps)
        earlier, recent = steps[:-_RECENT_STEPS], steps[-_RECENT_STEPS:]
        largest = max(step.update for step in earlier)
        rate = max(step.rate for step in recent)
        peak_rate = max(self._earlier_peak_rate, *(step.rate for step in earlier))
        is_warm_restart = rate > 0 and 2 * min(step.rate for step in earlier) <= rate <= 1.1 * peak_rate
        if not largest or is_warm_restart or any(step.is_fresh_start for step in recent):
            return None
        return next((step.step for step in recent if step.update >= 3 * largest), None)


def _quantile(values: Iterable[float], share: float) -> float:
    """Returns the least value that `share` of the values do not exceed, as SQL's `quantile_disc` does."""
    ordered = sorted(values)
    return ordered[math.ceil(share * len(ordered)) - 1]
