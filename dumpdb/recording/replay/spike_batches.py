"""Keeps the batch of a step with a high loss: its tensors as a run, and its samples with their own losses."""

import itertools
from collections.abc import Iterator
from typing import Any

from dumpdb.recording.adapter import Adapter, Segment
from dumpdb.recording.replay.buffer import ReplayWindow
from dumpdb.recording.replay.investigation import position_of
from dumpdb.recording.replay.traced_replay import trace_step
from dumpdb.recording.step_contents import LazyArray
from dumpdb.recording.trace.batches import MOST_SAMPLES, Sample
from dumpdb.recording.trace.ops import Trace, TracePurpose
from dumpdb.recording.trace.recording_writer import RecordingWriter
from dumpdb.recording.trace.run_writer import write_run
from dumpdb.recording.trace.samples import note_samples
from dumpdb.recording.trace.value_cache import ValueCache


def samples_without_replay(adapter: Adapter, segment: Segment) -> list[Sample]:
    """Returns a step's samples as its loaders or its own indexing give them. They have no losses."""
    if segment.data:
        return list(itertools.islice(segment.data.samples(), MOST_SAMPLES))
    selections = (feed["rows"]["indices"] for feed in adapter.step_source.feeds_of([segment]) if feed["rows"])
    batches = dict.fromkeys(map(tuple, selections))  # Features and targets have the same rows.
    return [Sample(position, row) for rows in batches for position, row in enumerate(rows)][:MOST_SAMPLES]


def samples_by_replay(adapter: Adapter, window: ReplayWindow, most_bytes: float) -> list[Sample]:
    """Replays a window, and returns the samples of its last step with their losses."""
    trace = Trace(ValueCache(most_bytes), adapter.host_device, TracePurpose.SAMPLE_LOSSES)
    trace_step(adapter, window, trace)
    return note_samples(trace)


def write_batch(adapter: Adapter, segment: Segment, writer: RecordingWriter, most_bytes: float) -> int | None:
    """Writes the tensors that a step took from outside as a run, and returns its number. None if none fits."""
    source = adapter.step_source
    named = [pair for batch in source.inputs_of([segment])["batches"] for pair in _arrays_in(batch["content"], "")]
    named += [(feed["name"] or "input", feed["values"]) for feed in source.feeds_of([segment]) if feed["values"].shape]
    trace = Trace(ValueCache(most_bytes), adapter.host_device)
    for name, array in named:
        if array.nbytes <= most_bytes - trace.cache.size:
            trace.add_external(array.load(), name)
    if not trace.nodes:
        return None
    run = write_run(trace, writer.new_run(), position_of(segment), adapter.framework)
    writer.add_run(run)
    return run.number


def _arrays_in(content: Any, name: str) -> Iterator[tuple[str, LazyArray]]:
    """Yields the arrays of a saved batch, with names such as `labels`, or `batch.0` for the first of a tuple."""
    if isinstance(content, LazyArray):
        yield name or "batch", content
    elif isinstance(content, list):
        for position, part in enumerate(content):
            yield from _arrays_in(part, f"{name or 'batch'}.{position}")
    elif isinstance(content, dict):
        for key, part in (*content.get("items", {}).items(), *content.get("attributes", {}).items()):
            yield from _arrays_in(part, key)
