"""Keeps the tracebacks and the source files that clients send ahead of a run, until a graph needs them."""

from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path

from dumpdb.formats.protos import parse
from dumpdb.listening.storage import Storage

_MAX_TRACEBACKS = 64


@dataclass(eq=False)
class Traceback:
    """The stacks of all ops in a client's Python graph, as a working file, and the source files that they name."""

    host: str
    path: Path
    node_names: frozenset[str]
    source_paths: frozenset[str]
    source_files: dict[str, Path] = field(default_factory=dict)  # The working file of each source path.
    owner: object = None  # The client that sent it, once that is known.


class SourceCode:
    """The latest tracebacks of all clients. They come in calls of their own, which tell only the client's host."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._tracebacks: list[Traceback] = []

    def add_traceback(self, host: str, serialized: bytes) -> None:
        """Stores a CallTraceback. Raises Damaged or OSError."""
        message = parse("CallTraceback", serialized)
        log = message.graph_traceback
        if names := frozenset(entry.name for entry in log.log_entries):
            strings = frozenset([*log.id_to_string.values(), *message.origin_id_to_string.values()])
            self._tracebacks.append(Traceback(host, self._storage.working_file([serialized]), names, strings))
            del self._tracebacks[:-_MAX_TRACEBACKS]

    def add_source_files(self, host: str, serialized: bytes) -> None:
        """Stores a DebuggedSourceFiles for the tracebacks that lack its files. Raises Damaged or OSError."""
        source_paths = [file.file_path for file in parse("DebuggedSourceFiles", serialized).source_files]
        lacking = [
            (traceback, source_path)
            for traceback in self._tracebacks
            for source_path in source_paths
            if traceback.host == host
            and source_path in traceback.source_paths
            and source_path not in traceback.source_files
        ]
        if lacking:
            path = self._storage.working_file([serialized])
            for traceback, source_path in lacking:
                traceback.source_files[source_path] = path

    def claim(self, host: str, client: object, node_names: Set[str]) -> Traceback | None:
        """Returns the traceback that names most nodes of a client's new graph, and the latest among equals.

        Only the client's own tracebacks count, and those that no client has claimed yet.
        """
        candidates = [found for found in self._tracebacks if found.host == host and found.owner in (None, client)]
        best = max(reversed(candidates), key=lambda found: len(found.node_names & node_names), default=None)
        if best is None or best.node_names.isdisjoint(node_names):
            return None
        best.owner = client
        return best
