"""Opens connections to a database, in a file or in memory.

DuckDB lets either one process write to a file or many read it, so each connection is held as briefly as possible.
Opening a file also checks that it is dumpdb's, and upgrades it if it is in an older format.
"""

import os
import shutil
import stat
import tempfile
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

import duckdb

from dumpdb.background import preparing
from dumpdb.errors import BusyError, StoreError
from dumpdb.store import drafts, empty, library, memory, versions
from dumpdb.store.scripts import literal, quoted
from dumpdb.store.write_ahead_log import log_directory, log_path

WAIT_SECONDS = 10.0
_HEADER_BYTES = 3 * 4096  # Before the first block.
_MAGIC_OFFSET = 8
_MAGIC = b"DUCK"
# Phrases in DuckDB's errors which mean that another connection has the file.
_BUSY_PHRASES = ("lock", "different configuration", "file handle conflict", "used by another process", "already open")

_duckdb_files: set[tuple[int, int, str]] = set()  # Device, inode and path of the files known to be DuckDB's.
_writer_locks: dict[str, threading.Lock] = {}  # By the real path of the database.


class Store(ABC):
    """A database that connections can be opened to."""

    path: str | None  # None for a database in memory.
    block_bytes = empty.BLOCK_BYTES  # The size of a file's blocks, should it have to be created.
    first_read_blocks_others = False  # Whether the first `reading` after a write keeps other readers out.

    @abstractmethod
    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        """Opens a connection. The caller closes it, or drops it."""

    @abstractmethod
    def close(self) -> None:
        """Releases whatever the store holds between connections."""

    def reading(self) -> AbstractContextManager[duckdb.DuckDBPyConnection]:
        """Opens a connection for the queries of a block."""
        return self.connect()

    @contextmanager
    def writing(self) -> Iterator[duckdb.DuckDBPyConnection]:
        """Yields a connection that no other writer shares. Commits persist if the block raises no error."""
        with self.connect(write=True) as connection:
            yield connection


class MemoryStore(Store):
    """A database in memory, which lasts until it is closed."""

    path = None

    def __init__(self) -> None:
        self._connection = _without_progress_bar(duckdb.connect())
        memory.limit(self._connection)
        empty.load(self._connection)

    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        return _without_progress_bar(self._connection.cursor())

    def close(self) -> None:
        self._connection.close()


