"""Builds the rows of one partition graph, without the nodes that the debugger inserted.

Each debug node becomes a `Watch`. A graph may have many thousands of nodes, so its rows are built a column at a time.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

import numpy as np
import xxhash

from dumpdb.formats.arrow_tables import Watch
from dumpdb.formats.columns import transposed
from dumpdb.formats.protos import Message, parse
from dumpdb.formats.tfdbg import graph_columns
from dumpdb.formats.tfdbg.attributes import attribute_json, sorted_names
from dumpdb.formats.tfdbg.fingerprint import DEBUGGER_PREFIXES
from dumpdb.formats.tfdbg.graph_columns import CONTROL, GraphColumns, NodeKind
from dumpdb.formats.tfdbg.object_columns import Columns, columns_of, picked

_SENDS, _RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")
_ROLES = {"_Arg": "feed", "_Retval": "fetch"}
_INCARNATION = "send_device_incarnation"  # Differs with every process.

_Channel = tuple[bytes, ...]  # What pairs a _Send with its _Recv: the tensor's name and the two devices.


@dataclass(eq=False)
class Partition:
    """The part of a graph that runs on one device."""

    device: str
    # The fields of `NodeRow` up to `role`, and `digest`: a hash of the node's attributes, large constants too.
    nodes: Columns = field(default_factory=dict)
    # The fields of `Edge` up to `carried`, and `node`: the position of the node that has the input.
    inputs: Columns = field(default_factory=dict)
    watches: Columns = field(default_factory=dict)  # The fields of `Watch`.
    sends: dict[_Channel, str] = field(default_factory=dict)  # The name of the _Send node of each channel.
    receives: dict[int, _Channel] = field(default_factory=dict)  # By the position of the _Recv node.
    duplicates: list[str] = field(default_factory=list)  # The names of nodes that were dropped as repeats.
    # Whether the parse depends on something that a fingerprint ignores, such as which of two nodes with one name comes
    # first. It may then be reused only for the very same bytes.
    needs_exact_match: bool = False

    def node_names(self) -> frozenset[str]:
        """Returns the names of all the nodes."""
        return frozenset(self.nodes["node_name"])

    def constants(self) -> frozenset[str]:
        """Returns the names of the nodes whose values are part of the graph."""
        return frozenset(self.nodes["node_name"][self.nodes["op_type"] == "Const"])

    def watch_rows(self) -> list[Watch]:
        """Returns the watches one by one."""
        return list(map(Watch, *self.watches.values()))


class _NodeFacts(NamedTuple):
    """What follows from a node's op and attributes."""

    op_type: str
    attributes: str  # As JSON.
    role: str | None
    digest: int
    channel: _Channel  # Empty unless the node sends or receives.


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


