"""Where rows wait until their part has been read to its end: as Arrow, in memory up to a budget and then in a file."""

import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dumpdb.errors import StoreError

# A table costs kilobytes and a scan microseconds however few rows it has, so small ones are merged.
_SMALL_BYTES = 32_000
_MERGED_AT_ONCE = 200


class _Spilled(NamedTuple):
    offset: int
    size: int


class Stream:
    """Hands DuckDB tables by the Arrow C interface alone. Given a pyarrow object it would import pyarrow.dataset."""

    def __init__(self, schema: pa.Schema, tables: Callable[[], Iterable[pa.Table]]) -> None:
        self._schema, self._tables = schema, tables

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = (batch for table in self._tables() for batch in table.to_batches())
        return pa.RecordBatchReader.from_batches(self._schema, batches).__arrow_c_stream__(requested_schema)


class Staging:
    def __init__(self, budget: int, directory: str) -> None:
        self._budget, self._directory = budget, directory
        self._held_bytes = 0
        self._unfinished: defaultdict[int, list[tuple[str, pa.Table | _Spilled]]] = defaultdict(list)
        self._ready: defaultdict[str, list[pa.Table | _Spilled]] = defaultdict(list)
        self._small: defaultdict[str, list[pa.Table]] = defaultdict(list)
        self._file: IO[bytes] | None = None
        self._file_turn = threading.Lock()  # One query may scan twice at once.

    def add(self, name: str, table: pa.Table, part_id: int | None = None) -> None:
        """Rows of a part get its id as a column, and are ready once it is finished. Others are ready at once."""
        if part_id is None:
            self._make_ready(name, self._kept(table))
        else:
            owned = table.append_column("part_id", integer_array(np.full(table.num_rows, part_id, np.int32)))
            self._unfinished[part_id].append((name, self._kept(owned)))

    def finish(self, part_id: int) -> None:
        for name, kept in self._unfinished.pop(part_id, ()):
            self._make_ready(name, kept)

    def has(self, name: str) -> bool:
        return bool(self._ready[name] or self._small[name])

    def tables(self, name: str) -> Iterator[pa.Table]:
        """Those that are ready."""
        self._merge(name)
        return (self._read(kept) if isinstance(kept, _Spilled) else kept for kept in self._ready[name])

    def clear_ready(self) -> None:
        self._ready.clear()
        self._small.clear()
        left = [kept for tables in self._unfinished.values() for _, kept in tables]
        in_memory = [kept for kept in left if not isinstance(kept, _Spilled)]
        self._held_bytes = sum(table.get_total_buffer_size() for table in in_memory)
        if self._file and len(in_memory) == len(left):
            self._file.close()
            self._file = None

    def _make_ready(self, name: str, kept: pa.Table | _Spilled) -> None:
        if isinstance(kept, _Spilled) or kept.get_total_buffer_size() > _SMALL_BYTES:
            self._merge(name)
            self._ready[name].append(kept)
        else:
            self._small[name].append(kept)
            if len(self._small[name]) >= _MERGED_AT_ONCE:
                self._merge(name)

    def _merge(self, name: str) -> None:
        if small := self._small.pop(name, None):
            self._ready[name].append(pa.concat_tables(small).combine_chunks())

    def _kept(self, table: pa.Table) -> pa.Table | _Spilled:
        if self._held_bytes < self._budget:
            self._held_bytes += table.get_total_buffer_size()
            return table
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115  It outlives the call.
            offset = self._file.seek(0, 2)
            with pa.ipc.new_stream(self._file, table.schema) as stream:
                stream.write_table(table)
            self._file.flush()
        except OSError as error:
            raise StoreError(
                f"Rows that wait to be stored cannot be written in {self._directory}: {error.strerror or error}. "
                "What the database held is unharmed. Make room, and run the command again."
            ) from error
        return _Spilled(offset, self._file.tell() - offset)

    def _read(self, spilled: _Spilled) -> pa.Table:
        assert self._file
        with self._file_turn:
            self._file.seek(spilled.offset)
            serialized = self._file.read(spilled.size)
        return pa.ipc.open_stream(serialized).read_all()


def integer_array(values: NDArray[np.signedinteger]) -> pa.Array:
    """`pyarrow.array` would import pandas."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def integers(column: pa.ChunkedArray) -> NDArray[np.int64]:
    """Of a column that has rows, and no NULL."""
    return np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks], dtype=np.int64)
