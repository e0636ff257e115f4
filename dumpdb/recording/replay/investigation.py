"""Goes back along the tape, and runs segments again with every op measured."""

from collections.abc import Collection, Hashable
from typing import NamedTuple

from dumpdb.recording.adapter import Adapter, Replayer, UnreplayableError
from dumpdb.recording.metrics.vitals import Sign
from dumpdb.recording.replay.buffer import Segment, State, Window, badness, new_badness, segments_of
from dumpdb.recording.trace.ops import Trace, ValueCache


class Replayed(NamedTuple):
    traces: list[tuple[Trace, Segment]]  # The failing run is the last.
    before: State
    after: State

    def shows(self, sign: Sign) -> bool:
        """Not for a loss or a weight, which only a verdict explains."""
        trace = self.traces[-1][0]
        if sign.kind == "variable":
            return sign.subject in self.after and any(badness(self.after[sign.subject]))
        return any(sign.kind != "result" or output.node.role == "result" for output in trace.bad_outputs())


def replay_failure(
    adapter: Adapter, windows: list[Window], failing: Segment, cache: ValueCache, since: int
) -> Replayed:
    """Traces the failing segment, and the step before unless it is earlier than the step `since`."""
    segments = segments_of(windows)
    segments = segments[: segments.index(failing) + 1]
    run = _with_feeders(adapter, segments)
    earlier = segments[: segments.index(run[0])]
    usable = earlier[max((at + 1 for at, each in enumerate(earlier) if each.obstacle), default=0) :]
    step_before = [each for each in usable if each.step is not None and each.step >= since][-1:]
    traces: list[tuple[Trace, Segment]] = []
    failing_trace, before = Trace(cache, adapter.host_device(), is_failing=True), None
    for window in windows:
        wanted = [at for at, each in enumerate(window.segments) if each in (*step_before, *run)]
        if not wanted:
            continue
        replayer = adapter.replayer(window.state)
        for segment in window.segments[: wanted[-1] + 1]:
            if segment is run[0]:
                before = replayer.state()
            if segment in step_before:
                traces += _traced_aside(adapter, replayer, segment, cache)
            else:
                run_again(replayer, segment, failing_trace if segment in run else None)
    assert before is not None
    return Replayed([*traces, (failing_trace, failing)], before, replayer.state())


def _traced_aside(
    adapter: Adapter, replayer: Replayer, segment: Segment, cache: ValueCache
) -> list[tuple[Trace, Segment]]:
    """Op by op a step rounds differently. It must not change where the next one starts, or fail where it did not."""
    before, trace = replayer.state(), Trace(cache, adapter.host_device())
    aside = adapter.replayer(before)
    run_again(aside, segment, trace)
    run_again(replayer, segment)
    return [] if newly_bad(before, aside.state()) - newly_bad(before, replayer.state()) else [(trace, segment)]


def first_to_spoil(adapter: Adapter, window: Window, signs: Collection[Sign]) -> Segment:
    """The last segment stands in if the replay spoils nothing."""
    replayer = adapter.replayer(window.state)
    for segment in window.segments:
        run_again(replayer, segment)
        if any(sign in signs for sign in newly_bad(window.state, replayer.state())):
            break
    return segment


def newly_bad(before: State, after: State) -> set[Sign]:
    return {
        Sign("variable", key, is_nan)
        for key, values in after.items()
        for is_nan in new_badness(before.get(key, values), values)
    }


def run_again(replayer: Replayer, segment: Segment, trace: Trace | None = None) -> None:
    if segment.obstacle:
        raise UnreplayableError(segment.obstacle)
    replayer.run(segment, trace)


def _with_feeders(adapter: Adapter, segments: list[Segment]) -> list[Segment]:
    """The last segment, after those that made the bad tensors that it was given."""
    run: list[Segment] = []
    wanted: set[Hashable] = set()
    for segment in reversed(segments):
        if not run or wanted & segment.made:
            run.insert(0, segment)
            given = ((key, adapter.elements_of(tensor)) for key, tensor in segment.given.items())
            wanted |= {key for key, values in given if values is not None and any(badness(values))}
    return run
