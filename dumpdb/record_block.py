"""The recorder, from Python."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from dumpdb.errors import DumpdbWarning, InputError
from dumpdb.recording import directories
from dumpdb.recording.session.session import Session
from dumpdb.recording.settings import MEMORY_MB, VALUES_MB, Settings, Stopped

if TYPE_CHECKING:
    from dumpdb.database import Database


class Recording:
    """What `dumpdb.record` returns. It records while it is entered."""

    def __init__(self, directory: Path, settings: Settings, database: str | None) -> None:
        self._wanted, self._settings, self._database_path = directory, settings, database
        self._session: Session | None = None
        self._is_own = False
        self._database: Database | None = None

    def __enter__(self) -> "Recording":
        self._session, self._is_own, self._database = Session.active, not Session.active, None
        if self._session:
            warnings.warn(f"The program is being recorded already, into {self.directory}.", DumpdbWarning, stacklevel=2)
        else:
            self._session = Session(directories.claim(self._wanted), self._wanted, self._settings)
            self._session.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        if self._session and self._is_own:
            self._session.finish(error, self._database_path, speaks_when_healthy=False)
            self._database = None
        return self._is_own and kind is Stopped

    @property
    def directory(self) -> Path:
        """The one that was asked for, unless that held files. Then it has a number at its end."""
        if not self._session:
            raise InputError("Nothing has been recorded yet. Write: with dumpdb.record(DIRECTORY) as recording:")
        return self._session.directory

    @property
    def is_harmed(self) -> bool:
        """Whether training was harmed. It is known once the block has ended."""
        return bool(self._session and self._session.is_harmed)

    @property
    def database(self) -> "Database":
        """The recording, ingested."""
        from dumpdb import api

        self._database = self._database or api.ingest(self.directory, database=self._database_path)
        return self._database


def health_arguments(
    thresholds: Mapping[str, float] | None, rules: "Sequence[str | os.PathLike[str]]"
) -> dict[str, object]:
    """A mistake is refused before the program starts."""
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
    keep_going: bool = False,
    values_mb: float = VALUES_MB,
    memory_mb: float = MEMORY_MB,
    database: "str | os.PathLike[str] | None" = None,
    thresholds: Mapping[str, float] | None = None,
    rules: "Sequence[str | os.PathLike[str]]" = (),
) -> Recording:
    """Records the training inside a `with` block, as `dumpdb run` does for a program.

    At the first harm it prints the verdict and leaves the block, or with `keep_going` lets it go on. `steps`, such as
    "0,100-102" or "all", are measured op by op. The recording is ingested in memory, or into the file `database`.
    A job that runs for some seconds prints the warnings of `health`, with these `thresholds` and `rules`.
    """
    settings = Settings(steps, keep_going, values_mb, memory_mb, health_arguments(thresholds, rules))
    return Recording(
        Path(os.path.abspath(directory)), settings, None if database is None else os.path.abspath(database)
    )
