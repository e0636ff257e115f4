"""Writes the files of one recording, so that they stay readable even if the process is killed.

They hold the *vitals* (a row of metrics for each step), the journal of events, and the *runs* (the ops and values of
replayed steps). docs/recording-format.md describes them.
"""

import json
import linecache
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dumpdb.formats.ownership import USER
from dumpdb.formats.recorded import layout, schemas
from dumpdb.recording.threads import start_hidden
from dumpdb.recording.trace.batches import Sample
from dumpdb.recording.trace.journal_writer import JournalWriter

_FLUSH_SECONDS = 2.0
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class RowLayout(Protocol):
    """What the writer needs of a MetricLayout, which documents these methods."""

    id: int

    def stored(self, numbers: NDArray[Any], skipped: Sequence[bool]) -> NDArray[np.float32]: ...

    def total(self, measure: str, numbers: Sequence[float]) -> float: ...

    def levels(self, rows: NDArray[np.float32]) -> dict[str, float]: ...


class MetricRow(NamedTuple):
    """One step's raw metrics from the adapter, queued for the vitals file. Rows are converted in batches."""

    step: int
    epoch: int | None
    batch: int | None
    timestamp: int
    global_step: int | None
    layout: RowLayout
    numbers: NDArray[Any]
    is_skipped: bool


class WrittenRun(NamedTuple):
    """A run whose files are complete. Readers ignore it until `RecordingWriter.add_run` enters it in the journal."""

    number: int
    step: int | None
    sources: Mapping[str, int]  # For each source file in its stacks: whether it is the user's or a library's.
    value_bytes: int
    origin_files: Collection[str] = ()  # The files whose lines a verdict may show. Other libraries' text is not kept.
    samples: Sequence[Sample] = ()  # Of a failing step.


class _ArrowFile:
    """A new file that holds an Arrow IPC stream."""

    def __init__(self, path: Path, schema: pa.Schema, options: pa.ipc.IpcWriteOptions | None = None) -> None:
        path.touch(exist_ok=False)
        self._file = pa.OSFile(str(path), "wb")  # It has no buffer, which a forked process could write again.
        self._writer = pa.ipc.new_stream(self._file, schema, options=options)
        self.write(pa.RecordBatch.from_pylist([], schema))  # Makes Arrow write the schema now.

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)

    def offset(self) -> int:
        return int(self._file.tell())

    def close(self) -> None:
        self._file.close()


class RunFiles:
    """The ops file and the values file of one run. They share no state with the rest, so a fork can write them."""

    def __init__(self, directory: Path, name: str, number: int) -> None:
        self.number = number
        self._ops_path = directory / layout.ops_file(name, number)
        self._values_path = directory / layout.values_file(name, number)
        self._values: _ArrowFile | None = None

    def add_values(self, dtype: str, shape: tuple[int, ...], content: bytes) -> tuple[int, int]:
        """Writes one tensor, and returns its offset and size in the file."""
        self._values = self._values or _ArrowFile(self._values_path, schemas.VALUES_SCHEMA)
        offset = self._values.offset()
        self._values.write(pa.record_batch([[dtype], [shape], [content]], schema=schemas.VALUES_SCHEMA))
        return offset, self._values.offset() - offset

    def finish(self, ops: list[dict[str, Any]], position: Mapping[str, int | None], framework: str) -> None:
        """Writes the ops. They come last, because they hold the offsets of the values."""
        if self._values:
            self._values.close()
        about = {layout.RUN_KEY: json.dumps({"op_count": len(ops), "framework": framework, **position})}
        schema = schemas.OPS_SCHEMA.with_metadata(schemas.OPS_SCHEMA.metadata | about)
        stream = _ArrowFile(self._ops_path, schema, _COMPRESSED)
        stream.write(pa.RecordBatch.from_pylist(ops, schema))
        stream.close()

    def delete(self) -> None:
        self._ops_path.unlink(missing_ok=True)
        self._values_path.unlink(missing_ok=True)


