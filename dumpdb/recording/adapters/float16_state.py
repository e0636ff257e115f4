"""Finds the optimizers that divide by a second moment that they keep in float16. It imports no framework.

In float16 the square of a gradient under 2e-4 is 0, and Adam first multiplies it by 0.001. Only epsilon is then left
to divide the update by. The functions here read names, data types and settings, and never the value of a tensor.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from dumpdb.recording.adapter import MetricKey

FIRST_STEP_OF_UNDERFLOW = 9  # Before it a second moment is still building up, so its zeros are not counted.
_LEAST_SAFE_DIVISOR = 1e-4
# How the name of a second moment ends, as in exp_avg_sq, square_avg, exp_avg_var and Keras's dense_kernel_velocity.
_SECOND_MOMENT = re.compile(
    r"(^|_)(sq|square|squared|var|variance|second|velocity|accumulator|accumulated|sum|inf|nu|v)"
    r"(_(avg|row|col|grad|moment))?$"
)


def float16_state_metrics(optimizers: Iterable[tuple[str, Any]]) -> dict[MetricKey, float]:
    """Returns the measure `float16_state` for each optimizer that has such state.

    `optimizers` has PyTorch or Keras optimizers that have stepped, each after its name in the metrics.
    """
    return {
        MetricKey(subject, "float16_state"): 1.0
        for subject, optimizer in optimizers
        if (_is_at_risk_in_torch if hasattr(optimizer, "param_groups") else _is_at_risk_in_keras)(optimizer)
    }


def _is_at_risk_in_torch(optimizer: Any) -> bool:
    adds_under_root = _is_a(optimizer, "Adadelta", "RMSpropTF")
    for group in optimizer.param_groups:
        epsilon = group.get("eps", group.get("epsilon"))
        if isinstance(epsilon, tuple | list):  # Adafactor has two, and the first is for the second moment.
            epsilon = next(iter(epsilon), None)
        if not _is_too_small(epsilon, adds_under_root, group.get("initial_accumulator_value")):
            continue
        for parameter in group["params"]:
            # `state` is a defaultdict, to which indexing would add an entry.
            state = optimizer.state.get(parameter) if _is_float16(parameter) else None
            if isinstance(state, dict) and any(is_float16_moment(name, value) for name, value in state.items()):
                return True
    return False


def _is_at_risk_in_keras(optimizer: Any) -> bool:
    epsilon = getattr(optimizer, "epsilon", None)
    adds_under_root = _is_a(optimizer, "RMSprop", "Adagrad", "Adadelta")
    return _is_too_small(epsilon, adds_under_root, getattr(optimizer, "initial_accumulator_value", None)) and any(
        is_float16_moment(variable.name, variable) for variable in optimizer.variables
    )


def _is_too_small(epsilon: Any, adds_under_root: bool, initial_moment: Any) -> bool:
    """Returns whether an optimizer's settings let the divisor of its update come near 0 in float16.

    `adds_under_root` says that the divisor is sqrt(moment + epsilon), and not sqrt(moment) + epsilon.
    `initial_moment` is where Adagrad's sum starts, below which it never falls.
    """
    if not isinstance(epsilon, int | float):
        return False
    least_moment = initial_moment if isinstance(initial_moment, int | float) else 0
    if adds_under_root:
        return _root_in_float16(least_moment + epsilon) < _LEAST_SAFE_DIVISOR
    return _root_in_float16(least_moment) + epsilon < _LEAST_SAFE_DIVISOR


def _root_in_float16(number: float) -> float:
    with np.errstate(all="ignore"):
        return math.sqrt(abs(float(np.float16(number))))


def is_float16_moment(name: Any, value: Any) -> bool:
    """Whether a part of an optimizer's state is a second moment in float16."""
    return _is_float16(value) and _SECOND_MOMENT.search(str(name)) is not None


def _is_float16(value: Any) -> bool:
    return str(getattr(value, "dtype", None)) in ("float16", "torch.float16")


def _is_a(optimizer: Any, *class_names: str) -> bool:
    return any(base.__name__ in class_names for base in type(optimizer).__mro__)
