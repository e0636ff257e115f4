"""`dumpdb.open` and `dumpdb.ingest`, the two ways to get a Database, and checks that go with an ingest."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from dumpdb.database import Database
from dumpdb.errors import IncompleteDumpError, InputError, warn
from dumpdb.query import find
from dumpdb.query.session import matching, session_of
from dumpdb.sources import shown
from dumpdb.store.file import FileStore, MemoryStore, Store
from dumpdb.text import counted

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client

    from dumpdb.indexing.options import Options
    from dumpdb.indexing.summary import IngestSummary, OnProgress

Location = str | os.PathLike[str]
DEFAULT_DATABASE = "dump.duckdb"
_PROBLEMS_SHOWN = 5


def open(database: Location = DEFAULT_DATABASE) -> Database:
    """Opens a database file that `ingest`, `dumpdb ingest` or `dumpdb run` wrote.

    The file is locked only while a method runs, so there is no need to close the Database. Raises StoreError if the
    file is missing or is not a dumpdb database.
    """
    store = FileStore(database)
    store.connect().close()
    return Database(store)


def ingest(
    root: Location | Iterable[Location],
    *more_roots: Location,
    database: Location | None = None,
    name: str | None = None,
    graphs: Location | Sequence[bytes] | None = None,
    stats: bool = True,
    strict: bool = False,
    jobs: int | None = None,
    executor: "Executor | Client | None" = None,
    scheduler: str | None = None,
    on_progress: "OnProgress | None" = None,
) -> Database:
    """Indexes recordings or TensorFlow debugger dumps, and returns the Database.

    Each root becomes one dump. Ingesting a root again adds only what is new. The dump's files are never changed. A
    damaged file does not stop the ingest: it gives a DumpdbWarning and a row of `Database.problems`.

    Args:
        root: One run, a directory of runs or a tree of those, or a list of such roots. A root may be a directory,
            a tar or zip file, or an s3://, gs:// or hdfs:// URL.
        database: The file to create or add to. By default the index is kept in memory.
        name: The dump's name in the database. By default it is the root's base name.
        graphs: A serialized RunMetadata file, or a list of serialized GraphDefs, for runs that hold no graphs.
        stats: If False, no tensor values are read now. Statistics are computed when a question needs them.
        strict: If True, missing or damaged data raises IncompleteDumpError, after the rest has been stored.
        jobs: The number of workers that read files. By default there are enough to use every core.
        executor: A concurrent.futures.Executor or a Dask Client to read with.
        scheduler: The address of a Dask scheduler whose cluster is to do the reading.
        on_progress: Called with the number of files read so far and an estimate of their total.
    """
    from dumpdb.indexing.options import Options

    roots = list_of_roots(root, more_roots)
    store = MemoryStore() if database is None else FileStore(database)
    db = ingest_into(store, roots, Options(name, graphs, stats, jobs, executor, on_progress, scheduler))
    if strict:
        require_complete(db.ingested)
    return db


def ingest_into(store: Store, roots: Sequence[str], options: "Options") -> Database:
    """Indexes the roots in a store, and warns of their problems."""
    from dumpdb.indexing.ingest import index

    db = Database(store, index(store, roots, options))
    report_problems(db, db.ingested)
    return db


def check_search(database: Location, filter: str | find.Predicate, where: str | None, excluded: str | None) -> None:
    """Validates the arguments of `find`, so that a mistake raises its error before a slow ingest starts."""
    matching(excluded or "", ())
    if where or not (callable(filter) or filter == find.DEFAULT_FILTER):
        # A condition may use tables and macros that the user has added to the file.
        store = FileStore(database) if os.path.exists(database) else MemoryStore()
        with closing(store), session_of(store) as session:
            find.check_test(session, find.Selection(filter=filter, where=where))


def check_writable(database: Location) -> None:
    """Raises StoreError if the database cannot be written, so that a job learns of it before hours of training."""
    FileStore(database).connect(write=True).close()


def list_of_roots(root: Location | Iterable[Location], more_roots: Iterable[Location]) -> list[str]:
    """Flattens the positional arguments of `ingest` or `follow` into a list of strings, none of them empty."""
    first_roots = [root] if isinstance(root, str | os.PathLike) else root
    roots = [os.fspath(location) for location in (*first_roots, *more_roots)]
    if not roots or "" in roots:
        raise InputError("There is nothing to ingest. Give the directory of a dump or a recording.")
    return roots


def report_problems(db: Database, summaries: Iterable["IngestSummary"]) -> None:
    """Issues a warning for each of a dump's first few problems, and one that counts the rest, for every summary."""
    for summary in summaries:
        if not summary.notes + summary.losses:
            continue
        problems = db.problems(dump=summary.dump)
        for problem in problems[:_PROBLEMS_SHOWN]:
            path = shown(summary.root) if problem.path == "." else f"{shown(summary.root)}/{problem.path}"
            warn(f"{path}: {problem.message}")
        if more := problems[_PROBLEMS_SHOWN:]:
            warn(f"Dump '{summary.dump}' has {counted(len(more), 'more problem')}. The table problems lists all.")


def require_complete(summaries: Iterable["IngestSummary"]) -> None:
    """Raises IncompleteDumpError if any of the ingested dumps has missing or damaged data."""
    if count := sum(summary.losses for summary in summaries):
        raise IncompleteDumpError(
            f"The ingest found missing or damaged data in {counted(count, 'place')}. "
            "The table problems has the details."
        )
