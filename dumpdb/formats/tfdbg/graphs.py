"""Combines a run's partition graphs, one for each device, into the rows of one graph: nodes, edges and watches."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

import pyarrow as pa
import xxhash

from dumpdb.caches import BoundedCache
from dumpdb.formats.arrow_tables import Edge, NodeContext, graph_identity, graph_tables
from dumpdb.formats.tfdbg.fingerprint import fingerprint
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
    owners = {(partition.device, name): partition for partition in reversed(partitions) for name in partition.nodes}
    senders = {}
    next_iteration_nodes = {}
    for partition in partitions:
        for channel, name in partition.sends.items():
            senders[channel] = partition.device, name
        next_iteration_nodes[partition] = {
            node.node_name for node in partition.nodes.values() if "NextIteration" in (node.op_type or "")
        }
    nodes, edges, digests = [], [], []
    for device, name in sorted(owners):
        owner = owners[device, name]
        nodes.append(owner.nodes[name])
        digests.append(owner.digests[name])
        for edge in owner.inputs[name]:
            edges.append(edge._replace(carried="iteration") if edge.src_node in next_iteration_nodes[owner] else edge)
        if sender := senders.get(owner.receives.get(name, ())):
            edges.append(Edge(*sender, 0, device, name, 0, "device"))
    by_key = {key: watch for partition in reversed(partitions) for key, watch in partition.watches.items()}
    watches = [by_key[key] for key in sorted(by_key) if by_key[key].watch_key not in disabled_watches]
    nodes_without_context = [node[: -len(NodeContext._fields)] for node in nodes]
    graph_id = graph_identity([nodes_without_context, [edge.identity() for edge in edges], watches, digests])
    return CombinedGraph(graph_id, graph_tables(graph_id, "tensorflow", nodes=nodes, edges=edges, watches=watches))
