"""What one ingest of a file set stores for the next, in the column `stored_parts.state`."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import xxhash

from dumpdb.formats.debugger_v2.decode.definitions import Definitions
from dumpdb.formats.debugger_v2.decode.execution_log import ExecutionLog
from dumpdb.formats.debugger_v2.incremental.serialization import deserialize, serialize
from dumpdb.formats.debugger_v2.incremental.tensor_rows import SealedTraces
from dumpdb.formats.debugger_v2.infer.step_graphs import BuiltGraphs
from dumpdb.sources.base import FileStamp, Source
from dumpdb.version import __version__

# A cursor with another version is ignored. Raise the number when the cursor, or what the reader infers, changes.
_CURSOR_VERSION = f"{__version__} 4"
_FINGERPRINT_BYTES = 4096


@dataclass
class Cursor:
    """The state that lets the next ingest skip the sealed records: those of finished steps, whose rows are stored."""

    fingerprints: dict[str, int]  # Of the files of executions and traces, by path.
    definitions: Definitions
    log: ExecutionLog  # The sealed executions.
    log_end: int  # The file offset after them.
    log_layouts_hash: int  # A hash of the layouts that the sealed executions' rows were stored with.
    traces: SealedTraces
    built_graphs: BuiltGraphs


@dataclass
class FileSetState:
    """The state that the last ingest stored for a file set. The cursor is deserialized only if a file has changed."""

    stamps: dict[str, FileStamp]  # The size and modification time of each file, by path.
    serialized_cursor: str = ""  # Empty if there is no cursor of this version.

    @classmethod
    def parse(cls, text: str) -> "FileSetState":
        """Parses the state that any release has stored."""
        if not text.startswith("["):
            # The first release stored only the stamps. Without them, a deleted file's rows would be dropped.
            files = (entry.split(" ", 2) for entry in text.split("/") if entry)
            return cls({path: FileStamp(int(size), int(time)) for size, time, path in files})
        version, stamps, cursor = json.loads(text)
        stamps = {path: FileStamp(*stamp) for path, stamp in stamps.items()}
        return cls(stamps, cursor if version == _CURSOR_VERSION else "")

    def cursor(self) -> Cursor | None:
        """Returns the cursor, or None if there is none or it cannot be read."""
        try:
            return deserialize(Cursor, self.serialized_cursor) if self.serialized_cursor else None
        except (ValueError, TypeError, LookupError, zlib.error):
            return None


def state_text(stamps: Mapping[str, FileStamp], cursor: Cursor) -> str:
    """Returns the text to store, which `FileSetState.parse` reads."""
    return json.dumps([_CURSOR_VERSION, dict(stamps), serialize(cursor)])


def fingerprint(source: Source, path: str, size: int) -> int:
    """Returns a hash of both ends of a file's first `size` bytes, or -1 if the file cannot be read.

    Each record holds a time, so no other job writes the same bytes.
    """
    if not size:
        return 0
    try:
        with source.open(path) as file:
            head = file.read(min(size, _FINGERPRINT_BYTES))
            file.seek(max(size - _FINGERPRINT_BYTES, 0))
            return xxhash.xxh3_64_intdigest(head + file.read(min(size, _FINGERPRINT_BYTES)))
    except OSError:
        return -1


def has_only_grown(
    source: Source, path: str, old: FileStamp | None, new: FileStamp | None, old_fingerprint: int
) -> bool:
    """Returns whether a file is unchanged or was only appended to, between the stamps `old` and `new`."""
    if old is None or not old.size or old == new:
        return True
    if new is None or new.size <= old.size:  # A file that changed and kept its size was overwritten.
        return False
    return old_fingerprint >= 0 and fingerprint(source, path, old.size) == old_fingerprint
