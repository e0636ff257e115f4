"""Writes the files of one run, under the names that TensorFlow gives them wherever those are safe."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import xxhash

from dumpdb.formats.tfdbg import file_names
from dumpdb.listening.clients import Graph
from dumpdb.listening.events import CoreMetadata, DebugWatch, TensorChunk
from dumpdb.listening.source_code import Traceback
from dumpdb.listening.storage import Storage

# A name of a file or directory that is valid on every system, and stays within its parent.
_SAFE_NAME = re.compile(r"(?!(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))[\w.,-]{0,149}[\w,-]", re.ASCII | re.IGNORECASE)
_DEBUG_OP = re.compile(r"Debug[A-Za-z0-9]{1,50}")
_MAX_NODE_NAME_LENGTH = 700
_UNFINISHED = "unfinished_run"


class RunDirectory:
    """The directory of one run. Until `finish`, it holds a file that marks the run as unfinished."""

    def __init__(self, storage: Storage, path: Path) -> None:
        """Makes the directory. Raises OSError."""
        self._storage = storage
        self.path = path
        self.file_count = 0
        self.size_bytes = 0
        self._problem_kinds: set[str] = set()
        self._has_unwritten_problem = False
        self._made_directories = {""}
        path.mkdir(parents=True)
        self.note_problem(_UNFINISHED, "")

    def add_core_metadata(self, core: CoreMetadata) -> None:
        self._storage.create(self.path / file_names.core_file_name(core.session_run_index, core.time), core.serialized)

    def add_graph(self, graph: Graph) -> None:
        directory = self.path / _device_directory(graph.device)
        directory.mkdir(exist_ok=True)
        self._storage.link(graph.path, directory / graph.file_name)

    def add_source_code(self, traceback: Traceback) -> None:
        for number, path in enumerate(dict.fromkeys(traceback.source_files.values())):
            self._storage.link(path, self.path / f"{file_names.SOURCE_FILE_PREFIX}{number}")
        self._storage.link(traceback.path, self.path / file_names.TRACEBACK_FILE)

    def add_disabled_watches(self, working_file: Path) -> None:
        self._storage.link(working_file, self.path / file_names.DISABLED_WATCHES_FILE)

    def add_tensor(self, chunk: TensorChunk, joined: Path | None) -> None:
        """Writes a tensor's file. `joined` is the working file with the whole event, if that came in several chunks."""
        directory, stem = _tensor_stem(chunk.device, chunk.watch)
        if directory not in self._made_directories:
            self._make_directory(directory)
        self.file_count += 1
        self.size_bytes += len(chunk.serialized) * chunk.chunk_count
        path = first_choice = f"{self.path}/{directory}/{stem}_{chunk.time}"
        collision = 0
        while not self._create(path, joined or chunk.serialized):
            collision += 1
            path = f"{first_choice}-{collision}"

    def note_problem(self, kind: str, detail: str) -> None:
        """Records the first problem of each kind of `listener_files.STREAM_PROBLEMS`, whatever the limit on disk."""
        if kind not in self._problem_kinds:
            self._problem_kinds.add(kind)
            try:
                self._problem_file(kind).write_bytes(detail[:1000].encode(errors="backslashreplace"))
            except OSError:
                self._has_unwritten_problem = True

    def move_into(self, parent: Path) -> None:
        parent.mkdir(exist_ok=True)
        self.path = self.path.rename(parent / self.path.name)

    def finish(self) -> None:
        """Deletes the `unfinished_run` file. It stays if a problem could not be written, so that the loss shows."""
        if not self._has_unwritten_problem:
            self._problem_file(_UNFINISHED).unlink(missing_ok=True)

    def _make_directory(self, directory: str) -> None:
        """Makes a directory and its parents. Unlike `os.makedirs`, it does not ask the disk for those that it knows."""
        if (parent := directory.rpartition("/")[0]) not in self._made_directories:
            self._make_directory(parent)
        self._storage.reserve(1)
        with suppress(FileExistsError):
            os.mkdir(f"{self.path}/{directory}")
        self._made_directories.add(directory)

    def _create(self, path: str, content: bytes | Path) -> bool:
        """Makes a file from bytes or from a working file. Returns False if there is one of that name."""
        try:
            if isinstance(content, bytes):
                self._storage.create(path, content)
            elif os.path.exists(path):
                return False
            else:
                content.rename(path)
        except FileExistsError:
            return False
        return True

    def _problem_file(self, kind: str) -> Path:
        return self.path / f"{file_names.PROBLEM_FILE_PREFIX}{kind}"


@lru_cache(1 << 14)
def _tensor_stem(device: str, watch: DebugWatch) -> tuple[str, str]:
    """Returns the directory of a tensor's file within its run, and the file's name without the timestamp.

    A hash takes the place of a name that is not safe. Readers take the node's name from the file's content.
    """
    *scopes, name = names = watch.node_name.split("/")
    debug_op = watch.debug_op
    is_safe = len(watch.node_name) <= _MAX_NODE_NAME_LENGTH and all(map(_SAFE_NAME.fullmatch, names))
    if not (is_safe and _DEBUG_OP.fullmatch(debug_op)):
        scopes, name, debug_op = [], _hashed(watch.key), "DebugOp"
    return "/".join([_device_directory(device), *scopes]), f"{name}_{watch.output_slot}_{debug_op}"


def _device_directory(device: str) -> str:
    directory = file_names.directory_of_device(device)
    return directory if _SAFE_NAME.fullmatch(directory) else file_names.directory_of_device(_hashed(device))


def _hashed(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(name.encode(errors="backslashreplace"))
