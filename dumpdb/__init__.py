"""Index TensorFlow debugger dumps into DuckDB, and find where a NaN came from."""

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
    from dumpdb.query.datum import Datum
    from dumpdb.query.graph import Node
    from dumpdb.query.rows import Answer, Row
    from dumpdb.record_block import Recording, record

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
    "Node",
    "NotFoundError",
    "QueryError",
    "Recording",
    "Row",
    "StorageError",
    "StoreError",
    "TensorUnavailableError",
    "follow",
    "ingest",
    "open",
    "record",
]

# Imported on first use, so that a worker that only reads files never loads DuckDB.
_HOMES = {
    "ingest": "api",
    "open": "api",
    "follow": "following",
    "record": "record_block",
    "Recording": "record_block",
    "Database": "database",
    "Datum": "query.datum",
    "Node": "query.graph",
    "Answer": "query.rows",
    "Row": "query.rows",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dumpdb' has no attribute '{name}'")
    return getattr(import_module(f"dumpdb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
