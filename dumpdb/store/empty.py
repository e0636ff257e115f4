"""Makes empty databases, with the schema and the SQL library installed.

To build one takes longer than a small ingest, so one is kept in dumpdb's cache directory and copied.
"""

import shutil
from contextlib import suppress
from pathlib import Path

import duckdb
import xxhash

from dumpdb.files import cache_directory, replacing
from dumpdb.store import library, versions
from dumpdb.store.scripts import literal, script
from dumpdb.store.write_ahead_log import log_directory
from dumpdb.version import __version__

_OLDEST_DUCKDB = "v1.5.0"  # Python 3.10 has no DuckDB 2, and must be able to open the file too.
# Each of some twenty tables takes at least one block, so DuckDB's 256 KiB would make even a tiny database 7 MB.
# The usual size is the smallest in which DuckDB still packs 64-bit numbers. The small one is for tiny dumps.
BLOCK_BYTES, SMALL_BLOCK_BYTES = 64 << 10, 16 << 10


def write(path: str, block_bytes: int = BLOCK_BYTES) -> None:
    """Writes an empty database to a new file."""
    if cached := _cached(block_bytes):
        shutil.copyfile(cached, path)
    else:
        _make(path, block_bytes)


def load(connection: duckdb.DuckDBPyConnection) -> None:
    """Gives a new in-memory database the tables and the library of an empty one."""
    if cached := _cached(SMALL_BLOCK_BYTES):
        connection.execute(
            f"ATTACH {literal(str(cached))} AS empty (READ_ONLY); COPY FROM DATABASE empty TO memory; DETACH empty"
        )
    else:
        versions.initialise(connection)


def _cached(block_bytes: int) -> Path | None:
    """Returns the cached empty database, building it if it is missing. Returns None if the cache is not writable."""
    cache_key = __version__, versions.FORMAT_VERSION, duckdb.__version__, script("schema"), library.identity()
    path = cache_directory() / "empty" / f"{xxhash.xxh3_64_hexdigest(repr(cache_key).encode())}-{block_bytes}.duckdb"
    with suppress(OSError, duckdb.IOException, duckdb.TransactionException, duckdb.FatalException):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                _make(str(draft), block_bytes)
        return path
    return None


def _make(path: str, block_bytes: int) -> None:
    settings = {"storage_compatibility_version": _OLDEST_DUCKDB, "default_block_size": str(block_bytes)}
    with log_directory(path), duckdb.connect(path, config={**settings}) as connection:
        versions.initialise(connection)
        connection.execute("CHECKPOINT")
