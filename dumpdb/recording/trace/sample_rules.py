"""Says, for one op, along which axis of an output the samples of an input end up.

There are rules for the ops of PyTorch and TensorFlow that move, cut, join or contract axes. For any other op the shapes
decide.
"""

import re
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import cache
from typing import Any

import numpy as np

from dumpdb.recording.trace.batches import SampleAxis
from dumpdb.recording.trace.ops import Output, TracedOp


class NoAxis(Enum):
    """Why a tensor that is computed from samples has no axis of samples."""

    MIXED = auto()  # Its elements come from several samples, as a mean over the batch or a weight's gradient does.
    LOST = auto()  # It came through an op that could not be followed, such as a loop over a TensorList.


Placement = SampleAxis | NoAxis
# A rule gets an input that has its samples along `axis`, and one of the op's outputs. None means that this input does
# not decide.
Rule = Callable[[Output, SampleAxis, Output], Placement | None]

IGNORES_VALUES = re.compile(r"Shape|ShapeN|Size|Rank|BroadcastGradientArgs|ConcatOffset")
JOINS = re.compile(r"cat|stack|ConcatV2|Pack")


def joined(output: Output, placements: Mapping[Output, Placement]) -> Placement:
    """Returns where the samples lie in a concatenation or a stack of tensors."""
    node = output.node
    parts = [part for part in node.operands[: -1 if node.op_type == "ConcatV2" else None] if 0 not in part.shape]
    if not (parts and output.shape):
        return NoAxis.MIXED
    is_stack = len(parts[0].shape) < len(output.shape)
    if is_stack:
        joint = node.attributes.get("dim", node.attributes.get("axis", 0)) % len(output.shape)
    else:
        joint = _changed_axis(parts[0], output)
    found = [placements.get(part) for part in parts]
    axes = [axis for axis in found if isinstance(axis, SampleAxis)]
    for axis in axes:
        if axis.axis is not None and (is_stack or axis.axis != joint):
            return axis.moved(axis.axis + (is_stack and joint <= axis.axis))
    if len(axes) < len(found):
        return NoAxis.LOST if NoAxis.LOST in found else NoAxis.MIXED
    lengths = [1 if is_stack or joint is None else part.shape[joint] for part in parts]
    labels = [np.broadcast_to(axis.labels, length) for axis, length in zip(axes, lengths, strict=True)]
    return SampleAxis.along(joint, np.concatenate(labels)) or NoAxis.MIXED


@cache
def rule_for(op_type: str) -> Rule:
    """Returns the rule for a type of op, other than one of JOINS."""
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, op_type.rstrip("_"))), _by_shapes)


def _axis_of(samples: SampleAxis) -> int:
    assert samples.axis is not None
    return samples.axis


def _changed_axis(before: Output, after: Output) -> int | None:
    pairs = zip(before.shape, after.shape, strict=False)
    return next((axis for axis, (old, new) in enumerate(pairs) if old != new), None)


def _numbers(node: TracedOp, position: int) -> list[int] | None:
    """Returns the integers in an input, such as TensorFlow's axes, or None if its values were not kept."""
    values = node.inputs[position][1].values
    return None if values is None else [int(number) for number in values.flat]


def _kept_at(samples: SampleAxis, axis: int, output: Output) -> Placement:
    """Returns the samples on an axis of the output, if that has their length."""
    return samples.moved(axis) if output.shape[axis : axis + 1] == samples.labels.shape else NoAxis.LOST


def _by_length(given: Output, samples: SampleAxis, output: Output) -> Placement:
    """Finds the axis by its length alone, if no other axis of the input has that length."""
    length = len(samples.labels)
    if given.shape.count(length) == output.shape.count(length) == 1:
        return samples.moved(output.shape.index(length))
    return NoAxis.LOST


def _same_axis(given: Output, samples: SampleAxis, output: Output) -> Placement:
    return _kept_at(samples, _axis_of(samples), output)


def _by_shapes(given: Output, samples: SampleAxis, output: Output) -> Placement:
    """Takes the op to broadcast its input if the shapes allow that, and otherwise to keep its leading axes."""
    added = len(output.shape) - len(given.shape)
    if not output.shape or (output.slot and added):  # Such as a batch norm's mean for each channel.
        return NoAxis.MIXED
    if added > 0 and all(old in (1, new) for old, new in zip(given.shape, output.shape[added:], strict=True)):
        return samples.moved(_axis_of(samples) + added)
    return _same_axis(given, samples, output)


def _mixing(given: Output, samples: SampleAxis, output: Output) -> Placement:
    return NoAxis.MIXED


def _first_output(given: Output, samples: SampleAxis, output: Output) -> Placement:
    return NoAxis.MIXED if output.slot else _same_axis(given, samples, output)


