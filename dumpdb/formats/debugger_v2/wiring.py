"""Works out how values cross into and out of loops, branches and nested calls, which no record tells."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dumpdb.formats.debugger_v2.functions import Graph, Op

_LOOPS, _BRANCHES = ("While", "StatelessWhile"), ("If", "StatelessIf", "Case", "StatelessCase")
_NESTED_CALL = re.compile(r"(.*/)?(Stateful)?PartitionedCall(_[0-9]+)?", re.DOTALL)


class Wire(NamedTuple):
    source: str
    slot: int
    target: str
    position: int
    carried: str | None = None
    target_slot: int | None = None


def wires(graph: Graph) -> Iterator[Wire]:
    """By node name: the recorded inputs of a graph's ops, and the links to the graphs directly inside it."""
    names = graph.node_names
    for name, op in graph.ops.items():
        for index, (source, slot) in enumerate(op.inputs):
            passes_through = op.op_type in (*_LOOPS, "IdentityN")
            yield Wire(names[source], slot, names[name], index, target_slot=index if passes_through else None)
        if op.op_type in _LOOPS:
            yield from _loop(graph, name, op)
        elif op.op_type in _BRANCHES:
            yield from _branches(graph, name, op)
    # A nested call has no record, but its outputs are named as inputs. Its arguments stay unknown.
    calls = [name for name, op in graph.ops.items() if is_nested_call(name, op.op_type)]
    callees = [inner for inner in graph.inner if not inner.is_control_flow]
    if len(calls) > len(callees):  # The gradients of the calls follow, last first.
        callees += [inner for each in reversed(callees) for inner in each.inner if inner.name.startswith("__backward_")]
    if len(calls) == len(callees):
        for call, callee in zip(calls, callees, strict=True):
            yield from returns(callee, callee.outputs(), names[call], 0)


def is_nested_call(name: str, op_type: str | None) -> bool:
    return op_type is None and bool(_NESTED_CALL.fullmatch(name))


def returns(inner: Graph, outputs: Sequence[str], target: str, first_index: int) -> Iterator[Wire]:
    for slot, output in enumerate(outputs):
        yield Wire(inner.node_names[output], 0, target, first_index + slot, target_slot=slot)


def kept_for_gradient(function: Graph, graphs: Iterable[Graph], count: int) -> list[str]:
    """The ops behind a taped call's extra outputs, if all are known. Its gradient's last Placeholders end in them."""
    named = re.compile(rf"__backward_{re.escape(function.name)}_[0-9]+")
    gradient = next((graph for graph in graphs if graph.time >= function.time and named.fullmatch(graph.name)), None)
    if gradient is None or count <= 0:
        return []
    kept = [
        max((name for name in function.ops if placeholder.endswith(f"/{name}")), key=len, default="")
        for placeholder in gradient.placeholders()[-count:]
    ]
    return kept if len(kept) == count and all(kept) else []


def _inner_graphs(graph: Graph, op_name: str, kinds: str) -> list[Graph]:
    named = re.compile(rf"{re.escape(op_name.replace('/', '_'))}_({kinds})_[0-9]+")
    return [inner for inner in graph.inner if named.fullmatch(inner.name)]


def _loop(graph: Graph, name: str, op: Op) -> Iterator[Wire]:
    """A loop's inputs, its Placeholders and its body's outputs are all in one order."""
    bodies = _inner_graphs(graph, name, "body")
    if len(bodies) != 1 or len(bodies[0].placeholders()) < len(op.inputs):
        return
    body, outputs = bodies[0], bodies[0].outputs()[: len(op.inputs)]
    for inner in (body, *_inner_graphs(graph, name, "cond")):
        for position, (placeholder, (source, slot)) in enumerate(zip(inner.placeholders(), op.inputs, strict=False)):
            yield Wire(graph.node_names[source], slot, inner.node_names[placeholder], 0)
            if position < len(outputs):
                yield Wire(body.node_names[outputs[position]], 0, inner.node_names[placeholder], 1, "iteration")
    yield from returns(body, outputs, graph.node_names[name], len(op.inputs))


def _branches(graph: Graph, name: str, op: Op) -> Iterator[Wire]:
    """A branch's Placeholder is named after the op that first uses it, and then the op that it captures."""
    captured, first_index = op.inputs[1:], len(op.inputs)
    for branch in _inner_graphs(graph, name, "true|false|branch[0-9]+"):
        for placeholder in branch.placeholders():
            alike = {each for each in captured if f"/{placeholder}".endswith(f"/{each[0]}") or len(captured) == 1}
            longest = [each for each in alike if len(each[0]) == max(len(source) for source, _ in alike)]
            if len(longest) == 1:
                yield Wire(graph.node_names[longest[0][0]], longest[0][1], branch.node_names[placeholder], 0)
        yield from returns(branch, outputs := branch.outputs(), graph.node_names[name], first_index)
        first_index += len(outputs)
