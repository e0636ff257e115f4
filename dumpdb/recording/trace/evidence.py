"""Notes facts about the origins of a failing trace that their statistics do not show, as attributes of their ops.

An *origin* is an op that makes a NaN or an infinity, or that raised the program's error. The SQL of `why` picks the
fault and its cure from these attributes. docs/recording-format.md lists them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress

import numpy as np

from dumpdb.recording.trace.operand_sources import note_first_uses, note_operand_sources
from dumpdb.recording.trace.ops import (
    CLASS_LOSSES,
    READ_OPS,
    UNEXPECTED_OP_ERRORS,
    Trace,
    TracedOp,
    origins,
    reduces_a_mask,
)

# For each op that picks scores by labels or actions, the position of those among its inputs.
_LABELS = dict.fromkeys([*CLASS_LOSSES, "gather", "SparseSoftmaxCrossEntropyWithLogits", "GatherV2"], 1)
_ASSIGNMENTS = ("copy_", "AssignVariableOp")
_LEAVES = ("constant", "Const", "input", "variable", *READ_OPS)
# These ops can drop the bad elements of an input.
_SELECTIONS = (
    *("diagonal", "index", "masked_fill", "masked_fill_", "masked_select", "nan_to_num", "trace", "tril", "triu"),
    *("where", "GatherV2", "Select", "SelectV2"),
)
_MOST_OPS_AFTER_LOSS = 8  # Between a summed loss and its division by the count of labels.


def note_assignments(trace: Trace) -> None:
    """Marks each bad tensor from outside that is only copied into a variable, as a checkpoint is, and so is no data."""
    consumers: defaultdict[TracedOp, list[TracedOp]] = defaultdict(list)
    for node in trace.nodes:
        for _, given in node.inputs:
            if given.is_bad:
                consumers[given.node].append(node)
    for node, (consumer, *others) in list(consumers.items()):
        if node.op_type not in ("input", "constant") or others or consumer.op_type not in _ASSIGNMENTS:
            continue
        write = next((op for op in (consumer, *consumers[consumer]) if op.writes), None)
        if write and not consumer.context.layer:
            node.attributes = {"assigned_to": write.inputs[0][1].node.name}
            node.context, node.role, node.feeds = consumer.context, None, 0


def note_evidence(trace: Trace) -> None:
    """Gives each origin the attributes that name its public function, its known fault and its operand's sources."""
    origin_ops = origins(trace)
    _note_public_functions(origin_ops, trace)
    for node in origin_ops:
        with suppress(*UNEXPECTED_OP_ERRORS):
            if reduces_a_mask(node):
                _note_masked_label(node)
            elif any(output.has_nan for output in node.outputs):
                _note_unused_labels(node)
                _note_boolean_mask(node)
                _note_negative_variance(node)
    _note_hidden_values(origin_ops, trace)
    with suppress(*UNEXPECTED_OP_ERRORS):
        _note_bad_settings(trace)
    note_first_uses(trace)
    with suppress(*UNEXPECTED_OP_ERRORS):
        note_operand_sources([node for node in origin_ops if node.op_type not in _LEAVES], trace)


def _note_public_functions(origin_ops: list[TracedOp], trace: Trace) -> None:
    """Sets `public_function` on each origin that is an internal op of a framework function, such as a loss."""
    op_types: defaultdict[Hashable, set[str]] = defaultdict(set)  # By the call.
    for node in trace.nodes:
        if node.context.function and node.op_type not in _LEAVES and not node.forward:
            op_types[_call_of(node)].add(node.op_type)
    for node in origin_ops:
        forward_op = node.forward or node
        is_internal = node.op_type in _LEAVES or len(op_types[_call_of(forward_op)]) > 1
        function = forward_op.context.function
        if function and (is_internal or ("raised" in node.attributes and function != node.op_type)):
            node.attributes["public_function"] = function


def _call_of(node: TracedOp) -> Hashable:
    return node.context.function, *node.context.stack[-1:]


