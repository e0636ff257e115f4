"""Gives the saved batches to today's loaders, or the same rows of today's dataset if a fix has changed those."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dumpdb.recording.saved_step import rows
from dumpdb.recording.saved_step.findings import Findings
from dumpdb.recording.saved_step.locations import SourceMap
from dumpdb.recording.step_contents import SavedBatch, Step, arrays_in
from dumpdb.recording.trace.ops import Frame
from dumpdb.text import counted

CHANGED_ROWS = "the rows of the dataset"


class TodaysDataset(Protocol):
    """The dataset behind one of today's loaders. Its methods run the program's code."""

    @property
    def size(self) -> int | None:
        """Its number of rows, if it has indices."""

    def fetch(self, saved: SavedBatch, keys: Sequence[int] | None) -> Any:
        """Returns a batch of the rows at `keys`, or else the batch at the saved one's position. None if it cannot."""

    def rows_up_to_fetched(self) -> Sequence[rows.Parts]:
        """For a dataset without indices, returns its last rows up to the end of the batch that was fetched last."""

    def parts_of(self, batch: Any) -> rows.Parts:
        """Returns the arrays of one of its batches."""

    def filled(self, batch: Any, content: Any) -> Any:
        """Returns one of its batches with the saved content in place of its own. Raises ValueError if they differ."""


class Delivery(NamedTuple):
    """A batch to hand to the program in place of its own."""

    batch: Any
    saved: SavedBatch
    keys: Sequence[int] | None  # Its indices in today's dataset.


@dataclass(eq=False)
class _Stream:
    """The saved batches of one loader."""

    batches: list[SavedBatch] = field(default_factory=list)
    loader: Hashable | None = None  # Today's loader that gets them.
    current_pass: Hashable | None = None
    delivered: int = 0
    used: int = 0  # The count up to the latest one that a step has used.
    has_gone_on: bool = False  # The program has taken more batches than were saved.


