"""What dumpdb raises and warns of."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class DumpdbError(Exception):
    """The base of every error that dumpdb raises on purpose. The message says what to do next."""


class InputError(DumpdbError):
    """A dump, a file or an argument cannot be used."""


class NotFoundError(DumpdbError, LookupError):
    """The database has no such dump, run, node, tensor or filter."""


class QueryError(DumpdbError):
    """DuckDB refused a piece of SQL."""


class StoreError(DumpdbError):
    """The database file cannot be opened or written."""


class BusyError(StoreError):
    """Another process holds the database file."""


class StorageError(DumpdbError):
    """A URL is malformed, or its service is out of reach or refuses. This is no fault of one file, so work stops."""


class ClusterError(DumpdbError):
    """The workers cannot be reached, or were lost."""


class TensorUnavailableError(DumpdbError):
    """A tensor's values were never recorded, or its file has gone or changed."""


class IncompleteDumpError(DumpdbError):
    """A strict ingest met a loss. Everything that could be read is in the database."""


class DumpdbWarning(UserWarning):
    """An answer holds, but with a reservation."""


def warn(message: str) -> None:
    warnings.warn(message, DumpdbWarning, stacklevel=3)


@contextmanager
def unwarned() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DumpdbWarning)
        yield
