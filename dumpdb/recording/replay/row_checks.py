"""Checks, before a replay, which row of its dataset each sample of a batch is.

A check reads the dataset again and so runs the program's code. It gets a forked process of its own: a dataset can be
read there even if the model is on a GPU, and one that hangs or crashes does not take the replay with it.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dumpdb.recording.adapter import Adapter, RowCheck, Segment
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.replay.fork import run_in_fork
from dumpdb.recording.trace.recording_writer import RecordingWriter

_SECONDS = 10  # No further batch is checked after this time, and the process is ended after twice as long.
_MOST_BATCHES = 256


def check_rows(adapter: Adapter, segments: Iterable[Segment], writer: RecordingWriter) -> None:
    """Runs the checks that the batches of some segments need, the first segment's first, as far as the time allows."""
    if sys.platform != "linux":
        return
    wanted = (check for segment in segments if segment.data for check in segment.data.row_checks())
    if not (checks := list(itertools.islice(wanted, _MOST_BATCHES))):
        return
    with suppress(UnreplayableError):
        results = run_in_fork(partial(_run, adapter.before_fork(), checks), writer.directory, writer.lock, 2 * _SECONDS)
        for check, result in zip(checks, results, strict=False):
            check.apply(result)


def _run(prepare: Callable[[], None], checks: Sequence[RowCheck]) -> list[Any]:
    prepare()
    deadline = time.monotonic() + _SECONDS
    results: list[Any] = []
    for check in checks:
        if time.monotonic() > deadline:
            break
        try:
            results.append(check.run())
        except Exception:  # The dataset may need a connection or a thread that a fork does not have.
            results.append(None)
    return results
