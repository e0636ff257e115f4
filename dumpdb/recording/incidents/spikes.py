"""Turns loss spikes into incidents, and keeps their batches.

A jump of the loss is only a *candidate* until the next steps show that it is no change of task. A spike's rows need no
replay. Their own losses do, so the window of each kept step is held until a replay cannot change the job.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from dumpdb.recording.adapter import Adapter, Isolation, Observation, Segment
from dumpdb.recording.errors import UnreplayableError, describe_error
from dumpdb.recording.incidents.incident_log import MAX_INCIDENTS, Incident, IncidentLog
from dumpdb.recording.metrics.observations import ObservationLog
from dumpdb.recording.metrics.spike_detector import DEFAULT_THRESHOLD, Jump, SpikeDetector
from dumpdb.recording.metrics.vitals import StepReport
from dumpdb.recording.replay import spike_batches
from dumpdb.recording.replay.buffer import ReplayBuffer, ReplayWindow
from dumpdb.recording.replay.isolation import run_isolated
from dumpdb.recording.replay.row_checks import check_rows
from dumpdb.recording.settings import MEGABYTE, Settings
from dumpdb.recording.trace.batches import MOST_SAMPLES, Sample
from dumpdb.recording.trace.journal_writer import now
from dumpdb.recording.trace.recording_writer import RecordingWriter

_MOST_TRAININGS = 16  # That are followed at once.
_MOST_KEPT_STEPS = 4  # Of one spike.
_MOST_WAITING_STEPS = 8  # Of all spikes, whose replays wait for the end of the job.
# Replays may take this many seconds, and this share of the job's time.
_FREE_SECONDS = 30
_SHARE_OF_TIME = 0.01
# What `Incident.not_replayed` says about the losses of the samples.
_DEFERRED = "The loss of each sample is measured when the program ends, since a replay now could change the job."
_LATER_WEIGHTS = "The losses of the samples were measured with later weights, since the model has no whole snapshot."
_NO_TIME = "Its step was not run again, since replays of other spikes have used up their share of the time."
_NOT_KEPT = "Its step was not kept for a replay, to save memory."
_NEEDS_ALL_RANKS = "Its step was not run again, since that would take all ranks."


@dataclass(eq=False)
class _KeptStep:
    """A step whose batch belongs to a spike."""

    segment: Segment | None  # None once nothing more is needed of it.
    step: int | None
    window: ReplayWindow | None  # It ends with the step, and is held while a replay is still to come.
    samples: list[Sample] = field(default_factory=list)
    remark: str | None = None  # Why the samples have no losses, or no exact ones.


@dataclass(eq=False)
class _Spike:
    """A candidate or a spike, and its steps. The first is the one at which the loss jumped."""

    jump: Jump
    incident: Incident
    steps: list[_KeptStep] = field(default_factory=list)


class SpikeTracker:
    """Follows the losses of each training, and enters its spikes in the log."""

    def __init__(
        self,
        adapter: Adapter,
        buffer: ReplayBuffer,
        log: IncidentLog,
        writer: RecordingWriter,
        settings: Settings,
        observations: ObservationLog,
        on_spike: Callable[[], None],
    ) -> None:
        self._adapter = adapter
        self._buffer = buffer
        self._log = log
        self._writer = writer
        self._settings = settings
        self._observations = observations
        self._on_spike = on_spike
        self._detectors: dict[int, SpikeDetector] = {}  # By the number of their training, oldest first.
        self._candidates: dict[int, _Spike] = {}  # Likewise.
        self._waiting: list[_Spike] = []  # Spikes with a step whose replay has to wait.
        self._incidents: list[Incident] = []
        self._began = time.monotonic()
        self._seconds_spent = 0.0

    def update(self, report: StepReport) -> None:
        """Takes the report of a segment that is in the replay buffer."""
        totals = report.totals
        if totals is None or self._settings.replayed_step:
            return
        training = totals.training
        if report.bad_updates or (report.bad_losses and not report.is_skipped):
            self._detectors.pop(training, None)  # The NaN is an incident, whose verdict tells of the growth.
            self._candidates.pop(training, None)
        elif not report.bad_losses:
            detector = self._detectors.get(training) or self._new_detector(training)
            if detector.add(totals) and detector.jump:
                self._on_high_loss(training, detector.jump, report.segment)
            if detector.jump and detector.jump.is_complete:
                self._judge(training)

    def release(self, is_ending: bool) -> None:
        """Judges the candidates as they stand, and frees every window. If the job is ending, replays them first."""
        for training in list(self._candidates):
            self._judge(training)
        for spike in self._waiting:
            for kept in spike.steps:
                if is_ending:
                    self._replay(kept, is_ending=True)
                self._free(kept)
            self._write(spike)
        self._waiting = []

    def abandon(self) -> None:
        """Frees every window, and writes nothing."""
        self._candidates = {}
        self._waiting = []

    def _new_detector(self, training: int) -> SpikeDetector:
        if len(self._detectors) == _MOST_TRAININGS:
            oldest = next(iter(self._detectors))
            self._judge(oldest)
            del self._detectors[oldest]
        self._detectors[training] = SpikeDetector(self._settings.threshold_of("loss_spike", DEFAULT_THRESHOLD))
        return self._detectors[training]

    def _on_high_loss(self, training: int, jump: Jump, segment: Segment) -> None:
        """Begins a candidate, or adds a step to it. After a large update every batch is worse, so one will do."""
        if spike := self._candidates.get(training):
            spike.incident.repeats += 1
            if jump.update_step is None and 0 < len(spike.steps) < _MOST_KEPT_STEPS:
                self._keep(spike, segment.step)
            return
        incident = Incident("spike", now(), was_updated=True, is_loss=True, is_ongoing=False)
        incident.step, incident.epoch, incident.batch = segment.step, segment.epoch, segment.batch
        incident.global_step, incident.may_be_resumed = segment.global_step, segment.may_be_resumed
        incident.loss, incident.usual_loss, incident.update_step = jump.loss, jump.usual_loss, jump.update_step
        spike = self._candidates[training] = _Spike(jump, incident)
        if jump.has_extra_term:  # The vitals do not show that.
            self._observations.add(Observation(f"step {jump.step}", "extra_loss_term", 1), jump.step)
        elif len(self._incidents) < MAX_INCIDENTS:
            self._keep(spike, segment.step)
            if jump.update_step is not None:
                self._keep(spike, jump.update_step)

    def _keep(self, spike: _Spike, step: int | None) -> None:
        """Adds a step to a candidate, if the replay buffer still has it."""
        for window in self._buffer.history():
            for count, segment in enumerate(window.segments, 1):
                if segment.trains and segment.step == step:
                    own_window = ReplayWindow(window.snapshot, window.segments[:count], window.segment_bytes)
                    spike.steps.append(kept := _KeptStep(segment, step, own_window))
                    if window.snapshot.is_partial:  # It reads the live weights, which move on.
                        self._replay(kept)
                    self._limit_memory()
                    return

    def _judge(self, training: int) -> None:
        """Ends a training's candidate, and makes it an incident if it is a spike."""
        self._detectors[training].jump = None
        spike = self._candidates.pop(training, None)
        if not (spike and spike.jump.is_spike):
            return
        if len(self._incidents) >= MAX_INCIDENTS:
            self._log.add_repeats(self._incidents[-1], 1 + spike.incident.repeats)
            return
        self._incidents.append(spike.incident)
        for kept in spike.steps:
            self._replay(kept)
            with suppress(Exception):  # It reads the program's own objects. The incident stands without them.
                self._save_batch(spike, kept)
            if not kept.window:
                self._free(kept)
        if any(kept.window for kept in spike.steps):
            self._waiting.append(spike)
            self._limit_memory()
        self._log.add(spike.incident)
        self._write(spike)
        self._on_spike()

    def _save_batch(self, spike: _Spike, kept: _KeptStep) -> None:
        """Lists a step's rows unless a replay has, and writes its tensors. Half of `values_mb` stays free for NaNs."""
        assert kept.segment
        if not kept.samples:
            check_rows(self._adapter, [kept.segment], self._writer)
            kept.samples = spike_batches.samples_without_replay(self._adapter, kept.segment)
        if not self._settings.is_chosen(kept.step):  # A chosen step has a run already.
            most_bytes = self._settings.values_mb * MEGABYTE / 2 - self._writer.value_bytes
            run = spike_batches.write_batch(self._adapter, kept.segment, self._writer, most_bytes)
            if kept is spike.steps[0]:
                spike.incident.run = run

    def _replay(self, kept: _KeptStep, is_ending: bool = False) -> None:
        """Measures the losses of a step's samples, unless that could change the job or would take too long."""
        if not (kept.window and kept.segment):
            return
        isolation = self._adapter.isolation()
        if isolation is Isolation.IMPOSSIBLE and not is_ending:
            kept.remark = _DEFERRED
            return
        window, kept.window = kept.window, None
        started = time.monotonic()
        if isolation is Isolation.TOGETHER:
            kept.remark = _NEEDS_ALL_RANKS
        elif self._seconds_spent > _FREE_SECONDS + _SHARE_OF_TIME * (started - self._began):
            kept.remark = _NO_TIME
        else:
            work = partial(spike_batches.samples_by_replay, self._adapter, window, self._settings.values_mb * MEGABYTE)
            try:
                check_rows(self._adapter, [kept.segment], self._writer)
                kept.samples = run_isolated(self._adapter, self._writer, work) or kept.samples
                kept.remark = _LATER_WEIGHTS if window.snapshot.is_partial else None
            except Exception as error:  # It runs the program's own code. The incident stands, whatever went wrong.
                reason = str(error) if isinstance(error, UnreplayableError) else describe_error(error)
                kept.remark = f"Its step cannot be run again: {reason.rstrip('.')}."
            self._seconds_spent += time.monotonic() - started

    def _limit_memory(self) -> None:
        """Drops the oldest held windows, until the rest take at most half of what one window may."""
        held = list(self._steps_with_windows())
        while held and (len(held) > _MOST_WAITING_STEPS or _size_of(held) > self._buffer.window_budget / 2):
            spike, kept = held.pop(0)
            kept.window, kept.remark = None, _NOT_KEPT
            if spike in self._waiting:
                self._free(kept)
                self._write(spike)

    def _steps_with_windows(self) -> Iterator[tuple[_Spike, _KeptStep]]:
        for spike in (*self._waiting, *self._candidates.values()):
            yield from ((spike, kept) for kept in spike.steps if kept.window)

    @staticmethod
    def _free(kept: _KeptStep) -> None:
        if kept.window:
            kept.remark = _NOT_KEPT
        kept.segment = kept.window = None

    def _write(self, spike: _Spike) -> None:
        incident = spike.incident
        samples = [sample._replace(step=kept.step) for kept in spike.steps for sample in kept.samples]
        incident.samples = samples[:MOST_SAMPLES]
        incident.not_replayed = spike.steps[0].remark if spike.steps else _NOT_KEPT
        self._log.write(incident)


def _size_of(held: list[tuple[_Spike, _KeptStep]]) -> int:
    """Returns the bytes that held windows take. Of those that share a snapshot, the latest counts."""
    return sum({id(kept.window.snapshot): kept.window.nbytes for _, kept in held if kept.window}.values())