class BatchSupplier:
    """Decides which of today's loaders get the saved batches, and hands those out in order."""

    def __init__(self, steps: Sequence[Step], sources: SourceMap, findings: Findings) -> None:
        self._sources = sources
        self._findings = findings
        self._streams: dict[int, _Stream] = {}
        self._has_trained = False
        self._refetched = 0
        for step in steps:
            for batch in step["inputs"]["batches"]:
                self._streams.setdefault(batch["loader"], _Stream()).batches.append(batch)

    @property
    def has_batches(self) -> bool:
        return bool(self._streams)

    @property
    def has_delivered(self) -> bool:
        return any(stream.delivered for stream in self._streams.values())

    def next_batch(
        self, loader: Hashable, loader_pass: Hashable, stack: Sequence[Frame], dataset: TodaysDataset, own: Any
    ) -> Delivery | None:
        """Returns what a loader should give in place of its own batch, or None if that should stay.

        Until a step has trained, each new pass begins again with the first batch, since the last one only peeked.
        """
        stream = next((stream for stream in self._streams.values() if stream.current_pass == loader_pass), None)
        if not stream:
            if not (stream := self._stream_for(loader, stack, dataset)):
                return None
            stream.loader, stream.current_pass = loader, loader_pass
            if not (self._has_trained or stream.used):
                stream.delivered = 0
        if stream.delivered == len(stream.batches):
            stream.has_gone_on = True
            return None
        stream.delivered += 1
        return self._delivery(stream.batches[stream.delivered - 1], dataset, own)

    def note_use(self, saved: SavedBatch) -> None:
        """Notes that a step computes with a delivered batch."""
        stream = self._streams[saved["loader"]]
        position = next(index for index, batch in enumerate(stream.batches) if batch is saved)
        stream.used = max(stream.used, position + 1)

    def note_step(self) -> None:
        """Notes that one of the saved steps has run."""
        self._has_trained = True

    def finish(self) -> None:
        """Enters in the findings what became of the batches."""
        findings = self._findings
        if used := sum(stream.used for stream in self._streams.values()):
            source = ", read through today's dataset" if self._refetched else ""
            findings.matched.append(counted(used, "batch", "batches") + source)
        for stream in self._streams.values():
            if stream.used == len(stream.batches):
                continue
            if stream.delivered < len(stream.batches):
                findings.add_obstacle("Today's step did not take all of the saved batches from a loader.")
            elif stream.has_gone_on:
                findings.add_note("The program was given the saved batch, left it out, and trained on its next one.")
            else:
                findings.add_note("The saved batch reached the step only through code that the recorder does not see.")

    def _stream_for(self, loader: Hashable, stack: Sequence[Frame], dataset: TodaysDataset) -> _Stream | None:
        """Returns the stream for a new pass over a loader. Of several at one line, it prefers one of the same size."""
        fitting = [stream for stream in self._streams.values() if self._is_at(stream.batches[0]["location"], stack)]
        free = [stream for stream in fitting if stream.loader in (None, loader)] or fitting
        return min(
            free,
            key=lambda stream: (stream.loader != loader, stream.batches[0]["dataset_size"] != dataset.size),
            default=None,
        )

    def _is_at(self, recorded: Sequence[Frame], stack: Sequence[Frame]) -> bool:
        if self._sources.can_find(recorded):
            return self._sources.is_at_same_loader(recorded, stack)
        return not (self._has_trained or self._sources.is_evaluating(stack))

    def _delivery(self, saved: SavedBatch, dataset: TodaysDataset, own: Any) -> Delivery | None:
        try:
            found = self._from_dataset(saved, dataset)
        except Exception:  # The program's dataset may refuse an index in any way.
            found = None
        if found:
            return found
        self._findings.bypasses_dataset = True
        try:
            return Delivery(dataset.filled(own, saved["content"]), saved, saved["keys"])
        except ValueError as error:
            self._findings.add_obstacle(f"The saved batch cannot stand in for today's: {error}.")
            return None

    def _from_dataset(self, saved: SavedBatch, dataset: TodaysDataset) -> Delivery | None:
        """Returns the saved rows as today's dataset gives them, or None if it cannot give the same rows."""
        parts = [array.load() for array in arrays_in(saved["content"])]
        keys, size, saved_size = saved["keys"], dataset.size, saved["dataset_size"]
        if keys and size and saved_size and size < saved_size:
            kept = rows.surviving_keys(
                parts, keys, saved_size - size, size, lambda key: dataset.parts_of(dataset.fetch(saved, [key]))
            )
            if not kept:
                return None
            self._note_filtered(len(keys) - len(kept))
            return Delivery(dataset.fetch(saved, kept), saved, kept)
        if (batch := dataset.fetch(saved, keys)) is None:
            return None
        todays = dataset.parts_of(batch)
        if rows.are_identical(parts, todays):
            return Delivery(batch, saved, keys)
        again = dataset.parts_of(dataset.fetch(saved, keys)) if keys else todays
        if rows.are_identical(todays, again):
            is_usable = rows.are_same_rows(parts, todays)
        else:  # Its random numbers differ, so it can only show whether a value that was always bad is still there.
            is_usable = saved["is_bad_again"]
            if is_usable and rows.has_bad_values(todays):
                return Delivery(batch, saved, keys)
        if is_usable:
            self._note_change()
            return Delivery(batch, saved, keys)
        if not keys and (kept := rows.unfiltered_rows(parts, dataset.rows_up_to_fetched())):
            self._note_filtered(len(parts[0]) - len(kept))
            return Delivery(dataset.filled(batch, [part[kept] for part in parts]), saved, None)
        return None

    def _note_filtered(self, count: int) -> None:
        self._note_change()
        if count:
            self._findings.add_note(f"Today's dataset lacks {count} of the batch's rows. The step ran on the others.")

    def _note_change(self) -> None:
        self._refetched += 1
        self._findings.add_change(CHANGED_ROWS)
