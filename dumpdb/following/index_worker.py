"""The process that indexes a listener's dump, so that indexing never holds up the threads that answer clients.

It reads pickled requests on standard input, and writes a pickled answer to each. It ends at None, or when its input
ends, as it does if the listener is killed.
"""

import os
import pickle
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dumpdb.errors import DumpdbError, unwarned
from dumpdb.formats.problems import Problem
from dumpdb.indexing.dump_ingest import index_dump
from dumpdb.indexing.executors import Workers, workers
from dumpdb.indexing.ingest import writing
from dumpdb.indexing.options import Options
from dumpdb.indexing.part_search import discover
from dumpdb.indexing.summary import IngestSummary
from dumpdb.sources import open_source
from dumpdb.store.file import FileStore

_NICENESS = 8  # It gives way to the listener and the job, but holds the database, so it must not starve.


class IndexRequest(NamedTuple):
    """Asks to ingest some run directories of a dump."""

    root: str
    database: str
    directories: Sequence[str]  # Relative to the root.
    problems: Sequence[Problem]  # Those of the dump as a whole.
    replaced_roots: Sequence[Path]  # The dumps that this one replaces in the database.


def index(request: IndexRequest, pool: Workers) -> IngestSummary:
    discovery = discover(open_source(request.root), pool.executor)
    discovery = replace(discovery, problems=[*discovery.problems, *request.problems])
    wanted = set(request.directories)
    parts = [part for part in discovery.parts if part.directory in wanted]
    with writing(FileStore(request.database)) as connection, unwarned():
        for root in request.replaced_roots:
            connection.execute("UPDATE stored_dumps SET replaced = true WHERE root = ?", [os.path.realpath(root)])
        return index_dump(connection, request.root, discovery, pool, Options(), None, parts)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C it still has the last runs to index.
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    with workers(1, None) as pool, suppress(EOFError, BrokenPipeError):
        while fields := pickle.load(sys.stdin.buffer):
            request = IndexRequest(*fields)
            try:
                answer: IngestSummary | DumpdbError = index(request, pool)
            except DumpdbError as error:
                answer = error
            sys.stdout.buffer.write(pickle.dumps(answer))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
