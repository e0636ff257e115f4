"""Decodes a serialized graph into columns, and tells the program's own nodes from those that the debugger inserted.

For each watched tensor the debugger adds a copy node and a debug node. Inputs are rewired to skip the copy. The columns
come from the graph's outline if it has one, and else from parsing each node.
"""

import re
from typing import NamedTuple

import numpy as np

from dumpdb.formats.protos import Message, parse
from dumpdb.formats.tfdbg import outlines
from dumpdb.formats.tfdbg.fingerprint import COPY_PREFIX, DEBUG_PREFIX, URL_ATTRIBUTES
from dumpdb.formats.tfdbg.outlines import COPY_NODE, DEBUG_NODE, OWN_NODE, Outlines

CONTROL = -1  # The slot of a control input.
_DEBUG_NODE = re.compile(r"__dbg_(.+):([0-9]{1,9})_[0-9]+_[^_]+", re.DOTALL)
_SLOT = re.compile(r"(.*):([0-9]{1,9})", re.DOTALL)
_WAIT_FOR_DEBUGGER = "^" + DEBUG_PREFIX
_NO_WATCH_OPTIONS = (*URL_ATTRIBUTES, b"\n\x0btensor_name")

# An op, and then each of its serialized attributes. Many nodes share one.
NodeKind = tuple[str, tuple[bytes, ...]]


class GraphColumns(NamedTuple):
    """A graph's nodes, inputs and watches, each as parallel lists in the order of the graph."""

    devices: list[str]  # Those that any node names, each once.
    has_repeated_copy: bool  # Whether two copy nodes have the same name.

    node_names: list[str]
    node_kinds: list[NodeKind]

    input_nodes: list[int]  # The position of the node that takes the input.
    input_names: list[str]
    input_slots: list[int]

    watched_names: list[str]
    watched_slots: list[int]
    watch_kinds: list[NodeKind]  # Of the debug node, with only the attributes that may be options of the watch.


def decode(serialized: bytes) -> GraphColumns:
    """Decodes a serialized GraphDef. Raises Damaged."""
    found = outlines.of_graph(serialized)
    return _from_outlines(serialized, *found) if found else _from_nodes(parse("ShallowGraph", serialized))


def _from_outlines(serialized: bytes, nodes: Outlines, inputs: Outlines) -> GraphColumns:
    firsts, kind_numbers = outlines.kinds(nodes)
    spans = nodes[["node_start", "node_end"]][firsts].tolist()
    examples = parse("ShallowGraph", b"".join([serialized[start:end] for start, end in spans])).node
    roles = nodes["role"]
    kinds = [
        _watch_kind(node) if role == DEBUG_NODE else _node_kind(node)
        for node, role in zip(examples, roles[firsts].tolist(), strict=True)
    ]
    devices = [examples[number].device for number in np.argsort(firsts).tolist()]
    is_own, is_watch = roles == OWN_NODE, roles == DEBUG_NODE
    has_repeated_copy = _skip_copies(inputs, nodes[roles == COPY_NODE])
    return GraphColumns(
        devices=list(filter(None, dict.fromkeys(devices))),
        has_repeated_copy=has_repeated_copy,
        node_names=outlines.node_names(serialized, nodes[is_own]),
        node_kinds=list(map(kinds.__getitem__, kind_numbers[is_own].tolist())),
        input_nodes=(np.cumsum(is_own)[inputs["node"]] - 1).tolist(),
        input_names=outlines.node_names(serialized, inputs),
        input_slots=inputs["slot"].tolist(),
        watched_names=outlines.node_names(serialized, nodes[is_watch]),
        watched_slots=nodes["slot"][is_watch].tolist(),
        watch_kinds=list(map(kinds.__getitem__, kind_numbers[is_watch].tolist())),
    )


def _skip_copies(inputs: Outlines, copies: Outlines) -> bool:
    """Points each input that names a copy node at that node's own input. Returns whether two copies share a name."""
    if not len(copies):
        return False
    order = np.argsort(copies["name_hash"], kind="stable")
    hashes = copies["name_hash"][order]
    found = np.searchsorted(hashes, inputs["name_hash"], "right") - 1
    rewired = np.flatnonzero(hashes[found] == inputs["name_hash"])
    sources = order[found[rewired]]
    for field in ("name_start", "name_end"):
        inputs[field][rewired] = copies[field][sources]
    inputs["slot"][rewired] = np.where(inputs["slot"][rewired] == CONTROL, CONTROL, copies["slot"][sources])
    return bool((hashes[1:] == hashes[:-1]).any())


def _from_nodes(graph: Message) -> GraphColumns:
    columns = GraphColumns([], False, *([] for _ in GraphColumns._fields[2:]))
    devices: dict[str, None] = {}
    copies: list[tuple[str, str]] = []
    inputs: list[list[str]] = []
    kinds: dict[NodeKind, NodeKind] = {}  # Keeps one copy of each in memory.
    for node in graph.node:
        name = node.name
        devices[node.device] = None
        if name.startswith(COPY_PREFIX) and node.input:
            copies.append((name, node.input[0]))
        elif watched := _DEBUG_NODE.fullmatch(name):
            columns.watched_names.append(watched[1])
            columns.watched_slots.append(int(watched[2]))
            columns.watch_kinds.append(kinds.setdefault(kind := _watch_kind(node), kind))
        else:
            columns.node_names.append(name)
            columns.node_kinds.append(kinds.setdefault(kind := _node_kind(node), kind))
            inputs.append(node.input[:])
    copied = dict(copies)
    for position, node_inputs in enumerate(inputs):
        for given in node_inputs:
            if not given.startswith(_WAIT_FOR_DEBUGGER):
                source, slot = _split_slot(given.removeprefix("^"))
                if source in copied:
                    source, slot = _split_slot(copied[source])
                columns.input_nodes.append(position)
                columns.input_names.append(source)
                columns.input_slots.append(CONTROL if given.startswith("^") else slot)
    return columns._replace(devices=list(filter(None, devices)), has_repeated_copy=len(copied) < len(copies))


def _node_kind(node: Message) -> NodeKind:
    return node.op, tuple(node.attr[:])


def _watch_kind(node: Message) -> NodeKind:
    return node.op, tuple([attribute for attribute in node.attr[:] if not attribute.startswith(_NO_WATCH_OPTIONS)])


def _split_slot(name: str) -> tuple[str, int]:
    """Splits `node:slot`. A bare node name means slot 0."""
    match = _SLOT.fullmatch(name) if ":" in name else None
    return (match[1], int(match[2])) if match else (name, 0)
