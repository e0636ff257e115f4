"""The core of the recorder for one framework. It receives each segment from the adapter, and passes it along:

    vitals -> triggers -> incident tracker -> investigator (replay) -> listener (SQL gives the outcome)
           -> spike tracker -> listener

It only observes. The one way in which it acts on the job is to stop it, and only if the user asked for that.
"""

import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from dumpdb.recording.adapter import Adapter, Isolation, NonFinite, Observation, Segment, Sink, Snapshot, StepMetrics
from dumpdb.recording.coordinator import Coordinator
from dumpdb.recording.errors import Stopped
from dumpdb.recording.incidents.incident_log import Incident, IncidentLog
from dumpdb.recording.incidents.investigator import Investigator
from dumpdb.recording.incidents.saved_steps import SavedSteps
from dumpdb.recording.incidents.spikes import SpikeTracker
from dumpdb.recording.incidents.tracker import IncidentTracker
from dumpdb.recording.metrics import triggers
from dumpdb.recording.metrics.activation_stats import next_survey
from dumpdb.recording.metrics.observations import ObservationLog
from dumpdb.recording.metrics.state_monitor import StateMonitor
from dumpdb.recording.metrics.thread_readings import ThreadReadings
from dumpdb.recording.metrics.vitals import Vitals
from dumpdb.recording.replay.buffer import ReplayBuffer
from dumpdb.recording.saved_step.injection import Injection
from dumpdb.recording.saved_step.saver import StepSaver
from dumpdb.recording.settings import Settings
from dumpdb.recording.trace.journal_writer import now
from dumpdb.recording.trace.ops import Trace
from dumpdb.recording.trace.recording_writer import RecordingWriter

_TIME_PER_RELEASE = 10  # The pause between two releases of the replay buffer, as a multiple of a release's duration.
_NO_SNAPSHOTS = (
    "Three snapshots of the variables do not fit in memory. Every step is still checked, but none can be replayed, "
    "so an incident will not name its op. Allow more with --memory-mb."
)


class RecorderState(Enum):
    """What a recorder is doing."""

    WATCHING = auto()
    INVESTIGATING = auto()  # An incident is being replayed or reported.
    STOP_PENDING = auto()  # The job is spoiled and is to be stopped, once the other ranks have caught up.
    STOPPED = auto()  # Stopped has been raised. The variables hold the last good state.
    ENDING = auto()  # The program or the recorded block has ended.


class Listener(Protocol):
    """The callbacks through which a recorder reports incidents, warnings and its own faults to its session."""

    def on_incident(self, recording: str, incident: Incident, loading_help: Sequence[str]) -> str | None:
        """Reports an incident, and returns its outcome so far if that is known.

        `recording` is the prefix of the files that hold the incident. `loading_help` says how to load the last good
        state.
        """

    def on_spike(self) -> None:
        """Has a new spike reported soon. It must not hold up the job."""

    def on_warning(self, message: str) -> None:
        """Tells the user that the recorder sees less than it should."""

    def on_fault(self, error: Exception) -> None:
        """Ends the recording after a fault in the recorder."""

    def end_replay(self, error: BaseException | None) -> None:
        """Ends the recording and the process, since `dumpdb replay` has run its step."""


