"""Writes the *journal* of a recording: a file of events, which its process keeps locked for as long as it records.

`dumpdb run` begins the journal and hands it to the program's process, so that even a job that is killed at once leaves
a recording. pyarrow is imported on first use, since that process must not load NumPy before the program does.
"""

import itertools
import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dumpdb.recording.trace import locks

PATTERN = "rec-*.journal.arrows"  # Matches the journals in a recording's directory.
_APPENDING = os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0)


def now() -> int:
    """Returns the microseconds since 1970."""
    return time.time_ns() // 1000


class JournalWriter:
    """Appends events to one journal, unbuffered. A descriptor of -1 means that the journal is not open."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self.descriptor = descriptor
        number = self.name.partition("-w")[2]
        # The rank. A process group may change it later, but the files keep their name.
        self.worker = int(number) if number else None
        self.gaps: set[str] = set()  # The messages of the gaps that have been logged.

    @classmethod
    def begin(cls, directory: Path, worker: int | None, **about: object) -> "JournalWriter":
        """Creates a journal, with `about` in its first event."""
        journal = JournalWriter(_path_in(directory, now(), worker), -1)
        journal._open(about)
        return journal

    @property
    def name(self) -> str:
        """The prefix of the names of this journal and its other files, such as `rec-5f3a-w1`."""
        return self.path.name.partition(".")[0]

    @property
    def exists(self) -> bool:
        """Whether the journal's file has been created."""
        return True

    def create(self) -> None:
        """Creates the journal's file, if it does not exist yet."""

    def sibling(self) -> "JournalWriter":
        """Begins another journal of this process, for a second framework."""
        return JournalWriter.begin(self.path.parent, self.worker)

    def log_event(self, event: str, **content: object) -> None:
        """Appends an event, with its content as JSON. docs/recording-format.md lists the events."""
        self._append(_serialized(event, content))

    def log_gap(self, kind: str, message: str) -> None:
        """Notes something that the recorder cannot see, once."""
        if message not in self.gaps:
            self.gaps.add(message)
            self.log_event("gap", kind=kind, message=message)

    def close(self) -> None:
        """Closes the file, which releases its lock. Later events are dropped."""
        if self.descriptor >= 0:
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)

    def _open(self, about: dict[str, object]) -> None:
        from dumpdb.formats.recorded import schemas

        start = bytes(schemas.JOURNAL_SCHEMA.serialize()) + _serialized("start", {"worker": self.worker, **about})
        self.descriptor = os.open(self.path, _APPENDING | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):
            locks.lock(self.descriptor)
        JournalWriter._append(self, start)

    def _append(self, message: bytes) -> None:
        rest = memoryview(message)
        while rest and self.descriptor >= 0:
            rest = rest[os.write(self.descriptor, rest) :]


class ChildJournalWriter(JournalWriter):
    """The journal of a child process.

    Its events stay in memory until `create`, so that a child that never trains leaves no file.
    """

    def __init__(self, parent: Path, started: int, worker: int | None, preferred_number: int | None = None) -> None:
        """`parent` is the journal of the recorded process, and `started` is when that process began to record."""
        super().__init__(_path_in(parent.parent, now(), worker), -1)
        self._parent = parent
        self._started = started
        self._preferred_number = preferred_number
        self._waiting: list[bytes] | None = []  # The events so far, or None once the file exists.
        # For a sibling: the process's first journal, whose worker number it takes.
        self._first: JournalWriter | None = None
        self._creating = threading.RLock()

    @property
    def exists(self) -> bool:
        return self._waiting is None

    def create(self) -> None:
        with self._creating:
            if self._waiting is None:
                return
            if self._first:
                self._first.create()
                self.worker = self._first.worker
            about: dict[str, object] = {"parent": self._parent.name.partition(".")[0]}
            if self.worker is None:
                self._open_with_free_number(about)
            else:
                self.path = _path_in(self.path.parent, now(), self.worker)
                self._open(about)
            waiting, self._waiting = self._waiting, None
            self._append(b"".join(waiting))

    def sibling(self) -> JournalWriter:
        journal = ChildJournalWriter(self._parent, self._started, self.worker)
        journal._first = self
        return journal

    def _open_with_free_number(self, about: dict[str, object]) -> None:
        """Creates the file under a worker number that no other journal in the directory has.

        All children that are not ranks put the same time into the name, so two cannot create a file with the same
        number.
        """
        taken = {JournalWriter(path, -1).worker for path in self.path.parent.glob(PATTERN)}
        for number in itertools.chain([self._preferred_number or 0], itertools.count()):
            if number not in taken:
                self.path, self.worker = _path_in(self.path.parent, self._started, number), number
                with suppress(FileExistsError):
                    self._open(about)
                    return

    def _append(self, message: bytes) -> None:
        if self._waiting is None:
            super()._append(message)
        else:
            self._waiting.append(message)


def is_being_written(path: Path) -> bool:
    """Whether a journal's process is still recording.

    That is so if the journal has no `end` event, and either it is locked or the file system has no locks.
    """
    try:
        with path.open("rb") as file:
            locks.lock(file.fileno(), is_shared=True, wait=False)
    except FileNotFoundError:
        return False
    except OSError:  # The file is locked, or there are no locks here.
        return "end" not in last_events(path)
    return False


def last_events(path: Path) -> dict[str, Any]:
    """Returns the content of the last event of each kind, as far as the journal can be read."""
    return {event: json.loads(text) for event, text in dict(_texts_in(path)).items()}


def events_in(path: Path) -> list[tuple[str, Any]]:
    """Returns each event with its content, as far as the journal can be read."""
    return [(event, json.loads(text)) for event, text in _texts_in(path)]


def _texts_in(path: Path) -> list[tuple[str, str]]:
    import pyarrow as pa

    texts: list[tuple[str, str]] = []
    with suppress(OSError, pa.ArrowInvalid):
        for batch in pa.ipc.open_stream(path.read_bytes()):
            texts += zip(batch["event"].to_pylist(), batch["content"].to_pylist(), strict=True)
    return texts


def add_event(path: Path, event: str) -> None:
    """Adds an event to the journal of a process that has gone."""
    journal = JournalWriter(path, os.open(path, _APPENDING))
    try:
        journal.log_event(event)
    finally:
        journal.close()


def _path_in(directory: Path, started: int, worker: int | None) -> Path:
    from dumpdb.formats.recorded import layout

    rank = "" if worker is None else f"-w{worker}"
    return directory / f"rec-{started:x}{rank}.{layout.JOURNAL}"


def _serialized(event: str, content: dict[str, object]) -> bytes:
    import pyarrow as pa

    from dumpdb.formats.recorded import schemas

    return bytes(pa.record_batch([[event], [json.dumps(content)]], schema=schemas.JOURNAL_SCHEMA).serialize())
