"""Finds what the offending operand of an op is computed from: the inputs, variables and other lines of the program.

The op at fault is often sound, or a library's. What the user has to change is then the value that it is given.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

from dumpdb.formats.ownership import FRAMEWORK, USER, ownerships_of
from dumpdb.recording.trace.ops import READ_OPS, Frame, Output, Trace, TracedOp

# The position of the divisor among the inputs of each division.
_DIVISORS = {"addcdiv": 2, "addcdiv_": 2} | dict.fromkeys(("div", "div_", "RealDiv", "Div", "remainder", "fmod"), 1)
_LOGARITHMS = {"xlogy": 1, "Xlogy": 1}  # The position of the input whose logarithm the op takes.
_CONSTANTS = ("constant", "Const")
# These ops only rearrange or convert their first input, so they are not worth naming as a source.
_MOVES = (
    *("_to_copy", "_unsafe_view", "alias", "clone", "expand", "permute", "select", "slice", "split", "squeeze", "t"),
    *("transpose", "unbind", "unsqueeze", "view"),
    *("Cast", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient", "StridedSlice", "Transpose"),
)
_MOST_SOURCES = 3
_MOST_ORIGINS = 20  # Later origins are nearly always effects of these.
_MOST_VISITED = 200
_GROWTH_POINTS = 4
_LEAST_GROWTH = 3  # From each of those points to the next.


def note_operand_sources(origins: Sequence[TracedOp], trace: Trace) -> None:
    """Sets the attributes of each origin that say where its operand comes from, such as `sources`."""
    # What an earlier step computed, such as a hidden state, is large because the weights are.
    data = [feed for feed, _ in trace.feeds if feed.node.feeds and not feed.node.attributes.get("is_computed")]
    inputs = [feed for feed in data if _is_float(feed) and feed.low is not None]
    largest = _largest_variables(trace) if origins else {}
    for node in origins[:_MOST_ORIGINS]:
        blamed = node.forward or node
        if own_inputs := [feed for feed in inputs if feed.node.feeds & node.feeds]:
            node.attributes["largest_input"] = _describe(max(own_inputs, key=_magnitude), node)
        if blamed.context.phase != "forward" or not (operand := _offending_operand(blamed)):
            continue
        node.attributes["operand"] = "divisor" if blamed.op_type in _DIVISORS and not blamed.culprit else "input"
        # Inside a library, what the user's line passed in says most, unless that is the whole model.
        is_in_library = _users_line(blamed) not in (None, _innermost_line(blamed))
        sources = _sources_of(operand, blamed, _users_line) if is_in_library else []
        if sources := sources or _sources_of(operand, blamed, _place_of):
            node.attributes["sources"] = [_describe(source, blamed) for source in sources]
        if path := _growth_path(operand):
            node.attributes["growth_path"] = [_describe(source, blamed) for source in path]
        zeros = _zero_sources(operand)
        if any(_is_given(source) or _place_of(source.node) != _place_of(blamed) for source in zeros):
            node.attributes["zero_sources"] = [_describe(source, blamed) for source in zeros]
        if variable := _only_variable_behind(operand):
            node.attributes["only_variable"] = _describe(variable, blamed)
        if variable := largest.get(blamed):
            node.attributes["largest_variable"] = _describe(variable, blamed)


def note_first_uses(trace: Trace) -> None:
    """Sets `first_use` on each bad input to the line that uses it first, since an input has no line of its own."""
    for node in trace.nodes:
        for _, given in node.inputs:
            if given.is_bad and given.node.role == "feed" and (line := _file_and_line(_innermost_line(node))):
                given.node.attributes.setdefault("first_use", line)


def _offending_operand(node: TracedOp) -> Output | None:
    """Returns the input of an op that is most likely at fault: the known one, the divisor, or else the largest."""
    if node.culprit:
        return node.culprit[0]
    if "raised" in node.attributes:
        return None
    if position := _DIVISORS.get(node.op_type) or _LOGARITHMS.get(node.op_type):
        return dict(node.inputs).get(position)
    floats = [given for _, given in node.inputs if _is_float(given) and given.node.op_type not in _CONSTANTS]
    return max(floats, key=_magnitude, default=None)


def _sources_of(operand: Output, origin: TracedOp, place_of: Callable[[TracedOp], Hashable]) -> list[Output]:
    """Returns the nearest tensors behind an operand that were not made in the origin's place, or [] if many were."""
    place = place_of(origin)
    sources = []
    waiting = [operand]
    seen = {operand}
    while waiting and len(seen) < _MOST_VISITED:
        output = waiting.pop(0)
        node = output.node
        if node.op_type in _CONSTANTS or output.low is None:
            continue
        if _is_given(output):
            sources.append(output)
        elif node.op_type in _MOVES or not _is_float(output) or place_of(node) == place:
            inputs = node.inputs[:1] if node.op_type in _MOVES else node.inputs
            waiting += [given for _, given in inputs if given not in seen]
            seen.update(given for _, given in inputs)
        else:
            sources.append(output)
    return [] if waiting or len(sources) > _MOST_SOURCES else sources


