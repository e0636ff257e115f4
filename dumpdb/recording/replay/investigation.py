"""Investigates one trigger: replays its segment, finds where the bad value comes from, and writes the runs.

This may run in a forked process, so it changes nothing but the files that it is given, and returns plain data.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dumpdb.recording.adapter import Adapter, NonFinite, Segment, Snapshot
from dumpdb.recording.errors import UnreplayableError, describe_error
from dumpdb.recording.replay.buffer import ReplayWindow
from dumpdb.recording.replay.traced_replay import TracedFailure, TracedSegment, first_to_spoil, newly_bad, trace_failure
from dumpdb.recording.trace.evidence import note_assignments, note_evidence
from dumpdb.recording.trace.ops import Trace, TracedOp
from dumpdb.recording.trace.provenance import OriginKind, Provenance, provenance_of, provenance_of_error
from dumpdb.recording.trace.raising_op import blame_error
from dumpdb.recording.trace.recording_writer import RunFiles, WrittenRun
from dumpdb.recording.trace.run_writer import write_run
from dumpdb.recording.trace.value_cache import ValueCache

NOT_REPRODUCED = (
    "Run again, it does not fail: it depends on random numbers, on the order of sums on a device, "
    "or on something that the recorder does not see."
)

# Saves a step, given the windows, the failing segments and, if it is known, the state before them.
SaveStep = Callable[[Sequence[ReplayWindow], Sequence[Segment], Snapshot | None], None]


@dataclass
class InvestigationRequest:
    """What to investigate."""

    trigger: str  # The kind of the trigger.
    subject: str | None
    windows: Sequence[ReplayWindow]
    segment: Segment | None  # None if the variables turned bad at some time in the last window.
    bad_variables: Mapping[str, NonFinite]
    values_budget: float = 0  # The most bytes of tensor values to write.
    first_untraced_step: int = 0  # The step before the failing one is traced only from this step number on.
    files: Sequence[RunFiles] = ()  # For the step before, and for the failing one.
    weights_path: Path | None = None  # Where to save the last good weights, if they are wanted.
    wants_state: bool = False  # Whether to return the last good state.
    save_step: SaveStep | None = None  # Set if the failing step is to be saved.


@dataclass
class InvestigationResult:
    """What an investigation found."""

    provenance: Provenance | None = None
    failure: str | None = None  # Why there is no provenance, as a sentence.
    position: Mapping[str, int | None] = field(default_factory=dict)  # Of the segment that failed first.
    was_bad_before: bool = False  # A variable was bad before any segment wrote to it, as after loading a checkpoint.
    runs: list[WrittenRun] = field(default_factory=list)  # The failing run is the last.
    loading_help: list[str] = field(default_factory=list)  # Sentences on how to load the last good weights.
    not_saved: str | None = None  # Why the failing step could not be saved.
    # The last good state, if it was asked for. A window's snapshot is given by the window's index, counted from the
    # end, so that a forked process need not send back what its parent has.
    last_good: Snapshot | None = None
    last_good_window: int | None = None
    traced: TracedSegment | None = None  # Set if a batch was bad, so that the input pipeline can be searched later.


def investigate(adapter: Adapter, request: InvestigationRequest) -> InvestigationResult:
    """Replays the requested segment, writes its runs, and saves the step and the last good weights.

    If the replay fails, it does not raise: `failure` in the result gives the reason.
    """
    try:
        traced, provenance = _trace(adapter, request)
    except UnreplayableError as obstacle:
        return without_replay(adapter, request, f"It cannot be run again: {obstacle}.")
    except Exception as error:  # It runs the program's own code. The incident stands, whatever went wrong.
        return without_replay(adapter, request, f"Running it again failed with {describe_error(error).rstrip('.')}.")
    if provenance is None:
        result = InvestigationResult(failure=NOT_REPRODUCED)
    else:
        result = InvestigationResult(provenance, position=position_of(traced.failing.segment))
        state_before = traced.state_before.check() if request.bad_variables else {}
        result.was_bad_before = any(map(state_before.get, request.bad_variables))
        runs = [traced.step_before, traced.failing] if traced.step_before else [traced.failing]
        for (trace, segment), files in zip(runs, request.files, strict=False):
            result.runs.append(write_run(trace, files, position_of(segment), adapter.framework))
        result.traced = traced.failing if provenance.source is OriginKind.DATA else None
    _keep_last_good(adapter, request, [traced.state_before], result)
    _save_step(request, traced.segments, traced.state_before, result)
    return result


def without_replay(adapter: Adapter, request: InvestigationRequest, reason: str) -> InvestigationResult:
    """Saves the step and the last good state from the snapshots alone. `reason` says why there is no replay."""
    result = InvestigationResult(failure=reason)
    _keep_last_good(adapter, request, [], result)
    steps = [segment for segment in request.windows[-1].segments if segment.trains]
    _save_step(request, [request.segment] if request.segment else steps[-1:], None, result)
    return result


def position_of(segment: Segment) -> dict[str, int | None]:
    """Returns a segment's step, epoch, batch and global step, under the field names of incidents and runs."""
    return {"step": segment.step, "epoch": segment.epoch, "batch": segment.batch, "global_step": segment.global_step}


