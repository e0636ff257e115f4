"""Works out each sample's own loss from a trace, by undoing the sum or the mean over the batch.

A sample's loss is its terms of the step's loss, reduced as the loss reduces them. A factor that all samples share, such
as one over the number of accumulated batches, is left out.
"""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.trace.batches import SampleAxis
from dumpdb.recording.trace.ops import CLASS_LOSSES, Output, Trace, TracedOp
from dumpdb.recording.trace.provenance import provenance_of
from dumpdb.recording.trace.sample_flow import SampleFlow

Floats = NDArray[np.float64]

_MOST_OPS = 10_000  # Between the reductions and the loss.
_SUM_REDUCTION = 2  # PyTorch's code for reduction="sum".
_PASSES_ON = re.compile(r"_to_copy|clone|alias|(un)?squeeze|view|Cast|Identity|Reshape|Squeeze|EnsureShape")
_REDUCES = re.compile(r"sum|mean|Sum|Mean")
_ADDS = re.compile(r"add_?|Add|AddV2|AddN")
_SUBTRACTS = re.compile(r"sub_?|Sub")
_MULTIPLIES = re.compile(r"mul_?|Mul")
_DIVIDES = re.compile(r"div_?|RealDiv|DivNoNan")


def _huber(error: Floats, delta: float) -> Floats:
    return np.where(abs(error) < delta, error * error / 2, delta * (abs(error) - delta / 2))


# PyTorch's losses that reduce within the op: their terms, from the prediction, the target and a parameter.
_FUSED: dict[str, Callable[[Floats, Floats, float], Floats]] = {
    "mse_loss": lambda x, y, _: (x - y) ** 2,
    "huber_loss": lambda x, y, delta: _huber(x - y, delta),
    "smooth_l1_loss": lambda x, y, beta: _huber(x - y, beta) / beta if beta else abs(x - y),
    "binary_cross_entropy": lambda x, y, _: -y * np.log(x).clip(-100) - (1 - y) * np.log1p(-x).clip(-100),
    "binary_cross_entropy_with_logits": lambda x, y, _: np.logaddexp(0, x) - x * y,
}


class _Term(NamedTuple):
    """One reduction over samples within a loss."""

    labels: NDArray[np.int64]
    losses: Floats  # One for each label.
    weight: float  # How much of each of those ends up in the loss.


class _UnknownLossError(Exception):
    """The loss is not a weighted sum over samples, or values that it needs were not kept."""


def sample_losses(trace: Trace, flow: SampleFlow) -> dict[int, float]:
    """Returns the loss of each sample for which it can be had, by the sample's label."""
    losses: dict[int, float] = {}
    units: dict[int, float] = {}  # The weight of each sample's first term.
    with np.errstate(all="ignore"):
        for end in _losses_of(trace):
            try:
                terms = list(_terms_of(end, flow))
            except _UnknownLossError:
                continue
            for labels, values, weight in terms:
                for label, value in zip(labels.tolist(), values.tolist(), strict=True):
                    unit = units.setdefault(label, abs(weight))
                    factor = weight / unit if 0 < unit < math.inf else -1 if weight < 0 else 1
                    losses[label] = losses.get(label, 0.0) + factor * value
    return losses


def _losses_of(trace: Trace) -> list[Output]:
    """Returns what the step differentiated, or else the bad validation losses that the program read."""
    if losses := [node.inputs[0][1] for node in trace.nodes if node.op_type == "loss"]:
        return list(dict.fromkeys(losses))
    results = [node for node in trace.nodes if node.results and node.outputs and node.outputs[0].is_bad]
    return [node.outputs[0] for node in results[:1] if (found := provenance_of(trace, [node])) and found.is_loss]


def _terms_of(loss: Output, flow: SampleFlow) -> Iterable[_Term]:
    """Walks back from a loss through arithmetic on scalars, and yields the reductions over samples that it meets."""
    waiting = [(loss, 1.0)]
    for _ in range(_MOST_OPS):
        if not waiting:
            return
        output, weight = waiting.pop()
        node = output.node
        if output not in flow.placements:  # Such as a penalty on the weights.
            continue
        if math.prod(output.shape) > 1:  # TensorFlow differentiates the sum of a vector.
            yield _reduced(_values_of(output), None, flow.axis_of(output), False, weight)
        elif term := _reduction(node, flow, weight):
            yield term
        elif parts := _linear_parts(node, flow):
            waiting += [(given, weight * factor) for given, factor in reversed(parts)]
        else:
            yield _reduced(np.array(_number_in(output)), None, flow.axis_of(output), False, weight)
    raise _UnknownLossError


