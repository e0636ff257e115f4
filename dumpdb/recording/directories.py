"""Finds a recording a directory in which it overwrites nothing."""

import itertools
import os
import tempfile
from pathlib import Path

from dumpdb.errors import InputError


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