def _note_hidden_values(origin_ops: list[TracedOp], trace: Trace) -> None:
    """Sets `hidden_by` on each origin whose bad value a later op keeps from the loss, but not from its gradient."""
    if any(given.is_bad for node in trace.nodes if node.op_type == "loss" for _, given in node.inputs):
        return
    hidden_by: dict[TracedOp, str] = {}
    for node in reversed(trace.nodes):
        if node.context.phase != "forward":
            continue
        is_selection = node.op_type in _SELECTIONS and not any(output.is_bad for output in node.outputs)
        if selection := node.op_type if is_selection else hidden_by.get(node):
            hidden_by |= {given.node: selection for _, given in node.inputs if given.is_bad}
    for node in origin_ops:
        if (node.forward or node) in hidden_by and (node.op_type == "input" or node.op_type not in _LEAVES):
            node.attributes["hidden_by"] = hidden_by[node.forward or node]


def _note_bad_settings(trace: Trace) -> None:
    """Sets `is_setting` on each infinite constant that random numbers are drawn with, which is therefore no mask."""
    for node in trace.nodes:
        if node.op_type.rstrip("_") in ("normal", "uniform"):
            for _, given in node.inputs:
                if given.is_bad and given.node.op_type == "constant":
                    given.node.attributes["is_setting"] = True


def _note_masked_label(node: TracedOp) -> None:
    """Sets `reduces_mask`, and `masked_label` if the op picks by labels and their values show which one is masked."""
    node.attributes["reduces_mask"] = "label" if node.op_type in _LABELS else "sum"
    labels = dict(node.inputs).get(_LABELS.get(node.op_type, -1))
    if labels is None or labels.values is None:
        return
    scores = node.inputs[0][1].values
    if node.outputs[0].shape == labels.shape:
        index = node.outputs[0].first_bad_index
    elif node.op_type in CLASS_LOSSES and scores is not None and labels.shape:
        is_used = labels.values != node.attributes.get("ignore_index")
        picked = np.take_along_axis(scores, np.where(is_used, labels.values, 0)[:, None], axis=1)[:, 0]
        if not len(masked := np.argwhere(np.isinf(picked) & is_used)):  # The sum has overflowed.
            del node.attributes["reduces_mask"]
            return
        index = tuple(masked[0].tolist())
    else:
        return
    node.culprit = labels, index
    node.attributes["masked_label"] = int(labels.values[index])


def _note_unused_labels(node: TracedOp) -> None:
    """Sets `ignored_label` or `zero_class_weights` on the 0/0 of a class loss in which no label counts.

    The division is the loss op's own, or a later one by the count of labels, as transformers makes.
    """
    loss = next((op for op in _first_inputs_from(node) if op.op_type in CLASS_LOSSES), None)
    if loss is None or not (loss is node or node.op_type in ("div", "div_")):
        return
    _, labels, *class_weights = loss.operands
    ignored = loss.attributes.get("ignore_index")
    if labels.low is None:  # The batch is empty.
        return
    if labels.low == labels.high == ignored:
        node.attributes["ignored_label"] = ignored
    elif loss is node and class_weights and node.outputs[1].high == 0:  # Its second output is the total weight.
        node.attributes["zero_class_weights"] = True
    else:
        return
    node.attributes["public_function"] = loss.context.function or loss.op_type


def _first_inputs_from(node: TracedOp) -> Iterator[TracedOp]:
    """Yields an op, the op that made its first input, and so on."""
    for _ in range(_MOST_OPS_AFTER_LOSS):
        yield node
        if not node.inputs:
            return
        node = node.inputs[0][1].node


def _note_negative_variance(node: TracedOp) -> None:
    """Sets `negative_variance` on a batch norm whose stored variance, its last tensor input, is below 0."""
    tensors = [given for _, given in node.inputs if given.shape]
    if "batchnorm" not in node.op_type.lower().replace("_", "") or node.forward or not tensors:
        return
    uses_stored = not (node.attributes.get("training") or node.attributes.get("is_training"))
    if uses_stored and tensors[-1].node.op_type in _LEAVES and (tensors[-1].low or 0) < 0:
        node.culprit = tensors[-1], ()
        node.attributes["negative_variance"] = True


def _note_boolean_mask(node: TracedOp) -> None:
    """Sets `boolean_mask` on an attention op whose -Inf the framework made from booleans, and not the program."""
    names = f"{node.context.function} {node.op_type}"
    if "attention" not in names and "transformer" not in names:
        return
    waiting = node.operands
    seen = set(waiting)
    while waiting:
        output = waiting.pop()
        if output.dtype == "bool":
            node.attributes["boolean_mask"] = True
            return
        if output.is_bad and output.node.context.stack == node.context.stack:
            earlier = set(output.node.operands) - seen
            waiting += earlier
            seen |= earlier
