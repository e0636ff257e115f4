"""A database file that answers its first question on the connection of the ingest, while the checkpoint runs.

To close the file and open it again takes longer than a small query, and the checkpoint uses only one core.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import duckdb

from dumpdb.store import memory
from dumpdb.store.file import FileStore, write_errors

if TYPE_CHECKING:
    from concurrent.futures import Future

_LOG_LIMIT = "64MB"  # A commit that takes the log beyond this makes the checkpoint itself.


class HandoverStore(FileStore):
    """A FileStore whose `writing` returns once the rows are committed. `close` waits until the file is released.

    Other processes cannot open the file until the checkpoint and the first `reading` block have both ended.
    """

    first_read_blocks_others = True

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)
        self._reader: duckdb.DuckDBPyConnection | None = None
        self._closings: list[Future[None]] = []

    @contextmanager
    def writing(self) -> Iterator[duckdb.DuckDBPyConnection]:
        self.close()
        with ExitStack() as open_file:
            connection = open_file.enter_context(super().writing())
            connection.execute(f"SET checkpoint_threshold = '{_LOG_LIMIT}'")
            yield connection
            self._reader = self._open(read_only=False)  # Within one process, this shares the open file.
            self._reader.execute("RESET memory_limit; RESET threads")
            memory.limit(self._reader)
            self._reader.execute("BEGIN TRANSACTION READ ONLY")
            self._close_in_thread(open_file.pop_all().close)

    @contextmanager
    def reading(self) -> Iterator[duckdb.DuckDBPyConnection]:
        reader, self._reader = self._reader or self.connect(), None
        try:
            yield reader
        finally:
            self._close_in_thread(reader.close)

    def connect(self, write: bool = False) -> duckdb.DuckDBPyConnection:
        self.close()
        return super().connect(write)

    def close(self) -> None:
        """Releases the file. Raises StoreError if the checkpoint has failed."""
        if self._reader:
            self._close_in_thread(self._reader.close)
        closings, self._closings, self._reader = self._closings, [], None
        with write_errors(self):
            for error in [closing.exception() for closing in closings]:
                if error:
                    raise error

    def _close_in_thread(self, close: Callable[[], None]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        thread = ThreadPoolExecutor(1, "closing")
        self._closings.append(thread.submit(close))
        thread.shutdown(wait=False)