def _first_input(given: Output, samples: SampleAxis, output: Output) -> Placement:
    return _same_axis(given, samples, output) if given is output.node.inputs[0][1] else NoAxis.LOST


def _reshape(given: Output, samples: SampleAxis, output: Output) -> Placement:
    return samples.reshaped(given.shape, output.shape) or NoAxis.LOST


def _permute(given: Output, samples: SampleAxis, output: Output) -> Placement:
    node, rank = output.node, len(given.shape)
    order = _numbers(node, 1) if node.op_type == "Transpose" else node.attributes.get("dims")
    if order is None and node.op_type == "Transpose":
        return _by_length(given, samples, output)
    if order is None:
        order = list(range(rank))
        first, second = node.attributes.get("dim0", 0), node.attributes.get("dim1", -1)
        order[first], order[second] = order[second], order[first]
    return samples.moved([axis % rank for axis in order].index(_axis_of(samples)))


def _reduce(given: Output, samples: SampleAxis, output: Output) -> Placement:
    node, axis = output.node, _axis_of(samples)
    reduced = _numbers(node, 1) if node.op_type[0].isupper() else node.attributes.get("dim")
    if reduced is None:
        return _by_length(given, samples, output) if output.shape else NoAxis.MIXED
    reduced = [dim % len(given.shape) for dim in np.atleast_1d(reduced).tolist()]
    if axis in reduced:
        return NoAxis.MIXED
    is_kept = len(output.shape) == len(given.shape)
    return _kept_at(samples, axis if is_kept else axis - sum(dim < axis for dim in reduced), output)


def _select(given: Output, samples: SampleAxis, output: Output) -> Placement:
    """For ops that take one index of an axis, or give an output for each."""
    attributes, axis = output.node.attributes, _axis_of(samples)
    dim = attributes.get("dim", attributes.get("axis", 0)) % len(given.shape)
    if dim == axis:
        return SampleAxis(None, samples.labels[[attributes.get("index", output.slot)]])
    return samples.moved(axis - (dim < axis))


def _split(given: Output, samples: SampleAxis, output: Output) -> Placement:
    axis = _axis_of(samples)
    if output.shape[axis] == given.shape[axis]:
        return samples
    start = sum(earlier.shape[axis] for earlier in output.node.outputs[: output.slot])
    return SampleAxis.along(axis, samples.labels[start : start + output.shape[axis]]) or NoAxis.MIXED


def _slice(given: Output, samples: SampleAxis, output: Output) -> Placement:
    node, axis = output.node, _axis_of(samples)
    if output.shape[axis] == given.shape[axis]:
        return samples
    span = slice(*map(node.attributes.get, ("start", "end", "step")))
    if node.op_type == "Slice":
        if (starts := _numbers(node, 1)) is None:
            return NoAxis.MIXED
        span = slice(starts[axis], starts[axis] + output.shape[axis])
    return SampleAxis.along(axis, samples.labels[span]) or NoAxis.MIXED


def _strided_slice(given: Output, samples: SampleAxis, output: Output) -> Placement:
    node = output.node
    begins, ends, steps = (_numbers(node, position) for position in (1, 2, 3))
    if begins is None or ends is None or steps is None:
        return _by_length(given, samples, output)
    index: list[Any] = []
    for bit, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        masks = {name for name, mask in node.attributes.items() if name.endswith("_mask") and mask >> bit & 1}
        span = slice(None if "begin_mask" in masks else begin, None if "end_mask" in masks else end, step)
        special = {"ellipsis_mask": ..., "new_axis_mask": None, "shrink_axis_mask": begin}
        index.append(next((item for name, item in special.items() if name in masks), span))
    labels = np.broadcast_to(samples.spread(len(given.shape)), given.shape)
    return SampleAxis.of_labels(np.asarray(labels[tuple(index)])) or NoAxis.MIXED


def _tile(given: Output, samples: SampleAxis, output: Output) -> Placement:
    axis = _axis_of(samples) + len(output.shape) - len(given.shape)
    return SampleAxis.along(axis, np.resize(samples.labels, output.shape[axis])) or NoAxis.MIXED


def _reorder(given: Output, samples: SampleAxis, output: Output) -> Placement:
    """For ops that shuffle or pick elements along some axes."""
    node = output.node
    dims = node.attributes.get("dim", node.attributes.get("dims", -1))
    if node.op_type in ("ReverseV2", "Roll"):
        dims = _numbers(node, -1) or [_axis_of(samples)]
    if _axis_of(samples) in np.atleast_1d(dims) % len(given.shape):
        return NoAxis.MIXED
    return _same_axis(given, samples, output)


