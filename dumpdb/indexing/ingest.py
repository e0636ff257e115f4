"""Runs an ingest: searches each root for parts, reads what is new in them, and stores the rows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import duckdb

from dumpdb.background import preparing
from dumpdb.errors import InputError
from dumpdb.formats import all_formats
from dumpdb.formats.interface import UserGraph
from dumpdb.indexing.cluster import chosen_workers
from dumpdb.indexing.options import Options
from dumpdb.indexing.part_search import discover
from dumpdb.indexing.summary import IngestSummary
from dumpdb.sources import open_source, shown
from dumpdb.sources.base import reason
from dumpdb.store import empty
from dumpdb.store.file import Store, write_errors


def index(store: Store, roots: Sequence[str], options: Options) -> list[IngestSummary]:
    """Ingests each root as a dump, and returns a summary of each."""
    graph = load_given_graph(options.checked(roots))
    with chosen_workers(options.jobs, options.executor, options.scheduler) as pool:
        # Every root is checked before the database is touched.
        found = [discover(open_source(root), pool.executor) for root in roots]
        for root, discovery in zip(roots, found, strict=True):
            discovery.require_dump(shown(root))
        if store.path and not os.path.exists(store.path) and all(discovery.is_tiny() for discovery in found):
            store.block_bytes = empty.SMALL_BLOCK_BYTES
        with preparing(lambda: import_module("dumpdb.indexing.dump_ingest")), writing(store) as connection:
            from dumpdb.indexing.dump_ingest import index_dump

            return [
                index_dump(connection, root, discovery, pool, options, graph)
                for root, discovery in zip(roots, found, strict=True)
            ]


@contextmanager
def writing(store: Store) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yields a connection for writing, and turns DuckDB's failures into errors that say what to do."""
    try:
        with write_errors(store), store.writing() as connection:
            yield connection
    except (RuntimeError, duckdb.InvalidInputException) as error:
        # DuckDB's forms of Ctrl-C: during a query, and while Python hands it rows.
        if str(error) == "Query interrupted" or "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


def load_given_graph(options: Options) -> UserGraph | None:
    """Reads the `graphs` option: the user's graph for runs that were dumped without one. Returns None if unset."""
    if options.graphs is None:
        return None
    read = next(dump_format.read_given_graph for dump_format in all_formats() if dump_format.read_given_graph)
    if not isinstance(options.graphs, str | os.PathLike):
        return read(options.graphs, "The list of graphs")
    path = os.fspath(options.graphs)
    try:
        serialized = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {reason(error)}. Give a serialized RunMetadata.") from error
    return read(serialized, path)
