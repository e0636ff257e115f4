"""Takes checksums of batches, to tell whether several ranks or several workers of a loader have the same data."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from dumpdb.recording.adapter import Observation, Segment, Sink
from dumpdb.recording.adapters.torch.tensors.host_copies import wait_for_copies
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain

COMPARED_SURVEYS = 10
_BATCHES_PER_WORKER = 3
_MOST_COMPARED_BATCHES = 32


def checksum_of_step(segment: Segment, step: int) -> Observation | None:
    """Returns the checksum of a step's batch: of what a loader gave, or else of all its inputs."""
    wait_for_copies()
    loaded = [tensor for slot, tensor in segment.given.items() if slot.origin and slot.origin.loaded]
    checksum = _checksum_of(loaded or segment.given.values())
    return None if checksum is None else Observation(f"step {step}", "batch_checksum", 1 + checksum)


class RepeatedBatches:
    """Compares the first batches of one pass over a loader that has several workers."""

    def __init__(self, sink: Sink, dataset_name: str, worker_count: int) -> None:
        self._sink = sink
        self._dataset_name = dataset_name
        self._worker_count = worker_count
        self._checksums: list[int | None] = []

    def add(self, batch: Any) -> None:
        """Takes the loader's next batch. Workers take turns, so a copy comes within one round of its original."""
        count = len(self._checksums)
        if count >= min(_BATCHES_PER_WORKER * self._worker_count, _MOST_COMPARED_BATCHES):
            return
        self._checksums.append(_checksum_of(leaves(batch)))
        repeats = sum(
            checksum is not None and checksum == self._checksums[position - 1]
            for position, checksum in enumerate(self._checksums)
            if position % self._worker_count
        )
        if repeats >= _BATCHES_PER_WORKER:
            detail = str(self._worker_count)
            self._sink.on_observation(Observation(self._dataset_name, "repeated_batches", repeats, detail=detail))


def _checksum_of(tensors: Iterable[Tensor]) -> int | None:
    """Returns a checksum of the tensors on the host that are no scalars, or None if there are none."""
    checksum = None
    for tensor in tensors:
        if is_plain(tensor) and tensor.is_cpu and tensor.numel() > 1:
            content = np.ascontiguousarray(array_of(tensor)).reshape(-1).view(np.uint8)
            checksum = zlib.crc32(content.data, checksum or 0)
    return checksum
