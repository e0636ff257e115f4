"""Follows the program's DataLoaders, and labels the tensors of each batch with their origin.

The indexes of a batch are noted as the loader takes them from its sampler, so no sampler is ever asked twice.
"""

import itertools
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate, default_convert

from dumpdb.recording.adapter import Sink
from dumpdb.recording.adapters.keras_arrays import KerasArrays
from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.capture.epochs import EpochCounter
from dumpdb.recording.adapters.torch.metrics.batch_checks import RepeatedBatches
from dumpdb.recording.adapters.torch.model.model_names import name_in_program
from dumpdb.recording.adapters.torch.segments.data_origins import DataOrigin
from dumpdb.recording.adapters.torch.segments.exec_context import RngState
from dumpdb.recording.adapters.torch.segments.loaded_batch import (
    IndexMap,
    LoadedBatch,
    LoaderPass,
    LoaderSource,
    Shuffling,
    columns_of,
    has_items,
    size_of_dataset,
)
from dumpdb.recording.adapters.torch.segments.segment_builder import SegmentHistory
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.hooks.patching import Patches

_MOST_PENDING = 4096  # Batches that a loader's workers have been asked for.
_DEEPEST_SAMPLER = 8
_UNKNOWN = object()


@dataclass(eq=False, slots=True)
class _Iteration:
    """The state of one iterator of a loader."""

    # The sampler's keys for the batches that have not been returned yet, by the number of the workers' task.
    pending: dict[int, Any] = field(default_factory=dict)
    loader_pass: LoaderPass | None = None
    source: LoaderSource | None = None
    skipped: int = 0  # Batches at the start of the epoch.
    shuffling: Shuffling | None = None
    rng: RngState | None = None  # From before the latest batch was read, if this process reads them.
    repeats: RepeatedBatches | None = None  # Set until the batches of a loader's workers have been compared.


