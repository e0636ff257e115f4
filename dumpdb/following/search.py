"""Searches a dump for the first tensor that passes a filter, again and again while the dump grows."""

import re

from dumpdb.database import Database
from dumpdb.errors import InputError, unwarned, warn
from dumpdb.query.datum import Datum
from dumpdb.query.find import Predicate

# The parts of a gap's message that change from one poll to the next. Without them, each gap is reported only once.
_VARYING_WORDS = re.compile(r"[0-9][0-9,]* tensors?| would pass .*")


class IncrementalSearch:
    """Searches a growing dump for a tensor that passes a filter, skipping runs that are unchanged since last time.

    A dump that is still being written is always incomplete, so missing data gives no warning. Only tensors that the
    filter cannot decide, for lack of a statistic or of values, do.
    """

    def __init__(self, db: Database, until: str | Predicate | None, exclude_node_names: str | None) -> None:
        if exclude_node_names and until is None:
            raise InputError("Excluding node names applies to a filter. Give one with --until.")
        self._db = db
        self._until = until
        self._exclude = exclude_node_names
        self._cleared: set[tuple[str, int, int]] = set()  # Dump, start time and tensor count of runs with no match.
        self._warned: set[tuple[str | None, str]] = set()  # Dump and message of the gaps reported so far.
        self._first("false", None)  # A mistyped filter fails now, not hours later.

    def first_new(self, dump: str) -> Datum | None:
        """Searches the new and grown runs, and returns the first tensor that passes the filter, or None."""
        if self._until is None:
            return None
        with unwarned():
            runs = self._db.sql("SELECT run, t0, tensor_count FROM runs WHERE dump = ?", [dump]).fetchall()
        grown = [run for run, t0, count in runs if count and (dump, t0, count) not in self._cleared]
        found = None
        if grown:
            some_are_cleared = any((dump, t0, count) in self._cleared for _, t0, count in runs)
            found = self._first(f"run IN {tuple(grown)}" if some_are_cleared else None, dump)
        if found is None:
            self._cleared.update((dump, t0, count) for _, t0, count in runs)
        return found

    def _first(self, where: str | None, dump: str | None) -> Datum | None:
        """Returns the first tensor that meets `where` and passes the filter, and warns of any new undecided tensors."""
        if self._until is None:
            return None
        with unwarned():
            found = self._db.find(self._until, first_n=1, exclude_node_names=self._exclude, where=where, dump=dump)
        for gap in found.undecided:
            key = (dump, _VARYING_WORDS.sub("", gap))
            if key not in self._warned:
                self._warned.add(key)
                warn(gap)
        return next(iter(found), None)
