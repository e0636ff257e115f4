"""Runs the plans of many parts at once, with a bounded number of tasks in flight."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from dumpdb.formats.interface import Ask, Plan, Read, Rows
from dumpdb.indexing.executors import Workers


@dataclass(eq=False)
class Job:
    """One part's plan, and what to do with its results."""

    plan: Plan
    on_planned: Callable[[int], None]  # With the number of files that a task is to read.
    on_rows: Callable[[Rows], None]
    on_done: Callable[[str], None]
    reply: Any = None
    asking: bool = False
    reads: int = 0
    state: str | None = None  # Set once the plan has returned.


class Scheduler:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._active: list[Job] = []
        self._running: dict[Future[Any], tuple[Job, Ask | Read]] = {}
        self._left_over: deque[tuple[Job, Read]] = deque()
        self._completed: SimpleQueue[Future[Any]] = SimpleQueue()

    def run(self, jobs: Iterator[Job]) -> None:
        try:
            while self._fill(jobs):
                self._collect(self._completed.get())
        finally:
            for future in self._running:
                future.cancel()

    def _fill(self, jobs: Iterator[Job]) -> bool:
        """Prefers the oldest part, so that few are half read at any time. Returns whether anything is running."""
        while len(self._running) < self._workers.current_width():
            if self._left_over:
                self._submit(*self._left_over.popleft())
                continue
            job = next((job for job in self._active if not job.asking and job.state is None), None)
            if job is None:
                if (job := next(jobs, None)) is None:
                    break
                self._active.append(job)
            self._advance(job)
        return bool(self._running)

    def _advance(self, job: Job) -> None:
        """Runs the plan up to its next task. Rows that it yields just before are stored while that task runs."""
        reply, job.reply = job.reply, None
        held: Rows | None = None
        try:
            while isinstance(step := job.plan.send(reply), Rows):
                if held:
                    job.on_rows(held)
                held, reply = step, None
        except StopIteration as end:
            job.state = end.value
        else:
            if isinstance(step, Ask):
                job.asking = True
            else:
                job.reads += 1
                job.on_planned(step.files)
            self._submit(job, step)
        if held:
            job.on_rows(held)
        self._retire_if_done(job)

    def _submit(self, job: Job, step: Ask | Read) -> None:
        future = self._workers.executor.submit(step.work)
        self._running[future] = job, step
        future.add_done_callback(self._completed.put)

    def _collect(self, future: Future[Any]) -> None:
        job, step = self._running.pop(future)
        if isinstance(step, Ask):
            job.reply, job.asking = future.result(), False
        else:
            rows: Rows = future.result()
            job.on_rows(rows)
            self._left_over += ((job, read) for read in rows.left_over)
            job.reads += len(rows.left_over) - 1
            self._retire_if_done(job)

    def _retire_if_done(self, job: Job) -> None:
        if job.state is not None and not job.reads:
            self._active.remove(job)
            job.on_done(job.state)
