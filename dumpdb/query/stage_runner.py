"""Runs the stages of an analysis one by one, into tables in memory.

On most dumps DuckDB takes longer to plan a stage and set it up than to process its rows, and it does that on one
thread, for every stage of a query. Run separately, a stage is planned only if it is needed and can have rows, and
several can be planned at once.
"""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import duckdb

from dumpdb.query.rows import Answer, Row
from dumpdb.query.session import Session
from dumpdb.query.stages import Stage, names_in, renamed
from dumpdb.store import library
from dumpdb.store.query_optimizer import as_written

_FEW_ROWS = 50_000  # Below this, planning a stage takes longer than running it.
_MOST_HELPERS = 3  # Threads beside the caller's. More stages are seldom ready at once.
_SIZE_AND_THREADS = """
    SELECT current_setting('threads') AS threads,
        (SELECT count(*) FROM stored_tensors) + (SELECT count(*) FROM stored_nodes)
        + (SELECT count(*) FROM stored_vitals) * (SELECT coalesce(max(position), 0) FROM stored_gauges) AS size
"""
_INTERRUPTIONS = (KeyboardInterrupt, SystemExit, RuntimeError, duckdb.InterruptException)  # Ctrl-C's forms in a query.
_numbers = itertools.count()  # For unique names, since all connections of a process share what is attached.


@dataclass(eq=False)
class Task:
    """A query that runs at most once, after the stages that it reads."""

    stage: Stage
    inputs: list["Task"]
    table: str | None = None  # Where its rows go. If None, they are fetched, or the stage is not stored.
    condition: "Task | None" = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    is_taken: bool = False
    outcome: Answer[Row] | BaseException | None = None  # For a table, DuckDB's one row with its `Count`.

    @property
    def is_empty(self) -> bool:
        """Whether it has run, and has given no rows."""
        return isinstance(self.outcome, Answer) and not any(row.Count if self.table else row for row in self.outcome)

    @property
    def is_skipped(self) -> bool:
        """Whether its condition has shown that it has no rows."""
        return self.condition is not None and self.condition.is_empty


class StageRunner:
    """Holds the stages of one call of the API, and runs each when it is first needed. `running_stages` makes one."""

    def __init__(self, session: Session, scratch: str, has_few_rows: bool) -> None:
        self.session = session
        self.has_few_rows = has_few_rows
        self._scratch = scratch
        self._stages: dict[str, Stage] = {}
        self._tasks: dict[str, Task] = {}
        self._goals: list[Task] = []  # The most urgent first.
        self._changed = threading.Condition()
        self._is_closed = False

    def define(self, stages: Iterable[Stage]) -> None:
        """Adds stages, and runs none. A stage replaces one of the same name, except in tasks that were made earlier."""
        for stage in stages:
            self._stages[stage.name] = stage
            self._tasks.pop(stage.name, None)

    def stage(self, name: str) -> Task:
        """Returns the task of a stage."""
        if name not in self._tasks:
            stage = self._stages[name]
            task = self._tasks[name] = self._task(stage)
            if stage.is_stored:
                task.table = f"{self._scratch}.{name}_{next(_numbers)}"
            if stage.condition:
                task.condition = self._condition(stage.condition)
        return self._tasks[name]

    def query(self, query: str, **parameters: Any) -> Task:
        """Returns a task that fetches the rows of a query, which may read stages. A user's text must be a $name."""
        task = self._task(Stage("", query))
        task.parameters = parameters
        return task

    def start(self, task: Task, is_urgent: bool = True) -> Task:
        """Lets a task and its inputs run, and returns it. If it is urgent, it goes before those started earlier."""
        with self._changed:
            self._goals.insert(0 if is_urgent else len(self._goals), task)
            self._changed.notify_all()
        return task

    def finish(self, task: Task) -> Answer[Row]:
        """Runs what is left of a task and its inputs. Returns its rows, or raises the first error among them."""
        self.start(task)
        with self._changed:
            while task.outcome is None:
                self._work_or_wait(self.session)
        if isinstance(task.outcome, BaseException):
            raise task.outcome
        return task.outcome

    def rows(self, query: str, **parameters: Any) -> Answer[Row]:
        """Runs a query at once, and returns its rows. See `query`."""
        return self.finish(self.query(query, **parameters))

    def has_rows(self, name: str) -> bool:
        """Runs a stored stage, and returns whether it has any row."""
        task = self.stage(name)
        self.finish(task)
        return not task.is_empty

    def discard(self, task: Task) -> None:
        """Frees the tables that a finished task has read, directly or not. No other task may need them."""
        tasks = [task]
        for reader in tasks:
            tasks += {*reader.inputs, *filter(None, [reader.condition])}.difference(tasks)
        drops = (f"DROP TABLE IF EXISTS {source.table};" for source in tasks if source.table and source.is_taken)
        self.session.connection.execute("".join(drops))

    @contextmanager
    def helped_by(self, helper: Session) -> Iterator[None]:
        """Runs tasks on one more thread during the block, with a connection of its own."""

        def work() -> None:
            with self._changed:
                while not self._is_closed:
                    self._work_or_wait(helper)

        thread = threading.Thread(target=work, name="dumpdb-stages", daemon=True)
        try:
            with suppress(RuntimeError):  # No thread can start once Python is shutting down.
                thread.start()
            yield
        finally:
            with self._changed:
                self._is_closed = True
                self._changed.notify_all()
            helper.connection.interrupt()
            if thread.is_alive():
                thread.join()

    def _task(self, stage: Stage) -> Task:
        names = names_in(stage.query) if stage.reads_stages else []
        return Task(stage, [self.stage(name) for name in names if name in self._stages])

    def _condition(self, query: str) -> Task:
        """Returns the task for a condition. One that only names a stored stage needs no query of its own."""
        source = self._stages.get(query.removeprefix("FROM "))
        if source and source.is_stored:
            return self.stage(source.name)
        return self.query(f"SELECT 1 FROM ({query}) LIMIT 1")

    def _work_or_wait(self, session: Session) -> None:
        """Runs the most urgent task that is ready, or else waits for a change. The lock must be held."""
        self._goals = [goal for goal in self._goals if not goal.is_taken]
        seen: set[Task] = set()
        task = next((ready for goal in self._goals for ready in _ready_tasks(goal, seen)), None)
        if task is None:
            self._changed.wait()
            return
        task.is_taken = True
        self._changed.release()
        outcome: Answer[Row] | BaseException
        try:
            outcome = _run(session, task)
        except BaseException as error:  # `finish` raises it, and so only if the task turns out to be needed.
            outcome = error
        self._changed.acquire()
        task.outcome = outcome
        self._changed.notify_all()
        if session is self.session and isinstance(outcome, _INTERRUPTIONS):
            raise outcome


