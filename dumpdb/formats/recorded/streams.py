"""Reads the Arrow IPC streams that a recording consists of, up to the first damage."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from dumpdb.formats.dtypes import dtype_called
from dumpdb.formats.problems import Damaged
from dumpdb.formats.recorded import layout, schemas
from dumpdb.formats.stored_tensor import StoredTensor, checked_shape
from dumpdb.sources.base import Source


@contextmanager
def checked() -> Iterator[None]:
    """Turns the errors of decoding a file's content into Damaged.

    An OSError with an errno is a real I/O error and passes through. Arrow's OSErrors for damage have no errno.
    """
    try:
        yield
    except (pa.ArrowException, EOFError, OSError, ValueError, LookupError, TypeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise Damaged("is cut short or damaged") from error


def batches(source: Source, path: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Yields the record batches of a file. If the file is damaged, raises Damaged after the last whole batch.

    A later format only adds columns at the end, so columns that are missing from an older file are filled with NULL.
    """
    with source.open(path) as file, checked():
        stream = pa.ipc.open_stream(file)
        if (version := int((stream.schema.metadata or {})[layout.VERSION_KEY])) > layout.VERSION:
            raise Damaged(f"is in recording format {version}, which needs a later dumpdb", "newer_format")
        fields = list(schema)
        missing = fields[len(stream.schema) :]
        if list(stream.schema) + missing != fields or (missing and version == layout.VERSION):
            raise ValueError(stream.schema)
        for batch in stream:
            batch.validate(full=True)
            for field in missing:
                batch = batch.append_column(field, pa.nulls(len(batch), field.type))
            yield batch


def read_values(source: Source, path: str, offset: int) -> StoredTensor:
    """Reads the one tensor whose record batch begins at `offset` in a values file."""
    with source.open(path) as file, checked():
        file.seek(offset)
        batch = pa.ipc.read_record_batch(pa.ipc.read_message(file), schemas.VALUES_SCHEMA)
        batch.validate(full=True)
        (row,) = batch.to_pylist()
        return StoredTensor(dtype_called(row["dtype"]), checked_shape(row["shape"]), True, inline=row["content"])
