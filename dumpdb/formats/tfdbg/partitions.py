"""Parses one partition graph, and removes the nodes that the debugger inserted.

For each watched tensor the debugger adds a copy node and a debug node. Edges are rewired to skip the copy, and the
debug node becomes a `Watch`.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from json.encoder import encode_basestring_ascii
from typing import Any

import xxhash

from dumpdb.formats.arrow_tables import Edge, NodeRow, Watch
from dumpdb.formats.protos import Message, parse
from dumpdb.formats.tfdbg.attributes import attribute_json, sorted_names
from dumpdb.formats.tfdbg.fingerprint import COPY_PREFIX, DEBUG_PREFIX, DEBUGGER_PREFIXES, URL_ATTRIBUTES

_SENDS, _RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")
_ROLES = {"_Arg": "feed", "_Retval": "fetch"}
_INCARNATION = "send_device_incarnation"  # Differs with every process.
_DEBUG_NODE = re.compile(r"__dbg_(.+):([0-9]{1,9})_[0-9]+_[^_]+", re.DOTALL)
_SLOT = re.compile(r"(.*):([0-9]{1,9})", re.DOTALL)
_WAIT_FOR_DEBUGGER = "^" + DEBUG_PREFIX
_NO_WATCH_OPTIONS = (*URL_ATTRIBUTES, b"\n\x0btensor_name")

_Channel = tuple[bytes, ...]  # What pairs a _Send with its _Recv: the tensor's name and the two devices.


@dataclass(eq=False)
class Partition:
    """The part of a graph that runs on one device. Its dicts are by node name unless a comment says otherwise."""

    device: str
    nodes: dict[str, NodeRow] = field(default_factory=dict)
    inputs: dict[str, list[Edge]] = field(default_factory=dict)
    digests: dict[str, int] = field(default_factory=dict)  # A hash of each node's attributes, large constants too.
    watches: dict[tuple[str, str, int, str], Watch] = field(default_factory=dict)  # By device, node, slot and op.
    sends: dict[_Channel, str] = field(default_factory=dict)  # The name of the _Send node of each channel.
    receives: dict[str, _Channel] = field(default_factory=dict)
    duplicates: list[str] = field(default_factory=list)  # The names of nodes that were dropped as repeats.
    # Whether the parse depends on something that a fingerprint ignores, such as which of two nodes with one name comes
    # first. It may then be reused only for the very same bytes.
    needs_exact_match: bool = False

    def constants(self) -> frozenset[str]:
        """Returns the names of the nodes whose values are part of the graph."""
        return frozenset(name for name, node in self.nodes.items() if node.op_type == "Const")


class _Attribute:
    """One parsed entry of a node's attribute map."""

    def __init__(self, serialized: bytes) -> None:
        entry = parse("Attribute", serialized)
        self.key: str = entry.key
        self.value: Message = entry.value
        self.canonical: bytes = self.value.SerializeToString(deterministic=True)

    @cached_property
    def json_member(self) -> str:
        """The entry as `"key": value`, for use in a JSON object."""
        return f"{encode_basestring_ascii(self.key)}: {attribute_json(self.value)}"


