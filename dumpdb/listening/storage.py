"""The listener's output directory: claims it, keeps its working files, and limits the disk space that it takes."""

import errno
import itertools
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dumpdb.errors import InputError
from dumpdb.formats.tfdbg.file_names import LISTENER_DIRECTORY
from dumpdb.text import readable_size

_LOCK_FILE = "lock"
_BLOCK_BYTES = 4096  # A file takes a whole number of these.
# The listener leaves the lesser of these free, for the database and for a job on the same disk.
_RESERVE_BYTES = 10**9
_RESERVE_SHARE = 0.05
_CHECK_EVERY_BYTES = 4 << 20
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)


class DiskLimit(OSError):
    """Raised in place of a write that would pass the limit on disk space."""


class Storage:
    """A directory that one listener owns. Its working directory holds what belongs to no run yet."""

    def __init__(self, requested: Path, max_bytes: float) -> None:
        """Claims `requested`, or `requested-2`, `requested-3` and so on if it holds files. Raises InputError."""
        try:
            *self.passed_over, self.root = _claim(requested)
            self._working = self.root / LISTENER_DIRECTORY
            self._lock = FileLock(self._working / _LOCK_FILE, thread_local=False)
            self._lock.acquire()
        except OSError as error:
            raise InputError(f"{requested} cannot hold a dump: {error.strerror}. Choose another directory.") from None
        self._refusal: str | None = None  # Why nothing more is stored.
        self._max_bytes = max_bytes
        self._used_bytes = 0
        self._next_check = 0  # The value of `_used_bytes` at which to look at the free space again.
        self._numbers = itertools.count()

    def reserve(self, size: int) -> None:
        """Counts bytes that are about to be written. Raises DiskLimit, then and ever after, if they do not fit."""
        size = _in_blocks(size)
        self._refusal = self._refusal or self._passed_limit(size)
        if self._refusal:
            raise DiskLimit(errno.EDQUOT, self._refusal)
        self._used_bytes += size

    def create(self, path: str | Path, content: bytes) -> None:
        """Writes a new file. Raises FileExistsError if there is one, and DiskLimit."""
        self.reserve(len(content))
        descriptor = os.open(path, _NEW_FILE, 0o666)  # For a small file, `open` takes longer than the writing.
        try:
            written = os.write(descriptor, content)
            while written < len(content):
                written += os.write(descriptor, memoryview(content)[written:])
        finally:
            os.close(descriptor)

    def working_file(self, pieces: Iterable[bytes] = ()) -> Path:
        """Writes a new file in the working directory, and returns its path."""
        self.reserve(0)
        self._working.mkdir(parents=True, exist_ok=True)  # The user may have deleted the dump between two jobs.
        path = self._working / str(next(self._numbers))
        try:
            self.append(path, pieces)
        except OSError:
            self.delete(path)
            raise
        return path

    def append(self, path: Path, pieces: Iterable[bytes]) -> None:
        """Adds to the end of a working file. Raises DiskLimit."""
        with path.open("ab") as file:
            for piece in pieces:
                self.reserve(len(piece))
                file.write(piece)

    def delete(self, path: Path) -> None:
        """Deletes a working file. Unless a run links to it, its space counts as free again."""
        with suppress(OSError):
            status = path.stat()
            path.unlink()
            if status.st_nlink == 1:
                self._used_bytes -= _in_blocks(status.st_size)

    def link(self, working_file: Path, path: Path) -> None:
        """Puts a working file into a run directory, where it takes no more space if the disk has hard links."""
        try:
            os.link(working_file, path)
        except FileExistsError:
            return
        except OSError as error:
            self.reserve(working_file.stat().st_size)
            shutil.copyfile(working_file, path)
            if error.errno == errno.EMLINK:  # Later runs link to the copy.
                working_file.unlink()
                os.link(path, working_file)

    def close(self) -> None:
        """Deletes the working files. A directory that has got no run is left empty, for the next listener."""
        self._refusal = "the listener has ended"
        self._lock.release()
        shutil.rmtree(self._working, ignore_errors=True)
        with suppress(OSError):
            if os.listdir(self.root):
                self._working.mkdir()  # It marks the dump as a listener's.

    def _passed_limit(self, size: int) -> str | None:
        """Returns the limit that `size` more bytes would pass, in words, or None."""
        used = self._used_bytes + size
        if used > self._max_bytes:
            return f"the dump has reached its limit of {readable_size(self._max_bytes)}"
        if used >= self._next_check and self.root.exists():
            self._next_check = used + _CHECK_EVERY_BYTES
            disk = shutil.disk_usage(self.root)
            if disk.free - size < min(_RESERVE_BYTES, disk.total * _RESERVE_SHARE):
                return f"the disk has only {readable_size(disk.free)} left"
        return None


def has_ended(directory: Path) -> bool:
    """Returns whether a listener wrote this directory, and is no longer running."""
    lock = directory / LISTENER_DIRECTORY / _LOCK_FILE
    if not lock.exists():
        return lock.parent.is_dir()
    try:
        with FileLock(lock, timeout=0):
            return True
    except (Timeout, OSError):
        return False


def _claim(requested: Path) -> list[Path]:
    """Returns the series of directories up to the first that is new or empty. Its working directory claims that."""
    series = [requested]
    while True:
        series[-1].mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            if not os.listdir(series[-1]):
                (series[-1] / LISTENER_DIRECTORY).mkdir()
                return series
        series.append(requested.parent / f"{requested.name}-{len(series) + 1}")


def _in_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
