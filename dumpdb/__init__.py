"""Finds where a NaN came from in a PyTorch, Keras or TensorFlow training run.

dumpdb reads two kinds of input: its own recordings of unchanged training programs, and the dumps of TensorFlow's
debuggers (tfdbg and Debugger V2). It indexes both in a DuckDB database, with a row of statistics for each tensor.

    record    Records the training inside a `with` block.
    replay    Runs a recording's failing step on today's code.
    restore   Puts a recording's last good state into a model and its optimizer.
    ingest    Indexes recordings and dumps, and returns a Database.
    open      Opens a database file that an ingest wrote.
    follow    Keeps a database up to date while a job writes.
    listen    Receives what TensorFlow's debugger sends to a grpc:// URL, as a dump.
    Database  Answers questions: why, health, find, diff, sql and more.

For example:

    with dumpdb.record("dumps/train") as recording:
        train()
    print(recording.database.why())

    print(dumpdb.ingest("path/to/dump").why())

Every error that dumpdb raises on purpose derives from DumpdbError.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dumpdb.errors import (
    BusyError,
    ClusterError,
    DumpdbError,
    DumpdbWarning,
    IncompleteDumpError,
    InputError,
    NotFoundError,
    QueryError,
    StorageError,
    StoreError,
    TensorUnavailableError,
)
from dumpdb.version import __version__ as __version__

if TYPE_CHECKING:
    from dumpdb.api import ingest, open
    from dumpdb.database import Database
    from dumpdb.following import follow
    from dumpdb.listener import Listener, listen
    from dumpdb.query.datum import Datum
    from dumpdb.query.graph import Node
    from dumpdb.query.rows import Answer, Row
    from dumpdb.record_block import Recording, record
    from dumpdb.replaying import Replay, replay
    from dumpdb.restoring import ResumePoint, restore

__all__ = [
    "Answer",
    "BusyError",
    "ClusterError",
    "Database",
    "Datum",
    "DumpdbError",
    "DumpdbWarning",
    "IncompleteDumpError",
    "InputError",
    "Listener",
    "Node",
    "NotFoundError",
    "QueryError",
    "Recording",
    "Replay",
    "ResumePoint",
    "Row",
    "StorageError",
    "StoreError",
    "TensorUnavailableError",
    "follow",
    "ingest",
    "listen",
    "open",
    "record",
    "replay",
    "restore",
]

# The module that defines each name. It is imported on first use, so that a worker that only reads files never
# loads DuckDB.
_LAZY_IMPORTS = {
    "ingest": "api",
    "open": "api",
    "follow": "following",
    "listen": "listener",
    "Listener": "listener",
    "record": "record_block",
    "Recording": "record_block",
    "replay": "replaying",
    "Replay": "replaying",
    "restore": "restoring",
    "ResumePoint": "restoring",
    "Database": "database",
    "Datum": "query.datum",
    "Node": "query.graph",
    "Answer": "query.rows",
    "Row": "query.rows",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'dumpdb' has no attribute '{name}'")
    return getattr(import_module(f"dumpdb.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
