"""Reads a dump on a mounted file system."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from dumpdb.errors import InputError
from dumpdb.sources import compiled_local
from dumpdb.sources.base import Block, FileStamp, Listing, Source, join, reason, without_shadows


@dataclass
class LocalSource(Source):
    """A local directory. Its bulk operations use the C module if that is built."""

    location: str

    @classmethod
    def at(cls, root: str) -> "LocalSource":
        """Opens a directory that the user named. Raises InputError if it is not one."""
        if not os.path.exists(root):
            raise InputError(f"{root} does not exist. Give the directory of a dump or a recording.")
        if not os.path.isdir(root):
            raise InputError(f"{root} is a file, not a dump. Give the directory of a dump or a recording.")
        return cls(os.path.realpath(root))

    def within(self, directory: str) -> "LocalSource":
        return LocalSource(self.full_path(directory))

    def full_path(self, path: str) -> str:
        return os.path.join(self.location, path) if path else self.location

    def scan(self, directory: str) -> Listing:
        if compiled_local.files:  # os.scandir trades the GIL with other threads at every entry.
            found, unusual = compiled_local.walk(self.location, [directory], 0)
            if not unusual:
                return found
        found = Listing()
        try:
            with os.scandir(self.full_path(directory)) as entries:
                for entry in entries:
                    path = join(directory, entry.name)
                    if entry.is_dir(follow_symlinks=False):
                        found.directories.append(path)
                    elif entry.is_symlink() and os.path.isdir(entry.path):
                        found.links.append((path, os.path.realpath(entry.path)))
                    else:
                        found.files.append(path)
        except OSError as error:
            found.failures.append((directory, reason(error)))
        return found

    def walk(self, directories: Sequence[str], enough_files: int) -> Listing:
        if not compiled_local.files:
            return super().walk(directories, enough_files)
        found, unusual = compiled_local.walk(self.full_path(""), directories, enough_files)
        for directory in unusual:
            found.extend(self.scan(directory))
        found.files = without_shadows(found.files)
        return found

    def read_small(self, paths: Sequence[str], largest: int) -> Iterator[Block]:
        if not compiled_local.files:
            return super().read_small(paths, largest)
        return compiled_local.read_small(self.full_path(""), paths, largest)

    def stamps(self, paths: Sequence[str]) -> list[FileStamp | None]:
        return compiled_local.stamps(self.full_path(""), paths) if compiled_local.files else super().stamps(paths)

    def holds_at_most(self, files: int, size: int) -> bool:
        """Returns whether the tree has no more files and bytes than this. It stops listing as soon as it has more."""
        directories = [self.location]
        while directories:
            with suppress(OSError), os.scandir(directories.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        directories.append(entry.path)
                        continue
                    files, size = files - 1, size - (entry.stat().st_size if entry.is_file() else 0)
                    if files < 0 or size < 0 or entry.is_dir():  # What lies behind a link is unknown.
                        return False
        return True

    def open(self, path: str) -> BinaryIO:
        self.stamp(path)  # Opening a named pipe would wait for ever.
        return open(self.full_path(path), "rb")

    def touched_ns(self, path: str) -> int:
        return os.stat(self.full_path(path)).st_ctime_ns

    def stamp(self, path: str) -> FileStamp:
        status = os.stat(self.full_path(path))
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        return FileStamp(status.st_size, status.st_mtime_ns)
