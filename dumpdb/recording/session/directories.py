"""Claims a directory for a recording, so that each job has its own, which all its workers share."""

import itertools
import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dumpdb.errors import InputError
from dumpdb.recording.ranks import launcher_job, launcher_rank
from dumpdb.recording.trace.journal_writer import PATTERN, JournalWriter

_CLAIM_SECONDS = 2  # How long to wait for the owner of an empty claim file to write it.
_POLL_SECONDS = 0.02


class StartedRecording(NamedTuple):
    """What `begin_recording` returns."""

    journal: JournalWriter
    is_first: bool  # Whether this process has claimed the directory. The job's other workers only join it.


def begin_recording(
    requested: Path, started: int, command: Sequence[str], joined: Path | None = None
) -> StartedRecording:
    """Claims a directory and begins a journal there. If `requested` is taken, it appends `-2`, `-3` and so on.

    `started` is when the job began. `joined` is the job's directory, if that is known already.
    """
    worker = launcher_rank()
    try:
        directory, is_first = (joined, False) if joined else _first_usable(requested, worker)
        journal = JournalWriter.begin(
            directory, worker, requested=str(requested), started=started, command=list(command)
        )
    except OSError as error:
        raise InputError(f"{requested} cannot hold a recording: {error.strerror}. Choose another directory.") from None
    return StartedRecording(journal, is_first)


def replay_directory(recording: Path) -> Path:
    """Returns the directory that the replays of a recording ask for."""
    return recording.with_name(f"{recording.name}-replay")


def is_replay(directory: Path) -> bool:
    """Whether a directory holds the recording of a `dumpdb replay`."""
    from dumpdb.formats.recorded.layout import REPLAY_FILE

    return (directory / REPLAY_FILE).exists()


def agreed_directory(journal: JournalWriter, agree: Callable[[str, str], str]) -> Path:
    """Returns the directory in which all ranks are to record, which is the directory of the first rank to call this.

    If this host cannot see that directory, the first rank on this host decides. `agree` is `ProcessGroup.agree`.
    """
    for key in ("directory", f"directory/{socket.gethostname()}"):
        if (first := Path(agree(key, str(journal.path)))).exists():
            return first.parent
    return journal.path.parent


def move_recording(journals: Sequence[JournalWriter], target: Path) -> None:
    """Moves this process's files to `target`, and removes their old directory.

    It does nothing if that directory holds any other files.
    """
    from dumpdb.formats.recorded.layout import CLAIM_FILE

    directory, names = journals[0].path.parent, {journal.name for journal in journals}
    with suppress(OSError):
        files = [path for path in directory.iterdir() if path.name != CLAIM_FILE]
        if target.samefile(directory) or any(path.name.partition(".")[0] not in names for path in files):
            return
        for path in sorted(files, key=lambda path: not path.match(PATTERN)):  # If a journal cannot move, nothing does.
            path.rename(target / path.name)
            for journal in journals:
                journal.path = target / journal.path.name
        (directory / CLAIM_FILE).unlink()
        directory.rmdir()


def _first_usable(requested: Path, worker: int | None) -> tuple[Path, bool]:
    """Returns the first directory that this process can claim or join, and whether it has claimed it.

    Whoever creates the claim file owns a directory. The file identifies the job, so that its other workers can join.
    """
    from dumpdb.formats.recorded.layout import CLAIM_FILE

    job = json.dumps(None if worker is None else launcher_job())
    directory = requested
    numbers = itertools.count(2)
    while True:
        with suppress(FileNotFoundError):  # A rank has just moved out of it.
            directory.mkdir(parents=True, exist_ok=True)
            if _claim(directory / CLAIM_FILE, job):
                return directory, True
            if worker is not None and _may_join(directory / CLAIM_FILE, job, worker):
                return directory, False
        if not requested.parent.is_dir():
            raise FileNotFoundError(0, "No such directory")
        directory = requested.parent / f"{requested.name}-{next(numbers)}"


def _claim(claim: Path, job: str) -> bool:
    """Creates the claim file if its directory is empty, and returns whether it did."""
    if not os.listdir(claim.parent):
        with suppress(FileExistsError), claim.open("x") as file:
            return bool(file.write(job))
    return False


def _may_join(claim: Path, job: str, worker: int) -> bool:
    """Whether a directory belongs to this job, and has no files of this worker yet."""
    if not claim.exists() or any(claim.parent.glob(f"rec-*-w{worker}.*")):
        return False
    deadline = time.monotonic() + _CLAIM_SECONDS
    while not (owner := claim.read_text()) and time.monotonic() < deadline:  # Its owner is about to write it.
        time.sleep(_POLL_SECONDS)
    return owner == job
