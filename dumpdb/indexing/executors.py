"""Where the reading is done."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from dumpdb.errors import InputError

T = TypeVar("T")
_LEAST_THREADS = 8  # Spare threads cost nothing on a warm cache, and overlap the waits on a cold one.
_MOST_THREADS = 24  # Each holds some 25 MB of buffers.


class Workers(NamedTuple):
    executor: Executor
    width: int  # How many tasks to keep in flight.


class _InProcess(Executor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@contextmanager
def workers(jobs: int | None, executor: Executor | None) -> Iterator[Workers]:
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}. Give a number from 1, or none to use every core.")
    count = jobs or min(max(_usable_cores(), _LEAST_THREADS), _MOST_THREADS)
    if executor is not None:
        yield Workers(executor, 2 * count)
    elif count == 1:
        yield Workers(_InProcess(), 1)
    else:
        pool = ThreadPoolExecutor(count, "dumpdb")
        try:
            yield Workers(pool, count + 2)
        finally:
            pool.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
