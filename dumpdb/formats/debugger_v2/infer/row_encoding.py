"""Quicker versions of `table` and `graph_identity` of formats/arrow_tables.py, for the many rows of a large graph.

The results are the same. The C module reads the rows if it was built, and leaves unusual values to Python.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dumpdb.formats.arrow_tables import SCHEMAS, graph_identity_of_json
from dumpdb.formats.columns import from_list, from_numpy
from dumpdb.formats.debugger_v2.decode import records
from dumpdb.formats.debugger_v2.decode.stacks import Stack

Row = tuple[Any, ...]

_ITEMS_AT_ONCE = 256
_NUMBER_TYPES = (pa.int32(), pa.int64(), pa.bool_())


def to_json(value: object) -> bytes:
    """Returns `json.dumps(value)`, encoded."""
    text: bytes | None = records.kernel.json(value) if records.kernel else None
    return text or json.dumps(value, check_circular=False).encode()


def identity(*lists: Sequence[object]) -> int:
    """Returns `graph_identity(lists)`. The JSON is hashed piece by piece, while each is still in the CPU's cache."""
    return graph_identity_of_json(_json_pieces(lists))


def _json_pieces(lists: Sequence[Sequence[object]]) -> Iterator[bytes]:
    yield b"["
    for number, items in enumerate(lists):
        yield b", [" if number else b"["
        for start in range(0, len(items), _ITEMS_AT_ONCE):
            yield b", " if start else b""
            yield to_json(items[start : start + _ITEMS_AT_ONCE])[1:-1]
        yield b"]"
    yield b"]"


def keyed_table(name: str, keys: list[pa.Array], rows: list[Row]) -> pa.Table:
    """Builds the table called `name` in SCHEMAS. `keys` are its first columns, and `rows` have the other fields."""
    types = SCHEMAS[name].types[len(keys) :]
    columns = [_column(rows, field, arrow_type) for field, arrow_type in enumerate(types)]
    return pa.Table.from_arrays([*keys, *columns], schema=SCHEMAS[name])


def graph_table(name: str, graph_id: int, rows: list[Row]) -> pa.Table:
    """Builds one table of a graph, from rows without the graph's id and framework."""
    keys = [from_numpy(np.full(len(rows), graph_id), pa.int64())]
    if name == "nodes":
        keys.append(_column([("tensorflow",)] * len(rows), 0, pa.string()))
    return keyed_table(name, keys, rows)


def stack_table(graph_id: int, stacks: Mapping[str, Stack]) -> pa.Table:
    """Builds the table `stacks` from each node's stack, leaving out empty ones."""
    rows = [row for row in stacks.items() if row[1]]
    listed = [stack for _, stack in rows]
    # Most nodes share their stack with others. Its id is quicker to hash than its frames.
    distinct = dict(zip(map(id, listed), listed, strict=True))
    packed = {key: np.array(stack, np.int32).tobytes() for key, stack in distinct.items()}
    frames = np.frombuffer(b"".join(map(packed.__getitem__, map(id, listed))), np.int32)
    offsets = np.cumsum([0, *map(len, listed)])
    columns = [
        from_numpy(np.full(len(rows), graph_id), pa.int64()),
        _column(rows, 0, pa.string()),
        pa.ListArray.from_arrays(from_numpy(offsets, pa.int32()), from_numpy(frames, pa.int32())),
    ]
    return pa.Table.from_arrays(columns, schema=SCHEMAS["stacks"])


def _column(rows: list[Row], field: int, arrow_type: pa.DataType) -> pa.Array:
    is_text = arrow_type == pa.string()
    valid, numbers = np.empty(len(rows), bool), np.zeros(len(rows) + 1, np.int64)
    text = None
    if records.kernel and (is_text or arrow_type in _NUMBER_TYPES):
        text = records.kernel.column(rows, field, is_text, valid, numbers[1:])
    # Python raises an error for what does not fit in 32 bits.
    if text is None or (arrow_type != pa.int64() and (numbers != numbers.astype(np.int32)).any()):
        return from_list([row[field] for row in rows], arrow_type)
    if not is_text:
        return from_numpy(numbers[1:], arrow_type, None if valid.all() else valid)
    bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    offsets = pa.py_buffer(numbers.astype(np.int32))
    return pa.Array.from_buffers(arrow_type, len(rows), [bitmap, offsets, pa.py_buffer(text)])