def _zero_sources(operand: Output) -> list[Output]:
    """Follows the zeros of an operand back to the tensors that have them first. Returns [] if there are many."""
    sources = []
    waiting = [operand] if operand.zero_count else []
    seen = set(waiting)
    while waiting and len(seen) < _MOST_VISITED:
        output = waiting.pop(0)
        inputs = output.node.inputs[:1] if output.node.op_type in _MOVES else output.node.inputs
        # A zero among ids, or in the input of a comparison, says nothing of the zeros in the result.
        earlier = [
            given
            for _, given in inputs
            if given.zero_count and given.node.op_type not in _CONSTANTS
            if output.node.op_type in _MOVES or (given.dtype == "bool" or (_is_float(given) and _is_float(output)))
        ]
        if not earlier:
            sources.append(output)
        waiting += [given for given in earlier if given not in seen]
        seen.update(earlier)
    return [] if waiting or len(sources) > _MOST_SOURCES else sources


def _is_given(output: Output) -> bool:
    """Whether a tensor is an input or a variable, and so was not computed in the step."""
    return output.node.op_type in ("input", *READ_OPS)


def _only_variable_behind(operand: Output) -> Output | None:
    """Returns the read of the one variable from which, with scalar constants, an operand is computed, if it is so."""
    reads = {}
    waiting = [operand.node]
    seen = set(waiting)
    while waiting and len(seen) < _MOST_VISITED:
        node = waiting.pop()
        if node.op_type in READ_OPS:
            reads[_variable_name(node)] = node.outputs[0]
        elif node.feeds or not (node.inputs or _is_setting(node)):
            return None
        else:
            earlier = {given.node for _, given in node.inputs} - seen
            waiting += earlier
            seen |= earlier
    read = next(iter(reads.values()), None)
    return read if read and len(reads) == 1 and not waiting and read.low is not None else None


def _largest_variables(trace: Trace) -> dict[TracedOp, Output]:
    """Maps each forward op to the read of the variable with the largest magnitude that flows into it."""
    largest: dict[TracedOp, Output] = {}
    for node in trace.nodes:
        if node.context.phase != "forward":
            continue
        if node.op_type in READ_OPS:
            # A variable with no positive value may be a mask, which is large on purpose.
            reads = [read for read in node.outputs if _is_float(read) and (read.high or 0) > 0]
        else:
            reads = [largest[given.node] for _, given in node.inputs if given.node in largest]
        if reads:
            largest[node] = max(reads, key=_magnitude)
    return largest


def _growth_path(operand: Output) -> list[Output]:
    """Returns a few outputs of layers on the way to an operand, if its values grew over several layers to get there."""
    by_layer: dict[str | None, Output] = {}  # The last output of each, from the operand back.
    output: Output | None = operand
    while output:
        by_layer.setdefault(output.node.context.layer, output)
        inputs = [given for _, given in output.node.inputs if _is_float(given) and given.node.feeds]
        output = max(inputs, key=_magnitude, default=None)
    path = list(reversed(by_layer.values()))
    if len(path) < _GROWTH_POINTS:
        return []
    points = [path[round(number * (len(path) - 1) / (_GROWTH_POINTS - 1))] for number in range(_GROWTH_POINTS)]
    sizes = [max(_magnitude(point), 1) for point in points]
    return points if all(later > _LEAST_GROWTH * earlier for earlier, later in itertools.pairwise(sizes)) else []


def _describe(source: Output, origin: TracedOp) -> dict[str, Any]:
    """Returns the kind, name, place and range of a source, for the attributes of an origin."""
    node = source.node
    facts: dict[str, Any] = {"min": source.low, "max": source.high}
    facts |= {"zeros": source.zero_count, "count": math.prod(source.shape)}
    if node.op_type in READ_OPS:
        return facts | {"kind": "variable", "name": _variable_name(node)}
    if node.op_type == "input":
        return facts | {"kind": "input", "name": node.attributes.get("input_name", "input")}
    users_line = _users_line(node)
    frame = users_line if users_line and users_line != _users_line(origin) else _innermost_line(node)
    name = node.context.function or node.op_type
    return facts | {"kind": "op", "name": name, "layer": node.context.layer, "line": _file_and_line(frame)}


def _file_and_line(frame: Frame | None) -> str | None:
    return frame and f"{PurePath(frame[0]).name}:{frame[1]}"


def _place_of(node: TracedOp) -> Hashable:
    """Returns a key that is equal for the ops of one line and layer."""
    return node.context.layer, _innermost_line(node)


def _innermost_line(node: TracedOp) -> Frame | None:
    """Returns the innermost frame of an op that is outside the framework."""
    return next((frame for frame in reversed(node.context.stack) if _ownership(frame[0]) != FRAMEWORK), None)


def _users_line(node: TracedOp) -> Frame | None:
    """Returns the innermost frame of an op that is the user's own."""
    return next((frame for frame in reversed(node.context.stack) if _ownership(frame[0]) == USER), None)


@cache
def _ownership(path: str) -> int:
    return ownerships_of([path])[path]


def _variable_name(read: TracedOp) -> str:
    return read.inputs[0][1].node.name


def _is_setting(node: TracedOp) -> bool:
    """Whether an op without inputs gives a number or a shape, and not data or random numbers."""
    return node.op_type in _CONSTANTS and all(math.prod(out.shape) == 1 or not _is_float(out) for out in node.outputs)


def _is_float(output: Output) -> bool:
    return "float" in (output.dtype or "")


def _magnitude(output: Output) -> float:
    return max(abs(output.low or 0), abs(output.high or 0))
