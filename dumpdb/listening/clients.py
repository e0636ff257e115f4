"""Finds the client that a run comes from, and the graphs that it runs.

Each run comes on a new connection, which tells only the client's host and the path in its URL. Graphs come only with
their first run. So a later run is matched by its feeds and fetches, and by its counters. If that leaves several
clients, as with replicas in lockstep, the run's tensors decide.
"""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dumpdb.formats.protos import parse
from dumpdb.formats.tfdbg import file_names
from dumpdb.formats.tfdbg.partitions import parse_partition
from dumpdb.listening.events import CoreMetadata, DebugWatch, GraphChunk
from dumpdb.listening.source_code import Traceback
from dumpdb.listening.watches import States

_MAX_EXECUTORS = 256
_ACTIVE_SECONDS = 2  # A client whose last run ended this much earlier than another's has probably stopped.
_UNSAFE_CHARACTERS = re.compile(r"[^A-Za-z0-9_-]+")

# The size of the first tensor that each watch sent in a run, and a hash of its elements if it is small.
RunSignature = Mapping[DebugWatch, tuple[int, int | None]]


@dataclass(frozen=True)
class Graph:
    """The partition graph of one device, as a working file, with the facts that the listener needs of it."""

    path: Path
    device: str
    file_name: str
    node_names: frozenset[str]
    constants: frozenset[str]  # The names of the nodes whose values never change.
    watches: frozenset[DebugWatch]
    gated_watches: Sequence[DebugWatch]


def read_graph(path: Path, chunk: GraphChunk) -> Graph:
    """Parses the working file of a graph, given any of its chunks. Raises Damaged or OSError."""
    partition = parse_partition(parse("Event", path.read_bytes()).graph_def, chunk.device)
    is_gated = {DebugWatch(*watch[1:4]): watch.gated_grpc for watch in partition.watch_rows()}
    return Graph(
        path,
        chunk.device,
        file_names.graph_file_name(chunk.graph_hash, chunk.time),
        partition.node_names(),
        partition.constants(),
        frozenset(is_gated),
        sorted(filter(is_gated.__getitem__, is_gated)),
    )


class DisabledWatches(NamedTuple):
    """The gated watches of an executor that are off."""

    states: States  # Those from which the list was made.
    text: bytes  # A line for each watch key.
    path: Path | None  # The working file with that text; None if it is empty.


@dataclass(eq=False)
class Client:
    """A process that sends runs."""

    host: str
    url_path: str
    directory: str  # Where its run directories are, relative to the dump's root.
    last_run_index: int = -1  # TensorFlow counts the runs of all sessions of a process together.
    open_runs: int = 0
    ended_at: float = 0  # The `time.monotonic()` at which its last run ended.


@dataclass(eq=False)
class Executor:
    """The graphs that serve a client's runs with the same feeds, fetches and watches."""

    client: Client
    request: tuple[tuple[str, ...], ...]
    graphs: list[Graph]
    traceback: Traceback | None = None
    next_step_index: int = 0
    last_signature: RunSignature = field(default_factory=dict)
    is_guessed: bool = False  # Whether an open run is taken to be its own for now.
    was_ambiguous: bool = False
    disabled_watches: DisabledWatches | None = None  # In its last run.

    def mismatches(self, signature: RunSignature) -> tuple[int, int]:
        """Counts the tensors of a run that its graphs cannot have sent, and then those unlike its last run's."""
        last = self.last_signature
        impossible = sum(
            not any(watch in graph.watches for graph in self.graphs)
            or (any(watch.node_name in graph.constants for graph in self.graphs) and last.get(watch, seen) != seen)
            for watch, seen in signature.items()
        )
        unlike = sum(watch not in signature or signature[watch][0] != size for watch, (size, _) in last.items())
        return impossible, unlike


class Clients:
    """The latest executors of all clients. It is not thread-safe: the caller holds a lock."""

    def __init__(self) -> None:
        self._executors: list[Executor] = []  # The one that was used last comes last.
        self._directories: set[str] = set()

    def candidates(self, host: str, core: CoreMetadata, graphs: Sequence[Graph]) -> list[Executor]:
        """Returns the executors that a run may belong to, the likeliest first. There is at least one.

        `graphs` are those that came with the run.
        """
        nearby = [
            found for found in self._executors if (found.client.host, found.client.url_path) == (host, core.url_path)
        ]
        alike = [found for found in nearby if found.request == core.request]
        if graphs or not alike or core.executor_step_index == 0:
            executor = Executor(self._client_of_new_graphs(host, core, graphs, nearby), core.request, list(graphs))
            self._executors = [*self._executors[1 - _MAX_EXECUTORS :], executor]
            return [executor]
        in_step = [
            found
            for found in alike
            if found.next_step_index == core.executor_step_index and _may_be_next(found.client, core)
        ]
        if not in_step:  # A run has failed before its start was sent, or has gone to another listener.
            return [min(reversed(alike), key=lambda found: abs(found.next_step_index - core.executor_step_index))]
        active = active_among(in_step)
        return sorted(in_step, key=lambda found: (found not in active, found.is_guessed, found.client.ended_at))

    def begin_run(self, executor: Executor, core: CoreMetadata) -> None:
        """Notes that a run belongs to an executor."""
        executor.next_step_index = core.executor_step_index + 1
        executor.client.last_run_index = core.session_run_index
        executor.client.open_runs += 1
        self._executors = [*(other for other in self._executors if other is not executor), executor]

    def end_run(self, executor: Executor, signature: RunSignature) -> None:
        """Notes that the stream of a run has ended."""
        executor.last_signature = signature
        executor.client.open_runs -= 1
        executor.client.ended_at = time.monotonic()

    def _client_of_new_graphs(
        self, host: str, core: CoreMetadata, graphs: Sequence[Graph], nearby: Sequence[Executor]
    ) -> Client:
        """Returns the known client that shares most nodes with the graphs, or a new one if none can have sent them."""
        names = frozenset().union(*(graph.node_names for graph in graphs))
        shared_nodes: dict[Client, int] = {}
        for executor in nearby:
            shared = sum(len(graph.node_names & names) for graph in executor.graphs)
            shared_nodes[executor.client] = max(shared, shared_nodes.get(executor.client, 0))
        # A client that has graphs for this request needs others only if it has just changed its watches.
        served = {executor.client for executor in nearby if executor.request == core.request}
        possible = [
            client
            for client in shared_nodes
            if _may_be_next(client, core)
            and (client not in served or client.last_run_index + 1 == core.session_run_index)
        ]
        if possible:
            return max(possible, key=lambda client: (shared_nodes[client], client.last_run_index))
        return Client(host, core.url_path, self._new_directory(core.url_path))

    def _new_directory(self, url_path: str) -> str:
        """Names a new client's directory after the path in its URL. The first one without a path gets the root."""
        name = _UNSAFE_CHARACTERS.sub("_", url_path[:100]).strip("_")
        if file_names.RUN_DIRECTORY.fullmatch(name):
            name = f"client-{name}"
        directory, number = name, 1
        while directory.lower() in self._directories:
            number += 1
            directory = f"{name or 'client'}-{number}"
        self._directories.add(directory.lower())
        return directory


def active_among(executors: Sequence[Executor]) -> list[Executor]:
    """Returns the executors whose clients ran about as recently as the most recent one."""
    latest = max(executor.client.ended_at for executor in executors)
    return [executor for executor in executors if executor.client.ended_at >= latest - _ACTIVE_SECONDS]


def _may_be_next(client: Client, core: CoreMetadata) -> bool:
    return not client.open_runs and client.last_run_index < core.session_run_index
