"""Writes the files of one recording, so that they can be read wherever the process ends."""

import json
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dumpdb.formats.recorded import layout

_FLUSH_SECONDS = 2.0
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


class Sheet(Protocol):
    id: int

    def stored(self, numbers: NDArray[Any], skipped: Sequence[bool]) -> NDArray[np.float32]: ...

    def levels(self, readings: NDArray[np.float32]) -> dict[str, float]: ...


class MetricRow(NamedTuple):
    """A step's numbers as the device gave them. They are worked out many steps at a time."""

    step: int
    epoch: int | None
    batch: int | None
    timestamp: int
    sheet: Sheet
    numbers: NDArray[Any]
    skipped: bool


def now() -> int:
    return time.time_ns() // 1000


class _Stream:
    def __init__(self, path: Path, schema: pa.Schema, options: pa.ipc.IpcWriteOptions | None = None) -> None:
        path.touch(exist_ok=False)
        self._file = pa.OSFile(str(path), "wb")  # It has no buffer, which a forked process could write again.
        self._writer = pa.ipc.new_stream(self._file, schema, options=options)
        self.write(pa.RecordBatch.from_pylist([], schema))

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)

    def offset(self) -> int:
        return int(self._file.tell())

    def close(self) -> None:
        self._file.close()


class RunFiles:
    """The values are written first, since the ops tell where they lie."""

    def __init__(self, directory: Path, name: str, number: int) -> None:
        self.number = number
        self.paths = directory / layout.ops_file(name, number), directory / layout.values_file(name, number)
        self._values: _Stream | None = None

    def add_values(self, dtype: str, shape: tuple[int, ...], content: bytes) -> tuple[int, int]:
        """Returns their offset and size."""
        self._values = self._values or _Stream(self.paths[1], layout.VALUES_SCHEMA)
        offset = self._values.offset()
        self._values.write(pa.record_batch([[dtype], [shape], [content]], schema=layout.VALUES_SCHEMA))
        return offset, self._values.offset() - offset

    def finish(self, ops: list[dict[str, Any]], **about: int | None) -> None:
        if self._values:
            self._values.close()
        told = {layout.RUN_KEY: json.dumps({"op_count": len(ops), **about})}
        schema = layout.OPS_SCHEMA.with_metadata(layout.OPS_SCHEMA.metadata | told)
        stream = _Stream(self.paths[0], schema, _COMPRESSED)
        stream.write(pa.RecordBatch.from_pylist(ops, schema))
        stream.close()


class RecordingWriter:
    def __init__(self, directory: Path, worker: int | None) -> None:
        self.directory = directory
        suffix = "" if worker is None else f"-w{worker}"
        self._name, self.last_good = f"rec-{now():x}{suffix}", layout.LAST_GOOD + suffix
        self._lock = threading.RLock()
        self._waiting: list[MetricRow] = []
        self._run_count = 0
        self._latest: tuple[int, dict[str, float]] = 0, {}
        self._closed = threading.Event()
        self._vitals = _Stream(directory / f"{self._name}.{layout.VITALS}", layout.VITALS_SCHEMA, _COMPRESSED)
        self._journal = _Stream(directory / f"{self._name}.{layout.JOURNAL}", layout.JOURNAL_SCHEMA)
        self.tell("start", worker=worker)

    def keep_flushing(
        self, on_steps: Callable[[int, dict[str, float]], None], on_fault: Callable[[Exception], None]
    ) -> None:
        """`on_steps` takes the number of steps so far, and the levels of those that were written last."""

        def flush_until_closed() -> None:
            try:
                while not self._closed.wait(_FLUSH_SECONDS):
                    self.flush()
                    on_steps(*self._latest)
            except Exception as error:
                on_fault(error)

        threading.Thread(target=flush_until_closed, name="dumpdb", daemon=True).start()

    def tell(self, event: str, **content: object) -> None:
        self._journal.write(pa.record_batch([[event], [json.dumps(content)]], schema=layout.JOURNAL_SCHEMA))

    def add(self, reading: MetricRow) -> None:
        with self._lock:
            self._waiting.append(reading)

    def flush(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, []
            if waiting and not self._closed.is_set():
                *columns, sheets, numbers, skipped = zip(*waiting, strict=True)
                rows: dict[int, NDArray[np.float32]] = {}
                for sheet in set(sheets):
                    own = [at for at, each in enumerate(sheets) if each is sheet]
                    stored = sheet.stored(np.stack([numbers[at] for at in own]), [skipped[at] for at in own])
                    rows.update(zip(own, stored, strict=True))
                    if sheet is sheets[-1]:
                        self._latest = waiting[-1].step + 1, sheet.levels(stored)
                readings = [rows[at] for at in range(len(waiting))]
                offsets = np.cumsum([0, *map(len, readings)], dtype=np.int32)
                lists = pa.ListArray.from_arrays(offsets, np.concatenate(readings))
                self._vitals.write(
                    pa.record_batch([*columns, [each.id for each in sheets], lists], schema=layout.VITALS_SCHEMA)
                )

    def new_run(self) -> RunFiles:
        self._run_count += 1
        return RunFiles(self.directory, self._name, self._run_count - 1)

    def withdraw(self, run: RunFiles) -> None:
        self.tell("withdrawal", number=run.number)
        for path in run.paths:
            path.unlink(missing_ok=True)

    def end(self, steps: int) -> None:
        self.flush()
        self.tell("end", steps=steps)
        self.close()

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self._closed.set()
            self._vitals.close()
            self._journal.close()
