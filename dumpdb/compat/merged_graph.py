"""Merges the graphs of all runs in a directory into one, held in memory so that a look-up costs no query."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from dumpdb.database import Database
from dumpdb.formats.protos import Message, parse, public_message

# One run for each distinct graph, the most recently used last.
_GRAPHS = """
    SELECT graph_id, path, graph_files FROM runs WHERE graph_id IS NOT NULL
    QUALIFY run = max(run) OVER (PARTITION BY graph_id) ORDER BY run
"""
_LATEST_NODES = """
    SELECT graph_id, device, node_name, op_type
    FROM nodes JOIN (SELECT graph_id, max(run) AS run FROM runs GROUP BY ALL) USING (graph_id)
    QUALIFY run = max(run) OVER (PARTITION BY device, node_name)
"""
_EDGES = f"""
    SELECT e.dst_device, e.dst_node, e.src_device, e.src_node, e.src_slot, e.kind
    FROM edges e JOIN ({_LATEST_NODES}) n
        ON n.graph_id = e.graph_id AND n.device = e.dst_device AND n.node_name = e.dst_node
    ORDER BY e.dst_index
"""


class EdgeEnd(NamedTuple):
    """The node at the other end of an edge, and the output of it that the edge carries."""

    device: str
    node_name: str
    slot: int | None  # None for a control edge, for a recipient, and for the start of a walk.

    @property
    def node(self) -> tuple[str, str]:
        """The device and the node name, which together identify the node."""
        return self.device, self.node_name

    @property
    def name(self) -> str:
        """The name as a GraphDef writes an input: `node:slot`, or just `node` for slot 0 or no slot."""
        return f"{self.node_name}:{self.slot}" if self.slot else self.node_name


@dataclass
class ConnectedNode:
    """A node with its edges in both directions."""

    op_type: str = ""
    definition: Message = None  # Its NodeDef.
    inputs: list[EdgeEnd] = field(default_factory=list)
    control_inputs: list[EdgeEnd] = field(default_factory=list)
    senders: list[EdgeEnd] = field(default_factory=list)  # The _Send of a _Recv.
    recipients: list[EdgeEnd] = field(default_factory=list)
    control_recipients: list[EdgeEnd] = field(default_factory=list)


class MergedGraph:
    """The graph behind a DebugDumpDir. It is false if there is no partition graph.

    If a node is in several runs, its edges come from the latest run.
    """

    def __init__(self, db: Database, root: str, given_graphs: Sequence[bytes]) -> None:
        self._db = db
        # Read at once, since scripts may delete a dump and still ask about its graph.
        self._serialized: list[bytes] = []
        for _, directory, files in db.sql(_GRAPHS).fetchall():
            on_disk = [parse("Event", Path(root, directory, file).read_bytes()).graph_def for file in files or ()]
            self._serialized += on_disk or given_graphs

    def __bool__(self) -> bool:
        return bool(self._serialized)

    @cached_property
    def partitions(self) -> list[tuple[str, Message]]:
        """A (device, GraphDef) pair for each partition graph, in order of device."""
        graphs = [public_message("Graph", serialized) for serialized in self._serialized]
        return sorted(((self._device_of(graph), graph) for graph in graphs), key=lambda pair: pair[0])

    @cached_property
    def nodes(self) -> dict[str, dict[str, ConnectedNode]]:
        """The nodes by device and name.

        The edges come from the database. The order of the nodes, which tfdbg's answers follow, comes from the files.
        """
        op_types = {(device, name): op for _, device, name, op in self._db.sql(_LATEST_NODES).fetchall()}
        nodes: dict[str, dict[str, ConnectedNode]] = {device: {} for device, _ in self.partitions}
        for device, graph in self.partitions:
            for definition in graph.node:
                if (device, definition.name) in op_types:
                    nodes[device][definition.name] = ConnectedNode(op_types[device, definition.name], definition)
        for device, name, src_device, src_node, slot, kind in self._db.sql(_EDGES).fetchall():
            node = nodes[device][name]
            ends = {"data": node.inputs, "control": node.control_inputs, "device": node.senders}[kind]
            ends.append(EdgeEnd(src_device, src_node, slot))
        for device, by_name in nodes.items():
            for name, node in by_name.items():
                for end in node.inputs + node.control_inputs:
                    if source := by_name.get(end.node_name):
                        recipients = source.control_recipients if end.slot is None else source.recipients
                        recipients.append(EdgeEnd(device, name, None))
        return nodes

    @cached_property
    def devices_of(self) -> dict[str, list[str]]:
        """For each node name, the devices that have such a node."""
        devices = defaultdict(list)
        for device, by_name in self.nodes.items():
            for name in by_name:
                devices[name].append(device)
        return dict(devices)

    def walk(self, start: EdgeEnd, control: bool, reversed_ref: bool) -> Iterator[list[EdgeEnd]]:
        """Walks the inputs of `start` depth first, stopping at Merge nodes.

        Yields the route from `start` to each node or tensor that it has not met before, in one list that it reuses.
        `control` also follows control inputs, and `reversed_ref` also follows data edges to their recipients.
        """
        route = [start]
        pending = [self._neighbours(start, control, reversed_ref)]
        entered = {start.node}
        seen_outputs = set()
        while pending:
            end = next(pending[-1], None)
            if end is None:
                route.pop()
                pending.pop()
                continue
            is_new_node = end.node not in entered
            is_new_output = end.slot is not None and end.node != start.node and (end.node, end.name) not in seen_outputs
            if is_new_node or is_new_output:
                entered.add(end.node)
                seen_outputs.add((end.node, end.name))
                route.append(end)
                pending.append(self._neighbours(end, control, reversed_ref) if is_new_node else iter(()))
                yield route

    def _neighbours(self, end: EdgeEnd, control: bool, reversed_ref: bool) -> Iterator[EdgeEnd]:
        node = self.nodes[end.device].get(end.node_name)
        if node and node.op_type != "Merge":
            yield from node.inputs + node.senders
            if control:
                yield from node.control_inputs
            if reversed_ref:  # tfdbg reverses every data edge, not only refs.
                yield from node.recipients

    def _device_of(self, graph: Message) -> str:
        if device := next((node.device for node in graph.node if node.device), None):
            return str(device)
        # Ingest took the device from the directory's name.
        query = "SELECT device FROM nodes WHERE node_name IN ? GROUP BY device ORDER BY count(*) DESC, device LIMIT 1"
        found = self._db.sql(query, [[node.name for node in graph.node] or [""]]).fetchall()
        return str(found[0][0]) if found else ""
