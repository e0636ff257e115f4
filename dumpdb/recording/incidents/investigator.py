"""Decides when and in which process each episode is replayed, within the limits on disk space and memory.

An *episode* is a series of consecutive steps with the same trigger. It is *severe* if it has spoiled a variable or
halted training, and it *escalates* when it gets worse. A *window* is a snapshot with the segments after it. A *chosen
step* is a step that the user asked to have recorded op by op.
"""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from dumpdb.recording.adapter import Adapter, Isolation, NonFinite, Segment
from dumpdb.recording.coordinator import Coordinator
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.incidents.incident_log import Episode, IncidentLog
from dumpdb.recording.incidents.saved_steps import SavedSteps
from dumpdb.recording.incidents.tracker import EpisodeChange
from dumpdb.recording.replay import sandbox
from dumpdb.recording.replay.buffer import ReplayBuffer, ReplayWindow
from dumpdb.recording.replay.investigation import (
    InvestigationRequest,
    InvestigationResult,
    investigate,
    position_of,
    without_replay,
)
from dumpdb.recording.replay.isolation import run_isolated
from dumpdb.recording.replay.row_checks import check_rows
from dumpdb.recording.replay.traced_replay import TracedSegment, trace_step
from dumpdb.recording.settings import MEGABYTE, Settings
from dumpdb.recording.trace.ops import Trace
from dumpdb.recording.trace.provenance import OriginKind
from dumpdb.recording.trace.recording_writer import RecordingWriter, WrittenRun
from dumpdb.recording.trace.run_writer import write_run
from dumpdb.recording.trace.value_cache import ValueCache

LOST_AFTER_SECONDS = 600  # A job that has trained on spoiled weights for this long counts as unrecoverable.
_MAX_PENDING_REPLAYS = 8
# The share of the remaining budget for tensor values that one replay may use.
_SHARE_OF_VALUES = 0.25
_SHARE_OF_VALUES_IF_SEVERE = 0.9
_MAX_LATER_STEPS = 1000  # A chosen step shares its budget with at most this many later ones.
# Reasons why an incident has no replay, for `Incident.not_replayed`.
_REASON_DEFERRED = "Its step will be run again when the program ends, since to do so now could change the job."
_REASON_NOT_KEPT = "Its step was not kept for a replay, since the memory for that went to other incidents."
_REASON_TOO_MANY = "Its step was not run again, since many like it were."


@dataclass(eq=False)
class _PendingReplay:
    """What the replay of an episode needs, kept until the replay is due."""

    windows: list[ReplayWindow]
    segment: Segment | None  # Where the episode began, or None for an unknown place in the last window.
    since: float = field(default_factory=time.monotonic)
    is_announced: bool = False  # Whether the user has been told that the replay has to wait.


