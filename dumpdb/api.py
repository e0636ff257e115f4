"""The two ways to get a database."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from dumpdb.database import Database
from dumpdb.errors import IncompleteDumpError, InputError, warn
from dumpdb.store.file import FileStore, MemoryStore
from dumpdb.text import counted

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from dumpdb.indexing.progress import OnProgress

Location = str | os.PathLike[str]
DEFAULT_DATABASE = "dump.duckdb"
_PROBLEMS_SHOWN = 5


def open(database: Location = DEFAULT_DATABASE) -> Database:
    """A database that `ingest` wrote."""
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
    executor: "Executor | None" = None,
    on_progress: "OnProgress | None" = None,
) -> Database:
    """Indexes each root as a dump, in memory or in the file `database`. Run again, it adds only what is new.

    A root is one run, a directory of runs, or a tree of those. `graphs` is a serialized RunMetadata file, or a list
    of serialized GraphDefs, for runs that hold no graphs. With `stats=False` no values are read. Problems become
    rows and warnings; with `strict`, a loss also raises IncompleteDumpError once the rest is stored.
    """
    from dumpdb.indexing.pipeline import Options, index

    roots = [
        os.fspath(each) for each in ([root] if isinstance(root, str | os.PathLike) else list(root)) + [*more_roots]
    ]
    if not roots:
        raise InputError("There is nothing to ingest. Give at least one root.")
    store = MemoryStore() if database is None else FileStore(database)
    db = Database(store, index(store, roots, Options(name, graphs, stats, jobs, executor, on_progress)))
    report_problems(db, strict)
    return db


def report_problems(db: Database, strict: bool = False) -> None:
    for summary in db.ingested:
        if not summary.notes + summary.losses:
            continue
        problems = db.problems(dump=summary.dump)
        for problem in problems[:_PROBLEMS_SHOWN]:
            warn(f"{summary.root}{'' if problem.path == '.' else '/' + problem.path}: {problem.message}")
        if more := problems[_PROBLEMS_SHOWN:]:
            warn(f"Dump '{summary.dump}' has {counted(len(more), 'more problem')}. The table problems lists all.")
    if strict and (losses := sum(summary.losses for summary in db.ingested)):
        raise IncompleteDumpError(f"The ingest met {counted(losses, 'loss', 'losses')}. The table problems lists them.")
