"""Builds the ops that measure a step on its device: losses, norms and learning rates.

The same formulas run as eager ops (EagerMetricOps) or become nodes of an instrumented function (FunctionInstrumenter).
Every norm here is what L2Loss gives: half the sum of squares.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapter import NORMS, MetricKey, StepMetrics
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import (
    UPDATE_COUNT,
    Gradients,
    OptimizerScalar,
    Weight,
)
from dumpdb.recording.adapters.tensorflow.private_api import DType, Tensor


def _metric_key(weight: Weight, measure: str) -> MetricKey:
    return MetricKey(weight.name, measure, weight.layer, weight.state_key)


class MetricOps(ABC):
    """Collects a step's metrics into one vector, so that the device is read once.

    A subclass defines how ops are created. An *operand* is what its `op` method takes and returns: an eager tensor, or
    the name of a tensor in a FunctionDef.
    """

    def __init__(self) -> None:
        self._scalars: dict[DType, list[tuple[MetricKey, Tensor]]] = defaultdict(list)
        self._vectors: list[tuple[tuple[MetricKey, ...], Tensor]] = []

    @abstractmethod
    def op(self, op_type: str, inputs: Sequence[Tensor], **attributes: Any) -> Tensor:
        """Makes an op, and returns its first output."""

    @abstractmethod
    def constant(self, value: Any, dtype: DType) -> Tensor:
        """Returns a constant as an operand."""

    @abstractmethod
    def operand(self, tensor: Tensor) -> Tensor:
        """Returns a tensor of the program as an operand."""

    def add_vector(self, metric_keys: tuple[MetricKey, ...], vector: Tensor) -> None:
        """Adds metrics that are already gathered in a float64 vector."""
        self._vectors.append((metric_keys, vector))

    def add_scalar(self, metric_key: MetricKey, scalar: Tensor, dtype: DType) -> None:
        """Adds a scalar operand as a metric."""
        self._scalars[dtype].append((metric_key, scalar))

    def add_sum(self, metric_key: MetricKey, tensor: Tensor) -> None:
        """Adds the sum of a tensor of the program as a metric."""
        operand, dtype = self._widened(self.operand(tensor), tensor.dtype)
        if tensor.shape.rank != 0:
            flat = self.op("Reshape", [operand, self.constant([-1], tf.int32)], T=dtype, Tshape=tf.int32)
            operand = self.op("Sum", [flat, self.constant(0, tf.int32)], T=dtype, Tidx=tf.int32, keep_dims=False)
        self.add_scalar(metric_key, operand, dtype)

    def add_gradients(self, gradients: Gradients) -> None:
        """Adds the losses, and the norm of each gradient."""
        for loss in gradients.losses:
            self.add_sum(MetricKey(gradients.subject, "loss"), loss)
        scaled_by = gradients.scale.subject if gradients.scale else None
        for weight, gradient in gradients.of_weights:
            metric_key = MetricKey(weight.name, "gradient_norm", weight.layer, weight.state_key, scaled_by)
            operand = self.operand(gradient)
            if gradient.shape.num_elements() == 1:
                operand = self._with_zero_appended(operand, gradient.dtype)
            self._add_half_square(metric_key, operand, gradient.dtype)

    def add_norm(self, weight: Weight, value: Tensor) -> Tensor:
        """Adds the norm of a weight, and returns it."""
        return self._add_half_square(_metric_key(weight, "norm"), value, weight.dtype)

    def add_change(self, weight: Weight, change: Tensor | None) -> Tensor:
        """Adds the norm of a weight's update, and returns it. A `change` of None counts as 0."""
        metric_key = _metric_key(weight, "update_norm")
        if change is not None:
            return self._add_half_square(metric_key, change, weight.dtype)
        zero = self.constant(0, tf.float32)
        self.add_scalar(metric_key, zero, tf.float32)
        return zero

    def add_estimated_norm(self, weight: Weight, sample: Tensor, stride: int) -> Tensor:
        """Adds the norm of a weight as estimated from every `stride`-th row, and returns it."""
        estimate, dtype = self._estimate(sample, weight.dtype, stride)
        self.add_scalar(_metric_key(weight, "norm"), estimate, dtype)
        return estimate

    def add_estimated_change(self, weight: Weight, sample: Tensor, stride: int, after: Tensor) -> None:
        """Adds the norm of an update as estimated from the change of every `stride`-th element.

        `after` is the weight's full new value. If any of its elements is NaN or infinite, so is the metric.
        """
        estimate, dtype = self._estimate(sample, weight.dtype, stride)
        norm = self.op("L2Loss", [self._widened(after, weight.dtype)[0]], T=dtype)
        change = self.op("SelectV2", [self.op("IsFinite", [norm], T=dtype), estimate, norm], T=dtype)
        self.add_scalar(_metric_key(weight, "update_norm"), change, dtype)

    def add_update(self, weight: Weight, before: Tensor, after: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds the norms of a weight and of its update, and returns both.

        `after` is None if nothing wrote the weight.
        """
        norm = self.add_norm(weight, before)
        return norm, self.add_change(weight, None if after is None else self.op("Sub", [after, before], T=weight.dtype))

    def add_constant_scalar(self, scalar: OptimizerScalar) -> None:
        """Adds a learning rate or a loss scale that is a constant."""
        self.add_scalar(scalar.metric_key, self.constant(scalar.number, tf.float32), tf.float32)

    def gathered(self) -> tuple[tuple[MetricKey, ...], Tensor | None]:
        """Returns the keys of all metrics, and a float64 vector of their values, or None if there are none."""
        parts = list(self._vectors)
        for dtype, metrics in self._scalars.items():
            metric_keys, scalars = zip(*metrics, strict=True)
            packed = self.op("Pack", scalars, N=len(scalars), T=dtype, axis=0)
            parts.append((metric_keys, self.op("Cast", [packed], SrcT=dtype, DstT=tf.float64, Truncate=False)))
        if len(parts) < 2:
            return parts[0] if parts else ((), None)
        inputs = [*(vector for _, vector in parts), self.constant(0, tf.int32)]
        joined = self.op("ConcatV2", inputs, N=len(parts), T=tf.float64, Tidx=tf.int32)
        return tuple(metric_key for metric_keys, _ in parts for metric_key in metric_keys), joined

    def _add_half_square(self, metric_key: MetricKey, operand: Tensor, dtype: DType) -> Tensor:
        operand, dtype = self._widened(operand, dtype)
        half_square = self.op("L2Loss", [operand], T=dtype)
        self.add_scalar(metric_key, half_square, dtype)
        return half_square

    def _with_zero_appended(self, operand: Tensor, dtype: DType) -> Tensor:
        """Returns an operand's elements and a zero, as a vector.

        XLA fuses the norm of a single element with the ops around it, which can change how the program rounds.
        """
        flat = self.op("Reshape", [operand, self.constant([-1], tf.int32)], T=dtype, Tshape=tf.int32)
        return self.op("Pad", [flat, self.constant([[0, 1]], tf.int32)], T=dtype, Tpaddings=tf.int32)

    def _estimate(self, sample: Tensor, dtype: DType, stride: int) -> tuple[Tensor, DType]:
        """Estimates a tensor's L2Loss, sum(x**2) / 2, from every `stride`-th element or row.

        Returns the estimate and its dtype.
        """
        sample, dtype = self._widened(sample, dtype)
        return self.op("Mul", [self.op("L2Loss", [sample], T=dtype), self.constant(stride, dtype)], T=dtype), dtype

    def _widened(self, operand: Tensor, dtype: DType) -> tuple[Tensor, DType]:
        """Casts a 16-bit operand to float32, in which its sums do not overflow."""
        if dtype.size >= tf.float32.size:
            return operand, dtype
        return self.op("Cast", [operand], SrcT=dtype, DstT=tf.float32, Truncate=False), tf.float32


class EagerMetricOps(MetricOps):
    """Runs the measuring ops at once, unseen by op callbacks and gradient tapes."""

    def op(self, op_type: str, inputs: Sequence[Tensor], **attributes: Any) -> Tensor:
        return private_api.run_op(op_type, inputs, [*itertools.chain(*attributes.items())])[0]

    def constant(self, value: Any, dtype: DType) -> Tensor:
        return tf.constant(value, dtype)

    def operand(self, tensor: Tensor) -> Tensor:
        return tensor

    def has_bad(self, measures: Sequence[str]) -> bool:
        """Whether any collected metric of these measures, such as "loss", is NaN or infinite. It reads the device."""
        keys, vector = self.gathered()
        numbers = zip(keys, [] if vector is None else vector._numpy().tolist(), strict=True)
        return any(key.measure in measures and not math.isfinite(number) for key, number in numbers)

    def add_optimizer_scalar(self, scalar: OptimizerScalar) -> None:
        """Adds the present value of a learning rate or a loss scale."""
        if scalar.handle is None:
            self.add_constant_scalar(scalar)
            return
        value = private_api.read(scalar.handle, private_api.variable_dtype(scalar.handle))
        if scalar.schedule:
            value = tf.cast(scalar.schedule(value), tf.float32)
        self.add_sum(scalar.metric_key, value)


class VectorLayout:
    """Turns the vector that `MetricOps.gathered` describes into the metrics that the core takes."""

    def __init__(self, keys: tuple[MetricKey, ...]) -> None:
        self.keys = keys
        self._counts = {str(key.variable): index for index, key in enumerate(keys) if key.measure == UPDATE_COUNT}
        self._positions = np.array([index for index, key in enumerate(keys) if key.measure != UPDATE_COUNT], np.intp)
        self._metric_keys = tuple(key for key in keys if key.measure != UPDATE_COUNT)
        self._factors = np.array([2.0 if key.measure in NORMS else 1.0 for key in self._metric_keys])  # Of L2Loss.

    def metrics_of(self, vector: NDArray[Any]) -> StepMetrics:
        """Returns the metrics in a vector that was read from the device."""
        counts = {optimizer: int(vector[index]) for optimizer, index in self._counts.items()}
        return StepMetrics(self._metric_keys, vector[self._positions] * self._factors, counts)
