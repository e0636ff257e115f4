"""The `Source` interface, through which formats list and read files, and the types that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

BLOCK_BYTES = 8 << 20
NOT_READ = -1  # In a `Block`, the start of a file that was not read, and the size of one that cannot be reached.
# Archivers and file servers mirror the tree in these, with files of their own.
SHADOW_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", ".AppleDouble", ".snapshot", ".zfs"})


class SourceProblem(NamedTuple):
    """Something that is missing from a source as a whole, such as an archive member that could not be unpacked."""

    kind: str
    message: str


class FileStamp(NamedTuple):
    """A file's size and modification time, which show without reading it whether it has changed."""

    size: int
    modified_ns: int


@dataclass
class Listing:
    """The entries of one or more directories. Paths are relative to the source's root, and separated by `/`."""

    files: list[str] = field(default_factory=list)
    directories: list[str] = field(default_factory=list)  # Seen, but not entered.
    links: list[tuple[str, str]] = field(default_factory=list)  # Links to directories, and where they lead.
    failures: list[tuple[str, str]] = field(default_factory=list)  # Directories that cannot be listed, and why.

    def extend(self, other: "Listing") -> None:
        """Adds the entries of another listing to this one."""
        self.files += other.files
        self.directories += other.directories
        self.links += other.links
        self.failures += other.failures


@dataclass
class Block:
    """Small files, read back to back into one buffer, which may be reused for the next block.

    The sequences are parallel, with one entry for each file.
    """

    paths: Sequence[str]
    buffer: bytearray
    starts: Sequence[int]  # NOT_READ for a file that is large or unreadable: open it to find out which.
    sizes: Sequence[int]
    modified_ns: Sequence[int]


class Source(ABC):
    """A read-only directory tree.

    Sources pickle, so that workers on other machines can read from them. Methods raise OSError for what is wrong with a
    file. A subclass implements the abstract methods, and overrides the bulk ones if it can do them faster.
    """

    location: str  # The path or URL with which `open_source` opens this source again.

    @abstractmethod
    def within(self, directory: str) -> "Source":
        """Returns a source whose root is `directory`."""

    @abstractmethod
    def full_path(self, path: str) -> str:
        """Returns the absolute path or URL of a file."""

    @abstractmethod
    def scan(self, directory: str) -> Listing:
        """Lists one directory; "" is the root. A failure is recorded in the listing, not raised."""

    @abstractmethod
    def open(self, path: str) -> BinaryIO:
        """Opens a file for reading and seeking."""

    @abstractmethod
    def stamp(self, path: str) -> FileStamp:
        """Returns a file's size and modification time."""

    def touched_ns(self, path: str) -> int:
        """Returns when a file last changed: its ctime if available, which copying cannot set back, else its mtime."""
        return self.stamp(path).modified_ns

    def problems(self) -> list[SourceProblem]:
        """Returns what is known to be missing from the source as a whole."""
        return []

    def read(self, path: str) -> bytes:
        """Returns the whole content of a file."""
        with self.open(path) as file:
            return file.read()

    def stamps(self, paths: Sequence[str]) -> list[FileStamp | None]:
        """Returns the size and modification time of each file, or None for a file that cannot be reached."""
        return [self._stamp_if_there(path) for path in paths]

    def walk(self, directories: Sequence[str], enough_files: int) -> Listing:
        """Lists directories recursively, and stops once it has `enough_files`.

        The directories in the result are those that are still to be walked. Links are listed, but not followed.
        """
        found = Listing(directories=list(directories))
        while found.directories and len(found.files) < enough_files:
            found.extend(self.scan(found.directories.pop()))
        found.files = without_shadows(found.files)
        return found

    def read_small(self, paths: Sequence[str], largest: int) -> Iterator[Block]:
        """Reads every file of up to `largest` bytes. Yields blocks that list all paths in order, read or not."""
        done = 0
        while done < len(paths):
            starts: list[int] = []
            sizes, times = [], []
            buffer = bytearray()
            while done + len(starts) < len(paths) and len(buffer) < BLOCK_BYTES:
                content, (size, modified_ns) = self._read_if_small(paths[done + len(starts)], largest)
                starts.append(NOT_READ if content is None else len(buffer))
                sizes.append(size if content is None else len(content))
                times.append(modified_ns)
                buffer += content or b""
            yield Block(paths[done : done + len(starts)], buffer, starts, sizes, times)
            done += len(starts)

    def _stamp_if_there(self, path: str) -> FileStamp | None:
        try:
            return self.stamp(path)
        except OSError:
            return None

    def _read_if_small(self, path: str, largest: int) -> tuple[bytes | None, FileStamp]:
        try:
            stamp = self.stamp(path)
            return (self.read(path) if stamp.size <= largest else None), stamp
        except OSError:
            return None, FileStamp(NOT_READ, 0)


def joined_blocks(blocks: Iterable[Block]) -> Iterator[Block]:
    """Merges small blocks into ones of about BLOCK_BYTES, for a reader that has a fixed cost for each block."""
    paths: list[str] = []
    starts: list[int] = []
    sizes: list[int] = []
    times: list[int] = []
    buffer = bytearray()
    for block in blocks:
        for start, size in zip(block.starts, block.sizes, strict=True):
            starts.append(start if start == NOT_READ else len(buffer))
            if start != NOT_READ:
                buffer += block.buffer[start : start + size]
        paths += block.paths
        sizes += block.sizes
        times += block.modified_ns
        if len(buffer) >= BLOCK_BYTES:
            yield Block(paths, buffer, starts, sizes, times)
            paths, starts, sizes, times = [], [], [], []
            buffer = bytearray()
    if paths:
        yield Block(paths, buffer, starts, sizes, times)


def join(directory: str, name: str) -> str:
    """Joins two paths of a source with `/`. Either may be empty."""
    return f"{directory}/{name}" if directory and name else directory or name


def without_shadows(paths: list[str]) -> list[str]:
    """Drops the paths inside directories that archivers and file servers add, such as `__MACOSX` or `.snapshot`."""
    joined = "/".join(paths)  # Searching all paths at once, and first for one character, rules out the usual case.
    if not any(name[0] in joined and name in joined for name in SHADOW_DIRECTORIES):
        return paths
    return [path for path in paths if SHADOW_DIRECTORIES.isdisjoint(path.split("/"))]


def reason(error: OSError) -> str:
    """Returns the cause of an OSError for a message, without the errno and the path if it has them."""
    return error.strerror or str(error)
