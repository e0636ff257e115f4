"""Warms a cache, such as that of imported modules, on another core while the calling thread waits for DuckDB."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


@contextmanager
def preparing(work: Callable[[], object]) -> Iterator[None]:
    """Runs `work`, such as an import, in a thread during the block.

    Its result and its errors are dropped. The caller repeats the work, and finds it done or meets the error itself.
    """

    def attempt() -> None:
        with suppress(Exception):
            work()

    thread = threading.Thread(target=attempt, name="preparing")
    with suppress(RuntimeError):  # No thread can start once Python is shutting down.
        thread.start()
    try:
        yield
    finally:
        if thread.is_alive():
            thread.join()
