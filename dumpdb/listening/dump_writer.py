"""Writes the streams of all clients as one tfdbg dump, with a run directory for each Session.run."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dumpdb.formats.problems import Damaged, Problem
from dumpdb.formats.tfdbg.listener_files import JOB_WENT_ON, STILL_LISTENING, stream_problem
from dumpdb.listening.clients import Clients, DisabledWatches, Executor, Graph, active_among
from dumpdb.listening.events import CoreMetadata, DebugWatch, TensorChunk
from dumpdb.listening.run_directory import RunDirectory
from dumpdb.listening.source_code import SourceCode
from dumpdb.listening.storage import DiskLimit, Storage
from dumpdb.listening.watches import State, States
from dumpdb.sources.base import reason

_RECENT_RUNS = 1000  # How far the worker of a cluster may lag behind its master.
_HASHED_BYTES = 1024  # A run's signature has the elements of the tensors whose events are no larger.
_EMPTY_RUN_BYTES = 8192  # What the directories of a run take.


@dataclass(eq=False)
class Run:
    """A run that is being written, or was a short while ago."""

    directory: RunDirectory
    core: CoreMetadata
    states: States  # Those of the watches when it began.
    candidates: list[Executor]  # The executors that it may belong to, the likeliest first.
    executor: Executor | None = None  # The one that it belongs to, once that is decided.
    signature: dict[DebugWatch, tuple[int, int | None]] = field(default_factory=dict)
    began_at: float = field(default_factory=time.monotonic)
    is_open: bool = True
    reported_file_count: int | None = None  # How many files it had when it was last reported as changed.

    def add_tensor(self, chunk: TensorChunk, joined: Path | None) -> None:
        """Writes a tensor, as `RunDirectory.add_tensor` does, and adds it to the run's signature."""
        if self.is_open and chunk.watch not in self.signature:
            size = len(chunk.serialized)
            digest = hash(chunk.event.summary.value[0].tensor.tensor_content) if size <= _HASHED_BYTES else None
            self.signature[chunk.watch] = size, digest
        self.directory.add_tensor(chunk, joined)


class ChangedRun(NamedTuple):
    """A run directory that has changed since it was last reported."""

    directory: str  # Relative to the root of the dump.
    files: int
    size: int