class RecordingWriter:
    """Writes the files that belong to one journal. Vitals are buffered, and flushed by a thread."""

    def __init__(self, journal: JournalWriter) -> None:
        self.lock = threading.RLock()  # Held during a fork, so that the flushing thread is not inside Arrow then.
        self.value_bytes = 0  # Of the tensor values in the runs that have been added.
        self._journal = journal
        self._waiting: list[MetricRow] = []  # The steps since the last flush.
        self._run_count = 0
        self._sources: set[tuple[str, bool]] = set()  # The journal's source files, and whether it has their text.
        self._latest: tuple[int, dict[str, float]] = 0, {}  # The arguments for the `on_steps` of `keep_flushing`.
        self._closed = threading.Event()
        self._vitals: _ArrowFile | None = None

    @property
    def directory(self) -> Path:
        return self._journal.path.parent

    @property
    def name(self) -> str:
        """The prefix of the names of the files. Asking for it creates the journal of a child process."""
        self._journal.create()
        return self._journal.name

    @property
    def last_good(self) -> Path:
        """The path for the last good weights, without a suffix."""
        self._journal.create()
        worker = self._journal.worker
        return self.directory / (layout.LAST_GOOD + ("" if worker is None else f"-w{worker}"))

    def keep_flushing(
        self, on_steps: Callable[[int, dict[str, float]], None], on_fault: Callable[[Exception], None]
    ) -> None:
        """Starts a thread that writes the vitals every few seconds.

        After each flush, `on_steps` gets the number of steps so far and the `MetricLayout.levels` of the latest steps.
        """

        def flush_until_closed() -> None:
            try:
                while not self._closed.wait(_FLUSH_SECONDS):
                    self.flush()
                    on_steps(*self._latest)
            except Exception as error:
                on_fault(error)

        start_hidden(flush_until_closed)

    def log_event(self, event: str, **content: object) -> None:
        self._journal.log_event(event, **content)

    def log_gap(self, kind: str, message: str) -> None:
        self._journal.log_gap(kind, message)

    def add_step(self, row: MetricRow) -> None:
        """Queues a step's vitals for the next flush."""
        with self.lock:
            self._vitals = self._vitals or self._new_vitals()
            self._waiting.append(row)

    def flush(self) -> None:
        """Writes the queued vitals."""
        with self.lock:
            rows, self._waiting = self._waiting, []
            if self._vitals and rows and not self._closed.is_set():
                self._vitals.write(self._batch_of(rows))

    def new_run(self) -> RunFiles:
        """Reserves a number for a run, and returns its files, which do not exist yet."""
        self._run_count += 1
        return RunFiles(self.directory, self.name, self._run_count - 1)

    def add_run(self, run: WrittenRun) -> None:
        """Enters a written run in the journal, along with the source files that are new."""
        for path, ownership in run.sources.items():
            has_text = ownership == USER or path in run.origin_files
            if (path, True) not in self._sources and (path, has_text) not in self._sources:
                self._sources.add((path, has_text))
                lines = linecache.getlines(path) if has_text else []
                self.log_event("source", file_path=path, ownership=ownership, lines=[line.rstrip() for line in lines])
        self.value_bytes += run.value_bytes
        self.log_event("run", number=run.number, samples=run.samples)

    def delete_run(self, run: WrittenRun) -> None:
        """Withdraws a run in the journal, and deletes its files."""
        self.log_event("withdrawal", number=run.number)
        RunFiles(self.directory, self.name, run.number).delete()

    def end(self, steps: int, error: str | None, has_seen_work: bool = True) -> None:
        """Writes the last vitals and the `end` event, and closes the vitals file."""
        if self._journal.exists:
            self._vitals = self._vitals or self._new_vitals()
            self.flush()
            self.log_event("end", steps=steps, error=error, has_seen_work=has_seen_work)
        self.close()

    def close(self) -> None:
        """Stops the flushing thread and closes the vitals file. The journal stays open."""
        with self.lock, suppress(OSError):
            self._closed.set()
            if self._vitals:
                self._vitals.close()

    def _new_vitals(self) -> _ArrowFile:
        return _ArrowFile(self.directory / f"{self.name}.{layout.VITALS}", schemas.VITALS_SCHEMA, _COMPRESSED)

    def _batch_of(self, rows: list[MetricRow]) -> pa.RecordBatch:
        """Turns queued steps into a record batch. Steps with one layout are converted together, which is faster."""
        steps, epochs, batches, timestamps, global_steps, layouts, numbers, skipped = zip(*rows, strict=True)
        stored_rows: dict[int, NDArray[np.float32]] = {}
        for metric_layout in set(layouts):
            own = [index for index, other in enumerate(layouts) if other is metric_layout]
            stored = metric_layout.stored(np.stack([numbers[i] for i in own]), [skipped[i] for i in own])
            stored_rows.update(zip(own, stored, strict=True))
            if metric_layout is layouts[-1]:
                self._latest = steps[-1] + 1, metric_layout.levels(stored)
        readings = [stored_rows[index] for index in range(len(rows))]
        offsets = np.cumsum([0, *map(len, readings)], dtype=np.int32)
        lists = pa.ListArray.from_arrays(offsets, np.concatenate(readings))
        layout_ids = [metric_layout.id for metric_layout in layouts]
        columns = [steps, epochs, batches, timestamps, layout_ids, lists, global_steps]
        return pa.record_batch(columns, schema=schemas.VITALS_SCHEMA)
