"""The threads that serve gRPC's calls.

A ThreadPoolExecutor would refuse calls once the main thread has ended, and a job may still be sending then.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]


class DaemonThreads(Executor):
    """A fixed number of daemon threads. A call goes to the one that was busy last, whose memory is still cached."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inboxes: list[SimpleQueue[_Task | None]] = []  # One for each thread.
        self._idle: list[SimpleQueue[_Task | None]] = []
        self._waiting: deque[_Task] = deque()  # The calls that have found no idle thread.

    def start(self, count: int) -> None:
        self._inboxes = [SimpleQueue() for _ in range(count)]
        self._idle = self._inboxes.copy()
        for inbox in self._inboxes:
            threading.Thread(target=self._work, args=[inbox], name="dumpdb-listener", daemon=True).start()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        task = future, partial(fn, *args, **kwargs)
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
            else:
                self._waiting.append(task)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for inbox in self._inboxes:
            inbox.put(None)

    def _work(self, inbox: SimpleQueue[_Task | None]) -> None:
        while task := inbox.get():
            future, call = task
            future.set_result(call())  # gRPC's tasks catch their own errors.
            del task, future, call  # They hold the call's last message.
            with self._lock:
                if self._waiting:
                    inbox.put(self._waiting.popleft())
                else:
                    self._idle.append(inbox)
