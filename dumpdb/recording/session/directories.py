"""Claims a directory for a recording, so that no two jobs share one and the workers of one job do."""

import itertools
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from dumpdb.errors import InputError
from dumpdb.recording.trace.journal import Journal, is_being_written

_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_SLURM_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_CLAIM_SECONDS, _PEER_SECONDS, _POLL_SECONDS = 2, 30, 0.02


def worker_number() -> int | None:
    """Returns the rank that a launcher of several processes has given this one."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and os.environ.get("WORLD_SIZE", "1") != "1" else None


def begin_recording(requested: Path, started: int, command: Sequence[str]) -> Journal:
    """Claims `train`, or else `train-2` and so on, and begins a journal there. `started` is when the job began."""
    worker = worker_number()
    siblings = (requested.parent / f"{requested.name}-{number}" for number in itertools.count(2))
    try:
        directory = next(path for path in itertools.chain([requested], siblings) if _claim(path, worker))
        return Journal.begin(directory, worker, requested=str(requested), started=started, command=list(command))
    except OSError as error:
        raise InputError(f"{requested} cannot hold a recording: {error.strerror}. Choose another directory.") from None


def have_peers_ended(directory: Path, wait: bool) -> bool:
    """Whether all workers have ended their recordings. It may wait, since a launcher kills all once one fails."""
    deadline = time.monotonic() + (_PEER_SECONDS if wait else 0)
    while worker_number() is not None and any(map(is_being_written, directory.glob("rec-*-w*.journal.arrows"))):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _claim(directory: Path, worker: int | None) -> bool:
    """Whoever creates the claim file owns the directory. It names the job, so that its other workers can join."""
    from dumpdb.formats.recorded.layout import CLAIM_FILE

    directory.mkdir(parents=True, exist_ok=True)
    job = json.dumps(None if worker is None else [os.environ.get(name) for name in _JOB_VARIABLES + _SLURM_VARIABLES])
    claim = directory / CLAIM_FILE
    if not any(directory.iterdir()):
        try:
            with claim.open("x") as file:
                file.write(job)
            return True
        except FileExistsError:
            pass
    if worker is None or not claim.exists() or any(directory.glob(f"rec-*-w{worker}.*")):
        return False
    deadline = time.monotonic() + _CLAIM_SECONDS
    while not (owner := claim.read_text()) and time.monotonic() < deadline:  # Its owner is about to write it.
        time.sleep(_POLL_SECONDS)
    return owner == job
