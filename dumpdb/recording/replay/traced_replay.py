"""Replays the segments after a snapshot, and measures every op of the failing or chosen segment."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from dumpdb.recording.adapter import Adapter, NonFinite, Replayer, Segment, Snapshot
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.replay.buffer import ReplayWindow
from dumpdb.recording.trace.ops import Trace, TracePurpose
from dumpdb.recording.trace.value_cache import ValueCache


class TracedSegment(NamedTuple):
    """A segment, and the trace of its replay."""

    trace: Trace
    segment: Segment


class TracedFailure(NamedTuple):
    """The traces of a failing segment and, for comparison, of the training step before it."""

    step_before: TracedSegment | None
    failing: TracedSegment
    segments: Sequence[Segment]  # Those in `failing`: the segments that computed its bad inputs, and itself.
    state_before: Snapshot  # The variables before the first of those.


def trace_step(adapter: Adapter, window: ReplayWindow, trace: Trace) -> None:
    """Replays a window from its snapshot, and adds the ops of its last segment to `trace`."""
    replayer = adapter.replayer(window.snapshot)
    for segment in window.segments:
        _run(replayer, segment, trace if segment is window.segments[-1] else None)


def trace_failure(
    adapter: Adapter, windows: Sequence[ReplayWindow], failing: Segment, cache: ValueCache, first_step: int
) -> TracedFailure:
    """Traces the failing segment, and also the step before it unless that is earlier than `first_step`."""
    segments = [segment for window in windows for segment in window.segments]
    segments = segments[: segments.index(failing) + 1]
    to_trace = _with_producers(adapter, segments)
    previous = _step_before(segments[: segments.index(to_trace[0])], first_step)
    trace = Trace(cache, adapter.host_device, TracePurpose.FAILURE)
    step_before = start = None
    for window in windows:
        wanted = [index for index, segment in enumerate(window.segments) if segment is previous or segment in to_trace]
        if not wanted:
            continue
        replayer = adapter.replayer(window.snapshot)
        for segment in window.segments[: wanted[-1] + 1]:
            if segment is to_trace[0]:
                start = replayer.snapshot()
            if segment is previous:
                step_before = _trace_separately(adapter, replayer, segment, cache)
            else:
                _run(replayer, segment, trace if segment in to_trace else None)
    assert start is not None
    return TracedFailure(step_before, TracedSegment(trace, failing), to_trace, start)


def state_before(adapter: Adapter, windows: Sequence[ReplayWindow], segment: Segment) -> Snapshot:
    """Replays a segment's window up to that segment, and returns the variables as they then are."""
    window = next(window for window in windows if segment in window.segments)
    replayer = adapter.replayer(window.snapshot)
    for earlier in window.segments[: window.segments.index(segment)]:
        _run(replayer, earlier)
    return replayer.snapshot()


def first_to_spoil(adapter: Adapter, window: ReplayWindow, variables: Mapping[str, NonFinite]) -> Segment | None:
    """Replays a window, and returns the first segment that leaves any of `variables` worse than in the snapshot."""
    replayer = adapter.replayer(window.snapshot)
    at_start = window.snapshot.check()
    for segment in window.segments:
        _run(replayer, segment)
        if newly_bad(at_start, replayer.snapshot().check()) & variables.keys():
            return segment
    return None


def newly_bad(before: Mapping[str, NonFinite], after: Mapping[str, NonFinite]) -> set[str]:
    """Returns the keys of the variables that are worse in one state than they were in an earlier one."""
    return {key for key, value in after.items() if value > before.get(key, value)}


def _run(replayer: Replayer, segment: Segment, trace: Trace | None = None) -> None:
    if segment.unreplayable_reason:
        raise UnreplayableError(segment.unreplayable_reason)
    replayer.run(segment, trace)


def _step_before(earlier: Sequence[Segment], first_step: int) -> Segment | None:
    """Returns the last training step, unless it is before `first_step` or an unreplayable segment is in the way."""
    for segment in reversed(earlier):
        if segment.unreplayable_reason:
            break
        if segment.trains:
            return segment if segment.step is not None and segment.step >= first_step else None
    return None


def _trace_separately(
    adapter: Adapter, replayer: Replayer, segment: Segment, cache: ValueCache
) -> TracedSegment | None:
    """Traces a segment on separate copies of the variables, and runs it untraced on `replayer`.

    Tracing op by op rounds differently, and that difference must not affect the failing segment that follows. Returns
    None if only the traced execution spoils a variable.
    """
    trace = Trace(cache, adapter.host_device)
    separate = adapter.replayer(replayer.snapshot())
    _run(separate, segment, trace)
    _run(replayer, segment)
    if newly_bad(replayer.snapshot().check(), separate.snapshot().check()):
        return None
    return TracedSegment(trace, segment)


def _with_producers(adapter: Adapter, segments: Sequence[Segment]) -> list[Segment]:
    """Returns the last segment, preceded by the earlier segments that computed its NaN or infinite inputs."""
    found: list[Segment] = []
    bad_inputs: set[Hashable] = set()
    for segment in reversed(segments):
        if found and bad_inputs.isdisjoint(segment.made):
            continue
        found.insert(0, segment)
        for key, tensor in segment.given.items():
            values = adapter.elements_of(tensor)
            if values is not None and NonFinite.of_array(values):
                bad_inputs.add(key)
    return found
