"""A database file that answers its first question on the connection of the ingest, while the checkpoint runs.

To close the file and open it again takes longer than a small query, and the checkpoint uses only one core.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import duckdb

from dumpdb.store import memory
from dumpdb.store.file import FileStore, write_errors

if TYPE_CHECKING:
    from concurrent.futures import Future

_LOG_LIMIT = "64MB"  # A commit that takes the log beyond this makes the checkpoint itself.


class HandoverStore(FileStore):
    """A FileStore whose `writing` returns once the rows are committed. `close` waits for the checkpoint.

    Other processes cannot open the file until the checkpoint has ended and the first reader's connection is closed.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._reader: duckdb.DuckDBPyConnection | None = None
        self._checkpoint: Future[None] | None = None

    @contextmanager
    def writing(self) -> Iterator[duckdb.DuckDBPyConnection]:
        from concurrent.futures import ThreadPoolExecutor

        self.close()
        with ExitStack() as open_file:
            connection = open_file.enter_context(super().writing())
            connection.execute(f"SET checkpoint_threshold = '{_LOG_LIMIT}'")
            yield connection
            self._reader = self._open(read_only=False)  # Within one process, this shares the open file.
            self._reader.execute("RESET memory_limit; RESET threads")
            memory.limit(self._reader)
            self._reader.execute("BEGIN TRANSACTION READ ONLY")
            thread = ThreadPoolExecutor(1, "checkpoint")
            self._checkpoint = thread.submit(open_file.pop_all().close)
            thread.shutdown(wait=False)

    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        if self._reader and not write:
            reader, self._reader = self._reader, None
            return reader
        self.close()
        return super().connect(write)

    def close(self) -> None:
        """Releases the file. Raises StoreError if the checkpoint has failed."""
        reader, checkpoint = self._reader, self._checkpoint
        self._reader = self._checkpoint = None
        if reader:
            reader.close()
        if checkpoint:
            with write_errors(self):
                checkpoint.result()
