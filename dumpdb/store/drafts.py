"""Creates a database file atomically, so that no process ever sees a half-made one.

The database is first written as a draft, in a locked folder beside its final path, and then moved to that path.
"""

import os
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from dumpdb.store import empty
from dumpdb.store.write_ahead_log import log_path

_PREFIX = ".dumpdb-draft-"
_SECONDS_TO_LOCK = 60  # The longest that a process is expected to take between making a folder and locking it.


def write(path: str, scratch: ExitStack, block_bytes: int = empty.BLOCK_BYTES) -> str:
    """Writes an empty database in a temporary folder beside `path`, and returns the path of this draft.

    The folder is deleted when `scratch` closes.
    """
    directory = scratch.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=os.path.dirname(path)))
    _lock(directory, scratch, wait=True)
    draft = os.path.join(directory, "draft.duckdb")
    empty.write(draft, block_bytes)
    return draft


def publish(draft: str, path: str) -> bool:
    """Moves a draft to `path`. Returns False, and changes nothing, if another process has made a database there."""
    # The log of a deleted database must not be replayed into the new one. The log is looked for first, so that it
    # cannot be that of a database which another process creates between the two checks.
    if os.path.exists(log_path(path)) and not os.path.exists(path):
        Path(log_path(path)).unlink(missing_ok=True)
    try:
        os.link(draft, os.path.realpath(path))
    except OSError:  # The file is there by now, or the file system has no hard links.
        if os.path.exists(path):
            return False
        os.replace(draft, os.path.realpath(path))
    return True


def clear_abandoned(path: str) -> None:
    """Removes the draft folders beside `path` that killed processes left behind. Those are no longer locked."""
    for directory in Path(path).parent.glob(_PREFIX + "*"):
        with suppress(OSError), ExitStack() as held:
            # An empty one may be so new that its owner has yet to lock it.
            was_locked = any(directory.iterdir()) or time.time() - directory.stat().st_mtime > _SECONDS_TO_LOCK
            if was_locked and _lock(str(directory), held, wait=False):
                shutil.rmtree(directory)


def _lock(directory: str, held: ExitStack, wait: bool) -> bool:
    """Locks a folder until `held` is closed, and returns whether that worked.

    Where folders cannot be locked, as on Windows, none ever counts as abandoned.
    """
    if sys.platform == "win32":
        return False
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    held.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        return False
    return True
