"""Runs the plans of many parts at once, with a bounded number of tasks in flight."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from queue import SimpleQueue
from typing import Any

from dumpdb.formats.interface import FEW_FILES, Ask, Joint, Plan, Read, Rows
from dumpdb.indexing.executors import Workers

_MOST_JOINED = 128


@dataclass(eq=False)
class Job:
    """One part's plan, and what to do with its results."""

    plan: Plan
    on_planned: Callable[[int], None]  # With the number of files that a task is to read.
    on_rows: Callable[[Rows], None]
    on_done: Callable[[str], None]
    age: int = 0  # Its place in the order of starting.
    reply: Any = None
    reads: int = 0
    files: int = 0
    state: str | None = None  # Set once the plan has returned.


class Scheduler:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._started = 0
        self._ready: list[tuple[int, Job]] = []  # A heap of the plans that can go on.
        self._running: dict[Future[Any], Callable[[Any], None]] = {}  # Each with what takes its result.
        self._left_over: deque[tuple[Job, Read]] = deque()
        self._joining: defaultdict[tuple[Any, ...], list[tuple[Job, Any]]] = defaultdict(list)
        self._small_in_a_row = 0
        self._completed: SimpleQueue[Future[Any]] = SimpleQueue()

    def run(self, jobs: Iterator[Job]) -> None:
        try:
            while self._fill(jobs):
                future = self._completed.get()
                self._running.pop(future)(future.result())
        finally:
            for future in self._running:
                future.cancel()

    def _fill(self, jobs: Iterator[Job]) -> bool:
        """Prefers the oldest part, so that few are half read at any time. Returns whether anything is running."""
        width = self._workers.current_width()
        while len(self._running) < width:
            # Groups grow with the evidence that parts are small, so that a few parts still keep every worker busy.
            size = min(1 + self._small_in_a_row // width, _MOST_JOINED)
            if self._left_over:
                self._read(*self._left_over.popleft())
            elif full := [key for key, group in self._joining.items() if len(group) >= size]:
                self._join(full[0])
            elif self._ready:
                self._advance(heappop(self._ready)[1])
            elif job := next(jobs, None):
                job.age = self._started = self._started + 1
                self._advance(job)
            elif self._joining:
                self._join(next(iter(self._joining)))
            else:
                break
        return bool(self._running)

    def _advance(self, job: Job) -> None:
        """Runs the plan up to its next task. Rows that it yields just before are stored while that task runs."""
        reply, job.reply = job.reply, None
        held: Rows | None = None
        try:
            while isinstance(step := job.plan.send(reply), Rows):
                if held:
                    self._store(job, held)
                held, reply = step, None
        except StopIteration as end:
            job.state = end.value
        else:
            self._start(job, step)
        if held:
            self._store(job, held)
        self._retire_if_done(job)

    def _start(self, job: Job, step: Ask | Joint | Read) -> None:
        if isinstance(step, Ask):
            self._submit(step.work, partial(self._resume, job))
            return
        if isinstance(step, Read) or step.files:
            job.files += step.files
            job.on_planned(step.files)
        if isinstance(step, Joint):
            self._joining[step.work, step.settings].append((job, step.item))
        else:
            job.reads += 1
            self._read(job, step)
            self._resume(job, None)

    def _submit(self, work: Callable[[], Any], on_result: Callable[[Any], None]) -> None:
        future = self._workers.executor.submit(work)
        self._running[future] = on_result
        future.add_done_callback(self._completed.put)

    def _resume(self, job: Job, reply: Any) -> None:
        job.reply = reply
        heappush(self._ready, (job.age, job))

    def _read(self, job: Job, step: Read) -> None:
        def on_result(rows: Rows) -> None:
            self._store(job, rows)
            job.reads -= 1
            self._retire_if_done(job)

        self._submit(step.work, on_result)

    def _join(self, key: tuple[Any, ...]) -> None:
        (work, settings), group = key, self._joining.pop(key)

        def on_result(replies: list[Any]) -> None:
            for (job, _), reply in zip(group, replies, strict=True):
                self._resume(job, reply)

        self._submit(partial(work, [item for _, item in group], *settings), on_result)

    def _store(self, job: Job, rows: Rows) -> None:
        job.on_rows(rows)
        self._left_over += ((job, read) for read in rows.left_over)
        job.reads += len(rows.left_over)

    def _retire_if_done(self, job: Job) -> None:
        if job.state is not None and not job.reads:
            self._small_in_a_row = self._small_in_a_row + 1 if job.files <= FEW_FILES else 0
            job.on_done(job.state)
