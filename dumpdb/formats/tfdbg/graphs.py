"""Combines a run's partition graphs, one for each device, into the rows of one graph: nodes, edges and watches."""

import json
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from dumpdb.caches import BoundedCache
from dumpdb.formats.arrow_tables import SCHEMAS, graph_identity_of_json
from dumpdb.formats.columns import table_of_lists, transposed
from dumpdb.formats.tfdbg.fingerprint import fingerprint
from dumpdb.formats.tfdbg.object_columns import Columns, columns_of, distinct_in_order, joined, json_pieces, picked
from dumpdb.formats.tfdbg.partitions import Partition, parse_partition

T = TypeVar("T")
_MAX_CACHED = 64


class CombinedGraph(NamedTuple):
    """The id of a run's graph, and its `nodes`, `edges` and `watches` tables."""

    graph_id: int
    tables: dict[str, pa.Table]


class _OnceCache(Generic[T]):
    """A thread-safe cache of recent results, in which each is computed only once.

    A thread waits only if another thread is computing the result for the same key.
    """

    def __init__(self) -> None:
        self._slots: BoundedCache[Hashable, tuple[threading.Lock, list[T]]] = BoundedCache(_MAX_CACHED)
        self._lock = threading.Lock()

    def get(self, key: Hashable, work: Callable[[], T]) -> T:
        """Returns the result for `key`, calling `work` if it is not cached."""
        with self._lock:
            if (slot := self._slots.get(key)) is None:
                slot = self._slots[key] = threading.Lock(), []
        lock, result = slot
        with lock:
            if not result:
                result.append(work())
        return result[0]


# Each partition comes with the hash of the bytes that it was parsed from.
_partitions: _OnceCache[tuple[Partition, int]] = _OnceCache()
_graphs: _OnceCache[CombinedGraph] = _OnceCache()


def read_partition(serialized: bytes | memoryview, device: str = "") -> Partition:
    """Parses a partition graph, or returns it from the cache, since every step dumps the same graph again.

    `device` is used if no node names a device.
    """

    def parse() -> tuple[Partition, int]:
        return parse_partition(bytes(serialized), device), xxhash.xxh3_128_intdigest(serialized)

    partition, parsed_hash = _partitions.get((fingerprint(serialized), device), parse)
    if partition.needs_exact_match:
        exact_hash = xxhash.xxh3_128_intdigest(serialized)
        if exact_hash != parsed_hash:
            return _partitions.get(("exactly", exact_hash, device), parse)[0]
    return partition


def combine(partitions: Sequence[Partition], disabled_watches: frozenset[str] = frozenset()) -> CombinedGraph:
    """Merges a run's partitions into one graph. If a node is repeated on a device, the first partition wins.

    The gated watches whose keys are in `disabled_watches` sent nothing, so they are left out, as if not watched.
    """
    ordered = tuple(sorted(partitions, key=lambda partition: partition.device))
    return _graphs.get((ordered, disabled_watches), lambda: _combine(ordered, disabled_watches))


def _combine(partitions: Sequence[Partition], disabled_watches: frozenset[str]) -> CombinedGraph:
    nodes = joined([partition.nodes for partition in partitions])
    kept = distinct_in_order(nodes["device"], nodes["node_name"])
    places = np.full(len(nodes["device"]), -1)  # Where each node comes in the graph, or -1 if it is dropped.
    places[kept] = np.arange(len(kept))
    nodes = picked(nodes, kept)
    digests = nodes.pop("digest").tolist()

    edges = _edges(partitions)
    edge_places = places[edges.pop("node")]
    order = np.argsort(edge_places, kind="stable")
    edges = picked(edges, order[edge_places[order] >= 0])
    edges |= columns_of(len(edges["kind"]), dst_slot=None)

    watches = joined([partition.watches for partition in partitions])
    kept = distinct_in_order(*(watches[key] for key in ("device", "node_name", "output_slot", "debug_op")))
    if disabled_watches:
        kept = kept[[key not in disabled_watches for key in watches["watch_key"][kept]]]
    watches = picked(watches, kept)

    graph_id = graph_identity_of_json(map(str.encode, _description([nodes, edges, watches], digests)))
    tables = {
        "nodes": _table("nodes", nodes, graph_id=graph_id, framework="tensorflow"),
        "edges": _table("edges", edges, graph_id=graph_id, is_inferred=False),
        "watches": _table("watches", watches, graph_id=graph_id),
    }
    return CombinedGraph(graph_id, tables)


def _description(tables: Sequence[Columns], digests: list[int]) -> Iterator[str]:
    """Yields the JSON text of a list that holds the rows of each table, and then the digests."""
    yield "["
    for columns in tables:
        yield from json_pieces(columns)
        yield ", "
    yield json.dumps(digests) + "]"


def _edges(partitions: Sequence[Partition]) -> Columns:
    """Returns the inputs of all nodes, and an edge into each _Recv from its _Send. `node` counts across partitions."""
    senders = {channel: (part.device, name) for part in partitions for channel, name in part.sends.items()}
    pieces = []
    nodes_before = 0
    for partition in partitions:
        receivers = {node: senders[channel] for node, channel in partition.receives.items() if channel in senders}
        nodes = np.array(list(receivers), np.int64)
        devices, names = transposed(list(receivers.values()), 2)
        between_devices = columns_of(
            len(nodes),
            src_device=devices,
            src_node=names,
            src_slot=0,
            dst_device=partition.device,
            dst_node=partition.nodes["node_name"][nodes],
            dst_index=0,
            kind="device",
            carried=None,
        )
        pieces.append(partition.inputs | {"node": partition.inputs["node"] + nodes_before})
        pieces.append(between_devices | {"node": nodes + nodes_before})
        nodes_before += len(partition.nodes["node_name"])
    return joined(pieces)


def _table(name: str, columns: Columns, **constants: object) -> pa.Table:
    """Builds the Arrow table called `name`. A field that is neither among the columns nor a keyword is NULL."""
    count = len(next(iter(columns.values())))
    schema = SCHEMAS[name]
    return table_of_lists(
        schema, (columns[key].tolist() if key in columns else [constants.get(key)] * count for key in schema.names)
    )
