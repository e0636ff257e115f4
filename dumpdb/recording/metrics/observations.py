"""Writes the observations of an adapter to the journal, for the rules of `health`. docs/health.md lists them."""

from dumpdb.recording.adapter import Observation
from dumpdb.recording.trace.recording_writer import RecordingWriter

_MOST_SUBJECTS = 1000  # Bounds the journal of a sweep over many models.


class ObservationLog:
    """Writes an observation if it is new, or its value has doubled. So the journal stays short."""

    def __init__(self, writer: RecordingWriter) -> None:
        self._writer = writer
        self._values: dict[tuple[str, str], float] = {}  # The last that was written, by subject and measure.

    def add(self, observation: Observation, step: int) -> None:
        key = observation.subject, observation.measure
        if key in self._values:
            written = self._values[key]
            is_news = observation.value != written and (not observation.value or observation.value >= 2 * written)
        else:
            is_news = len(self._values) < _MOST_SUBJECTS
        if is_news:
            self._values[key] = observation.value
            self._writer.log_event("observation", step=step, **observation._asdict())
