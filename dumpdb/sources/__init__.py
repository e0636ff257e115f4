"""Where a dump's files are kept. A source lists and reads; it never writes to the dump."""

import os
import re

from dumpdb.errors import InputError
from dumpdb.sources.base import Source
from dumpdb.sources.local import LocalSource

__all__ = ["Source", "is_url", "local_path", "open_source", "recorded_source", "shown"]

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_UNDECODED = re.compile("[\ud800-\udfff]")
_FILE_URL = re.compile(r"file://(?:localhost)?(?=/)", re.IGNORECASE)


def open_source(location: str) -> Source:
    """The source for a root as the user gave it, or as the `dumps` table records it."""
    if not is_url(location):
        return _open_local(local_path(location))
    from dumpdb.sources.remote import RemoteSource

    return RemoteSource.at(location)


def recorded_source(location: str) -> Source:
    """The source for a root in the `dumps` table, without the cost of asking whether it is still there."""
    if not is_url(location):
        return _archive(location, recount=False) if os.path.isfile(location) else LocalSource(location)
    from dumpdb.sources.remote import RemoteSource, Url

    return RemoteSource(Url.parse(location))


def _open_local(path: str) -> Source:
    real = os.path.realpath(path)
    if _UNDECODED.search(real + path):
        spelled = os.fsencode(real if _UNDECODED.search(real) else path).decode(errors="backslashreplace")
        raise InputError(f"{spelled} is not valid UTF-8, so the database cannot hold it. Rename it.")
    return _archive(real, recount=True) if os.path.isfile(real) else LocalSource.at(path)


def _archive(path: str, recount: bool) -> Source:
    from dumpdb.sources.archive import ArchiveSource

    return ArchiveSource.of(path, recount)


def is_url(location: str) -> bool:
    """A file:// URL is only a way to spell a local path."""
    return bool(_SCHEME.match(location)) and not _FILE_URL.match(location)


def local_path(location: str) -> str:
    if not (prefix := _FILE_URL.match(location)):
        return location
    from urllib.request import url2pathname

    return url2pathname(location[prefix.end() :])


def shown(location: str) -> str:
    """A root for messages and names: a URL loses its credentials and its options."""
    if not is_url(location):
        return local_path(location)
    from dumpdb.sources.remote import Url

    return str(Url.parse(location))
