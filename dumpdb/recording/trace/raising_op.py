"""Finds, in the trace of a step that died, the op that raised the error and the value that it refused."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.errors import FatalError
from dumpdb.recording.trace.ops import CLASS_LOSSES, UNEXPECTED_OP_ERRORS, Output, Trace, TracedOp

# For each op that takes indexes: what they are to the user, and the axis of its first input that they index. With
# None, the op's attribute `dim` or its message tells.
_INDEXED_AXES: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("embedding", "_embedding_bag", "_embedding_bag_forward_only", "ResourceGather"), ("id", 0)),
    **dict.fromkeys((*CLASS_LOSSES, "SparseSoftmaxCrossEntropyWithLogits"), ("label", 1)),
    **dict.fromkeys(("gather", "index", "index_add", "index_put", "index_select", "scatter"), ("index", None)),
    **dict.fromkeys(("scatter_add", "scatter_reduce", "GatherV2", "UnsortedSegmentSum"), ("index", None)),
}
_WRAPS_NEGATIVE_INDEXES = ("index", "index_put")
_SIZE_IN_MESSAGE = re.compile(r"with size (\d+)|\[0, (\d+)\)")
# For each op that takes probabilities: what its first inputs are to the user, and their upper bound.
_PROBABILITIES = {
    "binary_cross_entropy": (("probability", "target"), 1),
    "bernoulli": (("probability",), 1),
    "multinomial": (("probability",), np.inf),
}
_FACTORIZATION = re.compile(r"_?linalg_\w+_ex")  # These ops return an error code, which a later op or line checks.
_EXTREMES = ("min", "max")  # A function such as `one_hot` checks its input's range by them.
_MOST_VISITED = 50
_MOST_OPS_IN_HANDLER = 20  # A library may look at the tensors to word an op's error better.


def blame_error(trace: Trace, error: FatalError) -> TracedOp | None:
    """Returns the op that raised an error, or else the test that made the program raise it. None if it finds neither.

    If that op was given a NaN or an infinity, the trace gets a `raise` op for that value, whose origin is the cause.
    Otherwise the op gets the attribute `raised`, and `offending` if the value that it refused is known.
    """
    last = next((node for node in reversed(trace.nodes) if node.op_type not in ("constant", "raise")), None)
    if error.is_reraised and trace.failed_op in trace.nodes[-_MOST_OPS_IN_HANDLER:]:
        last = trace.failed_op
    if last is None or not (last is trace.failed_op or error.was_raised_at(last.context.stack)):
        return None
    tested = last.operands if last is trace.failed_op else last.outputs
    test = next(_tests_behind(last, tested), None)
    node = test[0] if test else last
    if bad := [given for _, given in node.inputs if given.is_bad and not given.has_only_negative_infinity]:
        trace.blame_guard(bad)
        return node
    if node is not trace.failed_op and not test and node.op_type not in _EXTREMES:
        return None
    # An error in a graph begins with a stack, so the op's own message says more.
    kind, _, message = error.description.partition(": ")
    message = last.attributes.get("message", message)
    node.attributes["raised"] = f"{kind}: {message}" if message else kind
    with suppress(*UNEXPECTED_OP_ERRORS):
        if test:
            _note_tested_value(*test)
        else:
            _note_refused_value(node, message)
    return node


def _note_refused_value(node: TracedOp, message: str) -> None:
    """Notes the element of an op's input that made it raise, if it is one of the ops whose limits are known."""
    op_type = node.op_type.rstrip("_")
    if op_type in _INDEXED_AXES:
        _note_index(node, message)
    elif op_type in _PROBABILITIES:
        _note_probability(node)
    elif op_type in _EXTREMES:
        given = node.inputs[0][1]
        extreme = given.low if op_type == "min" else given.high
        _note_first(node, given, lambda values: values == extreme, "value")


