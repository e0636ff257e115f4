"""Where a dump's files are kept. A source lists and reads; it never writes."""

from dumpdb.sources.base import Source
from dumpdb.sources.local import LocalSource

__all__ = ["Source", "open_source"]


def open_source(location: str) -> Source:
    """The source for a root as the user gave it, or as the `dumps` table records it."""
    return LocalSource.at(location)
