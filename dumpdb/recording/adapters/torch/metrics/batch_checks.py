"""Takes checksums of batches, to tell whether several ranks or several workers of a loader have the same data."""

import zlib
from typing import Any

import numpy as np

from dumpdb.recording.adapter import Observation, Segment, Sink
from dumpdb.recording.adapters.torch.tensors.host_copies import wait_for_copies
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain

COMPARED_SURVEYS = 10
_ROUNDS = 3  # Of one batch from each worker.
_MOST_COMPARED_BATCHES = 32


def checksum_of_step(segment: Segment, step: int) -> Observation:
    """Returns the checksum of a step's batch: of what a loader gave, or else of all its inputs."""
    wait_for_copies()
    loaded = [tensor for slot, tensor in segment.given.items() if slot.origin and slot.origin.loaded]
    inputs = [tensor for tensor in loaded or segment.given.values() if tensor.numel() > 1]
    return Observation(f"step {step}", "batch_checksum", 1 + _checksum_of(inputs))


class RepeatedBatches:
    """Compares the first batches of one pass over a loader that has several workers."""

    def __init__(self, sink: Sink, dataset_name: str, worker_count: int) -> None:
        self._sink = sink
        self._dataset_name = dataset_name
        self._worker_count = worker_count
        self._checksums: list[int] = []

    @property
    def is_complete(self) -> bool:
        """Whether enough batches have been compared."""
        return len(self._checksums) >= min(_ROUNDS * self._worker_count, _MOST_COMPARED_BATCHES)

    def add(self, batch: Any) -> None:
        """Takes the loader's next batch. Workers take turns, so a copy comes within one round of its original."""
        if self.is_complete:
            return
        checksums = self._checksums
        checksums.append(_checksum_of(batch))
        repeats = sum(checksums[at] == checksums[at - 1] for at in range(len(checksums)) if at % self._worker_count)
        # If all are equal, what differs between batches may be something that a checksum does not cover.
        if repeats >= _ROUNDS and len(set(checksums)) > 1:
            detail = str(self._worker_count)
            self._sink.on_observation(Observation(self._dataset_name, "repeated_batches", repeats, detail=detail))


def _checksum_of(batch: Any) -> int:
    """Returns a checksum of a batch's arrays, texts and numbers, and of its tensors on the host."""
    arrays = [array_of(tensor) for tensor in leaves(batch) if is_plain(tensor) and tensor.is_cpu]
    arrays += [array for array in leaves(batch, np.ndarray) if not array.dtype.hasobject]
    checksum = zlib.crc32(repr([leaves(batch, kind) for kind in (str, int, float)]).encode())
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)
    return checksum
