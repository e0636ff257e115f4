"""Fetches a step's numbers from a device in one transfer, since each transfer makes the host wait for the device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from dumpdb.recording.adapters.torch import private_api

Key = TypeVar("Key", bound=Hashable)

_HALF_PRECISION = {torch.float16, torch.bfloat16}  # Their norms are computed in float32.
_dtype_and_device = attrgetter("dtype", "device")


class DeviceReads:
    """A queue of small tensors to read, each with a callback that receives its numbers.

    The callbacks run in the order in which they were added, at the next `fetch`. While nothing is queued, a callback
    for a CPU tensor runs at once.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor | None, Callable[..., Any]]] = []

    @property
    def is_waiting(self) -> bool:
        """Whether some numbers are still on a device."""
        return bool(self._waiting)

    def add(self, vector: Tensor, receive: Callable[[list[float]], Any]) -> None:
        """Passes the elements of a vector to `receive`. Nothing may change the vector until then."""
        if vector.is_cpu:
            self.then(partial(receive, vector.tolist()))
        else:
            self._waiting.append((vector, receive))

    def add_scalar(self, scalar: Tensor | float, receive: Callable[[float], Any]) -> None:
        """Passes the value that a scalar has now to `receive`."""
        if isinstance(scalar, Tensor) and not scalar.is_cpu:
            self.add(scalar.detach().reshape(1).clone(), lambda numbers: receive(numbers[0]))
        else:
            self.then(partial(receive, float(scalar.item() if isinstance(scalar, Tensor) else scalar)))

    def add_norms(
        self,
        keys: Sequence[Key],
        tensors: Sequence[Tensor],
        receive: Callable[[Mapping[Key, float]], Any],
        order: float = 2,
    ) -> None:
        """Passes the norms of tensors to `receive` by their keys, in one call for each dtype and device."""
        kinds = list(map(_dtype_and_device, tensors))
        for kind in dict.fromkeys(kinds):
            is_of_kind = list(map(kind.__eq__, kinds))
            its_keys, dtype = list(compress(keys, is_of_kind)), torch.float32 if kind[0] in _HALF_PRECISION else None
            norms = private_api.norms(list(compress(tensors, is_of_kind)), order, dtype=dtype)
            if norms[0].is_cpu:
                self.then(partial(_pass_by_keys, its_keys, receive, list(map(Tensor.item, norms))))
            else:
                self.add(torch.stack(norms), partial(_pass_by_keys, its_keys, receive))

    def then(self, callback: Callable[[], Any]) -> None:
        """Calls `callback` once all numbers that were added before have arrived."""
        if self._waiting:
            self._waiting.append((None, callback))
        else:
            callback()

    def fetch(self) -> None:
        """Waits for the device, copies all queued numbers to the host, and runs the callbacks."""
        if not self._waiting:
            return
        waiting = self._waiting
        self._waiting = []
        vectors = [vector for vector, _ in waiting if vector is not None]
        device = vectors[0].device
        dtype = torch.float64 if any(vector.dtype is torch.float64 for vector in vectors) else torch.float32
        numbers = torch.cat([vector.to(device, dtype) for vector in vectors]).tolist()
        start = 0
        for vector, receive in waiting:
            if vector is None:
                receive()
            else:
                end = start + len(vector)
                receive(numbers[start:end])
                start = end

    def discard(self) -> None:
        """Empties the queue without reading it, for a device that has failed."""
        self._waiting = []


def norms_of(tensors: Sequence[Tensor]) -> list[float]:
    """Returns the norms of tensors now, waiting for their device once."""
    found = dict[int, float]()
    reads = DeviceReads()
    reads.add_norms(range(len(tensors)), tensors, found.update)
    reads.fetch()
    return [found[position] for position in range(len(tensors))]


def _pass_by_keys(keys: Sequence[Key], receive: Callable[[Mapping[Key, float]], Any], numbers: list[float]) -> None:
    receive(dict(zip(keys, numbers, strict=True)))
