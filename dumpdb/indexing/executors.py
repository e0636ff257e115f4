"""Where the reading is done."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from dumpdb.errors import InputError

T = TypeVar("T")
_COLD_THREADS = 12  # They overlap the waits for a disk. On a warm cache they would only crowd the cores.
_COLD_BLOCKS = 8192  # Of 512 bytes.
_MOST_THREADS = 24  # Each holds some 25 MB of buffers.


class Workers(NamedTuple):
    executor: Executor
    width: int  # How many tasks to keep in flight.
    cold_width: int = 0  # How many once the files turn out not to be cached.
    blocks_before: int = 0

    def current_width(self) -> int:
        is_cold = self.cold_width > self.width and _blocks_read() - self.blocks_before > _COLD_BLOCKS
        return self.cold_width if is_cold else self.width


class _InProcess(Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@contextmanager
def workers(jobs: int | None, executor: Executor | None) -> Iterator[Workers]:
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}. Give a number from 1, or none to use every core.")
    count = jobs or min(_usable_cores() + 1, _MOST_THREADS)
    if executor is not None:
        yield Workers(executor, 2 * count)
    elif count == 1:
        yield Workers(_InProcess(), 1)
    else:
        pool = ThreadPoolExecutor(most := jobs or max(count, _COLD_THREADS), "dumpdb")
        try:
            yield Workers(pool, count, most, _blocks_read())
        finally:
            pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _blocks_read() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock
