"""Decides which incidents get a saved step, and words the lines that say how to use it.

The first incident that spoils the state is always saved. The others share a budget as large as that for tensor values.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dumpdb.formats.recorded import layout
from dumpdb.recording.incidents.incident_log import Episode
from dumpdb.recording.replay.investigation import SaveStep
from dumpdb.recording.saved_step import files
from dumpdb.recording.saved_step.saver import SaveRequest, StepSaver
from dumpdb.recording.settings import MEGABYTE, Settings
from dumpdb.recording.trace.recording_writer import RecordingWriter


class SavedSteps:
    """The saved steps of one recording."""

    def __init__(self, saver: StepSaver, writer: RecordingWriter, settings: Settings) -> None:
        self._saver = saver
        self._writer = writer
        self._settings = settings
        self._sizes: dict[Episode, int] = {}  # The bytes on disk of each saved step.
        self._first_spoil: Episode | None = None
        self._failures: dict[Episode, str] = {}  # Why a step could not be saved.

    def saver_for(self, episode: Episode) -> SaveStep | None:
        """Returns the function that saves an episode's step if that fits the budget. A replay saves none itself."""
        if self._settings.replayed_step:
            return None
        spent = sum(size for other, size in self._sizes.items() if other not in (episode, self._first_spoil))
        is_exempt = episode.is_severe and self._first_spoil in (None, episode)
        most_bytes = math.inf if is_exempt else self._settings.values_mb * MEGABYTE - spent
        request = SaveRequest(self._path_of(episode), episode.own_incident.trigger, most_bytes, self._has_data)
        return partial(self._saver.save, request, list(episode.bad_variables)) if most_bytes > 0 else None

    def note(self, episode: Episode, failure: str | None) -> None:
        """Notes whether an episode's step is on disk now. A forked process may have written it."""
        if (path := self._path_of(episode)).exists():
            episode.saved_step = path
            self._sizes[episode] = files.bytes_on_disk(path)
            if episode.is_severe and not self._first_spoil:
                self._first_spoil = episode
        elif failure and episode.is_severe:
            self._failures[episode] = failure

    def delete(self, episode: Episode) -> None:
        """Deletes the saved step of an episode that has turned out to be no incident of its own."""
        if episode.saved_step:
            files.delete(episode.saved_step)
        episode.saved_step = None
        self._sizes.pop(episode, None)
        self._failures.pop(episode, None)
        if self._first_spoil is episode:
            self._first_spoil = None

    def help_for(self, episode: Episode, weights_help: Sequence[str]) -> list[str]:
        """Returns the lines on how to go on after an incident. `weights_help` is about the last good weights."""
        if not episode.saved_step:
            failure = self._failures.get(episode)
            return [
                *weights_help,
                *([f"The step could not be saved for `dumpdb replay`: {failure}."] if failure else []),
            ]
        if not episode.has_saved_weights or not (about := files.read(episode.saved_step))["is_good"]:
            return list(weights_help)
        objects = ", ".join(about["state"]["objects"])
        restoring = f"dumpdb.restore({str(self._writer.directory)!r}, {objects})"
        return [f"The last good state loads with {restoring}.", *about["state"]["caveats"]]

    @property
    def _has_data(self) -> bool:
        return self._settings.values_mb > 0

    def _path_of(self, episode: Episode) -> Path:
        return self._writer.directory / layout.saved_step_file(self._writer.name, episode.own_incident.number)
