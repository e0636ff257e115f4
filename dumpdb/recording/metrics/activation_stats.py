"""Turns the statistics of layers' outputs into metrics, and schedules the steps in which they are measured.

Such a step is a *survey*. It costs about as much as another step, so only some steps are surveyed. A unit is *idle* if
it is dead or saturated throughout the batch.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dumpdb.formats.units import FEWEST_SAMPLES, IDLE_KINDS
from dumpdb.recording.adapter import MetricKey

_MAX_STEPS_BETWEEN_SURVEYS = 100
GRADIENT = "gradient"
ATTENTION = "attention"


class ActivationSite(NamedTuple):
    """A layer's output, or its gradient, that a survey measures."""

    subject: str
    layer: str | None
    # The activation function, as in the column `op_kinds.curve`; GRADIENT for a gradient in float16; or ATTENTION for
    # the logits of a softmax with three axes or more.
    curve: str
    limit: float  # The largest value of its dtype.


def next_survey(step: int) -> int:
    """Returns the next step in which to measure activations. The intervals grow as training goes on."""
    return step + min(max(1, step // 2), _MAX_STEPS_BETWEEN_SURVEYS)


def survey_metrics(measured: Iterable[tuple[ActivationSite, Sequence[float] | None]]) -> dict[MetricKey, float]:
    """Turns one step's activation statistics into metrics. If tensors share a subject, the worst value counts.

    `measured` has the tensors in the order of execution, each with four numbers: its magnitude and its counts of idle
    units, units and samples. The magnitude is the greatest absolute value, or for a gradient the root mean square of
    the elements that are not zero, or for attention the greatest logit. A tensor that could not be measured has None in
    place of the numbers.
    """
    metrics: dict[MetricKey, float] = {}
    pending: list[tuple[ActivationSite, float, float]] = []  # Activations that no linear layer has followed yet.

    def keep_worst(site: ActivationSite, measure: str, value: float, lowest_is_worst: bool = False) -> bool:
        """Stores a value if it is the worst so far for its site and measure, and returns whether it is."""
        key = MetricKey(site.subject, measure, site.layer)
        worst_of = min if lowest_is_worst else max
        metrics[key] = worst_of(metrics.get(key, value), value)
        return metrics[key] == value

    for site, numbers in measured:
        if numbers is None:
            keep_worst(site, "unsurveyed", 1)
            continue
        magnitude, idle, units, samples = numbers
        if not math.isfinite(magnitude):
            continue
        if site.curve == GRADIENT:
            keep_worst(site, "float16_gradient", magnitude, lowest_is_worst=True)
            continue
        if site.curve == ATTENTION:
            pending.append((site, magnitude, units))
            continue
        keep_worst(site, "output_max", magnitude)
        keep_worst(site, "headroom", math.log2(site.limit) - math.log2(max(magnitude, 1)), lowest_is_worst=True)
        if site.curve in IDLE_KINDS and samples >= FEWEST_SAMPLES:
            pending.append((site, idle, units))
        # Only hidden layers count: the last activation is a prediction, which may rightly be saturated.
        while site.curve == "linear" and pending:
            hidden, number, units = pending.pop(0)
            if hidden.curve == ATTENTION:
                keep_worst(hidden, "attention_logit", number)
                continue
            kind = IDLE_KINDS[hidden.curve]
            if keep_worst(hidden, f"{kind}_share", number / units):
                metrics[MetricKey(hidden.subject, f"{kind}_units", hidden.layer)] = number
    return metrics
