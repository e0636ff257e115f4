"""Finds a recording a directory in which it overwrites nothing, and shares it among workers."""

import itertools
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from dumpdb.errors import InputError

_PATIENCE_SECONDS = 120


def worker_number() -> int | None:
    """Launchers of several processes tell each its rank."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1" else None


def claim(wanted: Path) -> Path:
    """`train`, or else `train-2`, and so on. The workers of one job share it."""
    worker = worker_number()
    taken = "*" if worker is None else f"rec-*-w{worker}.*"
    siblings = (wanted.parent / f"{wanted.name}-{number}" for number in itertools.count(2))
    try:
        directory = next(each for each in itertools.chain([wanted], siblings) if not any(each.glob(taken)))
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{wanted} cannot hold a recording: {error.strerror}. Choose another directory.") from None
    return directory


def have_peers_ended(directory: Path, wait: bool) -> bool:
    """A verdict needs the ops of every worker, and a launcher kills the rest once one has failed."""
    deadline = time.monotonic() + _PATIENCE_SECONDS * wait
    while worker_number() is not None and not all(map(_has_end, directory.glob("rec-*-w*.journal.arrows"))):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


def _has_end(journal: Path) -> bool:
    import pyarrow as pa

    with suppress(OSError, pa.ArrowInvalid):
        return "end" in pa.ipc.open_stream(journal.read_bytes()).read_all()["event"].to_pylist()
    return False
