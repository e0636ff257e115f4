"""Keeps the incidents of one recording, and writes their facts to its journal.

An *episode* is a series of consecutive steps or readings with the same trigger. The first episode of a kind is an
*incident* of its own. A later one counts as a repeat of that incident, unless a replay shows another cause or the
episode gets worse. The SQL view `incidents` derives each incident's outcome from its facts.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from dumpdb.recording.adapter import NonFinite, Snapshot
from dumpdb.recording.metrics.triggers import Trigger
from dumpdb.recording.trace.batches import Sample
from dumpdb.recording.trace.recording_writer import RecordingWriter

MAX_REPLAYS = 16  # For each kind of trigger.
MAX_INCIDENTS = 100  # For each kind of trigger.
_UPDATES_WRITTEN_AT_ONCE = 16
_REPLAYED_RECURRENCES = (1, 2, 16, 256)  # Which recurrences of a signature are replayed, in case the cause differs.


@dataclass(eq=False)
class Incident:
    """The facts of one incident, as written to the journal. docs/recording-format.md describes the fields."""

    trigger: str
    timestamp: int
    value: str | None = None
    step: int | None = None
    epoch: int | None = None
    batch: int | None = None
    global_step: int | None = None
    may_be_resumed: bool = False
    samples: Sequence[Sample] = ()
    was_updated: bool = False
    keeps_bad_gradient: bool = False
    variable: str | None = None
    variable_value: str | None = None
    halt: str | None = None
    error: str | None = None
    origin: str | None = None
    is_loss: bool = False
    is_from_peer: bool = False
    run: int | None = None
    not_replayed: str | None = None
    loss: float | None = None
    usual_loss: float | None = None
    update_step: int | None = None
    is_ongoing: bool = True
    repeats: int = 0
    number: int = -1


class EpisodeSignature(NamedTuple):
    """All that is known of an episode without a replay. Episodes with equal signatures likely have one cause."""

    trigger: Trigger
    was_updated: bool = False
    spoils_state: bool = False


@dataclass(eq=False)
class Episode:
    """Consecutive steps or readings with the same trigger."""

    signature: EpisodeSignature
    own_incident: Incident  # The episode's own facts. They are reported only if `is_own_incident`.
    incident: Incident | None = None  # What it counts towards: `own_incident`, an earlier incident, or nothing.
    length: int = 1  # In steps or readings.
    bad_variables: dict[str, NonFinite] = field(default_factory=dict)  # By their keys.
    is_open: bool = True
    is_intended: bool = False  # The program meant the bad value, in this episode or an earlier one like it.
    last_good: Snapshot | None = None  # Kept only if the job may have to be stopped.
    has_saved_weights: bool = False
    saved_step: Path | None = None

    @property
    def is_own_incident(self) -> bool:
        """Whether the episode is reported as an incident, and not as a repeat of one."""
        return self.incident is self.own_incident

    @property
    def is_severe(self) -> bool:
        """Whether the episode has spoiled a variable, or brought training to a halt."""
        return bool(self.own_incident.variable or self.own_incident.halt)


class IncidentLog:
    """Decides which episodes are incidents and which are repeats, and keeps the journal up to date."""

    def __init__(self, writer: RecordingWriter) -> None:
        self.incidents: list[Incident] = []
        self._writer = writer
        self._open: list[Episode] = []  # The episodes that are still going on and count towards an incident.
        # What the next episode with a signature is a repeat of.
        self._incident_by_signature: dict[EpisodeSignature, Incident] = {}
        self._intended: set[EpisodeSignature] = set()
        self._recurrences: Counter[EpisodeSignature] = Counter()
        self._counts: Counter[str] = Counter()  # Of the incidents that each kind of trigger has begun.
        self._updates: Counter[Incident] = Counter()  # How often each incident has changed.
        self._numbers = itertools.count()

    def may_replay(self, episode: Episode) -> bool:
        """Whether the episode's kind of trigger is still within its limit of MAX_REPLAYS replays."""
        return self._counts[episode.own_incident.trigger] <= MAX_REPLAYS

    def begin(self, episode: Episode) -> None:
        """Registers a new episode as an incident or as a repeat. A few repeats become incidents, to be replayed."""
        signature, kind = episode.signature, episode.own_incident.trigger
        if signature in self._intended:
            episode.is_intended = True
            return
        if signature in self._incident_by_signature:
            self._recurrences[signature] += 1
            is_new = self._recurrences[signature] in _REPLAYED_RECURRENCES and self._counts[kind] < MAX_REPLAYS
            earlier: Incident | None = self._incident_by_signature[signature]
        else:
            earlier = next((incident for incident in reversed(self.incidents) if incident.trigger == kind), None)
            is_new = earlier is None or self._counts[kind] < MAX_INCIDENTS
        if is_new:
            self.make_own_incident(episode)
            self._incident_by_signature[signature] = episode.own_incident
        else:
            self._count_towards(episode, earlier)

    def make_own_incident(self, episode: Episode) -> None:
        """Makes an episode an incident of its own. Its steps stop counting as repeats of an earlier incident."""
        if not episode.is_own_incident:
            self._counts[episode.own_incident.trigger] += 1
            self.add(episode.own_incident)
            self._count_towards(episode, episode.own_incident)

    def add(self, incident: Incident) -> None:
        """Numbers a new incident. The caller writes it."""
        incident.number = next(self._numbers)
        self.incidents.append(incident)

    def add_repeats(self, incident: Incident, count: int) -> None:
        """Counts more steps towards an incident."""
        incident.repeats += count
        self._write_throttled(incident)

    def repeat(self, episode: Episode) -> None:
        """Counts one more step or reading in an episode."""
        episode.length += 1
        if episode.incident:
            self.add_repeats(episode.incident, 1)

    def close(self, episode: Episode) -> None:
        """Notes that an episode has ended, and frees its snapshot."""
        episode.is_open = False
        episode.last_good = None
        if episode.incident:
            self._open.remove(episode)
            self._write_throttled(episode.incident)

    def reopen(self, episode: Episode) -> None:
        """Notes that a closed episode goes on after all."""
        episode.is_open = True
        if episode.incident:
            self._open.append(episode)
            self.write(episode.incident)

    def escalate(self, episode: Episode) -> None:
        """Makes an episode that has got worse an incident of its own.

        Later episodes with the same signature do not count as its repeats.
        """
        self.make_own_incident(episode)
        if self._incident_by_signature.get(episode.signature) is episode.own_incident:
            del self._incident_by_signature[episode.signature]
        self.write(episode.own_incident)

    def dismiss(self, episode: Episode) -> None:
        """Withdraws the incident of an episode whose bad value is intended. It does not count towards MAX_REPLAYS."""
        episode.is_intended = True
        self._counts[episode.own_incident.trigger] -= 1
        if episode.signature.trigger.subject:  # Without a subject, the next episode may be about another variable.
            self._intended.add(episode.signature)
        self._withdraw(episode, None)

    def merge_with_same_cause(self, episode: Episode) -> bool:
        """Makes a replayed episode a repeat of an earlier incident with the same cause. Returns whether it did."""
        cause = _cause_of(episode.own_incident)
        for earlier in self.incidents:
            if earlier is not episode.own_incident and earlier.origin and _cause_of(earlier) == cause:
                earlier.is_loss |= episode.own_incident.is_loss
                self._withdraw(episode, earlier)
                return True
        return False

    def write(self, incident: Incident) -> None:
        """Writes an incident's current facts to the journal, where they supersede its earlier ones."""
        incident.is_ongoing = any(episode.incident is incident for episode in self._open)
        if incident.origin:  # Its replay's run has the samples, and knows more of them.
            incident.samples = ()
        self._writer.log_event("incident", **asdict(incident))

    def write_all(self) -> None:
        """Writes the final facts of every incident, since `_write_throttled` may have skipped its latest changes."""
        for incident in self.incidents:
            self.write(incident)

    def _withdraw(self, episode: Episode, earlier: Incident | None) -> None:
        """Withdraws an episode's own incident. The episode and its repeats then count towards `earlier`, if given."""
        withdrawn = episode.own_incident
        self.incidents.remove(withdrawn)
        self._writer.log_event("dismissal", number=withdrawn.number)
        for signature in [
            signature for signature, latest in self._incident_by_signature.items() if latest is withdrawn
        ]:
            if earlier:
                self._incident_by_signature[signature] = earlier
            else:
                del self._incident_by_signature[signature]
        for other in {episode, *self._open}:
            if other.incident is withdrawn:
                other.incident = earlier
        self._open = [other for other in self._open if other.incident]
        episode.own_incident = replace(withdrawn, run=None, repeats=0)
        if earlier:
            earlier.repeats += withdrawn.repeats + 1
            self.write(earlier)

    def _count_towards(self, episode: Episode, incident: Incident | None) -> None:
        """Counts an episode's steps as repeats of `incident`, and subtracts them from its previous incident."""
        earlier, episode.incident = episode.incident, incident
        if earlier:
            earlier.repeats -= episode.length
            self.write(earlier)
        elif incident and episode.is_open:
            self._open.append(episode)
        if incident:
            # An incident's own first step is not a repeat.
            incident.repeats += episode.length - 1 if episode.is_own_incident else episode.length
            self._write_throttled(incident)

    def _write_throttled(self, incident: Incident) -> None:
        """Writes an incident to the journal at its first 16 changes, and then at the 32nd, the 64th and so on.

        That keeps the journal short however often an incident changes. The end of the recording brings it up to date.
        """
        self._updates[incident] += 1
        count = self._updates[incident]
        if count <= _UPDATES_WRITTEN_AT_ONCE or count.bit_count() == 1:
            self.write(incident)


def _cause_of(incident: Incident) -> tuple[object, ...]:
    """Returns the facts that two replayed incidents must share to be merged."""
    return incident.trigger, incident.origin, incident.was_updated, bool(incident.variable), incident.halt
