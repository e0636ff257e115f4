"""`dumpdb.record`, which records the training inside a `with` block."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from dumpdb.errors import DumpdbWarning, InputError
from dumpdb.recording.errors import Stopped
from dumpdb.recording.session.alerts import AlertHandler
from dumpdb.recording.session.analysis_client import AnalysisError, AnalysisRequest, analyze_in_subprocess
from dumpdb.recording.session.child_watcher import ChildWatcher, watch_forks
from dumpdb.recording.session.directories import begin_recording
from dumpdb.recording.session.recording_session import RecordingSession
from dumpdb.recording.settings import VALUES_MB, Settings
from dumpdb.recording.trace.journal_writer import now

if TYPE_CHECKING:
    from dumpdb.database import Database


class Recording:
    """The context manager that `dumpdb.record` returns. It records the training inside its `with` block.

    After the block, `is_harmed` says whether a NaN or an infinity did harm, `database` answers questions about the
    recording, and `directory` is where its files are.
    """

    def __init__(
        self, directory: Path, settings: Settings, database: str | None, on_alert: AlertHandler | None
    ) -> None:
        self._on_alert = on_alert
        self._requested_directory = directory
        self._settings = settings
        self._database_path = database
        self._session: RecordingSession | None = None
        self._owns_session = False  # False in a block inside `dumpdb run` or another block, which records already.
        self._is_harmed = False
        self._database: Database | None = None

    def __enter__(self) -> "Recording":
        """Starts recording. If the program is already being recorded, it warns and uses the existing recording."""
        watch_forks()
        joined = ChildWatcher.active.prepare_for_block(self._requested_directory) if ChildWatcher.active else None
        self._session = RecordingSession.active
        self._owns_session = not self._session
        self._database = None
        self._is_harmed = False
        if self._session:
            warnings.warn(f"The program is being recorded already, into {self.directory}.", DumpdbWarning, stacklevel=2)
            return self
        journal, is_first = begin_recording(self._requested_directory, now(), sys.orig_argv[1:], joined)
        if self._database_path and is_first:
            request = AnalysisRequest(str(journal.path.parent), self._database_path, replaces_earlier=True)
            try:
                analyze_in_subprocess(request)
            except AnalysisError as error:
                warnings.warn(f"The recording is not in the database yet: {error}", DumpdbWarning, stacklevel=2)
        self._session = RecordingSession(
            journal,
            self._database_path,
            self._settings,
            str(self._requested_directory),
            is_block=True,
            on_alert=self._on_alert,
        )
        self._session.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        """Ends the recording, and swallows the exception by which the recorder stops a spoiled job."""
        if self._session and self._owns_session:
            self._is_harmed = self._session.finish(error, program_has_ended=False).is_harmed
            self._database = None
        return self._owns_session and kind is Stopped

    @property
    def directory(self) -> Path:
        """The recording's directory. A number is added to the requested name if that directory already held files."""
        if not self._session:
            raise InputError("Nothing has been recorded yet. Write: with dumpdb.record(DIRECTORY) as recording:")
        return self._session.directory

    @property
    def is_harmed(self) -> bool:
        """Whether a NaN or an infinity caused an incident that fails `why --check`. It is set when the block ends."""
        return self._is_harmed

    @property
    def database(self) -> "Database":
        """A Database of the recording, ingested on first use."""
        from dumpdb import api

        self._database = self._database or api.ingest(self.directory, database=self._database_path)
        return self._database


def health_arguments(
    thresholds: Mapping[str, float] | None, rules: "Sequence[str | os.PathLike[str]]"
) -> dict[str, object]:
    """Returns the keyword arguments for Database.health, in a form that can be sent to the analysis process.

    It first runs `health` on an empty database, so that a bad threshold or rule raises before the training starts.
    """
    if not thresholds and not rules:
        return {}
    from dumpdb.database import Database
    from dumpdb.store.file import MemoryStore

    with Database(MemoryStore()) as empty:
        empty.health(thresholds=thresholds, rules=rules)
    paths = [rules] if isinstance(rules, str | os.PathLike) else rules
    return {"thresholds": dict(thresholds or {}), "rules": list(map(os.path.abspath, paths))}


def record(
    directory: "str | os.PathLike[str]",
    *,
    steps: str = "",
    keep_going: bool = True,
    values_mb: float = VALUES_MB,
    memory_mb: float | None = None,
    database: "str | os.PathLike[str] | None" = None,
    thresholds: Mapping[str, float] | None = None,
    rules: "Sequence[str | os.PathLike[str]]" = (),
    on_alert: AlertHandler | None = None,
) -> Recording:
    """Records the training inside a `with` block, as `dumpdb run` does for a whole program.

    By default the recorder only observes: it prints the verdict on each incident, such as a NaN loss, and the block
    goes on. A job that runs for some seconds also prints the warnings of `Database.health`.

        with dumpdb.record("dumps/train") as recording:
            train()
        print(recording.database.why())

    Args:
        directory: Where to write the recording.
        steps: The steps in which to record every op, such as "0,100-102" or "all".
        keep_going: If False, the block is left once the training state is spoiled, with the last good weights in
            the model.
        values_mb: Size limit for the tensor values in the recording, in MB.
        memory_mb: Memory limit for snapshots and saved batches, in MB. By default it is 4000, and no snapshot may
            exceed 64 MB.
        database: The file to ingest the recording into. By default the index is kept in memory.
        thresholds: Overrides for the thresholds of the health rules, as for `Database.health`.
        rules: SQL files with health rules of your own.
        on_alert: A function that is called, in another thread, with the row of each new incident and warning as a
            dictionary. Or a shell command, which gets the row as JSON on its standard input.
    """
    if not (on_alert is None or isinstance(on_alert, str) or callable(on_alert)):
        raise InputError(f"on_alert is a {type(on_alert).__name__}. Give a function, or a shell command as one string.")
    command = on_alert if isinstance(on_alert, str) else None  # A child process can run only that.
    settings = Settings(steps, keep_going, values_mb, memory_mb, health_arguments(thresholds, rules), command)
    database_path = None if database is None else os.path.abspath(database)
    return Recording(Path(os.path.abspath(directory)), settings, database_path, on_alert)
