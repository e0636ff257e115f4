"""Keeps the database up to date with the dump that a listener writes. The listener tells which runs have changed."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from dumpdb.errors import DumpdbError, StoreError, warn
from dumpdb.following.watcher import batch_length
from dumpdb.formats.problems import Problem
from dumpdb.indexing.summary import IngestSummary
from dumpdb.listening.activity import Activity
from dumpdb.listening.dump_writer import ChangedRun, DumpWriter
from dumpdb.recording.session.analysis_client import PACKAGE_PARENT

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 5
_EXIT_SECONDS = 60
_BUSY_SECONDS = 1  # A job counts as busy for this long after a run.
_OPEN_RUN_SECONDS = 2  # A run that takes longer is indexed while it goes on.
# While a job is busy, a batch that leaves no backlog is followed by a pause this many times as long. That leaves the
# cores to the job, and the database to queries.
_PAUSE_FACTOR = 9


class LiveIndex:
    """Has the changed runs ingested, by a process of its own, from a background thread and on demand."""

    def __init__(
        self,
        writer: DumpWriter,
        activity: Activity,
        database: str,
        replaced_roots: Sequence[Path],
        on_batch: Callable[[IngestSummary], None],
    ) -> None:
        """`replaced_roots` are marked as replaced with the first batch. `on_batch` is called after each batch."""
        self.summary: IngestSummary | None = None
        self._writer = writer
        self._activity = activity
        self._database = database
        self._replaced_roots = replaced_roots
        self._on_batch = on_batch
        self._pending: dict[str, ChangedRun] = {}
        self._stored_problems: list[Problem] = []
        self._is_final = False
        self._lock = threading.RLock()
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="dumpdb-index", daemon=True)
        self._worker = subprocess.Popen(
            [sys.executable, "-m", "dumpdb.following.index_worker"],
            cwd=PACKAGE_PARENT,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def start(self) -> None:
        self._thread.start()

    def catch_up(self, is_final: bool = False) -> None:
        """Indexes all that has arrived so far, open runs too. Raises DumpdbError."""
        with self._lock:
            if not self._is_closed.is_set():
                self._is_final |= is_final
                self._take_changed(open_for_seconds=0)
                while self._index_batch():
                    pass

    def close(self) -> None:
        """Ends the background thread and the process."""
        with self._lock, self._worker:
            self._is_closed.set()
            # Closing its input would not end it, if the program has forked and the child holds the pipe too.
            with suppress(subprocess.TimeoutExpired):
                self._worker.communicate(pickle.dumps(None), _EXIT_SECONDS)
            self._worker.kill()

    def _follow(self) -> None:
        """Indexes in the background. A failure is only a warning, since the job depends on the listener's going on."""
        due_while_sending = 0.0
        failures = set()
        while not self._is_closed.wait(_POLL_SECONDS):
            began = time.monotonic()
            is_sending = self._activity.idle_seconds() < _BUSY_SECONDS
            if is_sending and began < due_while_sending and not self._pending:
                continue
            try:
                with self._lock:
                    if not self._is_closed.is_set():
                        self._take_changed(_OPEN_RUN_SECONDS)
                        self._index_batch()
            except Exception as error:
                if repr(error) not in failures:
                    failures.add(repr(error))
                    warn(f"The dump is still being written, but cannot be indexed for now: {error}")
                self._is_closed.wait(_RETRY_SECONDS)
            due_while_sending = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - began)

    def _take_changed(self, open_for_seconds: float) -> None:
        self._pending |= {run.directory: run for run in self._writer.take_changed(open_for_seconds)}

    def _index_batch(self) -> bool:
        """Indexes the next batch of runs, with the dump's own problems. Returns False if there was nothing to do."""
        runs = list(self._pending.values())
        count = batch_length([(run.files, run.size) for run in runs])
        problems = self._writer.problems_of_dump(is_final=self._is_final and count == len(runs))
        if not runs and (self.summary is None or problems == self._stored_problems):
            return False
        directories = [run.directory for run in runs[:count]]
        root = str(self._writer.storage.root)
        self.summary = self._ask((root, self._database, directories, problems, self._replaced_roots))
        self._stored_problems, self._replaced_roots = problems, ()
        for directory in directories:
            del self._pending[directory]
        self._on_batch(self.summary)
        return True

    def _ask(self, request: tuple[object, ...]) -> IngestSummary:
        """Sends the fields of an IndexRequest to the process, and returns its answer."""
        assert self._worker.stdin and self._worker.stdout
        try:
            self._worker.stdin.write(pickle.dumps(request))
            self._worker.stdin.flush()
            answer: IngestSummary | DumpdbError = pickle.load(self._worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as error:
            raise StoreError(
                f"The process that indexes {self._writer.storage.root} has ended. The dump is unharmed: ingest it."
            ) from error
        if isinstance(answer, DumpdbError):
            raise answer
        return answer
