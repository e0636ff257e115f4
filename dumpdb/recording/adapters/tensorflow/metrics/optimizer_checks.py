"""Checks an optimizer like Adam for gradients near its epsilon, and for float16 state that underflows."""

import math
from typing import Any

import tensorflow as tf

from dumpdb.recording.adapter import MetricKey, Observation, Sink, StepMetrics
from dumpdb.recording.adapters.adam_settings import AdamSettings, Gradient, epsilon_metrics
from dumpdb.recording.adapters.float16_state import FIRST_STEP_OF_UNDERFLOW, is_float16_moment
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.state.variable_lookup import key_of
from dumpdb.recording.adapters.tensorflow.state.variable_values import value_of
from dumpdb.recording.adapters.tensorflow.state.variables import Variables


def gradients_over_epsilon(
    sink: Sink, name: str, optimizer: Any, variables: Variables, metrics: StepMetrics
) -> dict[MetricKey, float]:
    """Returns the `epsilon_metrics` of a Keras optimizer, from the norms that the step has measured."""
    if not (settings := AdamSettings.of(vars(optimizer))):
        return {}
    sink.on_observation(settings.observation(name))
    numbers = list(zip(metrics.keys, metrics.values.tolist(), strict=True))
    scales = {key.subject: number for key, number in numbers if key.measure == "loss_scale"}
    shapes = {key_of(weight): tuple(weight.shape) for weight in getattr(optimizer, "_trainable_variables", ())}
    gradients = [
        Gradient(key.subject, shape, math.sqrt(square) / (scales.get(str(key.scaled_by)) or 1), settings.epsilon)
        for key, square in numbers
        if key.measure == "gradient_norm" and (shape := shapes.get(variables.handle_id(str(key.variable))))
    ]
    return epsilon_metrics(name, gradients)


def check_underflow(sink: Sink, name: str, optimizer: Any) -> None:
    """Reports the share of Adam's float16 second moment that is 0, of the elements whose first moment is not."""
    if sink.steps < FIRST_STEP_OF_UNDERFLOW:
        return
    lost = moving = 0
    for first, second in zip(getattr(optimizer, "_momentums", ()), getattr(optimizer, "_velocities", ()), strict=False):
        if first is not None and second is not None and is_float16_moment(second.name, second):
            with private_api.record.stop_recording():
                is_moving = _value_of(first) != 0
                lost += int(tf.math.count_nonzero(is_moving & (_value_of(second) == 0)))
                moving += int(tf.math.count_nonzero(is_moving))
    if lost:
        sink.on_observation(Observation(name, "state_underflow", lost / moving))


def _value_of(variable: Any) -> Any:
    return value_of(private_api.components_of(variable)[0].handle)
