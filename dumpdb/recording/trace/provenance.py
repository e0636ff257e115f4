"""Follows the NaNs and infinities at the end of a trace back to the op or input that they come from.

That is enough to tell whether a trigger is an incident at all, and whether two incidents have one cause. The verdict
that a user reads is made by `why`.
"""

import linecache
import re
from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import NamedTuple

from dumpdb.formats.ownership import USER, ownerships_of
from dumpdb.recording.trace.ops import READ_OPS, Frame, Output, Trace, TracedOp, makes_bad, reduces_a_mask

_LOSS = re.compile(r"loss|cross_?entropy|criterion|kl_div", re.IGNORECASE)
_LOSS_FUNCTION = re.compile(r"^(\w+_)?(loss(_fn|_func|_function|_of)?|criterion)$", re.IGNORECASE)
_ASSIGNS_A_LOSS = re.compile(r"\s*[\w.]*loss[\w.]*(\s*[-+]?=[^=]|\.append\()", re.IGNORECASE)
_CONSTANT_OPS = ("constant", "Const", "full", "full_like", "new_full", "scalar_tensor", "lift_fresh_copy")


class OriginKind(Enum):
    """The kind of place that a bad value comes from."""

    CONSTANT = "constant"  # The program spelled the bad value out, as in a mask.
    PARAMETERS = "parameters"  # An op made it from variables alone.
    DATA = "data"  # It came in with a batch.
    PEER = "peer"  # Another rank sent it.
    OP = "op"  # Any other op made it.


class Provenance(NamedTuple):
    """Where a bad value comes from."""

    source: OriginKind
    origin: str  # For the user: the op and its line, or the input.
    is_loss: bool  # Whether the value passed through a loss function.
    variable: str | None = None  # The name of the variable that held the value before the step, if one did.


def provenance_of(trace: Trace, ends: Iterable[TracedOp]) -> Provenance | None:
    """Finds the origin of the bad inputs and outputs of the ops in `ends`. Returns None if there is no bad value."""
    writes = _writes_before_reads(trace)
    outputs = (output for node in ends for output in (*node.outputs, *node.operands))
    path = _bad_ancestors(outputs, writes)
    origins = [node for node in trace.nodes if node in path and makes_bad(node) and node not in writes]
    if not origins:
        return None
    faults = [node for node in origins if not _is_deliberate(node)]
    if any(node.feeds or node.context.phase != "forward" for node in faults):
        # Prefer an op on data, or outside the forward pass, to the read of a variable with an infinity and no NaN.
        faults = [node for node in faults if node.op_type not in READ_OPS or node.outputs[0].has_nan] or faults
    origin = (faults or origins)[0]
    source = _source_of(origin, path)
    if source is OriginKind.OP and _is_deliberate(origin):  # The mask is sound, and the op that uses it is at fault.
        origin = next((node for node in trace.nodes if node in path and reduces_a_mask(node)), origin)
    is_loss = any(map(_computes_a_loss, path))
    return Provenance(source, _describe_origin(origin), is_loss, _variable_read_by(origin))


def provenance_of_error(node: TracedOp) -> Provenance:
    """Returns the provenance of an error that an op raised on finite values."""
    return Provenance(OriginKind.OP, _describe_origin(node), is_loss=False)


def _writes_before_reads(trace: Trace) -> dict[TracedOp, list[Output]]:
    """Maps each read of a variable to the bad values last written to it. The trace has no edge from write to read."""
    written: dict[Output, list[Output]] = {}  # By the variable, which is the first input of a read and of a write.
    found = {}
    for node in trace.nodes:
        if node.writes:
            tensors = (*node.outputs, *node.operands)
            if bad := [tensor for tensor in tensors if tensor.is_bad]:
                written[node.inputs[0][1]] = bad
                continue
        if node.op_type in READ_OPS and node.inputs and node.inputs[0][1] in written:
            found[node] = written[node.inputs[0][1]]
    return found


def _bad_ancestors(outputs: Iterable[Output], writes: Mapping[TracedOp, list[Output]]) -> set[TracedOp]:
    """Walks back from `outputs` through bad tensors only, and returns the ops that produced those tensors."""
    found: set[TracedOp] = set()
    waiting = list(outputs)
    while waiting:
        output = waiting.pop()
        if output.is_bad and output.node not in found:
            found.add(output.node)
            waiting += [*output.node.operands, *writes.get(output.node, ())]
    return found


def _is_deliberate(node: TracedOp) -> bool:
    """Whether an op's bad value is a constant or a mask, and so was put there on purpose.

    A variable that is read with an infinity holds a mask or a bound. A spoiled variable has an incident of its own.
    """
    is_infinite_variable = node.op_type in READ_OPS and not node.outputs[0].has_nan
    is_given_mask = node.op_type == "input" and node.outputs[0].has_only_negative_infinity
    return node.op_type in _CONSTANT_OPS or is_infinite_variable or is_given_mask


def _source_of(origin: TracedOp, path: set[TracedOp]) -> OriginKind:
    """Classifies an origin. `path` holds the ops that its bad value went through."""
    if _is_deliberate(origin):
        # An infinite mask that reaches a loss is a fault, such as a target on a masked logit.
        reaches_loss = any(node.feeds and _is_loss_op(node) for node in path)
        return OriginKind.OP if reaches_loss else OriginKind.CONSTANT
    if origin.op_type == "input":
        return OriginKind.DATA if origin.feeds else OriginKind.OP
    if origin.op_type == "all_reduce":
        return OriginKind.PEER
    uses_data = origin.op_type in READ_OPS or any(node.feeds for node in path)
    return OriginKind.OP if uses_data else OriginKind.PARAMETERS


def is_named_like_a_loss(name: str) -> bool:
    """Whether a name or a line of code has a word such as `loss` or `criterion` in it."""
    return bool(_LOSS.search(name))


def _is_loss_op(node: TracedOp) -> bool:
    """Whether the op, or a library function that the user's line called for it, is a loss function."""
    frames = _from_users_line(node)[1:]
    return any(map(is_named_like_a_loss, [node.op_type, *(function for _, _, function in frames)]))


def _computes_a_loss(node: TracedOp) -> bool:
    """Whether an op is part of a loss, judging by its name, the user's function, or the user's line."""
    if frames := _from_users_line(node):
        path, line, function = frames[0]
        if _LOSS_FUNCTION.search(function) or _ASSIGNS_A_LOSS.match(linecache.getline(path, line)):
            return True
    return _is_loss_op(node)


def _from_users_line(node: TracedOp) -> Sequence[Frame]:
    """Returns an op's stack, starting at the innermost frame of the user's code. Without such a frame, all of it."""
    stack = node.context.stack
    ownerships = ownerships_of({path for path, _, _ in stack})
    users_frames = [index for index, (path, _, _) in enumerate(stack) if ownerships[path] == USER]
    return stack[max(users_frames, default=0) :]


def _variable_read_by(node: TracedOp) -> str | None:
    return node.inputs[0][1].node.name if node.op_type in READ_OPS and node.inputs else None


def _describe_origin(node: TracedOp) -> str:
    if variable := _variable_read_by(node):
        return f"the variable `{variable}`"
    if "assigned_to" in node.attributes:
        op = "a value that is loaded or assigned"
    elif node.op_type == "input":
        name = node.attributes.get("input_name")
        return f"input `{name}`" if name else "the data"
    else:
        op = node.attributes.get("public_function") or (node.forward or node).op_type
        op = f"the gradient of {op}" if node.forward else op
    if frames := _from_users_line(node):
        path, line, _ = frames[0]
        return f"{op} at {PurePath(path).name}:{line}"
    return op