class Recorder:
    """The core for one framework, and the `Sink` of its adapter. `Sink` documents the methods that an adapter calls."""

    def __init__(
        self,
        make_adapter: Callable[[Sink], Adapter],
        writer: RecordingWriter,
        settings: Settings,
        listener: Listener,
        detectors: Sequence[triggers.Detector] = triggers.DETECTORS,
    ) -> None:
        self.state = RecorderState.WATCHING
        self.has_seen_work = False  # Whether the program has trained or evaluated.
        self._writer = writer
        self._settings = settings
        self._listener = listener
        self._buffer = ReplayBuffer(settings.window_bytes, settings.snapshot_bytes)
        self._vitals = Vitals(writer)
        self._log = IncidentLog(writer)
        self._observations = ObservationLog(writer)
        self._variables = StateMonitor()
        self._next_survey = 0  # A step number.
        self._next_release = 0.0  # The earliest time at which `release_history` acts again.
        self._thread_readings = ThreadReadings()
        self._last_good: Snapshot | None = None  # The state to restore if the job is stopped.
        self.adapter = make_adapter(self)
        self._tracker = IncidentTracker(self.adapter, self._log, self._variables, detectors)
        self._coordinator = Coordinator(self.adapter.shared_store)
        self._saver = StepSaver(self.adapter)
        self._saved_steps = SavedSteps(self._saver, writer, settings)
        self._investigator = Investigator(
            self.adapter, self._buffer, self._log, writer, settings, self._coordinator, self._saved_steps
        )
        self._spikes = SpikeTracker(
            self.adapter, self._buffer, self._log, writer, settings, self._observations, self._report_spike
        )
        self.loading_help: Sequence[str] = ()  # Sentences on how to load the last good state that was saved last.
        self.injection: Injection | None = None  # Set under `dumpdb replay`.
        self._injected_at = math.inf
        self._take_snapshot()

    @property
    def incidents(self) -> Sequence[Incident]:
        return self._log.incidents

    @property
    def has_failed_since_injection(self) -> bool:
        """Whether an incident has begun since the saved state was put in. A bad metric may be harmless so far."""
        later = (incident for incident in self.incidents if incident.timestamp >= self._injected_at)
        return any(incident.trigger != "metric" or incident.is_loss for incident in later)

    @property
    def steps(self) -> int:
        return self._vitals.steps

    @property
    def memory_limit(self) -> float:
        return self._buffer.window_budget

    @property
    def snapshot_limit(self) -> float:
        return self._settings.snapshot_bytes

    @property
    def spill_directory(self) -> Path:
        return self._writer.directory

    @property
    def may_stop(self) -> bool:
        return not self._settings.keep_going

    @property
    def wants_activation_stats(self) -> bool:
        return self._vitals.steps == self._next_survey

    @property
    def wants_trace(self) -> bool:
        return self._settings.is_chosen(self._vitals.steps) or bool(
            self.injection and self.injection.is_at_failing_step
        )

    @property
    def ends_with_update(self) -> bool:
        return bool(self.injection and self.injection.may_end_at_update)

    def steps_without_checks(self, trains: bool) -> int:
        if self.may_stop or self.injection:
            return 0
        if not trains:
            return sys.maxsize
        chosen = (max(span.start, self.steps) for span in self._settings.chosen_steps if span.stop > self.steps)
        return min(self._next_survey, *chosen, sys.maxsize) - self.steps

    def new_trace(self) -> Trace:
        return self._investigator.trace_for_chosen_step()

    def on_segment(self, segment: Segment, metrics: StepMetrics, trace: Trace | None = None) -> None:
        if self.injection:
            self.injection.label(segment)
        self._add_segment(segment, metrics, trace)
        self._add_thread_readings()
        if self.injection:
            trained = list(map(self.adapter.name_of, segment.trained))
            self.injection.after_segment(segment, metrics, trained, self.has_failed_since_injection)

    def on_observation(self, observation: Observation) -> None:
        self._observations.add(observation, self.steps)

    def on_reading_in_thread(self, subject: str, value: float) -> None:
        self._thread_readings.add(subject, value)

    def must_stop_soon(self) -> bool:
        return self.may_stop and self._variables.has_newly_bad(self.adapter.check_state())

    def on_checkpoint(self) -> None:
        self._writer.flush()  # A job that is preempted is often killed right after its checkpoint.
        self._tracker.check_state()
        self._investigate()
        self._stop_if_spoiled()

    def on_checkpoint_loaded(self) -> None:
        self._vitals.global_steps.may_be_resumed |= not self.steps

    def on_initial_value(self, key: str, value: NonFinite) -> None:
        self._variables.expect(key, value)

    def on_training_end(self) -> None:
        self._tracker.end_training()
        self._investigate()

    def before_group_destroyed(self) -> None:
        self._tracker.end_training()
        self._investigate(is_last_chance=True)
        self._leave_ranks()

    def means_over_ranks(self, values: Mapping[str, float]) -> dict[str, float] | None:
        return self._coordinator.means(values)

    def release_history(self) -> bool:
        started = time.perf_counter()
        if not self.steps or started < self._next_release:
            return False
        self._tracker.check_state()
        self._investigate()
        self._spikes.release(is_ending=False)
        self._buffer.clear()
        self._take_snapshot()
        self._next_release = started + (time.perf_counter() - started) * _TIME_PER_RELEASE
        return True

    def on_gap(self, kind: str, message: str) -> None:
        self._writer.log_gap(kind, message)

    def on_fault(self, error: Exception) -> None:
        self._listener.on_fault(error)

    def on_state_replaced(self) -> None:
        """Begins the replay buffer anew, since `dumpdb replay` has put the saved state into the program."""
        self._injected_at = min(self._injected_at, now())
        self._buffer.clear()
        self._take_snapshot()

    def end_replay(self, error: BaseException | None) -> None:
        """Ends the recording and the process, unless the program has ended by itself."""
        if self.state is not RecorderState.ENDING:
            self._listener.end_replay(error)

    def end(self, error: BaseException | None, program_has_ended: bool) -> None:
        """Collects the last segment, runs the replays that are left, and writes the final state of every incident.

        `error` is the exception that ended the program or the recorded block, if any.
        """
        was_stopped = self.state is RecorderState.STOPPED
        self.state = RecorderState.ENDING
        if not was_stopped:
            self.adapter.end(error)
            self._add_thread_readings()
            self._tracker.end(error)
        self._vitals.flush()
        self._investigate()
        self._leave_ranks()
        self._spikes.release(is_ending=True)
        self._investigator.search_input_pipeline(program_has_ended)
        self._log.write_all()
        self._buffer.clear()

    def abandon(self) -> None:
        """Frees the replay buffer after a fault in the recorder, and tells the other ranks not to wait for this one."""
        self._spikes.abandon()
        self._buffer.clear()
        self._leave_ranks()

    def _add_thread_readings(self) -> None:
        if readings := self._thread_readings.take():
            self._add_segment(*readings)

    def _add_segment(self, segment: Segment, metrics: StepMetrics, trace: Trace | None = None) -> None:
        """Stores and checks a segment's metrics, runs the replays that are due, and takes a snapshot if one is due."""
        is_chosen = segment.trains and self.wants_trace
        self.has_seen_work |= segment.trains or metrics.evaluates
        report = self._vitals.add(segment, metrics)
        if self._vitals.steps > self._next_survey:
            self._next_survey = next_survey(self._next_survey)
        if self._buffer.is_over_budget:
            self._listener.on_warning(_NO_SNAPSHOTS)
        self._buffer.add(segment)
        if segment.trains:
            self._saver.note_step(segment)
        if trace:
            self._investigator.record_chosen_step(segment, trace)
        self._tracker.update(report)
        self._spikes.update(report)
        if metrics.variables_are_ahead:
            return
        is_snapshot_due = self._buffer.is_snapshot_due() or self.wants_trace or metrics.needs_snapshot
        started = time.perf_counter()
        if is_snapshot_due:
            self._tracker.check_state()
        seconds_to_check = time.perf_counter() - started
        self._investigate()
        if is_chosen and not trace:
            self._investigator.record_chosen_step(segment, None)
        if is_snapshot_due or self._tracker.needs_snapshot:
            self._take_snapshot(seconds_to_check)
        elif segment.trains and self._buffer.is_partial:
            self._buffer.rotate(self.adapter.snapshot())
        self._stop_if_spoiled()

    def _report_spike(self) -> None:
        self._writer.flush()
        self._listener.on_spike()

    def _leave_ranks(self) -> None:
        """Tells the other ranks not to wait for this one to replay with them."""
        if self.adapter.isolation() is Isolation.TOGETHER:
            self._coordinator.leave()

    def _investigate(self, is_last_chance: bool = False) -> None:
        """Runs the replays that are due, reports their incidents, and notes whether the job is to be stopped.

        With `is_last_chance` no replay is put off, and the reporting is left to the session's final verdict.
        """
        is_last_chance |= self.state is RecorderState.ENDING
        while self._tracker.changes:
            self._investigator.enqueue(self._tracker.changes.pop(0))
        if not self._investigator.has_work:
            return
        next_state = self.state
        self.state = RecorderState.INVESTIGATING
        try:
            while episode := self._investigator.investigate_next(is_last_chance, self.steps):
                if episode.is_intended:
                    self._tracker.on_dismissal(episode)
                if not episode.is_own_incident:
                    continue
                weights_help = self._investigator.loading_help if episode.has_saved_weights else ()
                loading_help = self._saved_steps.help_for(episode, weights_help)
                self.loading_help = loading_help or self.loading_help
                if is_last_chance:
                    continue
                self._writer.flush()
                outcome = self._listener.on_incident(self._writer.name, episode.own_incident, loading_help)
                if outcome == "spoiled" and not self._settings.keep_going and next_state is RecorderState.WATCHING:
                    next_state = RecorderState.STOP_PENDING
                    self._last_good = episode.last_good if episode.bad_variables else None
        finally:
            self.state = next_state

    def _take_snapshot(self, seconds_to_check: float = 0) -> None:
        """Takes a snapshot, which begins a new window of the replay buffer.

        `seconds_to_check` is the time spent on checking the variables. It counts towards the snapshot's cost, which
        sets when the next snapshot is due.
        """
        started = time.perf_counter()
        self._buffer.drop_oldest()
        snapshot = self.adapter.snapshot()
        self._buffer.rotate(snapshot, seconds_to_check + time.perf_counter() - started)
        self._tracker.needs_snapshot = False

    def _stop_if_spoiled(self) -> None:
        """Restores the last good state and raises Stopped, if the user asked for that and all ranks are ready."""
        if self._settings.keep_going or self.state is RecorderState.ENDING:
            return
        wants_to_stop = self.state is RecorderState.STOP_PENDING
        if self._coordinator.is_due("stop", wants_to_stop, self.steps):
            self.state = RecorderState.STOPPED
            if self._last_good:
                self.adapter.restore(self._last_good)
            raise Stopped(1)
