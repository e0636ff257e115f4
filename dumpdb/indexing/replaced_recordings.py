"""Marks earlier recordings as replaced when a job is recorded again, so that answers are about the latest one.

The recorder never writes over a recording. If `train` is taken it writes to `train-2`, then to `train-3`, and so on.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import duckdb

from dumpdb.recording.session.directories import is_replay, replay_directory
from dumpdb.recording.trace.journal_writer import PATTERN, is_being_written

_RECORDINGS = """
    SELECT dump, root, min(requested), min(started),
        dump IN (SELECT dump FROM stored_problems JOIN _core_problem_kinds USING (kind) WHERE effect = 'end_missing')
    FROM stored_dumps JOIN stored_parts USING (dump) LEFT JOIN stored_recordings USING (part_id)
    WHERE format = 'recorded' AND NOT replaced GROUP BY dump, root
"""
_DUMPS_OF_PARTS = """
    SELECT dump, root, min(part_name) FROM stored_dumps JOIN stored_parts USING (dump)
    WHERE NOT replaced GROUP BY dump, root HAVING bool_and(list_contains(?, part_name))
"""


class EarlierRecording(NamedTuple):
    """A recording that a later one of the same job replaces."""

    dump: str
    root: str
    is_unfinished: bool  # Whether the database lacks its end, so that its files may hold more steps.


def earlier_recordings(connection: duckdb.DuckDBPyConnection, dump: str) -> list[EarlierRecording]:
    """Returns the recordings that asked for the directory of `dump` and ended before it began, and their replays."""
    recordings = connection.execute(_RECORDINGS).fetchall()
    _, root, requested, started, _ = next(row for row in recordings if row[0] == dump)
    earlier = []
    for other, other_root, other_requested, _, is_unfinished in recordings:
        # A recording in format 1 does not store the directory that was asked for.
        is_same_job = other_requested == requested if other_requested else _is_passed_over(other_root, requested, root)
        if other == dump or not is_same_job:
            continue
        journals = list(Path(other_root).glob(PATTERN))
        if not any(is_being_written(path) or path.stat().st_mtime_ns // 1000 > started for path in journals):
            earlier.append(EarlierRecording(other, other_root, is_unfinished and bool(journals)))
    replays = {str(replay_directory(Path(recording.root))) for recording in earlier}
    for other, other_root, other_requested, _, _ in recordings:
        if other != dump and other_requested in replays and is_replay(Path(other_root)):
            earlier.append(EarlierRecording(other, other_root, is_unfinished=False))
    return earlier


def retire(connection: duckdb.DuckDBPyConnection, recordings: Iterable[EarlierRecording]) -> None:
    """Marks recordings as replaced."""
    for recording in recordings:
        connection.execute("UPDATE stored_dumps SET replaced = true WHERE dump = ?", [recording.dump])


def retire_moved_recordings(connection: duckdb.DuckDBPyConnection, directory: str) -> None:
    """Marks a rank's dump as replaced if the rank has moved its files from that dump's root into `directory`."""
    names = [path.name.partition(".")[0] for path in Path(directory).glob(PATTERN)]
    for dump, root, name in connection.execute(_DUMPS_OF_PARTS, [names]).fetchall():
        if not any(Path(root).glob(f"**/{name}.*")):
            connection.execute("UPDATE stored_dumps SET replaced = true WHERE dump = ?", [dump])


def _is_passed_over(other_root: str, requested: str, root: str) -> bool:
    """Whether `other_root` comes before `root` in the series `requested`, `requested-2`, `requested-3` and so on."""
    numbered = re.compile(re.escape(os.path.realpath(requested)) + "(?:-([0-9]+))?")
    other = numbered.fullmatch(other_root)
    own = numbered.fullmatch(root)
    return bool(other and own and int(other[1] or 1) < int(own[1] or 1))
