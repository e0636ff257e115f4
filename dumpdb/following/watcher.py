"""Polls dumps while a job writes them, and ingests the parts that have changed.

A part is a piece of a dump that holds whole runs, such as one run directory. The database is locked only while a batch
of parts is being stored.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from dumpdb.errors import BusyError, InputError
from dumpdb.formats.interface import DumpPart
from dumpdb.formats.problems import Problem
from dumpdb.indexing.dump_ingest import index_dump
from dumpdb.indexing.executors import Workers
from dumpdb.indexing.ingest import load_given_graph, writing
from dumpdb.indexing.options import Options
from dumpdb.indexing.part_search import Discovery, discover
from dumpdb.indexing.summary import IngestSummary
from dumpdb.sources import open_source
from dumpdb.sources.base import Source
from dumpdb.sources.links import LinkGuard
from dumpdb.store.file import Store
from dumpdb.store.writer import UNFINISHED

# The limits of one batch. Queries wait while a batch is stored, and this much takes a second or two.
_BATCH_FILES = 30_000
_BATCH_BYTES = 1 << 30
_MAX_TASKS = 64  # Parts are checked in groups: one task for each of thousands would cost more than the checks.
_PAUSE_FOR_READERS_SECONDS = 0.1  # Lets waiting queries open the database between two batches.
_NEWEST_PARTS = 3  # This many of the newest parts are checked at every poll.


class _Signature(NamedTuple):
    """Totals over a part's files, which change whenever a file appears, grows or is removed."""

    files: int
    size: int
    modified_ns: int  # Summed, like the size.


@dataclass
class _StoredPart:
    """A part's signature when it was last stored, and the `time.monotonic()` of its last change and last check."""

    signature: _Signature
    changed_at: float
    checked_at: float


class Watcher:
    """Ingests the new and changed parts (such as run directories) of the roots at each `poll`."""

    def __init__(self, store: Store, roots: Sequence[str], options: Options, pool: Workers) -> None:
        self._store = store
        self._roots = roots
        self._options = options
        self._pool = pool
        self._graph = load_given_graph(options)
        self._seen: dict[tuple[str, DumpPart], _StoredPart] = {}  # By root and part.

    def poll(self, thorough: bool = False) -> Iterator[IngestSummary]:
        """Stores what is new, and yields the dump's summary after each batch.

        Unless `thorough` is set, a part that has long been unchanged is not checked at every poll.
        """
        for root in self._roots:
            try:
                source = open_source(root)
            except InputError:  # The job has not made it yet.
                continue
            yield from self._store_changes(root, discover(source, self._pool.executor), thorough)

    def _store_changes(self, root: str, discovery: Discovery, thorough: bool) -> Iterator[IngestSummary]:
        """Brings one root's dump up to date with its changed and removed parts, a batch at a time."""
        changed = self._changed(root, discovery, thorough)
        found = {(root, part) for part in discovery.parts}
        gone = [key for key in self._seen if key[0] == root and key not in found] if found else []
        while changed or gone:
            count = batch_length([(signature.files, signature.size) for _, signature in changed])
            batch, rest = changed[:count], changed[count:]
            try:
                summary = self._store_batch(root, discovery, [part for part, _ in batch], is_last=not rest)
            except BusyError:  # A slow query must not end `follow`.
                continue
            if summary.replaced:  # A new training has taken the root, so all its parts must be stored again.
                gone = [key for key in self._seen if key[0] == root]
            for key in gone:
                del self._seen[key]
            gone = []
            now = time.monotonic()
            self._seen.update({(root, part): _StoredPart(signature, now, now) for part, signature in batch})
            changed = self._changed(root, discovery, thorough) if summary.replaced else rest
            yield summary
            time.sleep(_PAUSE_FOR_READERS_SECONDS)

    def _store_batch(self, root: str, discovery: Discovery, parts: list[DumpPart], is_last: bool) -> IngestSummary:
        """Ingests these parts. Until the last batch, a problem row marks the dump as unfinished."""
        problems = list(discovery.problems)
        if not is_last:
            problems.append(Problem(*UNFINISHED))
        so_far = replace(discovery, problems=problems)
        with writing(self._store) as connection:
            return index_dump(connection, root, so_far, self._pool, self._options, self._graph, parts)

    def _changed(self, root: str, discovery: Discovery, thorough: bool) -> list[tuple[DumpPart, _Signature]]:
        """Returns the parts that are new or differ from what was stored, each with its current signature."""
        now = time.monotonic()

        def is_due(part: DumpPart) -> bool:
            """Returns whether to check a part now. The longer it has been unchanged, the less often it is checked."""
            seen = self._seen.get((root, part))
            return seen is None or now - seen.checked_at >= (now - seen.changed_at) / 2

        newest = discovery.parts[-_NEWEST_PARTS:]
        due = [part for part in discovery.parts if thorough or part in newest or is_due(part)]
        group_size = len(due) // _MAX_TASKS + 1
        groups = [due[start : start + group_size] for start in range(0, len(due), group_size)]
        signatures = chain.from_iterable(self._pool.executor.map(partial(_signatures, discovery.source), groups))
        changed = []
        for part, signature in zip(due, signatures, strict=True):
            seen = self._seen.get((root, part))
            if seen and seen.signature == signature:
                seen.checked_at = now
            else:
                changed.append((part, signature))
        return changed


def batch_length(parts: Sequence[tuple[int, int]]) -> int:
    """Returns how many of the first parts fit in a batch, given the files and the bytes of each. One always does."""
    files = size = 0
    for count, (part_files, part_size) in enumerate(parts):
        files += part_files
        size += part_size
        if count and (files > _BATCH_FILES or size > _BATCH_BYTES):
            return count
    return len(parts)


def _signatures(root: Source, parts: Sequence[DumpPart]) -> list[_Signature]:
    return [_signature(root.within(part.directory), part) for part in parts]


def _signature(source: Source, part: DumpPart) -> _Signature:
    """Returns the count, total size and summed modification times of a part's files. `source` is its directory."""
    links = LinkGuard(source.location)
    listing = part.without_foreign(source.scan(""))
    files = size = modified_ns = 0
    while True:
        for stamp in filter(None, source.stamps(listing.files)):
            files += 1
            size += stamp.size
            modified_ns += stamp.modified_ns
        pending = links.directories(source, listing)
        if not pending:
            return _Signature(files, size, modified_ns)
        listing = source.walk(pending, 10_000)
