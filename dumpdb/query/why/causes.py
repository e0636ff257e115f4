"""A sentence on why an op made a bad value, from its type and the statistics of its inputs."""

import re
from collections.abc import Mapping

from dumpdb.query.rows import Row
from dumpdb.query.why.explanation import holds

_LARGEST = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.4e38, "float8_e5m2": 57344.0, "float8_e4m3fn": 448.0}
_NEEDS_POSITIVE = ("Log", "Log1p", "Sqrt", "Rsqrt", "Lgamma", "Digamma", "Acosh")
_NEEDS_UNIT_RANGE = ("Acos", "Asin", "Atanh", "Erfinv", "Ndtri")
_EXPONENTIAL = ("Exp", "Expm1", "Sinh", "Cosh")
# The input that the op divides by.
_DIVISOR = dict.fromkeys(("RealDiv", "Div", "FloorDiv", "FloorMod", "Mod", "Xdivy"), 1) | dict.fromkeys(
    ("Reciprocal", "Inv", "SqrtGrad"), 0
)
_READS = re.compile(r"ReadVariableOp|ResourceGather(Nd)?|Variable(V2)?")
_FEED = re.compile(r"_(?:arg_(.+)_([0-9]+)_[0-9]+|recv_(.+)_([0-9]+))", re.DOTALL)
CALLS = re.compile(
    r"(Stateful)?PartitionedCall|(Stateless)?(While|If|Case)|_?Xla(Launch|Run).*|__(inference|forward)_.*"
)
_SOURCES = re.compile(r"IteratorGetNext.*|Queue(Dequeue.*)|(Eager)?PyFunc.*|RestoreV2|ParseExample.*|DecodeRaw")


def reads_variable(op_type: str | None) -> bool:
    return bool(_READS.fullmatch(op_type or ""))


def fed_name(node_name: str) -> str:
    """The name of the tensor that the runtime replaced by this feed node."""
    match = _FEED.fullmatch(node_name)
    return ":".join(filter(None, match.groups())) if match else node_name


def likely_cause(origin: Row, role: str | None, inputs: Mapping[int, Row], saw_all: bool) -> str:
    """`inputs` are those that the dump shows, by position."""
    op = origin.op_type or "An op of unknown type"
    if role == "feed" or (op == "Placeholder" and role is None):
        return f"{fed_name(origin.node_name)} was fed in already bad"
    if op in ("Const", "HostConst"):
        return "A constant that is infinite by design" if origin.by_design else "A constant that holds NaN"
    if reads_variable(op):
        return "A variable that is read bad"
    if _SOURCES.fullmatch(op):
        return f"The value came out of {op} already bad"
    if CALLS.fullmatch(op):
        return "Made inside a function whose body was not dumped"
    if origin.has_nan and (infinite := [each for each in inputs.values() if each.bad and not each.has_nan]):
        return _from_infinity(op, infinite[0])
    if known := _from_finite(op, origin, inputs):
        return known
    return _overflow(op, origin, inputs) if saw_all else f"{op} is the first op that is seen to hold {holds(origin)}"


def _from_infinity(op: str, infinite: Row) -> str:
    if "Softmax" in op:
        return f"{op} of a row that is masked throughout with {holds(infinite)}"
    if op == "Mul":
        return f"Mul of 0 by the {holds(infinite)} in {infinite.node_name}"
    return f"{op} turned the {holds(infinite)} in {infinite.node_name} into NaN"


def _from_finite(op: str, origin: Row, inputs: Mapping[int, Row]) -> str | None:
    first = inputs.get(0)
    if op == "Log" and origin.has_nan is False and (first is None or first.min is None):
        return "Log of an input that holds 0"
    if op in _DIVISOR and (divisor := inputs.get(_DIVISOR[op])):
        if divisor.zero_count:
            if op == "SqrtGrad":
                return "The gradient of Sqrt at 0"
            if _DIVISOR[op] == 0:
                return f"{op} of 0"
            return f"{op} of 0 by 0" if origin.has_nan else f"{op} with a divisor that holds 0"
        if divisor.min is not None and divisor.zero_count == 0:
            return f"{op} overflows {origin.dtype}, with divisors from {divisor.min:.4g} to {divisor.max:.4g}"
    if first is None:
        return None
    if op == "Cast" and (largest := _LARGEST.get(origin.dtype)):
        return f"Cast to {origin.dtype} of values above {largest:g}" + _up_to(_magnitude(first))
    if first.min is None:
        if op in ("Log", "Sqrt", "Rsqrt") and origin.has_nan and not first.bad:
            return f"{op} of a negative input"
        return f"{op} of an input that holds 0" if op in _NEEDS_POSITIVE and first.zero_count else None
    if op in _NEEDS_POSITIVE:
        return f"{op} of an input whose minimum is {first.min + 0:.4g}"
    if op in _NEEDS_UNIT_RANGE:
        return f"{op} of values from {first.min:.9g} to {first.max:.9g}, at or beyond the ends of its domain"
    if op in _EXPONENTIAL:
        return f"{op} of values up to {first.max if op.startswith('Exp') else _magnitude(first):.4g}"
    if op == "Pow" and (origin.has_nan or first.zero_count) and first.min <= 0:
        return f"Pow of a base whose minimum is {first.min + 0:.4g}"
    return None


def _overflow(op: str, origin: Row, inputs: Mapping[int, Row]) -> str:
    if op == "Mean" and any(each.element_count == 0 for each in inputs.values()):
        return "Mean of no elements"
    floats = [each for each in inputs.values() if re.search("float|complex", each.dtype or "float")]
    largest = max((size for each in floats if (size := _magnitude(each)) is not None), default=None)
    if origin.has_nan is False:
        return f"{op} overflows {origin.dtype or 'its type'}" + _up_to(largest, "with inputs ")
    return f"{op} made {holds(origin)}" + _up_to(largest, "from finite inputs ")


def _magnitude(tensor: Row) -> float | None:
    return None if tensor.min is None else max(abs(tensor.min), abs(tensor.max or 0))


def _up_to(magnitude: float | None, what: str = "") -> str:
    return "" if magnitude is None else f", {what}up to {magnitude:.6g} in magnitude"
