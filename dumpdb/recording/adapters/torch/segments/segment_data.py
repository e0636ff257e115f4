"""Says which samples a segment's inputs hold, and compares a loader's batch with its dataset where that is needed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dumpdb.recording.adapter import RowCheck
from dumpdb.recording.adapters.row_matching import Column, Item, match_rows
from dumpdb.recording.adapters.torch.segments.entries import TensorSlot
from dumpdb.recording.adapters.torch.segments.loaded_batch import (
    MOST_CHARACTERS,
    CheckedRows,
    LoadedBatch,
    fetch_batch,
    fields_of,
    named_parts,
)
from dumpdb.recording.adapters.torch.tensors.host_copies import wait_for_copies
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_bad, is_plain
from dumpdb.recording.trace.batches import Batch, BatchPart, Sample, SampleAxis
from dumpdb.recording.trace.ops import Output, Trace

_READINGS = 3


class LoadedData:
    """Implements `SegmentData` for the batches that a segment has taken from loaders."""

    __slots__ = ("_given", "batches", "contents", "is_on_host", "shown")

    def __init__(self, given: Mapping[TensorSlot, Tensor]) -> None:
        self.batches: dict[LoadedBatch, bool] = {}  # For each, whether it was used while gradients were enabled.
        self.contents: dict[LoadedBatch, Any] = {}  # Their copies, as the loaders returned them.
        self.shown: LoadedBatch | None = None  # The one whose number the segment has.
        self.is_on_host = False  # Whether the segment's copies of its inputs are known to have arrived.
        self._given = given

    def samples(self) -> Iterator[Sample]:
        return (sample for batch in self._shown_first() for sample in batch.samples(with_fields=False))

    def row_checks(self) -> Iterator[RowCheck]:
        for batch in self._shown_first():
            dataset, collate = batch.source.dataset(), batch.source.collate()
            if not self.is_on_host and dataset is not None:
                wait_for_copies()
            if batch.needs_check and dataset is not None:
                inputs = [
                    (array_of(tensor, copy=True), axis)  # A fork does not get pinned memory.
                    for slot, tensor in self._given.items()
                    if slot.origin and slot.origin.loaded is batch and is_plain(tensor) and tensor.is_cpu
                    if (axis := slot.origin.batch_axis())
                ]
                yield RowCheck(partial(_check, batch, inputs, dataset, collate), partial(setattr, batch, "checked"))
            is_from_workers = batch.keys and not batch.rng and dataset is not None and collate is not None
            if is_from_workers and batch.is_bad_again is None and _has_bad_values(self.contents.get(batch)):
                yield RowCheck(partial(_is_bad_again, batch, dataset, collate), partial(setattr, batch, "is_bad_again"))

    def _shown_first(self) -> list[LoadedBatch]:
        return sorted(self.batches, key=lambda batch: batch is not self.shown)


def describe_feeds(trace: Trace, slots: Mapping[Output, TensorSlot]) -> None:
    """Fills `trace.batches` for the feeds that come from a loader's batch, or are rows of a larger tensor."""
    batches: dict[LoadedBatch | tuple[int, ...], Batch] = {}
    # Features and targets that were taken by the same rows are one batch, which is named after the larger.
    for feed, slot in sorted(slots.items(), key=lambda pair: -math.prod(pair[0].shape)):
        origin = slot.origin
        if origin is None or origin.shape != feed.shape:
            continue
        if loaded := origin.loaded:
            if axis := origin.batch_axis():
                if loaded not in batches:
                    batches[loaded] = Batch(loaded.size, loaded.samples(trace.cache.budget > 0), is_loaded=True)
                trace.batches[feed] = BatchPart(batches[loaded], axis)
        elif origin.table and (found := origin.table_rows()):
            rows, axis = found
            name = origin.table.name_in_program
            samples = [Sample(position, row, dataset=name) for position, row in enumerate(rows)]
            trace.batches[feed] = BatchPart(batches.setdefault(tuple(rows), Batch(len(rows), samples)), axis)


def _has_bad_values(batch: Any) -> bool:
    return any(map(is_bad, leaves(batch)))


def _is_bad_again(batch: LoadedBatch, dataset: Any, collate: Any) -> bool:
    """Whether a batch's rows hold a bad value whatever random numbers the dataset draws. It runs the program's code."""
    return all(_has_bad_values(fetch_batch(dataset, collate, True, batch.keys)) for _ in range(_READINGS))


def _check(
    batch: LoadedBatch, inputs: list[tuple[NDArray[Any], SampleAxis]], dataset: Any, collate: Any
) -> CheckedRows:
    """Reads a batch's items from the dataset again, and finds each in the batch. It runs the program's code."""
    items = [dataset[key] for key in batch.keys]
    fields = [fields_of(item) for item in items]
    parts = [_cells_of(item) for item in items]  # A collate function may change its items.
    columns = _columns(inputs, batch.size)
    columns += [[np.asarray(cell) for cell in column] for column in batch.columns.values() if len(column) == batch.size]
    order = match_rows(columns, parts)
    if collate is not None and (order is None or None in order):
        with suppress(Exception):  # Not every collate function takes a single item.
            order = _order_by_collating(batch, columns, items, parts, collate) or order
    return CheckedRows(order or (), fields)


def _order_by_collating(
    batch: LoadedBatch, columns: list[Column], items: list[Any], parts: Sequence[Item], collate: Any
) -> list[int | None] | None:
    """Finds the rows of items that the collate function converts, as by tokenizing, or that are random each time."""
    again = _cells_of(collate(list(items)))
    alone = [{f"alone.{name}": _only_row(cell) for name, cell in _cells_of(collate([item])).items()} for item in items]
    parts = [{**own, **converted} for own, converted in zip(parts, alone, strict=True)]
    if order := match_rows(columns, parts):
        return order
    # The batch cannot be read again. But a function that keeps the order of these items has kept that of the others.
    arrays = [(cell, axis) for cell in again.values() if (axis := batch.axis_of(cell.shape))]
    order = match_rows(_columns(arrays, batch.size), parts)
    return order if order == list(range(len(items))) else None


def _columns(arrays: list[tuple[NDArray[Any], SampleAxis]], size: int) -> list[Column]:
    """Splits into rows each array that holds all samples of a batch."""
    whole = [(array, axis) for array, axis in arrays if len(np.unique(axis.labels)) == size]
    return [[axis.rows_of(array, position) for position in range(size)] for array, axis in whole]


def _only_row(cell: NDArray[Any]) -> NDArray[Any]:
    return cell.squeeze(cell.shape.index(1)) if 1 in cell.shape[:2] else cell


def _cells_of(item: Any) -> dict[str, NDArray[Any]]:
    """Returns copies of the parts of an item or a batch that are numbers or texts, as arrays."""
    cells = {}
    for name, part in named_parts(item):
        if isinstance(part, Tensor):
            if is_plain(part) and part.is_cpu:
                cells[name] = array_of(part, copy=True)
        elif isinstance(part, str):
            cells[name] = np.array(part[:MOST_CHARACTERS])
        elif isinstance(part, int | float | np.generic | np.ndarray | list | tuple):
            try:
                cell = np.array(part)
            except (ValueError, TypeError, RuntimeError):  # A ragged list.
                continue
            if cell.dtype.kind in "biuf":
                cells[name] = cell
    return cells