class DumpWriter:
    """Begins and ends the runs of a dump, and tells which have changed. Any thread may call its methods.

    A failure to write raises no error. It is noted in the run's directory if that is possible, and in `failure`.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.accepts_runs = True
        self.failure: str | None = None  # Why something was not stored, in words that follow a colon.
        self._lock = threading.Condition()
        self._clients = Clients()
        self._source_code = SourceCode(storage)
        self._numbers = itertools.count()
        self._recent: deque[Run] = deque(maxlen=_RECENT_RUNS)
        self._stored_until = math.inf  # When the first run began that was not stored.
        self._has_malformed_source_code = False  # The next run is to get a problem for it.
        self._changed: dict[Run, None] = {}  # In order. It always has the open runs.

    def add_traceback(self, host: str, serialized: bytes) -> None:
        """Keeps a CallTraceback for the client's next graphs."""
        self._add_source_code(self._source_code.add_traceback, host, serialized)

    def add_source_files(self, host: str, serialized: bytes) -> None:
        """Keeps a DebuggedSourceFiles for the client's next graphs."""
        self._add_source_code(self._source_code.add_source_files, host, serialized)

    def begin_run(self, host: str, core: CoreMetadata, graphs: Sequence[Graph], states: States) -> Run | None:
        """Makes the directory of a run, given the graphs that came with it. Returns None if it is not to be stored."""
        run = None
        with self._lock:
            if not self.accepts_runs:
                self._refuse_run(core, graphs)
                return None
            candidates = self._clients.candidates(host, core, graphs)
            name = f"run_{core.time:013}_{next(self._numbers):x}"
            with self._noting_failure(None):
                directory = RunDirectory(self.storage, self.storage.root / candidates[0].client.directory / name)
                run = Run(directory, core, states, candidates)
                self._changed[run] = None
            if run is None:
                return None
            if self._has_malformed_source_code:
                self._has_malformed_source_code = False
                run.directory.note_problem("malformed_source_code", "")
            if core.executor_step_index > 0 and not candidates[0].graphs and not candidates[0].next_step_index:
                run.directory.note_problem("graph_sent_earlier", "")
            if len(candidates) == 1:
                self.decide_client(run)
            else:
                candidates[0].is_guessed = True
            with self._noting_failure(run):
                self.storage.reserve(_EMPTY_RUN_BYTES)
                if core.serialized:
                    run.directory.add_core_metadata(core)
                    self._recent.append(run)
        return run

    def run_at(self, timestamp: int, graphs: Sequence[Graph]) -> Run | None:
        """Returns the run for a tensor whose stream has no core metadata, and adds that stream's new graphs to it.

        In a cluster, the master sends the core metadata, and each worker keeps one stream for the tensors of all runs.
        """
        with self._lock:
            run = next((run for run in reversed(self._recent) if run.core.time <= timestamp), None)
            if run is None or timestamp >= self._stored_until:
                return None
            self._changed[run] = None
            if graphs:
                self.add_graphs(run, graphs)
            return run

    def add_graphs(self, run: Run, graphs: Sequence[Graph]) -> None:
        """Adds graphs that have come after a run's start, as in a cluster, to it and to the later runs of its kind."""
        with self._lock:
            executor = self.decide_client(run)
            executor.graphs += graphs
            executor.disabled_watches = None
            # A worker may lag behind its master, which has then begun more runs.
            for later in self._recent:
                if later.executor is executor and later.core.time >= run.core.time:
                    self._changed[later] = None
                    with self._noting_failure(later):
                        self._link_graphs(later, executor)

    def decide_client(self, run: Run) -> Executor:
        """Decides which executor a run belongs to, by its tensors so far, and gives it that executor's graphs."""
        with self._lock:
            if run.executor:
                return run.executor
            guess, *_ = run.candidates
            guess.is_guessed = False
            free = [found for found in run.candidates if found.next_step_index <= run.core.executor_step_index]
            mismatches = {found: found.mismatches(run.signature) for found in free or [guess]}
            run.executor = executor = min(mismatches, key=mismatches.__getitem__)
            run.candidates = []
            self._clients.begin_run(executor, run.core)
            equals = active_among([found for found in mismatches if mismatches[found] == mismatches[executor]])
            if len(equals) > 1 and not all(found.was_ambiguous for found in equals):
                run.directory.note_problem("ambiguous_client", "")
                for found in equals:
                    found.was_ambiguous = True
            with self._noting_failure(run):
                if executor.client is not guess.client:
                    run.directory.move_into(self.storage.root / executor.client.directory)
                self._link_graphs(run, executor)
            return executor

    def end_run(self, run: Run) -> None:
        """Marks a run as finished, once its stream has ended."""
        with self._lock:
            self._clients.end_run(self.decide_client(run), run.signature)
            run.signature = {}
            run.is_open = False
            with self._noting_failure(run):
                run.directory.finish()
            self._lock.notify_all()

    def note_failure(self, run: Run | None, error: OSError) -> str:
        """Notes that something could not be written, and returns why. At a limit on disk, no more runs are stored."""
        cause = reason(error)
        if isinstance(error, DiskLimit):
            cause += ", so nothing later was stored"
        self.failure = self.failure or cause
        if run:
            run.directory.note_problem("not_stored", cause)
            self.accepts_runs = self.accepts_runs and not isinstance(error, DiskLimit)
        return cause

    def problems_of_dump(self, is_final: bool) -> list[Problem]:
        """Returns the problems that belong to no run, for the database.

        Until its last batch a dump counts as incomplete. Were that set only when a run arrives, a kill, or a query that
        holds the database, could leave one that passes for complete and is not.
        """
        problems = [] if is_final else [stream_problem(STILL_LISTENING)]
        return [*problems, stream_problem("not_stored", self.failure)] if self.failure else problems

    def wait_for_open_runs(self, timeout: float) -> None:
        """Waits until every run that has begun has ended, but at most `timeout` seconds."""
        with self._lock:
            self._lock.wait_for(lambda: not any(run.is_open for run in self._changed), timeout)

    def take_changed(self, open_for_seconds: float) -> list[ChangedRun]:
        """Returns the runs that have changed since the last call. Of the open ones, only those that are this old."""
        changed = []
        with self._lock:
            for run in list(self._changed):
                directory = run.directory
                if not run.is_open:
                    del self._changed[run]
                elif (
                    run.executor is None  # Its directory may still move.
                    or run.reported_file_count == directory.file_count
                    or time.monotonic() - run.began_at < open_for_seconds
                ):
                    continue
                run.reported_file_count = directory.file_count
                path = directory.path.relative_to(self.storage.root).as_posix()
                changed.append(ChangedRun(path, directory.file_count, directory.size_bytes))
        return changed

    def _add_source_code(self, add: Callable[[str, bytes], None], host: str, serialized: bytes) -> None:
        with self._lock, self._noting_failure(None):
            try:
                if self.accepts_runs:
                    add(host, serialized)
            except Damaged:
                self._has_malformed_source_code = True

    def _refuse_run(self, core: CoreMetadata, graphs: Sequence[Graph]) -> None:
        """Drops a run. If it is the first, and no failure explains that, the last stored run gets a problem for it."""
        if self._recent and self._stored_until == math.inf and not self.failure:
            self._recent[-1].directory.note_problem(JOB_WENT_ON, "")
            self._changed[self._recent[-1]] = None
        self._stored_until = min(self._stored_until, core.time)
        for graph in graphs:
            self.storage.delete(graph.path)

    def _link_graphs(self, run: Run, executor: Executor) -> None:
        """Puts an executor's graphs into a run's directory, with the list of the gated watches that are off.

        That list is part of a graph as the database has it. The source code goes to the first run of each such graph.
        """
        for graph in executor.graphs:
            run.directory.add_graph(graph)
        known = executor.disabled_watches
        if known is None or known.states is not run.states:
            gated = (watch for graph in executor.graphs for watch in graph.gated_watches)
            text = "".join(f"{watch.key}\n" for watch in gated if run.states.of(watch) == State.OFF).encode()
            if known is None or known.text != text:
                known = DisabledWatches(run.states, text, self.storage.working_file([text]) if text else None)
                self._link_source_code(run, executor)
            executor.disabled_watches = known = known._replace(states=run.states)
        if known.path:
            run.directory.add_disabled_watches(known.path)

    def _link_source_code(self, run: Run, executor: Executor) -> None:
        names = frozenset().union(*(graph.node_names for graph in executor.graphs))
        executor.traceback = executor.traceback or self._source_code.claim(executor.client.host, executor.client, names)
        if executor.traceback:
            run.directory.add_source_code(executor.traceback)

    @contextmanager
    def _noting_failure(self, run: Run | None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.note_failure(run, error)