class LoaderWatcher:
    """Receives the keys that each DataLoader takes from its sampler, and the batches that it returns."""

    def __init__(self, sink: Sink, history: SegmentHistory) -> None:
        self.epochs = EpochCounter()
        self.keras_arrays: KerasArrays | None = None  # Set by Keras's hooks.
        self._sink = sink
        self._history = history
        self._iterations: WeakIdDict[_Iteration] = WeakIdDict()
        self._sources: WeakIdDict[LoaderSource] = WeakIdDict()  # By the loader's sampler.
        self._shuffling: Shuffling | None = None  # For the pass that is just beginning.
        self._serials = itertools.count()

    def attach(self, patches: Patches, is_watched_thread: Callable[[], bool]) -> None:
        """Hooks the method that takes keys from a sampler. Workers are given theirs before the first batch is due."""

        @partial(private_api.never_compiled, with_callees=True)
        def on_keys(keys: Any, iterator: Any) -> None:
            if is_watched_thread():
                self._on_keys(keys, iterator)

        patches.wrap(private_api.LoaderIterator, "_next_index", after=on_keys, in_any_thread=True)
        patches.wrap(DataLoader, "__iter__", self._before_pass, self._after_beginning_pass)

    def _before_pass(self, loader: DataLoader[Any]) -> None:
        states = [generator.get_state() for generator in generators_of(loader)]
        self._shuffling = Shuffling(RngState.now(with_python=True), states)

    def _after_beginning_pass(self, iterator: Any, _: DataLoader[Any]) -> None:
        self._iteration_of(iterator).shuffling = self._shuffling

    def on_batch(self, iterator: Any, batch: Any) -> LoadedBatch:
        """Labels a loader's tensors with their batch, since a trainer may fetch batches ahead of time."""
        iteration = self._iteration_of(iterator)
        if iterator._num_yielded == 1 or not (iteration.loader_pass and iteration.source):
            sampler = iterator._index_sampler
            iteration.loader_pass = self.epochs.begin_pass(sampler, iterator._dataset, sys._getframe())
            iteration.loader_pass.dataset_size = size_of_dataset(iterator._dataset)
            iteration.loader_pass.shuffling = iteration.shuffling
            iteration.source = self._source_of(iterator)
            iteration.skipped = _skipped_by(sampler)
            iteration.repeats = None
            if iterator._num_workers > 1 and not iteration.source.were_workers_compared:
                iteration.repeats = RepeatedBatches(self._sink, iteration.source.indexes.name, iterator._num_workers)
        if iteration.repeats:
            iteration.repeats.add(batch)
            iteration.source.were_workers_compared |= iteration.repeats.is_complete
        loaded = LoadedBatch(iteration.loader_pass, iteration.skipped + iterator._num_yielded - 1, iteration.source)
        keys = _keys_of_batch(iteration, iterator)
        if keys is not _UNKNOWN and not isinstance(iterator._dataset, IterableDataset):
            keys = keys.tolist() if isinstance(keys, np.ndarray) or (type(keys) is Tensor and keys.is_cpu) else keys
            if isinstance(keys, list | range) or (iterator._auto_collation and isinstance(keys, tuple)):
                loaded.keys = keys
            elif not iterator._auto_collation:
                loaded.keys, loaded.is_one_item = [keys], True
        loaded.columns = columns_of(batch)
        loaded.serial, loaded.rng = next(self._serials), iteration.rng
        if torch.is_grad_enabled():  # A batch for an evaluation is not saved.
            self._history.unused_batches.add(loaded, batch)
        named = batch.items() if has_items(batch) else [(None, batch)]
        for name, part in named:
            for tensor in leaves(part):
                origin = DataOrigin.of(tensor, loaded, name and str(name))
                loaded.shapes.append(origin.shape)
                self._history.origins.put(tensor, origin)
            if name == "ptr" and hasattr(type(batch), "num_graphs") and type(part) is Tensor and part.is_cpu:
                loaded.node_offsets = part.tolist()
        return loaded

    def _on_keys(self, keys: Any, iterator: Any) -> None:
        """Notes the keys of a batch. This runs outside the hook guard, and so must run no op of PyTorch's."""
        iteration = self._iteration_of(iterator)
        if not hasattr(iterator, "_send_idx") and type(iterator._dataset) is not TensorDataset:
            iteration.rng = RngState.now(with_python=True)
        pending = iteration.pending
        task = getattr(iterator, "_send_idx", 0)
        if task == 0:
            pending.clear()
        pending.pop(task - _MOST_PENDING, None)
        pending[task] = keys[:] if type(keys) is list else keys  # A sampler may fill one list again and again.

    def _iteration_of(self, iterator: Any) -> _Iteration:
        if not (iteration := self._iterations.get(iterator)):
            self._iterations.sweep()
            self._iterations.put(iterator, iteration := _Iteration())
        return iteration

    def _source_of(self, iterator: Any) -> LoaderSource:
        """Returns the source of a loader that begins a pass."""
        dataset, sampler = iterator._dataset, iterator._index_sampler
        collate = iterator._collate_fn if iterator._auto_collation else None
        source = self._sources.get(sampler)
        if not source or source.dataset_id != id(dataset) or source.indexes.is_outdated(dataset):
            arrays = self.keras_arrays and self.keras_arrays.current
            if arrays and type(dataset).__module__.endswith(".array_data_adapter"):
                source = LoaderSource(dataset, IndexMap(arrays.name, offset=arrays.rows.start), keeps_order=True)
            else:
                indexes = IndexMap.of(dataset, partial(name_in_program, frame=sys._getframe()))
                keeps_order = iterator._collate_fn is default_collate or iterator._collate_fn is default_convert
                source = LoaderSource(dataset, indexes, keeps_order)
            if type(sampler).__weakrefoffset__:
                self._sources.sweep()
                self._sources.put(sampler, source)
        if collate is not None and not isinstance(dataset, IterableDataset):
            source.keep_for_check(dataset, collate, sampler)
        return source


def generators_of(loader: Any) -> list[torch.Generator]:
    """Returns the generators that a loader and its samplers have of their own."""
    holders = [
        loader,
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    ]
    found = (getattr(holder, "generator", None) for holder in holders)
    return list({id(generator): generator for generator in found if isinstance(generator, torch.Generator)}.values())


def _keys_of_batch(iteration: _Iteration, iterator: Any) -> Any:
    """Returns the sampler's keys for the batch that a loader has just returned, or _UNKNOWN."""
    if not hasattr(iterator, "_task_info"):
        return iteration.pending.pop(0, _UNKNOWN)
    # More than one task has ended only if the program has caught the error of one.
    ended = [iteration.pending.pop(task) for task in list(iteration.pending) if task not in iterator._task_info]
    return ended[-1] if len(ended) == 1 or (ended and getattr(iterator, "_in_order", True)) else _UNKNOWN


def _skipped_by(sampler: Any) -> int:
    """Returns how many batches a sampler leaves out at the start, as that of accelerate's `skip_first_batches` does."""
    skipped = 0
    for _ in range(_DEEPEST_SAMPLER):
        attributes = getattr(sampler, "__dict__", {})
        if type(sampler).__name__ == "SkipBatchSampler":
            skipped += int(attributes.get("skip_batches", 0))
        sampler = attributes.get("batch_sampler", attributes.get("sampler"))
    return skipped