class FileStore(Store):
    """A database in a file. The first connection for writing creates the file."""

    path: str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shown = os.fspath(path)  # The path as the user gave it, for messages.
        self.path = os.path.abspath(path)  # Also keeps DuckDB from reading `md:` or `:memory:` into a name.
        if os.sep == "/" and "\\" in self.path:
            raise StoreError(f"{self._shown}: DuckDB would read the backslash as a slash. Name another file with --db.")
        self._copies: dict[tuple[int, int, int], FileStore] = {}  # Upgraded copies, by inode, size and time.

    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        if write:
            drafts.clear_abandoned(self.path)
            if not os.path.exists(self.path) and self._create():
                return self._open(read_only=False)
        # Opening a file for writing can change it, so a read-only connection first checks that it is dumpdb's.
        with ExitStack() as probe:
            with preparing(library.text):
                connection = probe.enter_context(self._open(read_only=True))
            try:
                is_old = versions.stored_version(connection, self._shown) < versions.FORMAT_VERSION
                is_stale = is_old or not library.is_installed(connection)
                if not (write or is_old):
                    memory.limit(connection)
                    _spill_privately(connection)
                    if is_stale:
                        library.lay_over(connection)
                    probe.pop_all()
                    return connection
                self._check_length(connection)
                if not (write or self._is_writable()):
                    return self._upgraded_copy().connect()
            except (duckdb.IOException, duckdb.SerializationException) as error:
                raise self._damaged(first_line(error)) from error
        if is_stale:
            self._migrate()
        return self._open(read_only=False) if write else self.connect()

    @contextmanager
    def writing(self) -> Iterator[duckdb.DuckDBPyConnection]:
        # DuckDB's lock keeps out other processes only. Two threads would share the file, and hand out the same ids.
        lock = _writer_locks.setdefault(os.path.realpath(self.path), threading.Lock())
        if not lock.acquire(timeout=_seconds_to_wait()):
            raise self._busy()
        try:
            with self._log_directory(), self.connect(write=True) as connection:
                memory.limit(connection, memory.WRITE_MEMORY_LIMIT)
                _spill_into(connection, self.path + ".tmp")  # DuckDB's default is wrong for a path with a `?`.
                yield connection
                # Closing would do this too, but says nothing when it fails, and leaves the rows in the log alone.
                connection.execute("CHECKPOINT")
        finally:
            lock.release()

    def close(self) -> None:
        """Does nothing, because the file is open only while a connection is."""

    @contextmanager
    def _log_directory(self) -> Iterator[None]:
        """Provides the directory of the write-ahead log. Raises StoreError if that cannot be made."""
        with ExitStack() as stack:
            try:
                stack.enter_context(log_directory(self.path))
            except OSError as error:
                raise StoreError(
                    f"{self._shown} cannot be written: DuckDB needs {error.filename} for its log "
                    f"({error.strerror}). Name a file with no `?` in its path with --db."
                ) from error
            yield

    def _create(self) -> bool:
        """Creates the file. Returns False if another process has created it first."""
        try:
            with ExitStack() as scratch:
                return drafts.publish(drafts.write(self.path, scratch, self.block_bytes), self.path)
        except (OSError, duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            cause = error.strerror if isinstance(error, OSError) else first_line(error)
            raise StoreError(f"{self._shown} cannot be created: {cause}. Name another file with --db.") from error

    def _is_writable(self) -> bool:
        """Whether the file and its directory may be written. Permission bits are respected even for the superuser."""
        paths = self.path, os.path.dirname(os.path.realpath(self.path))
        return all(os.access(path, os.W_OK) and os.stat(path).st_mode & 0o222 for path in paths)

    def _upgraded_copy(self) -> "FileStore":
        """Returns a temporary copy of a read-only file in an older format. Connecting to the copy upgrades it.

        The copy is reused while the file stays the same, and is deleted with this object.
        """
        status = os.stat(self.path)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns
        if stamp not in self._copies:
            try:
                directory = tempfile.mkdtemp(prefix="dumpdb-")
                weakref.finalize(self, shutil.rmtree, directory, ignore_errors=True)
                copy = shutil.copyfile(self.path, os.path.join(directory, "upgraded.duckdb"))
                with suppress(FileNotFoundError):
                    shutil.copyfile(log_path(self.path), log_path(copy))
            except OSError as error:
                raise StoreError(
                    f"{self._shown} is read-only and in an older format, and no copy can be made to upgrade: "
                    f"{error.strerror}. Set TMPDIR to a directory with room."
                ) from error
            self._copies[stamp] = FileStore(copy)
        return self._copies[stamp]

    def _migrate(self) -> None:
        try:
            with self._log_directory(), self._open(read_only=False) as connection:
                versions.migrate(connection, self._shown)
        except duckdb.Error as error:
            raise StoreError(
                f"{self._shown} cannot be upgraded to format {versions.FORMAT_VERSION}: {first_line(error)}. "
                "What it held is unharmed. Try again, or ingest into another file with --db."
            ) from error

    def _check_length(self, connection: duckdb.DuckDBPyConnection) -> None:
        """Raises StoreError if the file is truncated.

        DuckDB notices a missing block only when it reads that block, and would go on writing to such a file.
        """
        ((block_size, blocks),) = connection.execute(
            "SELECT block_size, total_blocks FROM pragma_database_size() WHERE database_name = current_database()"
        ).fetchall()
        present = (os.path.getsize(self.path) - _HEADER_BYTES) // block_size
        if present >= blocks:
            return
        # A whole file is shorter too, once DuckDB has dropped free blocks from its end.
        tables = connection.execute("SELECT table_name FROM duckdb_tables() WHERE schema_name = 'main'").fetchall()
        used = ["SELECT block_id FROM pragma_metadata_info()"] + [
            f"SELECT unnest([block_id] || additional_block_ids) FROM pragma_storage_info({literal(quoted(table))})"
            for (table,) in tables
        ]
        if connection.execute(f"FROM ({' UNION ALL '.join(used)}) WHERE block_id >= ? LIMIT 1", [present]).fetchall():
            raise self._damaged("its end is missing")

    def _damaged(self, cause: str) -> StoreError:
        return StoreError(f"{self._shown} is damaged: {cause}. Copy it again, or ingest into another file with --db.")

    def _busy(self) -> BusyError:
        return BusyError(
            f"{self._shown} is in use by an ingest, a DuckDB shell or a relation that is still alive. "
            "Try again when that has ended, or set DUMPDB_WAIT to the seconds to wait."
        )

    def _check_magic(self) -> None:
        """Raises StoreError unless the file is a DuckDB database, and BusyError if it cannot be read just now.

        DuckDB itself would open a CSV, Parquet or SQLite file too.
        """
        try:
            # Closing a file drops this process's POSIX locks on it, so one known to be DuckDB's is left alone.
            status = os.stat(self.path)
            identity = status.st_dev, status.st_ino, self.path
            if not stat.S_ISREG(status.st_mode):
                raise StoreError(f"{self._shown} is not a file. Name a database with --db.")
            if identity in _duckdb_files:
                return
            with open(self.path, "rb") as file:
                header = file.read(_MAGIC_OFFSET + len(_MAGIC))
        except FileNotFoundError as error:
            raise StoreError(
                f"{self._shown} does not exist. Make it with `dumpdb ingest ROOT`, or name another with --db."
            ) from error
        except OSError as error:
            if isinstance(error, PermissionError) and os.access(self.path, os.R_OK):  # On Windows, a writer has it.
                raise self._busy() from error
            raise StoreError(f"{self._shown} cannot be read: {error.strerror}. Name another file with --db.") from error
        if header[_MAGIC_OFFSET:] != _MAGIC:
            raise StoreError(f"{self._shown} is not a dumpdb database. Name another file with --db.")
        _duckdb_files.add(identity)

    def _open(self, read_only: bool) -> duckdb.DuckDBPyConnection:
        """Opens the file, and waits for a while if another connection has it."""
        deadline = time.monotonic() + _seconds_to_wait()
        while True:
            try:
                return self._open_at_once(read_only)
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _open_at_once(self, read_only: bool) -> duckdb.DuckDBPyConnection:
        self._check_magic()
        try:
            return _without_progress_bar(duckdb.connect(self.path, read_only=read_only))
        except duckdb.Error as error:
            # Neither the path nor the word "block" may be taken for the word "lock".
            message = str(error).replace(self.path, "").lower().replace("block", "")
            if any(phrase in message for phrase in _BUSY_PHRASES):
                raise self._busy() from error
            raise StoreError(
                f"{self._shown} cannot be opened: {first_line(error)}. Ingest into another file with --db."
            ) from error


@contextmanager
def write_errors(store: Store) -> Iterator[None]:
    """Turns DuckDB's failures to write into a StoreError that says what to do."""
    try:
        yield
    except duckdb.OutOfMemoryException as error:
        raise StoreError(
            f"{store.path or 'The database'} cannot be written: {first_line(error)}. "
            f"What it held is unharmed. {memory.OUT_OF_MEMORY_ADVICE}, and run the command again."
        ) from error
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
        raise StoreError(
            f"{store.path or 'The database'} cannot be written: {first_line(error)}. "
            "What it held is unharmed. Make room, keep any .wal file beside it, and run the command again."
        ) from error


def first_line(error: Exception) -> str:
    """Returns the first line of an error's message without its full stop, for use inside a sentence."""
    return str(error).partition("\n")[0].rstrip(".")


def _seconds_to_wait() -> float:
    text = os.environ.get("DUMPDB_WAIT") or str(WAIT_SECONDS)
    with suppress(ValueError):
        if float(text) >= 0:
            return min(float(text), threading.TIMEOUT_MAX)
    raise StoreError(f"DUMPDB_WAIT is '{text}'. Set it to a number of seconds.")


def _spill_privately(connection: duckdb.DuckDBPyConnection) -> None:
    """Gives a reader its own folder for data that does not fit in memory.

    By default all readers of a file share one folder beside it, in a directory that may be read-only.
    """
    with suppress(FileNotFoundError):  # There may be no temporary directory.
        _spill_into(connection, os.path.join(tempfile.gettempdir(), f"dumpdb-spill-{os.urandom(8).hex()}"))


def _spill_into(connection: duckdb.DuckDBPyConnection, directory: str) -> None:
    with suppress(duckdb.NotImplementedException):  # Another connection of this process has spilled already.
        connection.execute(f"SET temp_directory = {literal(directory)}")


def _without_progress_bar(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    # The bar would land among the rows on stdout. In Jupyter without ipywidgets there is none, and to set it fails.
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
    return connection
