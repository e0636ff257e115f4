"""Reads rows of the dataset behind one of today's DataLoaders."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data import IterableDataset

from dumpdb.recording.adapters.torch.saved_step.random_state import set_state
from dumpdb.recording.adapters.torch.segments import batch_content
from dumpdb.recording.adapters.torch.segments.loaded_batch import fetch_batch, size_of_dataset
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of
from dumpdb.recording.saved_step.rows import Parts
from dumpdb.recording.step_contents import SavedBatch, arrays_in


class LoaderDataset:
    """Implements `TodaysDataset` for the iterator of a DataLoader. It reads in this process, without the workers."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self.size = size_of_dataset(iterator._dataset)

    def fetch(self, saved: SavedBatch, keys: Sequence[int] | None) -> Any:
        iterator = self._iterator
        if not keys or isinstance(iterator._dataset, IterableDataset):
            return None
        if saved["random"]:
            set_state(saved["random"])
        return fetch_batch(iterator._dataset, iterator._collate_fn, iterator._auto_collation, keys)

    def rows_up_to_fetched(self) -> Sequence[Parts]:
        return ()

    def parts_of(self, batch: Any) -> Parts:
        return [array.load() for array in arrays_in(batch_content.content_of(batch, array_of))]

    def filled(self, batch: Any, content: Any) -> Any:
        return batch_content.filled(batch, content)
