"""Runs work that may call the program's own code, with as much isolation from the job as the adapter allows."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from dumpdb.recording.adapter import Adapter, Isolation
from dumpdb.recording.hooks import signals
from dumpdb.recording.replay import sandbox
from dumpdb.recording.replay.fork import run_in_fork
from dumpdb.recording.replay.investigation import InvestigationResult
from dumpdb.recording.trace.recording_writer import RecordingWriter

Result = TypeVar("Result")


def run_isolated(adapter: Adapter, writer: RecordingWriter, work: Callable[[], Result]) -> Result:
    """Runs `work` and returns its result. Raises UnreplayableError if a forked process fails."""
    isolation = adapter.isolation()
    if isolation is Isolation.FORK:
        return run_in_fork(partial(_in_fork, adapter.before_fork(), work), writer.directory, writer.lock)
    if isolation is Isolation.NOT_NEEDED:
        with signals.interruptible():
            return work()
    with sandbox.muted(writer.directory, all_threads=False):
        return work()


def _in_fork(prepare: Callable[[], None], work: Callable[[], Result]) -> Result:
    """Runs inside the forked process: calls `prepare` and `work`, and strips what cannot be pickled from the result."""
    prepare()
    result = work()
    if isinstance(result, InvestigationResult):
        result.traced = None  # It holds the framework's objects, which cannot be sent back.
    return result