class Investigator:
    """Replays the episodes that the tracker reports and the steps that the user chose, and writes their runs."""

    def __init__(
        self,
        adapter: Adapter,
        buffer: ReplayBuffer,
        log: IncidentLog,
        writer: RecordingWriter,
        settings: Settings,
        coordinator: Coordinator,
        saved_steps: SavedSteps,
    ) -> None:
        self.loading_help: list[str] = []  # Sentences on how to load the weights that were saved last.
        self._saved_steps = saved_steps
        self._adapter = adapter
        self._buffer = buffer
        self._log = log
        self._writer = writer
        self._settings = settings
        self._coordinator = coordinator
        self._pending: dict[Episode, _PendingReplay] = {}
        self._barrier_counts: Counter[int] = Counter()  # How often the ranks have met to replay each step.
        self._escalated: list[Episode] = []  # Episodes that have got worse since they were last reported.
        self._runs_by_step: dict[int | None, WrittenRun] = {}
        self._chosen_runs: dict[int | None, WrittenRun] = {}
        # An episode that a bad batch caused, with its trace and its run, for `search_input_pipeline`.
        self._bad_data: tuple[Episode, TracedSegment, WrittenRun] | None = None

    @property
    def has_work(self) -> bool:
        """Whether any episode waits for a replay, or has got worse since it was reported."""
        return bool(self._pending or self._escalated)

    @property
    def _values_left(self) -> float:
        """The bytes of tensor values that may still be written."""
        return self._settings.values_mb * MEGABYTE - self._writer.value_bytes

    def enqueue(self, change: EpisodeChange) -> None:
        """Queues a new episode for a replay, with the current windows, or an escalated episode for another report."""
        if change.begins:
            self._pending[change.episode] = _PendingReplay(self._buffer.history(), change.segment)
        elif change.episode not in self._escalated:
            self._escalated.append(change.episode)

    def investigate_next(self, is_ending: bool, steps: int) -> Episode | None:
        """Runs the replays that are due until an episode needs reporting. Returns it, or None if none is left.

        The episode is a new incident, has escalated, or was dismissed because the program meant its bad value.
        `is_ending` makes every replay due. `steps` is the number of training steps so far.
        """
        for episode, pending in list(self._pending.items()):
            if not episode.is_own_incident:
                continue
            if self._may_replay_now(episode, pending, is_ending, steps):
                self._replay(episode, pending, is_ending)
            elif not pending.is_announced:
                pending.is_announced = True
                episode.own_incident.not_replayed = _REASON_DEFERRED
                self._check_rows(pending.windows, pending.segment)  # The program may drop or change its dataset.
                self._save_state(episode, pending.windows, pending.segment)
            else:
                continue
            if episode.is_own_incident:
                self._log.write(episode.own_incident)
            if episode.is_own_incident or episode.is_intended:
                self._escalated = [other for other in self._escalated if other is not episode]
                return episode
        if self._escalated:
            episode = self._escalated.pop(0)
            if episode.is_own_incident:
                self._handle_escalation(episode)
            return episode
        self._trim_pending()
        return None

    def trace_for_chosen_step(self) -> Trace:
        """Returns an empty trace for a step that the user chose. Half of `values_mb` stays reserved for incidents."""
        budget = self._values_left - self._settings.values_mb * MEGABYTE / 2
        return Trace(ValueCache(budget), self._adapter.host_device)

    def record_chosen_step(self, segment: Segment, live_trace: Trace | None) -> None:
        """Writes the ops of a step that the user asked for. It is replayed, unless the adapter traced it as it ran."""
        step = segment.step or 0
        files = self._writer.new_run()
        windows: Sequence[ReplayWindow] = self._buffer.history()
        if step in self._runs_by_step:
            return
        later_steps = sum(len(range(max(span.start, step + 1), span.stop)) for span in self._settings.chosen_steps)

        def record() -> WrittenRun:
            trace = live_trace or self.trace_for_chosen_step()
            if not live_trace:
                trace_step(self._adapter, windows[-1], trace)
            # Later steps need room for the outputs of their layers.
            trace.cache.evict(trace.cache.budget / (1 + min(later_steps, _MAX_LATER_STEPS)))
            return write_run(trace, files, position_of(segment), self._adapter.framework)

        try:
            if not (windows or live_trace):
                raise UnreplayableError("the variables are too large for a snapshot within --memory-mb")
            windows = self._agree_on_windows(windows, segment)
            run = run_isolated(self._adapter, self._writer, record)
        except Exception as error:  # The vitals go on, whatever went wrong with the replay.
            files.delete()
            self._writer.log_gap("not_replayed", f"The ops of a chosen step could not be measured: {error}.")
        else:
            self._add_run(run)
            self._chosen_runs[step] = run

    def search_input_pipeline(self, program_has_ended: bool) -> None:
        """Looks for the op of the input pipeline that made a bad batch, and rewrites the incident's run to include it.

        The search reads the dataset again, so it is called only at the end of the recording.
        """
        if not self._bad_data:
            return
        episode, (trace, segment), run = self._bad_data
        with sandbox.muted(self._writer.directory, all_threads=program_has_ended):
            is_found = self._adapter.trace_input_pipeline(trace, program_has_ended)
        if is_found:
            self._writer.delete_run(run)
            run = write_run(trace, self._writer.new_run(), position_of(segment), self._adapter.framework)
            self._add_run(run)
            episode.own_incident.run = run.number

    def _handle_escalation(self, episode: Episode) -> None:
        """Saves the last good state for an escalated incident, or dismisses it if its bad value is intended."""
        if _is_intended(episode, InvestigationResult()):
            self._log.dismiss(episode)
            self._saved_steps.delete(episode)
            return
        if episode.own_incident.run is None and not episode.own_incident.not_replayed:
            episode.own_incident.not_replayed = _REASON_NOT_KEPT
            self._log.write(episode.own_incident)
        self._save_state(episode, self._buffer.history(), None)

    def _may_replay_now(self, episode: Episode, pending: _PendingReplay, is_ending: bool, steps: int) -> bool:
        """Whether an episode's replay is due.

        A replay that cannot be isolated from the job waits until the job ends, is about to be stopped, or has trained
        on spoiled weights for LOST_AFTER_SECONDS.
        """
        if is_ending or not pending.windows or self._adapter.isolation() in (Isolation.NOT_NEEDED, Isolation.FORK):
            return True
        if episode.is_severe and not self._settings.keep_going:
            return True
        has_spoiled_weights = (
            episode.is_open and episode.own_incident.was_updated and episode.own_incident.variable is not None
        )
        is_lost = has_spoiled_weights and time.monotonic() - pending.since > LOST_AFTER_SECONDS
        if has_spoiled_weights and self._adapter.isolation() is Isolation.TOGETHER:
            return self._coordinator.is_due(f"lost {episode.own_incident.step}", is_lost, steps)
        return is_lost

    def _replay(self, episode: Episode, pending: _PendingReplay, is_ending: bool) -> None:
        """Replays an episode if the limits allow, and enters the result in its incident."""
        segment = pending.segment
        if segment and segment.unreplayable_reason and (live := self._chosen_runs.get(segment.step)):
            episode.own_incident.run = live.number  # The step was traced as it ran.
            del self._pending[episode]
            return
        request = self._request_for(episode, pending.windows, segment)
        if pending.windows and pending.windows[-1].snapshot.is_partial:  # A replay from it gives no later state.
            if episode.has_saved_weights:
                request.weights_path = None
            if pending.is_announced:
                request.save_step = None
        if not pending.windows:
            # A snapshot may use a third of the memory limit: the buffer keeps two, and pending replays a third one.
            result = InvestigationResult(
                failure="Three snapshots of the variables do not fit in memory: raise --memory-mb."
            )
        elif not (self._log.may_replay(episode) or (is_ending and episode.is_severe)):
            result = InvestigationResult(failure=_REASON_TOO_MANY)
        else:
            result = self._investigate(request)
        del self._pending[episode]
        self._note_saved(episode, result, pending.windows)
        self._apply_result(episode, result, request)
        if not episode.is_own_incident and episode.incident and episode.is_open:
            self._pending[episode] = pending  # A repeat so far. If it gets worse or lasts, show this step.

    def _investigate(self, request: InvestigationRequest) -> InvestigationResult:
        """Runs an investigation isolated from the job, and deletes the run files that it did not use.

        The investigation gets a share of the remaining disk budget for tensor values.
        """
        share = _SHARE_OF_VALUES_IF_SEVERE if request.bad_variables else _SHARE_OF_VALUES
        request.values_budget = self._values_left * share
        request.first_untraced_step = max((step for step in self._runs_by_step if step is not None), default=-1) + 1
        request.files = [self._writer.new_run(), self._writer.new_run()]
        result = InvestigationResult()
        try:
            request.windows = self._agree_on_windows(request.windows, request.segment)
            self._check_rows(request.windows, request.segment)
            result = run_isolated(self._adapter, self._writer, partial(investigate, self._adapter, request))
        except UnreplayableError as error:
            result = self._from_snapshots(request, f"It cannot be run again: {error}.")
        finally:
            for files in request.files[len(result.runs) :]:
                files.delete()
        return result

    def _check_rows(self, windows: Sequence[ReplayWindow], segment: Segment | None) -> None:
        check_rows(self._adapter, [segment] if segment else reversed(windows[-1].segments), self._writer)

    def _agree_on_windows(self, windows: Sequence[ReplayWindow], segment: Segment | None) -> Sequence[ReplayWindow]:
        """Returns the windows to replay, which are `windows` unless all ranks must replay together.

        In that case it waits for the other ranks, and returns one window that holds only `segment`. It raises
        UnreplayableError if any rank cannot take part.
        """
        if self._adapter.isolation() is not Isolation.TOGETHER:
            return windows
        if not segment or segment.step is None:
            raise UnreplayableError("that takes all ranks, which can only replay a training step together")
        self._barrier_counts[segment.step] += 1
        topic = f"replay {segment.step}.{self._barrier_counts[segment.step]}"
        try:  # A rank that refused later would leave the others waiting in a collective.
            if segment.unreplayable_reason:
                raise UnreplayableError(segment.unreplayable_reason)
            self._adapter.replayer(windows[-1].snapshot)
        except UnreplayableError:
            self._coordinator.barrier(topic, is_ready=False)
            raise
        if not self._coordinator.barrier(topic):
            raise UnreplayableError("that takes all ranks, and not all could take part")
        return [ReplayWindow(windows[-1].snapshot, [segment])]

    def _apply_result(self, episode: Episode, result: InvestigationResult, request: InvestigationRequest) -> None:
        """Enters a replay's result in the incident, and then dismisses, merges or keeps that incident."""
        incident, provenance = episode.own_incident, result.provenance
        is_intended = _is_intended(episode, result)
        episode.is_intended = False
        if provenance:
            vars(incident).update(result.position)  # Sets step, epoch, batch and global_step.
            incident.origin, incident.not_replayed = provenance.origin, None
            incident.is_loss |= provenance.is_loss
            incident.is_from_peer = provenance.source is OriginKind.PEER
        elif incident.trigger != "error":  # The traceback is all that most errors need.
            incident.not_replayed = f"{result.failure} {self._adapter.fallback_advice(incident.step)}"
        if is_intended:
            self._log.dismiss(episode)
        else:
            may_merge = provenance is not None and episode not in self._escalated
            is_merged = may_merge and self._log.merge_with_same_cause(episode)
            if not is_merged:
                self._keep_runs(episode, result)
                return
        for files in request.files:
            files.delete()
        self._saved_steps.delete(episode)

    def _keep_runs(self, episode: Episode, result: InvestigationResult) -> None:
        """Adds a replay's runs to the recording. Each replaces the run of a chosen step with the same step number.

        If a bad batch was the cause, it keeps the trace for `search_input_pipeline`. A severe episode has priority.
        """
        for run in result.runs:
            if chosen := self._chosen_runs.pop(run.step, None):
                self._writer.delete_run(chosen)
            self._add_run(run)
            episode.own_incident.run = run.number
        is_most_severe = not self._bad_data or (episode.is_severe and not self._bad_data[0].is_severe)
        if result.traced and is_most_severe:
            self._bad_data = episode, result.traced, result.runs[-1]

    def _add_run(self, run: WrittenRun) -> None:
        self._writer.add_run(run)
        self._runs_by_step[run.step] = run

    def _request_for(
        self, episode: Episode, windows: Sequence[ReplayWindow], segment: Segment | None
    ) -> InvestigationRequest:
        """Returns the request to investigate an episode. Only a severe episode overwrites weights saved earlier."""
        kind, subject, _ = episode.signature.trigger
        request = InvestigationRequest(kind, subject, windows, segment, dict(episode.bad_variables))
        request.save_step = self._saved_steps.saver_for(episode)
        if kind == "error":  # It has spoiled nothing, and the job has ended.
            return request
        if episode.is_severe or (episode.own_incident.was_updated and not self.loading_help):
            request.weights_path = self._writer.last_good
        request.wants_state = not self._settings.keep_going and (episode.is_severe or episode.own_incident.was_updated)
        return request

    def _save_state(self, episode: Episode, windows: Sequence[ReplayWindow], segment: Segment | None) -> None:
        """Saves the step and the last good weights from the snapshots, without a replay, unless they are saved."""
        request = self._request_for(episode, windows, segment)
        if episode.has_saved_weights:
            request.weights_path, request.wants_state = None, False
        if episode.saved_step:
            request.save_step = None
        self._note_saved(episode, self._from_snapshots(request, ""), windows)

    def _from_snapshots(self, request: InvestigationRequest, reason: str) -> InvestigationResult:
        """Finds and saves the last good state without a replay. `reason` says why there is no replay."""
        if request.windows and (request.weights_path or request.wants_state or request.save_step):
            with suppress(UnreplayableError):
                return run_isolated(
                    self._adapter, self._writer, partial(without_replay, self._adapter, request, reason)
                )
        return InvestigationResult(failure=reason)

    def _note_saved(self, episode: Episode, result: InvestigationResult, windows: Sequence[ReplayWindow]) -> None:
        """Stores the last good state from `result` in the episode, and notes what has been saved."""
        self._saved_steps.note(episode, result.not_saved)
        if result.last_good_window is not None:
            episode.last_good = windows[result.last_good_window].snapshot
        elif result.last_good:
            episode.last_good = result.last_good
        if result.loading_help:
            self.loading_help = result.loading_help
            episode.has_saved_weights = True

    def _trim_pending(self) -> None:
        """Cuts each pending replay to its last window, and drops the least important replays until the rest fit."""
        kept = {
            episode: pending for episode, pending in self._pending.items() if episode.is_open or episode.is_own_incident
        }
        for pending in kept.values():
            pending.windows = pending.windows[-1:]
        by_importance = sorted(kept, key=lambda episode: (not episode.is_severe, not episode.is_own_incident))
        budget = self._buffer.window_budget
        while len(kept) > _MAX_PENDING_REPLAYS or (len(kept) > 1 and _size_of(kept) > budget):
            episode = by_importance.pop()
            del kept[episode]
            if episode.is_own_incident:
                episode.own_incident.not_replayed = _REASON_NOT_KEPT
                self._log.write(episode.own_incident)
        self._pending = kept


def _is_intended(episode: Episode, result: InvestigationResult) -> bool:
    """Whether a bad metric or buffer is deliberate: a constant, or a metric computed from the parameters alone."""
    kind, _, value = episode.signature.trigger
    if episode.own_incident.halt or kind not in ("metric", "state"):
        return False
    if result.provenance is None:
        is_mask = kind == "state" and value is NonFinite.NEGATIVE_INFINITY  # A module has built its own mask.
        return is_mask or episode.is_intended
    source = result.provenance.source
    if kind == "state":
        return source is OriginKind.CONSTANT and value is not NonFinite.NAN and not result.was_bad_before
    return source in (OriginKind.CONSTANT, OriginKind.PARAMETERS)


def _size_of(replays: dict[Episode, _PendingReplay]) -> int:
    """Returns the bytes that pending replays hold. Of windows that share a snapshot, only the largest counts."""
    largest: dict[int, int] = {}  # By the id of the snapshot.
    for pending in replays.values():
        for window in pending.windows:
            key = id(window.snapshot)
            largest[key] = max(largest.get(key, 0), window.nbytes)
    return sum(largest.values())