def _tests_behind(last: TracedOp, results: list[Output]) -> Iterator[tuple[TracedOp, bool]]:
    """Yields the comparisons and factorizations whose results lead to `results`, and that the program objects to.

    Each comes with the result that counts as failing: False under `all`, and True under `any`.
    """
    is_check = last.op_type in ("Assert", "_assert_async", "_linalg_check_errors") or bool(last.outputs)
    pending: list[tuple[Output, bool | None]] = [(flag, None) for flag in results[:1] if is_check and _is_flag(flag)]
    for _ in range(_MOST_VISITED):
        if not pending:
            return
        output, failing = pending.pop(0)
        node = output.node
        name = node.op_type.lower().strip("_")
        flags = [given for _, given in node.inputs if _is_flag(given)]
        if _FACTORIZATION.fullmatch(node.op_type):
            yield node, True
        elif flags:
            if name in ("all", "is_all_true", "any", "is_any_true"):
                failing = "any" in name
            elif failing is not None and name.endswith("not"):
                failing = not failing
            pending += [(given, failing) for given in flags]
        elif output.dtype == "bool" and node.inputs:
            if failing is None:  # No traced op reduces it. Most checks want all of their results to be true.
                yield node, bool(output.low)
            elif failing == bool(output.high if failing else output.low):
                yield node, failing


def _is_flag(output: Output) -> bool:
    """Whether an output holds the results of a test: booleans, or the error codes of a factorization."""
    return output.dtype == "bool" or bool(output.slot and _FACTORIZATION.fullmatch(output.node.op_type))


def _note_tested_value(node: TracedOp, failing: bool) -> None:
    """Notes the first element that fails a comparison, or the first matrix that a factorization refuses."""
    given = max(node.operands, key=lambda given: (bool(given.node.feeds), len(given.shape)))
    results = node.outputs[-1].values
    if _FACTORIZATION.fullmatch(node.op_type):
        node.attributes["offending"] = {"role": "matrix"}
        is_batch = results is not None and results.ndim > 0 and results.any()
        node.culprit = given, (*np.argwhere(results)[0].tolist(), 0, 0) if results is not None and is_batch else ()
    else:
        node.attributes["offending"] = {"role": "value"}
        node.culprit = given, ()
        if results is not None and results.shape == given.shape and given.values is not None:
            _note_first(node, given, lambda _: results == failing, "value")


def _note_index(node: TracedOp, message: str) -> None:
    """Notes the first index that is out of range."""
    op_type = node.op_type.rstrip("_")
    role, axis = _INDEXED_AXES[op_type]
    table = node.inputs[0][1]
    if match := _SIZE_IN_MESSAGE.search(message):
        size = int(match[1] or match[2])
    elif (axis := node.attributes.get("dim", axis)) is not None and table.shape:
        size = table.shape[min(axis, len(table.shape) - 1)]
    else:
        return
    lowest = -size if op_type in _WRAPS_NEGATIVE_INDEXES else 0
    if op_type == "GatherV2" and len(table.shape) == 2 and not table.node.feeds:  # Keras's Embedding.
        role = "id"
    ignored = node.attributes.get("ignore_index")

    def is_outside(values: NDArray[Any]) -> Any:
        return ((values < lowest) | (values >= size)) & (values != ignored)

    for _, given in node.inputs[1:]:
        is_index = "int" in (given.dtype or "") and given.node.op_type != "Const"
        if is_index and _note_first(node, given, is_outside, role, size=size):
            return


def _note_probability(node: TracedOp) -> None:
    """Notes the first probability that is out of range."""
    roles, highest = _PROBABILITIES[node.op_type.rstrip("_")]
    for role, (_, given) in zip(roles, node.inputs, strict=False):
        if _note_first(node, given, lambda values: (values < 0) | (values > highest), role):
            return


def _note_first(
    node: TracedOp, given: Output, is_offending: Callable[[NDArray[Any]], Any], role: str, **facts: int
) -> bool:
    """Sets an op's `culprit` and `offending` to the first offending element of an input. Returns whether it has one.

    If the input's values were not kept, only its least and greatest are tested, and the element's index stays empty.
    """
    extremes = np.array([] if given.low is None else [given.low, given.high])
    values = extremes if given.values is None else given.values
    flags = np.asarray(is_offending(values))
    if not flags.any():
        return False
    index = tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))
    node.culprit = given, () if given.values is None else index
    value = float(values[index])
    node.attributes["offending"] = {"role": role, "value": value if math.isfinite(value) else None, **facts}
    return True