def _index(given: Output, samples: SampleAxis, output: Output) -> Placement | None:
    """For ops that look up elements of their first input by tensors of indexes."""
    node, axis = output.node, _axis_of(samples)
    source, *indexes = node.operands
    first_axis = node.attributes.get("dim", node.attributes.get("first_axis", 0))
    if node.op_type == "GatherV2":
        if node.attributes.get("batch_dims"):
            return _same_axis(given, samples, output)
        first_axis, indexes = (_numbers(node, 2) or [0])[0], indexes[:1]
    if first_axis is None:  # The indexed axes are not next to each other.
        return NoAxis.MIXED
    first_axis %= max(len(source.shape), 1)
    if given is not source:  # The indexes decide only where they look something up in a table, such as an embedding.
        return None if source.node.feeds else _kept_at(samples, first_axis + axis, output)
    count = sum(len(index.shape) if index.dtype == "bool" else 1 for index in indexes)
    if axis < first_axis:
        return _kept_at(samples, axis, output)
    if axis >= first_axis + count:
        return _kept_at(samples, axis + len(output.shape) - len(source.shape), output)
    if any(index.values is None for index in indexes):
        return NoAxis.MIXED
    lengths = [length if 0 <= dim - first_axis < count else 1 for dim, length in enumerate(source.shape)]
    labels = np.broadcast_to(samples.spread(len(lengths)), lengths)
    try:
        picked = labels[(*[slice(None)] * first_axis, *(index.values for index in indexes))]
    except IndexError:  # TensorFlow allows an index that is out of range on a GPU.
        return NoAxis.MIXED
    return SampleAxis.of_labels(np.asarray(picked)) or NoAxis.MIXED


def _product(given: Output, samples: SampleAxis, output: Output) -> Placement:
    """For matrix products, which may have leading axes of their own and a term that is added."""
    node = output.node
    left, right = [operand for operand in node.operands if operand.shape][-2:]
    from_end = len(given.shape) - _axis_of(samples)
    if (given is not left and given is not right) or from_end > 2:
        return _kept_at(samples, len(output.shape) - from_end, output)
    is_left = given is left
    flags = ("transpose_a", "adj_x") if is_left else ("transpose_b", "adj_y")
    is_row = (from_end == 2) != any(map(node.attributes.get, flags))
    if is_row != is_left or len(given.shape) < 2:
        return NoAxis.MIXED
    return _kept_at(samples, len(output.shape) - (2 if is_left and len(right.shape) > 1 else 1), output)


def _einsum(given: Output, samples: SampleAxis, output: Output) -> Placement:
    def letters(term: str, tensor: Output) -> str:
        """Writes `...` out, as digits that count from its last axis."""
        return term.replace("...", "9876543210"[10 - (len(tensor.shape) - len(term) + 3) :])

    inputs, _, result = output.node.attributes["equation"].partition("->")
    letter = letters(inputs.split(",")[output.node.operands.index(given)], given)[_axis_of(samples)]
    axis = letters(result, output).find(letter)
    return NoAxis.MIXED if axis < 0 else _kept_at(samples, axis, output)


_RULES: dict[str, Rule] = {
    r"(_unsafe_)?view|_reshape_alias|(un)?squeeze|Reshape|Squeeze|ExpandDims": _reshape,
    r"t|transpose|permute|Transpose": _permute,
    r"(nan)?(sum|mean)|prod|a?(min|max)|arg(min|max)|all|any|logsumexp|(linalg_vector_)?norm|(std|var)(_mean)?|median"
    r"|count_nonzero|Sum|Mean|Prod|Min|Max|ArgMin|ArgMax|All|Any|EuclideanNorm": _reduce,
    r"select|unbind|Unpack": _select,
    r"(unsafe_)?split(_with_sizes)?|SplitV?": _split,
    r"slice|Slice": _slice,
    r"StridedSlice": _strided_slice,
    r"repeat|Tile": _tile,
    r"gather|sort|topk|flip|roll|ReverseV2|Roll": _reorder,
    r"(_unsafe_)?index|index_select|GatherV2": _index,
    r"embedding|ResourceGather|OneHot": _same_axis,
    r"_?index_(put|put_impl|add|copy|reduce)|scatter(_add|_reduce)?|masked_scatter|TensorScatter\w+": _first_input,
    r"(add)?m[mv]|(badd)?bmm|_addmm_activation|(Batch)?MatMul(V[23])?": _product,
    r"Einsum": _einsum,
    r"convolution_backward|_trilinear": _first_output,
    r"\w+BackpropFilter(V2)?|BiasAddGrad|embedding_dense_backward|\w*Segment\w+|ScatterNd|GatherNd|RandomShuffle"
    r"|_?unique\w*|masked_select|nonzero|Where|as_strided|diagonal|_pack_padded_sequence": _mixing,
}