@contextmanager
def running_stages(session: Session) -> Iterator[StageRunner]:
    """Yields a runner whose tables last as long as the block. The block's queries run with their joins as written."""
    connection = session.connection
    ((threads, size),) = connection.execute(_SIZE_AND_THREADS).fetchall()
    scratch = f"dumpdb_stages_{next(_numbers)}"
    runner = StageRunner(session, scratch, has_few_rows=size < _FEW_ROWS)
    with ExitStack() as stack:  # Each undo is registered before its change, since Ctrl-C may come between the two.
        stack.callback(connection.execute, f"DETACH DATABASE IF EXISTS {scratch}")
        connection.execute(f"ATTACH ':memory:' AS {scratch} (READ_WRITE)")
        stack.enter_context(as_written(connection, runner.has_few_rows))
        if runner.has_few_rows and threads > 1:
            stack.callback(connection.execute, f"SET threads = {threads}")
            connection.execute("SET threads = 1")  # To share out a stage's rows would cost more than it saves.
        if library.is_installed(connection):  # A library that is laid over it is hidden from other connections.
            for _ in range(min(threads - 1, _MOST_HELPERS)):
                helper = stack.enter_context(connection.cursor())
                with suppress(duckdb.InvalidInputException):  # As for every connection; see store/file.py.
                    helper.execute("SET enable_progress_bar = false")
                stack.enter_context(runner.helped_by(Session(helper)))
        yield runner


def _stored_inputs(task: Task) -> Iterator[Task]:
    """Yields the stored stages that a task reads, directly or through stages that are not stored."""
    for source in task.inputs:
        yield from [source] if source.stage.is_stored else _stored_inputs(source)


def _prerequisites(task: Task) -> list[Task]:
    """Returns the tasks that must end before a task can run. Its inputs count only once its condition is met."""
    if task.condition and (task.is_skipped or not isinstance(task.condition.outcome, Answer)):
        return [task.condition]
    return list(_stored_inputs(task))


def _ready_tasks(goal: Task, seen: set[Task]) -> Iterator[Task]:
    """Yields the tasks that a goal needs and that can run now."""
    if goal.is_taken or goal in seen:
        return
    seen.add(goal)
    unfinished = [task for task in _prerequisites(goal) if task.outcome is None]
    if not unfinished:
        yield goal
    for task in unfinished:
        yield from _ready_tasks(task, seen)


def _run(session: Session, task: Task) -> Answer[Row]:
    """Runs a task whose prerequisites have ended. If one of them has failed, it raises that error instead."""
    for prerequisite in _prerequisites(task):
        if isinstance(prerequisite.outcome, BaseException):
            raise prerequisite.outcome
    if task.is_skipped:
        columns = task.stage.columns
        return session.rows(f"CREATE TABLE {task.table} ({columns})") if columns else Answer([], [])
    ctes: dict[str, str] = {}
    query = _sql_of(task, ctes)
    if ctes:
        query = f"WITH {', '.join(f'{name} AS ({cte})' for name, cte in ctes.items())} {query}"
    return session.rows(f"CREATE TABLE {task.table} AS {query}" if task.table else query, **task.parameters)


def _sql_of(task: Task, ctes: dict[str, str]) -> str:
    """Returns a task's query with the names of its inputs' tables, and adds its inputs that have none to `ctes`."""
    for source in task.inputs:
        if not source.table:
            ctes[source.stage.name] = _sql_of(source, ctes)
    query = task.stage.build_query() if task.stage.build_query else task.stage.query
    return renamed(query, {source.stage.name: source.table for source in task.inputs if source.table})
