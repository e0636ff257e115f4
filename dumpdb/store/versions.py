"""The database format's version, and the way from an older one to the current one."""

import duckdb

from dumpdb import __version__
from dumpdb.errors import StoreError
from dumpdb.store import schema

FORMAT_VERSION = 1


def initialise(connection: duckdb.DuckDBPyConnection) -> None:
    connection.begin()
    schema.create_tables(connection)
    schema.install_library(connection)
    connection.execute("INSERT INTO dumpdb_info VALUES (?, ?)", [FORMAT_VERSION, __version__])
    connection.commit()


def stored_version(connection: duckdb.DuckDBPyConnection, path: str) -> int:
    try:
        ((version, written_by),) = connection.execute("SELECT format_version, written_by FROM dumpdb_info").fetchall()
    except (duckdb.CatalogException, duckdb.BinderException, ValueError) as error:
        raise StoreError(f"{path} is a DuckDB database, but not dumpdb's. Name another file with --db.") from error
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} was written by dumpdb {written_by} in format {version}, and dumpdb {__version__} reads formats "
            f"up to {FORMAT_VERSION}. Upgrade dumpdb, or ingest into another file with --db."
        )
    return int(version)