def _reduction(node: TracedOp, flow: SampleFlow, weight: float) -> _Term | None:
    """Returns the term of an op that reduces samples to a scalar, or None for any other op."""
    inputs = node.operands
    is_mean = node.attributes.get("reduction") != _SUM_REDUCTION
    if _REDUCES.fullmatch(node.op_type) and math.prod(inputs[0].shape) > 1:
        return _reduced(_values_of(inputs[0]), None, flow.axis_of(inputs[0]), node.op_type.lower() == "mean", weight)
    if node.op_type in _FUSED:
        prediction, target, *others = inputs
        if any(other.shape for other in others):  # Weights.
            raise _UnknownLossError
        terms = _FUSED[node.op_type](_values_of(prediction), _values_of(target), _number_in(others[0]) if others else 1)
        axis = flow.axis_of(prediction) if terms.shape == prediction.shape else None
        return _reduced(terms, None, axis, is_mean, weight)
    if node.op_type in CLASS_LOSSES:
        return _class_loss(node, flow, is_mean, weight)
    return None


def _class_loss(node: TracedOp, flow: SampleFlow, is_mean: bool, weight: float) -> _Term:
    """Returns the term of PyTorch's `nll_loss`, in which `cross_entropy` ends."""
    scores, target, *class_weights = node.operands
    if node.picked is None or target.values is None:
        raise _UnknownLossError
    is_counted = target.values != node.attributes.get("ignore_index", -100)
    classes = np.where(is_counted, target.values, 0).astype(np.int64)
    if ((classes < 0) | (classes >= scores.shape[1])).any():
        raise _UnknownLossError
    counts = is_counted * (_values_of(class_weights[0])[classes] if class_weights else 1.0)
    picked = node.picked.astype(np.float64)
    of_scores = flow.axis_of(scores)
    axis = of_scores if of_scores and not of_scores.axis else flow.axis_of(target)
    return _reduced(np.where(is_counted, -picked * counts, 0.0), is_counted, axis, is_mean, weight)


def _reduced(
    terms: Floats, is_counted: NDArray[Any] | None, axis: SampleAxis | None, is_mean: bool, weight: float
) -> _Term:
    """Reduces the terms of each sample by their sum, or by their mean over those that count."""
    if axis is None:
        raise _UnknownLossError
    others = axis.other_axes(terms.ndim)
    labels, groups = np.unique(axis.labels, return_inverse=True)
    losses = np.bincount(groups, np.ravel(terms.sum(others))).astype(np.float64)
    if not is_mean:
        return _Term(labels, losses, weight)
    counts = np.broadcast_to(True if is_counted is None else is_counted, terms.shape).sum(others)
    return _Term(labels, losses / np.bincount(groups, np.ravel(counts)), weight / len(labels))


def _linear_parts(node: TracedOp, flow: SampleFlow) -> list[tuple[Output, float]]:
    """Returns the inputs of which an op on scalars is a weighted sum, with their weights. Empty if it is not one."""
    inputs = node.operands
    op_type = node.op_type
    if _PASSES_ON.fullmatch(op_type) or _REDUCES.fullmatch(op_type):
        return [(inputs[0], 1.0)]
    if op_type in ("neg", "Neg"):
        return [(inputs[0], -1.0)]
    if op_type == "rsub":
        return [(inputs[0], -1.0), (inputs[1], 1.0)]
    if _ADDS.fullmatch(op_type) and (len(inputs) == 2 or op_type == "AddN"):
        return [(given, 1.0) for given in inputs]
    if len(inputs) != 2:
        return []
    left, right = inputs
    if _SUBTRACTS.fullmatch(op_type):
        return [(left, 1.0), (right, -1.0)]
    if _DIVIDES.fullmatch(op_type) and left in flow.placements:  # The divisor may be a count of unmasked terms.
        return [(left, float(np.float64(1) / _number_in(right)))]
    if _MULTIPLIES.fullmatch(op_type) and (left in flow.placements) != (right in flow.placements):
        return [(left, _number_in(right))] if left in flow.placements else [(right, _number_in(left))]
    return []


def _values_of(output: Output) -> Floats:
    if output.values is None or output.values.dtype.kind == "c":
        raise _UnknownLossError
    return output.values.astype(np.float64)


def _number_in(scalar: Output) -> float:
    """Returns the value of a tensor with one element, from its statistics."""
    if not scalar.statistics or scalar.statistics[0] != 1:
        raise _UnknownLossError
    _, nans, highs, _, _, least, *_ = scalar.statistics
    return least if least is not None else math.nan if nans else math.inf if highs else -math.inf
