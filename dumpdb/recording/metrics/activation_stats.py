"""A look at the outputs of layers, which costs about as much as a step and so is taken only now and then."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dumpdb.formats.units import FEWEST_SAMPLES, IDLE_KINDS
from dumpdb.recording.metrics.vitals import MetricKey

_LONGEST_PAUSE = 100
GRADIENT = "gradient"


class ActivationSite(NamedTuple):
    """A tensor to look at."""

    subject: str
    layer: str | None
    curve: str  # As in op_kinds, or GRADIENT for one in float16.
    limit: float  # The largest value of its dtype.


def next_survey(step: int) -> int:
    return step + min(max(1, step // 2), _LONGEST_PAUSE)


def summarised(seen: Iterable[tuple[ActivationSite, Sequence[float] | None]]) -> dict[MetricKey, float]:
    """Takes tensors in the order of execution, each with its size, its idle units, its units and its samples.

    The size is the greatest magnitude, or for a gradient the root mean square of what is not zero. A tensor that
    could not be had comes with None.
    """
    found: dict[MetricKey, float] = {}
    unused: list[tuple[ActivationSite, float, float]] = []

    def keep(site: ActivationSite, measure: str, value: float, least: bool = False) -> bool:
        metric_key = MetricKey(site.subject, measure, site.layer)
        found[metric_key] = (min if least else max)(found.get(metric_key, value), value)
        return found[metric_key] == value

    for site, numbers in seen:
        if numbers is None:
            keep(site, "unsurveyed", 1)
            continue
        size, idle, units, samples = numbers
        if not math.isfinite(size):
            continue
        if site.curve == GRADIENT:
            keep(site, "float16_gradient", size, least=True)
            continue
        keep(site, "output_max", size)
        keep(site, "headroom", math.log2(site.limit) - math.log2(max(size, 1)), least=True)
        if site.curve in IDLE_KINDS and samples >= FEWEST_SAMPLES:
            unused.append((site, idle, units))
        while site.curve == "linear" and unused:  # What no later layer takes is a prediction, and may well be sure.
            hidden, idle, units = unused.pop(0)
            if keep(hidden, f"{IDLE_KINDS[hidden.curve]}_share", idle / units):
                found[MetricKey(hidden.subject, f"{IDLE_KINDS[hidden.curve]}_units", hidden.layer)] = idle
    return found
