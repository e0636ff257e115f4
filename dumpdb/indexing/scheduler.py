"""Runs the plans of many parts at once, with a bounded number of tasks in flight.

A plan is a generator. It yields rows to store, and the three kinds of task that formats/interface.py defines:
`AwaitedTask`, whose result it waits for; `ReadTask`, whose rows are stored while it goes on; and `BatchedTask`, which
is like `AwaitedTask` but so small that those of several parts are run as one batch.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from queue import SimpleQueue
from typing import Any

from dumpdb.formats.interface import FEW_FILES, AwaitedTask, BatchedTask, Plan, ReadTask, RowBatch
from dumpdb.indexing.executors import Workers

_MAX_BATCH = 128


@dataclass(eq=False)
class Job:
    """The reading of one part of a dump: its plan (a generator of tasks), callbacks for results, and progress."""

    plan: Plan
    on_planned: Callable[[int], None]  # Takes the number of files that a task is about to read.
    on_rows: Callable[[RowBatch], None]
    on_done: Callable[[str], None]  # Takes `state`, once all rows have been handed over.
    start_order: int = 0
    reply: Any = None  # The result to resume the plan with.
    pending_reads: int = 0
    files: int = 0  # How many files its tasks have been given so far.
    state: str | None = None  # The cursor that the plan returned; None while it is running.


class Scheduler:
    """Advances plans in the calling thread, and runs their tasks on the workers."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._started = 0
        self._ready: list[tuple[int, Job]] = []  # A heap of the jobs whose plans can go on, oldest first.
        self._running: dict[Future[Any], Callable[[Any], None]] = {}  # Each task with the callback for its result.
        self._left_over: deque[tuple[Job, ReadTask]] = deque()  # Reads that a task has handed back to be shared out.
        # The items of BatchedTasks that wait for their batch to fill, by their function and settings.
        self._batches: defaultdict[tuple[Any, ...], list[tuple[Job, Any]]] = defaultdict(list)
        self._small_in_a_row = 0  # How many of the latest finished parts had few files.
        self._completed: SimpleQueue[Future[Any]] = SimpleQueue()

    def run(self, jobs: Iterator[Job]) -> None:
        """Runs all jobs to their end. A job is taken from the iterator only when a worker has room for it."""
        try:
            while self._fill(jobs):
                future = self._completed.get()
                self._running.pop(future)(future.result())
        finally:
            for future in self._running:
                future.cancel()

    def _fill(self, jobs: Iterator[Job]) -> bool:
        """Submits tasks until the workers are busy, and returns whether any task is running.

        The oldest part goes first, so that few parts are half read at any time.
        """
        width = self._workers.current_width()
        while len(self._running) < width:
            # Batches grow with the evidence that parts are small, so that a few parts still keep every worker busy.
            size = min(1 + self._small_in_a_row // width, _MAX_BATCH)
            if self._left_over:
                self._read(*self._left_over.popleft())
            elif full := [key for key, batch in self._batches.items() if len(batch) >= size]:
                self._submit_batch(full[0])
            elif self._ready:
                self._advance(heappop(self._ready)[1])
            elif job := next(jobs, None):
                self._started += 1
                job.start_order = self._started
                self._advance(job)
            elif self._batches:
                self._submit_batch(next(iter(self._batches)))
            else:
                break
        return bool(self._running)

    def _advance(self, job: Job) -> None:
        """Runs the plan up to its next task. The last rows before that task are stored while the task runs."""
        reply = job.reply
        job.reply = None
        held: RowBatch | None = None
        meanwhile = None
        try:
            while isinstance(step := job.plan.send(reply), RowBatch):
                if held:
                    self._store(job, held)
                held = step
                reply = None
        except StopIteration as end:
            job.state = end.value
        else:
            self._start(job, step)
            meanwhile = step.meanwhile if isinstance(step, AwaitedTask) else None
        if held:
            self._store(job, held)
        if meanwhile:
            self._store(job, meanwhile())
        self._finish_if_done(job)

    def _start(self, job: Job, step: AwaitedTask | BatchedTask | ReadTask) -> None:
        if isinstance(step, AwaitedTask):
            self._submit(step.work, partial(self._resume, job))
            return
        if isinstance(step, ReadTask) or step.files:
            job.files += step.files
            job.on_planned(step.files)
        if isinstance(step, BatchedTask):
            self._batches[step.work, step.settings].append((job, step.item))
        else:
            job.pending_reads += 1
            self._read(job, step)
            self._resume(job, None)

    def _submit(self, work: Callable[[], Any], on_result: Callable[[Any], None]) -> None:
        future = self._workers.executor.submit(work)
        self._running[future] = on_result
        future.add_done_callback(self._completed.put)

    def _resume(self, job: Job, reply: Any) -> None:
        job.reply = reply
        heappush(self._ready, (job.start_order, job))

    def _read(self, job: Job, step: ReadTask) -> None:
        def on_result(rows: RowBatch) -> None:
            self._store(job, rows)
            job.pending_reads -= 1
            self._finish_if_done(job)

        self._submit(step.work, on_result)

    def _submit_batch(self, key: tuple[Any, ...]) -> None:
        work, settings = key
        batch = self._batches.pop(key)

        def on_result(replies: list[Any]) -> None:
            for (job, _), reply in zip(batch, replies, strict=True):
                self._resume(job, reply)

        self._submit(partial(work, [item for _, item in batch], *settings), on_result)

    def _store(self, job: Job, rows: RowBatch) -> None:
        job.on_rows(rows)
        self._left_over += ((job, read) for read in rows.deferred_reads)
        job.pending_reads += len(rows.deferred_reads)

    def _finish_if_done(self, job: Job) -> None:
        if job.state is not None and not job.pending_reads:
            self._small_in_a_row = self._small_in_a_row + 1 if job.files <= FEW_FILES else 0
            job.on_done(job.state)
