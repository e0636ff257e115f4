"""Notes how the program was started, and the text of its own modules, so that a replay can tell what has changed."""

import linecache
import os
import socket
import sys
import tokenize
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from dumpdb.formats.ownership import USER, ownerships_of
from dumpdb.recording.step_contents import Program

_MOST_CHARACTERS = 2_000_000  # Of all source files together.
_MOST_HASHED_BYTES = 1_000_000
_MOST_READ_FILES = 2000
_OWN_PACKAGE = str(Path(__file__).parents[2]) + os.sep


def origin_of(recording: Path) -> str:
    """Returns a hash that differs once a recording is on another host, at another path or with another user."""
    facts = socket.gethostname(), os.path.expanduser("~"), os.path.realpath(recording)
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def main_path() -> str | None:
    """Returns the path of the main module, or None in a notebook."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    return path and os.path.abspath(path)


def source_of(path: str) -> str:
    """Returns the text of a source file or of a notebook's cell, or an empty text if there is none."""
    with suppress(OSError, SyntaxError, UnicodeError), tokenize.open(path) as file:
        return file.read()
    return "".join(linecache.getlines(path))


def user_files() -> list[str]:
    """Returns the paths of the user's own modules that have been imported, the latest first."""
    # A lazy module may import something when any attribute is looked up.
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), ModuleType))
    paths = (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    candidates = [path for path in paths if type(path) is str and os.path.isabs(path) and path.endswith(".py")]
    return user_files_among(candidates[::-1])


def user_files_among(paths: Iterable[str]) -> list[str]:
    """Returns those of the paths that are the user's own."""
    ownerships = ownerships_of([path for path in dict.fromkeys(paths) if path != "<string>"])  # As `python -c` has.
    return [path for path, owner in ownerships.items() if owner == USER and not path.startswith(_OWN_PACKAGE)]


class ProgramFacts:
    """Collects the `Program` of a saved step. It is made when the framework is imported, before the set-up."""

    def __init__(self, random_state: Any) -> None:
        self._random_state = random_state
        self._command = _own_command()
        self._directory = ""
        with suppress(OSError):
            self._directory = os.getcwd()
        self._sources: dict[str, str] = {}

    def read_sources(self, paths: Iterable[str] = ()) -> None:
        """Reads the user's modules, and those at `paths`. Call it early: the user may edit them while the job runs."""
        room = _MOST_CHARACTERS - sum(map(len, self._sources.values()))
        for path in [*user_files_among([*filter(None, [main_path()]), *paths]), *user_files()]:
            if path not in self._sources and room > 0:
                self._sources[path] = source_of(path)
                room -= len(self._sources[path])

    def described(self, recording: Path, rank: dict[str, int] | None) -> Program:
        """Returns what has been collected."""
        return Program(
            command=self._command,
            directory=self._directory,
            origin=origin_of(recording),
            main=main_path(),
            sources=self._sources,
            rank=rank,
            random=self._random_state,
        )


class ReadFiles:
    """Notes the files below the working directory that the program opens for reading, other than its modules."""

    def __init__(self, recording: Path) -> None:
        """The replay's own files, in the directory `recording`, do not count."""
        self._paths: set[str] = set()
        self._directory, self._recording = os.getcwd(), recording
        sys.addaudithook(self._on_event)

    def hash(self) -> str:
        """Returns a hash of the files' names and contents. A large file counts by its size and its time."""
        digest = xxhash.xxh3_64()
        for path in map(Path, sorted(user_files_among(list(self._paths)))):
            with suppress(OSError):
                if path.is_file() and path.is_relative_to(self._directory) and not path.is_relative_to(self._recording):
                    status = path.stat()
                    is_small = status.st_size <= _MOST_HASHED_BYTES
                    digest.update(path.read_bytes() if is_small else b"%d %d" % (status.st_size, status.st_mtime_ns))
        return digest.hexdigest()

    def _on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(args[0], int) and not args[2] & (os.O_WRONLY | os.O_RDWR):
            path = os.path.join(self._directory, os.fsdecode(args[0]))
            if not path.endswith((".py", ".pyc")) and len(self._paths) < _MOST_READ_FILES:
                self._paths.add(os.path.normpath(path))


def _own_command() -> list[str]:
    """Returns what follows `python` in the command that runs this program alone, without Python's own options."""
    if "ipykernel" in sys.modules or not main_path():
        return []
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    is_module = spec is not None and spec.name != "__main__"
    return ["-m", spec.name.removesuffix(".__main__"), *sys.argv[1:]] if spec and is_module else list(sys.argv)