class _PartitionParser:
    """Builds `partition` from a graph.

    Nodes share few distinct attributes, and few distinct sets of them, so each is parsed once and cached.
    """

    def __init__(self, graph: Message, device: str) -> None:
        self._attribute = cache(_Attribute)
        self._description = cache(self._describe)
        self._watch_options = cache(self._read_watch_options)
        self.partition = Partition(next(filter(None, (node.device for node in graph.node)), device))
        self._copies: dict[str, str] = {}  # The input of each of the debugger's copy nodes.
        self._inputs: dict[str, list[str]] = {}
        for node in graph.node:
            self._add(node)
        self.partition.inputs = {name: self._edges(name, inputs) for name, inputs in self._inputs.items()}
        del self._description, self._watch_options  # They refer to the parser, which would keep them in memory.

    def _add(self, node: Message) -> None:
        partition, name = self.partition, node.name
        if node.device not in (partition.device, ""):
            partition.needs_exact_match = True
        if name.startswith(COPY_PREFIX) and (inputs := node.input):
            partition.needs_exact_match |= name in self._copies
            self._copies[name] = inputs[0]
        elif watched := _DEBUG_NODE.fullmatch(name):
            self._add_watch(watched[1], int(watched[2]), node)
        elif name in partition.nodes:
            partition.duplicates.append(name)
            partition.needs_exact_match = True
        else:
            self._add_node(name, node)

    def _add_node(self, name: str, node: Message) -> None:
        partition, op, serialized = self.partition, node.op, node.attr[:]
        attributes, partition.digests[name] = self._description(*serialized)
        role = _ROLES.get(op)
        if op in _SENDS or op in _RECEIVES:
            values = {key: attribute.value for key, attribute in self._by_key(serialized).items()}
            channel = tuple(
                values[key].s if key in values else b"" for key in ("tensor_name", "send_device", "recv_device")
            )
            # Before 1.2, feeds and fetches are a _Recv and a _Send whose other end is the client.
            if "client_terminated" in values and values["client_terminated"].b:
                role = "fetch" if op in _SENDS else "feed"
            if op in _SENDS:
                partition.needs_exact_match |= channel in partition.sends
                partition.sends[channel] = name
            else:
                partition.receives[name] = channel
        partition.needs_exact_match |= name.startswith(DEBUGGER_PREFIXES)
        partition.nodes[name] = NodeRow(partition.device, name, op, attributes, role)
        self._inputs[name] = node.input[:]

    def _edges(self, name: str, inputs: list[str]) -> list[Edge]:
        """Returns the edges into a node as they were before the debugger inserted its own nodes."""
        device, edges = self.partition.device, list[Edge]()
        for given in inputs:
            if not given.startswith(_WAIT_FOR_DEBUGGER):
                source, slot = _split_slot(given.removeprefix("^"))
                if source in self._copies:
                    source, slot = _split_slot(self._copies[source])
                if given.startswith("^"):
                    edges.append(Edge(device, source, None, device, name, len(edges), "control"))
                else:
                    edges.append(Edge(device, source, slot, device, name, len(edges), "data"))
        return edges

    def _add_watch(self, node_name: str, slot: int, debug_node: Message) -> None:
        partition, debug_op = self.partition, debug_node.op
        options = self._watch_options(
            *[attribute for attribute in debug_node.attr[:] if not attribute.startswith(_NO_WATCH_OPTIONS)]
        )
        key = partition.device, node_name, slot, debug_op
        watch = Watch(*key, f"{node_name}:{slot}:{debug_op}", *options)
        partition.needs_exact_match |= partition.watches.get(key, watch) != watch
        partition.watches[key] = watch

    def _by_key(self, serialized: Iterable[bytes]) -> dict[str, _Attribute]:
        attributes = list(map(self._attribute, serialized))
        found = {attribute.key: attribute for attribute in attributes}
        self.partition.needs_exact_match |= len(found) < len(attributes)
        return found

    def _describe(self, *serialized: bytes) -> tuple[str, int]:
        """Returns a node's attributes as JSON, and their hash."""
        found = self._by_key(serialized)
        kept = [found[key] for key in sorted_names(found) if key != _INCARNATION]
        digest = xxhash.xxh3_64_intdigest(b"".join([attribute.canonical for attribute in kept]))
        return "{" + ", ".join([attribute.json_member for attribute in kept]) + "}", digest

    def _read_watch_options(self, *serialized: bytes) -> tuple[Any, ...]:
        """Returns a debug node's values for the last four fields of `Watch`."""
        found = self._by_key(serialized)
        flags = [key in found and found[key].value.b for key in ("gated_grpc", "mute_if_healthy")]
        bounds = [found[key].value.f if key in found else math.inf for key in ("lower_bound", "upper_bound")]
        return *flags, *(bound if math.isfinite(bound) else None for bound in bounds)


def parse_partition(serialized: bytes, device: str) -> Partition:
    """Parses a serialized GraphDef. `device` is used if no node names a device."""
    return _PartitionParser(parse("ShallowGraph", serialized), device).partition


def _split_slot(name: str) -> tuple[str, int]:
    """Splits `node:slot`. A bare node name means slot 0."""
    match = _SLOT.fullmatch(name) if ":" in name else None
    return (match[1], int(match[2])) if match else (name, 0)
