"""Wraps _files.c, which does the bulk operations of `LocalSource` without the GIL.

`files` is None if it is not built.
"""

import os
from array import array
from collections.abc import Iterator, Sequence

from dumpdb.caches import ThreadBuffer
from dumpdb.compiled import compiled
from dumpdb.sources.base import NOT_READ, Block, FileStamp, Listing

files = compiled("sources._files")
_FACTS = 3  # Start, size and modification time.
_BUFFER_BYTES = 2 << 20  # What was read is still in the core's cache when it is measured.
_buffer = ThreadBuffer(_BUFFER_BYTES)


def walk(root: str, directories: Sequence[str], enough_files: int) -> tuple[Listing, list[str]]:
    """Lists directories recursively, as `Source.walk` does. Returns the listing and the directories it skipped.

    A directory is skipped if it holds links or cannot be listed. The caller scans it in Python.
    """
    found, pending, unusual = map(_unpack, files.walk(os.fsencode(root), _pack(directories), enough_files))
    return Listing(found, pending), unusual


def read_small(root: str, paths: Sequence[str], largest: int) -> Iterator[Block]:
    """Reads files of up to `largest` bytes in blocks, as `Source.read_small` does. Blocks reuse the thread's buffer."""
    left = memoryview(_pack(paths))
    done = 0
    while done < len(paths):
        left, starts, sizes, times = _read(root, left, len(paths) - done, min(largest, _BUFFER_BYTES), _buffer.memory)
        yield Block(paths[done : done + len(starts)], _buffer.memory, starts, sizes, times)
        done += len(starts)


def stamps(root: str, paths: Sequence[str]) -> list[FileStamp | None]:
    """Returns the size and modification time of each file, or None for a file that cannot be reached."""
    _, _, sizes, times = _read(root, memoryview(_pack(paths)), len(paths), -1, bytearray())
    return [None if size == NOT_READ else FileStamp(size, time) for size, time in zip(sizes, times, strict=True)]


def _read(
    root: str, paths: memoryview, most: int, largest: int, buffer: bytearray
) -> tuple[memoryview, Sequence[int], Sequence[int], Sequence[int]]:
    """Reads files until the buffer is full. Returns the paths that are left, and the files' starts, sizes and times."""
    facts = array("q", bytes(8 * _FACTS * most))
    count, path_bytes = files.read_small(os.fsencode(root), paths, largest, buffer, facts)
    starts, sizes, times = (facts[column : _FACTS * count : _FACTS] for column in range(_FACTS))
    return paths[path_bytes:], starts, sizes, times


def _pack(paths: Sequence[str]) -> bytes:
    """Encodes paths as the C module takes them, each ended by a zero byte."""
    return os.fsencode("\0".join([*paths, ""]))


def _unpack(packed: bytes) -> list[str]:
    return os.fsdecode(packed).split("\0")[:-1]