def _trace(adapter: Adapter, request: InvestigationRequest) -> tuple[TracedFailure, Provenance | None]:
    """Traces the segment in which the failure began, and finds the origin of its bad values."""
    window = request.windows[-1]

    def traced_at(segment: Segment, trigger: str) -> tuple[TracedFailure, Provenance | None]:
        cache = ValueCache(request.values_budget)
        traced = trace_failure(adapter, request.windows, segment, cache, request.first_untraced_step)
        trace = traced.failing.trace
        raising_op = blame_error(trace, segment.fatal_error) if segment.fatal_error else None
        note_assignments(trace)
        note_evidence(trace)
        provenance = provenance_of(trace, _ends_of(trace, trigger, request.subject))
        if raising_op and "raised" in raising_op.attributes and trigger in ("error", "guard"):
            provenance = provenance or provenance_of_error(raising_op)
        return traced, provenance

    if request.segment:
        traced, provenance = traced_at(request.segment, request.trigger)
        # A gradient may have been bad for several steps already, in an accumulator or in the optimizer's state.
        if not newly_bad(window.snapshot.check(), traced.state_before.check()) & request.bad_variables.keys():
            return traced, provenance
    return traced_at(first_to_spoil(adapter, window, request.bad_variables) or window.segments[-1], "state")


def _ends_of(trace: Trace, trigger: str, subject: str | None) -> list[TracedOp]:
    """Returns the ops at which a trigger's bad value shows. The search for its origin goes back from these ops."""
    if trigger == "metric":
        return [node for node in trace.nodes if subject in node.results]
    if trigger in ("weight", "state"):
        return [node for node in trace.nodes if node.writes]
    if trigger in ("gradient", "stall"):
        return [node for node in trace.nodes if node.context.phase == "backward"]
    ends = ("raise",) if trigger == "error" else ("loss", "raise")
    return [node for node in trace.nodes if node.op_type in ends]


def _save_step(
    request: InvestigationRequest, failing: Sequence[Segment], state: Snapshot | None, result: InvestigationResult
) -> None:
    if request.save_step and failing:
        try:
            request.save_step(request.windows, failing, state)
        except Exception as error:  # It reads the program's own objects. The verdict stands without it.
            reason = error.strerror if isinstance(error, OSError) else None
            result.not_saved = reason or (str(error) if isinstance(error, UnreplayableError) else describe_error(error))


def _keep_last_good(
    adapter: Adapter, request: InvestigationRequest, replayed: list[Snapshot], result: InvestigationResult
) -> None:
    """Finds the latest state in which none of the bad variables is bad yet, and saves or returns it as requested.

    A variable that the failing step read with a NaN is a bad one too, even if it held that NaN from the start.
    """
    if not (request.weights_path or request.wants_state):
        return
    read_with_nan = result.provenance and result.provenance.variable
    for snapshot in (*replayed, *(window.snapshot for window in reversed(request.windows))):
        state = snapshot.check()
        with_nan = {adapter.name_of(key) for key, value in state.items() if value is NonFinite.NAN}
        if state and read_with_nan not in with_nan and not any(state.get(key) for key in request.bad_variables):
            break
    else:
        return
    if request.wants_state:
        for index, window in enumerate(request.windows, -len(request.windows)):
            if window.snapshot is snapshot:
                result.last_good_window = index
        if result.last_good_window is None:
            result.last_good = snapshot
    if request.weights_path:
        try:
            result.loading_help = adapter.save_weights(snapshot, request.weights_path)
        except Exception as error:  # It runs the program's own code. The verdict stands without it.
            result.loading_help = [f"The last good weights could not be saved: {type(error).__name__}: {error}"]
