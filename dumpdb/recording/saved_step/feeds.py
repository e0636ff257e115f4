"""Gives a replayed step the saved *feeds*: the tensors that it took from outside, other than a loader's batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from dumpdb.recording.saved_step import rows
from dumpdb.recording.saved_step.batches import CHANGED_ROWS
from dumpdb.recording.saved_step.findings import Findings, listed
from dumpdb.recording.saved_step.locations import SourceMap
from dumpdb.recording.step_contents import Feed, Rows
from dumpdb.recording.trace.ops import Frame

FEWEST_COMPARED = 32  # Elements. Fewer do not tell whether a constant was edited or is random in each run.
Table = Callable[[], NDArray[Any] | None]


@dataclass(eq=False)
class _Offer:
    """A saved feed, with its values, and what became of it."""

    feed: Feed
    values: NDArray[Any]
    is_taken: bool = False

    @property
    def name(self) -> str:
        return self.feed["name"] or f"input of {self.feed['consumer'].partition(':')[0]}"


class FeedSupplier:
    """Pairs the tensors that today's step takes from outside with the feeds of one saved step."""

    def __init__(self, feeds: Sequence[Feed], sources: SourceMap, findings: Findings) -> None:
        self.count = 0  # How many have been put in.
        self._offers = [_Offer(feed, feed["values"].load()) for feed in feeds]
        self._replaced: list[tuple[NDArray[Any], NDArray[Any]]] = []  # Today's values, and what took their place.
        # By a batch's saved indices, today's. Its features and its targets must keep the same rows.
        self._kept: dict[tuple[int, ...], list[int]] = {}
        self._sources = sources
        self._findings = findings

    @property
    def has_feeds(self) -> bool:
        return bool(self._offers)

    def replacement(
        self,
        today: NDArray[Any],
        consumer: str,
        stack: Sequence[Frame],
        name: str | None = None,
        table: Table = lambda: None,
    ) -> NDArray[Any] | None:
        """Returns the values to use in place of today's, or None to keep those.

        `table` returns the larger array of which today's values are some rows, if there is one.
        """
        if not (offer := self._best_offer(today, consumer, stack, name)):
            # The program may convert one NumPy array several times.
            return next((new for old, new in self._replaced if rows.are_identical([old], [today])), None)
        offer.is_taken = True
        if (values := self._values_for(offer, today, table)) is not None:
            self.count += 1
            if today.size > 1 and (today != today.flat[0]).any():
                self._replaced.append((today.copy(), values))
        return values

    def finish(self) -> None:
        """Enters in the findings the feeds that today's step did not take. The largest is likely the batch itself."""
        data = [offer for offer in self._offers if not offer.feed["is_constant"] and offer.values.size > 1]
        taken = [offer.values for offer in data if offer.is_taken]
        unused = [offer for offer in data if not any(rows.are_identical([offer.values], [other]) for other in taken)]
        if not unused:
            return
        largest = max(offer.values.size for offer in data)
        is_essential = any(offer.values.size == largest or rows.has_bad_values([offer.values]) for offer in unused)
        add = self._findings.add_obstacle if is_essential else self._findings.add_note
        add(f"Today's step has no input that fits the saved {listed(dict.fromkeys(offer.name for offer in unused))}.")

    def _values_for(self, offer: _Offer, today: NDArray[Any], table: Table) -> NDArray[Any] | None:
        saved, feed = offer.values, offer.feed
        if feed["is_constant"]:  # Today's stays, unless the set-up draws it at random.
            if saved.size < FEWEST_COMPARED or rows.are_identical([saved], [today]):
                return None
            if saved.shape != today.shape or rows.are_same_rows([saved], [today]):
                self._findings.add_change(f"the values of `{offer.name}`")
                return None
        elif feed["rows"] and (found := self._from_table(feed["rows"], saved, table())) is not None:
            return found.reshape(saved.shape if found.size == saved.size else (-1, *saved.shape[1:]))
        self._findings.bypasses_dataset |= saved.size >= FEWEST_COMPARED or rows.has_bad_values([saved])
        return saved

    def _best_offer(
        self, today: NDArray[Any], consumer: str, stack: Sequence[Frame], name: str | None
    ) -> _Offer | None:
        """Returns the feed that fits today's tensor best, and the earliest among equals."""
        is_edited = self._sources.is_at_new_line(stack)
        merits = {}
        for offer in self._offers:
            feed, saved = offer.feed, offer.values
            if offer.is_taken or saved.ndim != today.ndim or _kind_of(saved) != _kind_of(today):
                continue
            is_other_integer = _kind_of(today) == "i" and today.size < FEWEST_COMPARED and saved.dtype != today.dtype
            # An argument of a tf.function has no stack. A fix may have made it an operand, or the reverse.
            if is_other_integer or (bool(feed["location"]) != bool(stack) and saved.shape != today.shape):
                continue
            is_at_line = self._sources.is_at(feed["location"], stack) or not (feed["location"] or stack)
            has_consumer, has_name = feed["consumer"] == consumer, bool(name) and feed["name"] == name
            has_shape = saved.shape[1:] == today.shape[1:]
            if today.size <= 1 or (saved.size < FEWEST_COMPARED and _kind_of(today) != "f" and not name):
                fits = is_at_line and has_consumer and saved.shape == today.shape  # It may be an axis, or an epsilon.
            else:
                is_near = has_name or is_edited or not self._sources.can_find(feed["location"])
                fits = (is_at_line and (has_consumer or has_shape)) or (is_near and has_shape)
            if fits:
                is_same_constant = feed["is_constant"] and rows.are_identical([saved], [today])
                merits[offer] = is_same_constant, has_name, is_at_line, saved.shape == today.shape, has_consumer
        return max(merits, key=merits.__getitem__, default=None)

    def _from_table(self, saved_rows: Rows, saved: NDArray[Any], table: NDArray[Any] | None) -> NDArray[Any] | None:
        """Returns a feed's rows as today's table has them, or None if it does not have the same rows."""
        keys = saved_rows["indices"]
        if table is None or saved.size != len(keys) * table[0].size:
            return None
        removed = saved_rows["table_size"] - len(table)
        shaped = saved.reshape(len(keys), *table.shape[1:])
        if removed > 0:
            kept = self._kept.get(tuple(keys)) or rows.surviving_keys(
                [shaped], keys, removed, len(table), lambda key: [table[key : key + 1]]
            )
            if not kept:
                return None
            self._kept[tuple(keys)] = kept
        found = table[self._kept.get(tuple(keys), list(keys))]
        if not rows.are_identical([shaped], [found]):
            if removed <= 0 and not rows.are_same_rows([shaped], [found]):
                return None
            self._findings.add_change(CHANGED_ROWS)
        return found


def _kind_of(array: NDArray[Any]) -> str:
    """Returns "f" for any float, "i" for integers and booleans, and NumPy's own letter otherwise."""
    return {"V": "f", "u": "i", "b": "i"}.get(array.dtype.kind, array.dtype.kind)
