"""Connections to a database. DuckDB lets one process write or many read, so each is held as briefly as can be."""

import os
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import duckdb

from dumpdb.errors import BusyError, StoreError
from dumpdb.store import versions

WAIT_SECONDS = 10.0
_OLDEST_DUCKDB = "v1.5.0"  # Python 3.10 has no DuckDB 2, and must be able to open the file too.
_MAGIC_AT, _MAGIC = 8, b"DUCK"
_BUSY_SIGNS = ("lock", "different configuration", "file handle conflict", "used by another process", "already open")


class Store(ABC):
    path: str | None

    @abstractmethod
    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        """The caller closes the connection, or drops it."""

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """For a caller that is likely to write soon, and has other work to do first."""
        yield


class MemoryStore(Store):
    path = None

    def __init__(self) -> None:
        self._connection = _quiet(duckdb.connect())
        versions.initialise(self._connection)

    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        return _quiet(self._connection.cursor())

    def close(self) -> None:
        self._connection.close()


class FileStore(Store):
    path: str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shown = os.fspath(path)
        self.path = os.path.abspath(path)  # Also keeps DuckDB from reading `md:` or `:memory:` into a name.
        self._draft: Future[str] | None = None

    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        if write and not os.path.exists(self.path):
            self._create()
        else:
            self._check_magic()
            # Opening a file for writing can change it, so whose it is gets settled read-only.
            connection = self._open(read_only=True)
            try:
                versions.stored_version(connection, self._shown)
            except BaseException:
                connection.close()
                raise
            if not write:
                return connection
            connection.close()
        return self._open(read_only=False)

    def close(self) -> None:
        """Nothing is held between calls."""

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Drafts a missing database on another core. If nothing is written after all, nothing is left."""
        if os.path.exists(self.path):
            yield
            return
        with ExitStack() as scratch, ThreadPoolExecutor(1) as background:
            self._draft = background.submit(self._write_draft, scratch)
            try:
                yield
            finally:
                self._draft = None

    def _write_draft(self, scratch: ExitStack) -> str:
        directory = scratch.enter_context(
            tempfile.TemporaryDirectory(prefix=".dumpdb-", dir=os.path.dirname(self.path))
        )
        draft = os.path.join(directory, "draft.duckdb")
        with duckdb.connect(draft, config={"storage_compatibility_version": _OLDEST_DUCKDB}) as connection:
            versions.initialise(connection)
            connection.execute("CHECKPOINT")
        return draft

    def _create(self) -> None:
        """Builds the file beside its place and moves it there, so that no half-made database is ever seen."""
        try:
            with ExitStack() as scratch:
                draft = self._draft.result() if self._draft else self._write_draft(scratch)
                _publish(draft, self.path)
                shutil.rmtree(os.path.dirname(draft))
        except (OSError, duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            cause = error.strerror if isinstance(error, OSError) else first_line(error)
            raise StoreError(f"{self._shown} cannot be created: {cause}. Name another file with --db.") from error

    def _check_magic(self) -> None:
        """DuckDB would open a CSV, Parquet or SQLite file too."""
        try:
            # Closing a file drops this process's POSIX locks on it, so one known to be DuckDB's is left alone.
            identity = (status := os.stat(self.path)).st_dev, status.st_ino, self.path
            if identity in _duckdb_files:
                return
            with open(self.path, "rb") as file:
                header = file.read(_MAGIC_AT + len(_MAGIC))
        except FileNotFoundError as error:
            raise StoreError(
                f"{self._shown} does not exist. Make it with `dumpdb ingest ROOT`, or name another with --db."
            ) from error
        except OSError as error:
            raise StoreError(f"{self._shown} cannot be read: {error.strerror}. Name another file with --db.") from error
        if header[_MAGIC_AT:] != _MAGIC:
            raise StoreError(f"{self._shown} is not a dumpdb database. Name another file with --db.")
        _duckdb_files.add(identity)

    def _open(self, read_only: bool) -> duckdb.DuckDBPyConnection:
        deadline = time.monotonic() + float(os.environ.get("DUMPDB_WAIT", WAIT_SECONDS))
        while True:
            try:
                return _quiet(duckdb.connect(self.path, read_only=read_only))
            except duckdb.Error as error:
                if not any(
                    sign in str(error).replace(self.path, "").lower().replace("block", "") for sign in _BUSY_SIGNS
                ):
                    raise StoreError(
                        f"{self._shown} cannot be opened: {first_line(error)}. Ingest into another file with --db."
                    ) from error
                if time.monotonic() > deadline:
                    raise BusyError(
                        f"{self._shown} is in use by an ingest, a DuckDB shell or a relation that is still alive. "
                        "Try again when that has ended, or set DUMPDB_WAIT to the seconds to wait."
                    ) from error
                time.sleep(0.02)


_duckdb_files: set[tuple[int, int, str]] = set()


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def _publish(draft: str, path: str) -> None:
    """Leaves a database alone that another process made meanwhile."""
    with suppress(FileNotFoundError):
        if not os.path.exists(path):
            os.remove(path + ".wal")  # The log of a deleted database must not be replayed into the new one.
    try:
        os.link(draft, path)
    except OSError:  # The file is there by now, or the file system has no hard links.
        if not os.path.exists(path):
            os.replace(draft, os.path.realpath(path))


def _quiet(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    connection.execute("SET enable_progress_bar = false")  # It would land among the rows on stdout.
    return connection
