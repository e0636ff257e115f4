"""The journal of a recording: a file of events, which its process keeps locked for as long as it records.

`dumpdb run` begins the journal and hands it to the program's process, so that even a job that is killed at once leaves
a recording. pyarrow is imported on first use, since that process must not load NumPy before the program does.
"""

import json
import os
import time
from contextlib import suppress
from pathlib import Path


def now() -> int:
    """Returns the microseconds since 1970."""
    return time.time_ns() // 1000


class Journal:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self.descriptor = path, descriptor
        self.name = path.name.partition(".")[0]
        self.worker_suffix = "".join(self.name.partition("-w")[1:])
        self.gaps: set[str] = set()

    @classmethod
    def begin(cls, directory: Path, worker: int | None, **about: object) -> "Journal":
        """Creates a journal, with `about` in its first event."""
        import fcntl

        from dumpdb.formats.recorded import layout

        suffix = "" if worker is None else f"-w{worker}"
        path = directory / f"rec-{now():x}{suffix}.{layout.JOURNAL}"
        journal = cls(path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o666))
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(journal.descriptor, fcntl.LOCK_EX)
        journal._append(layout.JOURNAL_SCHEMA.serialize())
        journal.log_event("start", worker=worker, **about)
        return journal

    def log_event(self, event: str, **content: object) -> None:
        import pyarrow as pa

        from dumpdb.formats.recorded import layout

        self._append(pa.record_batch([[event], [json.dumps(content)]], schema=layout.JOURNAL_SCHEMA).serialize())

    def log_gap(self, kind: str, message: str) -> None:
        """Notes something that the recorder cannot see, once."""
        if message not in self.gaps:
            self.gaps.add(message)
            self.log_event("gap", kind=kind, message=message)

    def close(self) -> None:
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def _append(self, message: bytes) -> None:
        rest = memoryview(message)
        while rest and self.descriptor >= 0:
            rest = rest[os.write(self.descriptor, rest) :]


def is_being_written(path: Path) -> bool:
    """Whether the process of a journal is still recording. Without locks, only the journal's end tells."""
    import fcntl  # Windows has none, and must be able to read recordings.

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # It is locked, or it cannot be.
        return not _has_end(path)
    return False


def _has_end(path: Path) -> bool:
    import pyarrow as pa

    with suppress(OSError, pa.ArrowInvalid):
        return "end" in pa.ipc.open_stream(path.read_bytes()).read_all()["event"].to_pylist()
    return False