class _PartitionBuilder:
    """Builds `partition` from a graph.

    Nodes share few distinct attributes, and few distinct sets of them, so each is parsed only once.
    """

    def __init__(self, graph: GraphColumns, device: str) -> None:
        self._attribute = cache(_Attribute)
        self.partition = Partition(graph.devices[0] if graph.devices else device)
        self.partition.needs_exact_match = len(graph.devices) > 1 or graph.has_repeated_copy
        graph = self._without_duplicates(graph)
        self._add_nodes(graph)
        self._add_inputs(graph)
        self._add_watches(graph)

    def _without_duplicates(self, graph: GraphColumns) -> GraphColumns:
        """Drops each node whose name is taken by an earlier one, with its inputs."""
        if len(set(graph.node_names)) == len(graph.node_names):
            return graph
        firsts: dict[str, int] = {}
        is_kept = np.array([firsts.setdefault(name, node) == node for node, name in enumerate(graph.node_names)])
        self.partition.duplicates = list(compress(graph.node_names, ~is_kept))
        self.partition.needs_exact_match = True
        is_input_kept = is_kept[graph.input_nodes]
        return graph._replace(
            node_names=list(firsts),
            node_kinds=list(compress(graph.node_kinds, is_kept)),
            input_nodes=(np.cumsum(is_kept) - 1)[graph.input_nodes][is_input_kept].tolist(),
            input_names=list(compress(graph.input_names, is_input_kept)),
            input_slots=list(compress(graph.input_slots, is_input_kept)),
        )

    def _add_nodes(self, graph: GraphColumns) -> None:
        partition, names = self.partition, graph.node_names
        facts = list(map(cache(self._node_facts), graph.node_kinds))
        op_types, attributes, roles, digests, channels = transposed(facts, len(_NodeFacts._fields))
        partition.nodes = columns_of(
            len(names),
            device=partition.device,
            node_name=names,
            op_type=op_types,
            attributes=attributes,
            role=roles,
            digest=digests,
        )
        partition.needs_exact_match |= any(name.startswith(DEBUGGER_PREFIXES) for name in names)
        for node in compress(range(len(names)), channels):
            if op_types[node] in _SENDS:
                partition.needs_exact_match |= channels[node] in partition.sends
                partition.sends[channels[node]] = names[node]
            else:
                partition.receives[node] = channels[node]

    def _add_inputs(self, graph: GraphColumns) -> None:
        partition = self.partition
        nodes, slots = np.array([graph.input_nodes, graph.input_slots], np.int64)
        inputs = partition.inputs = columns_of(
            len(nodes),
            src_device=partition.device,
            src_node=graph.input_names,
            src_slot=slots,
            dst_device=partition.device,
            dst_node=partition.nodes["node_name"][nodes],
            dst_index=np.arange(len(nodes)) - np.searchsorted(nodes, nodes),
            kind="data",
            carried=None,
        )
        inputs["node"] = nodes
        inputs["src_slot"][slots == CONTROL], inputs["kind"][slots == CONTROL] = None, "control"
        op_types = partition.nodes["op_type"].tolist()
        if loop_ops := {op_type for op_type in set(op_types) if "NextIteration" in op_type}:
            carriers = set(compress(graph.node_names, map(loop_ops.__contains__, op_types)))
            inputs["carried"][list(map(carriers.__contains__, graph.input_names))] = "iteration"

    def _add_watches(self, graph: GraphColumns) -> None:
        partition, names, slots = self.partition, graph.watched_names, graph.watched_slots
        facts = list(map(cache(self._watch_facts), graph.watch_kinds))
        debug_ops, gated, muted, lower_bounds, upper_bounds = transposed(facts, 5)
        keys = list(map("{}:{}:{}".format, names, slots, debug_ops))
        partition.watches = columns_of(
            len(keys),
            device=partition.device,
            node_name=names,
            output_slot=slots,
            debug_op=debug_ops,
            watch_key=keys,
            gated_grpc=gated,
            mute_if_healthy=muted,
            lower_bound=lower_bounds,
            upper_bound=upper_bounds,
        )
        if len(set(keys)) < len(keys):  # Of the debug nodes for one watch, the last counts.
            lasts = {key: row for row, key in enumerate(zip(names, slots, debug_ops, strict=True))}
            partition.needs_exact_match |= len(set(partition.watch_rows())) > len(lasts)
            partition.watches = picked(partition.watches, list(lasts.values()))

    def _by_key(self, serialized: Iterable[bytes]) -> dict[str, _Attribute]:
        attributes = list(map(self._attribute, serialized))
        found = {attribute.key: attribute for attribute in attributes}
        self.partition.needs_exact_match |= len(found) < len(attributes)
        return found

    def _node_facts(self, kind: NodeKind) -> _NodeFacts:
        op, serialized = kind
        found = self._by_key(serialized)
        kept = [found[key] for key in sorted_names(found) if key != _INCARNATION]
        digest = xxhash.xxh3_64_intdigest(b"".join([attribute.canonical for attribute in kept]))
        attributes = "{" + ", ".join([attribute.json_member for attribute in kept]) + "}"
        role = _ROLES.get(op)
        if op not in _SENDS and op not in _RECEIVES:
            return _NodeFacts(op, attributes, role, digest, ())
        channel = [found[key].value.s if key in found else b"" for key in ("tensor_name", "send_device", "recv_device")]
        # Before 1.2, feeds and fetches are a _Recv and a _Send whose other end is the client.
        if "client_terminated" in found and found["client_terminated"].value.b:
            role = "fetch" if op in _SENDS else "feed"
        return _NodeFacts(op, attributes, role, digest, tuple(channel))

    def _watch_facts(self, kind: NodeKind) -> tuple[Any, ...]:
        """Returns a debug node's op, and its values for the last four fields of `Watch`."""
        debug_op, serialized = kind
        found = self._by_key(serialized)
        flags = [key in found and found[key].value.b for key in ("gated_grpc", "mute_if_healthy")]
        bounds = [found[key].value.f if key in found else math.inf for key in ("lower_bound", "upper_bound")]
        return debug_op, *flags, *(bound if math.isfinite(bound) else None for bound in bounds)


def parse_partition(serialized: bytes, device: str) -> Partition:
    """Parses a serialized GraphDef. `device` is used if no node names a device."""
    return _PartitionBuilder(graph_columns.decode(serialized), device).partition
