"""Measures each variable's norm before an update, and how far the update moves it.

A small model on the CPU is copied whole. Of a large variable only a part is copied: the rows that a sparse update
touches, or else a sample.
"""

import math
from collections.abc import Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.metrics.known_norms import KnownNorm, KnownNorms
from dumpdb.recording.adapters.torch.model.variables import Variable
from dumpdb.recording.adapters.torch.tensors.device_reads import DeviceReads
from dumpdb.recording.trace.traced_values import memory_order

_MOST_COPIED_WHOLE = 8_000_000  # Bytes, of all variables of an update on the CPU.
_FEWEST_SAMPLES = 1024
_STRIDES = (61, 31, 13, 7, 3)  # Primes, so that a sample is spread over all columns.
_layout_of = attrgetter("dtype", "shape", "device")
Norms = dict[Variable, float]


class _SparseUpdate(NamedTuple):
    """The rows that an update will touch, with their values and the whole variable's norm before it."""

    rows: Tensor
    values: Tensor
    norm: KnownNorm


class UpdateSizes:
    """Copies variables before an update, and subtracts their new values from the copies after it."""

    def __init__(self, reads: DeviceReads) -> None:
        self.known_norms = KnownNorms(reads)
        self._reads = reads
        self._copies: dict[Variable, Tensor] = {}  # Reused, since fresh memory takes ten times as long to fill.
        self._samples: dict[Variable, tuple[int, int]] = {}  # The stride and the offset, for sampled variables.
        self._sparse: dict[Variable, _SparseUpdate] = {}
        self._updates = 0  # The number of updates so far.

    def before_update(self, tensors: Mapping[Variable, Tensor], rows: Mapping[Variable, Tensor], norms: Norms) -> None:
        """Puts each tensor's norm into `norms`, and copies the tensor or a part of it.

        `rows` has the distinct rows that the update will touch, for the variables of which that is known.
        """
        self._copy({variable: tensor for variable, tensor in tensors.items() if variable not in rows})
        large = {
            variable: tensor for variable, tensor in tensors.items() if variable in self._samples or variable in rows
        }
        if large:
            known = self.known_norms.current(large)
            self._reads.then(lambda: norms.update({variable: norm.value for variable, norm in known.items()}))
            for variable in rows.keys() & large.keys():
                self._sparse[variable] = _SparseUpdate(rows[variable], large[variable][rows[variable]], known[variable])
            tensors = {variable: tensor for variable, tensor in tensors.items() if variable not in large}
        self._reads.add_norms(list(tensors), list(tensors.values()), norms.update)

    def after_update(self, tensors: Mapping[Variable, Tensor], sizes: Norms) -> None:
        """Puts the norm of each variable's change into `sizes`. It is not finite if any element has turned bad."""
        if self._sparse:
            tensors = dict(tensors)
            for variable in [variable for variable in self._sparse if variable in tensors]:
                self._compare_rows(variable, tensors.pop(variable), sizes)
        if not tensors:
            return
        changes = [self._copies[variable] for variable in tensors]
        private_api.subtract_each(changes, self._parts_of(tensors))
        self._reads.add_norms(list(tensors), changes, sizes.update)
        if sampled := {variable: tensor for variable, tensor in tensors.items() if variable in self._samples}:
            strides = {variable: self._samples[variable][0] for variable in sampled}
            self._reads.then(partial(self._scale_up, strides, self.known_norms.read(sampled), sizes))

    def sweep(self) -> None:
        """Frees what is kept for variables that are gone."""
        self.known_norms.sweep()
        self._sparse.clear()
        self._copies = {variable: copy for variable, copy in self._copies.items() if variable.tensor() is not None}
        self._samples = {variable: sample for variable, sample in self._samples.items() if variable in self._copies}

    def _copy(self, tensors: Mapping[Variable, Tensor]) -> None:
        """Copies each tensor, or a sample of it.

        The sample shifts with each update, so that an element which alone changes is seen sooner or later.
        """
        self._updates += 1
        is_small = sum([tensor.nbytes for tensor in tensors.values()]) <= _MOST_COPIED_WHOLE
        for variable, tensor in tensors.items():
            if stride := None if is_small and tensor.is_cpu else _stride_for(tensor):
                self._samples[variable] = stride, self._updates % stride
            elif self._samples:
                self._samples.pop(variable, None)
            if self._sparse:  # Left by an update that raised an error.
                self._sparse.pop(variable, None)
        sources = self._parts_of(tensors)
        copies = []
        for variable, source in zip(tensors, sources, strict=True):
            copy = self._copies.get(variable)
            if copy is None or _layout_of(copy) != _layout_of(source):
                copy = self._copies[variable] = torch.empty_like(source, requires_grad=False)
            copies.append(copy)
        if copies:
            private_api.copy_each(copies, sources)

    def _parts_of(self, tensors: Mapping[Variable, Tensor]) -> list[Tensor]:
        """Returns each tensor, or its sample if it has one."""
        samples = self._samples
        return [_sample_of(tensor, *samples[key]) if key in samples else tensor for key, tensor in tensors.items()]

    def _scale_up(self, strides: Mapping[Variable, int], norms: Mapping[Variable, KnownNorm], sizes: Norms) -> None:
        """Scales the norm of each sample's change up to the whole tensor."""
        for variable, stride in strides.items():
            sizes[variable] = self._nan_if_bad(sizes[variable] * math.sqrt(stride), variable, norms[variable])

    def _compare_rows(self, variable: Variable, tensor: Tensor, sizes: Norms) -> None:
        """Measures a sparse update, and corrects the variable's norm by the rows that the update has touched."""
        rows, before, norm = self._sparse.pop(variable)
        after = tensor[rows]
        norm.changed_rows += len(rows)
        norm.version = private_api.version_of(tensor)

        def receive(found: Mapping[str, float]) -> None:
            square = norm.value * norm.value + (found["after"] - found["before"]) * (found["after"] + found["before"])
            norm.value = 0 if square < 0 else math.sqrt(square)
            sizes[variable] = self._nan_if_bad(found["change"], variable, norm)

        self._reads.add_norms(["before", "after", "change"], [before, after, after - before], receive)

    def _nan_if_bad(self, size: float, variable: Variable, norm: KnownNorm) -> float:
        """Returns the size of an update, or NaN if the variable's norm after the update is not finite."""
        if math.isfinite(norm.value):
            return size
        self.known_norms.forget(variable)  # The program may repair it in a way that is not seen.
        return math.nan


def touched_rows(optimizer: Any, group: Mapping[str, Any], parameter: Tensor) -> Tensor | None:
    """Returns the distinct rows that a step will change in a large parameter whose gradient is sparse.

    Returns None if the parameter is small, or if the optimizer may change other rows too, as momentum does.
    """
    gradient = parameter.grad
    if gradient.sparse_dim() != 1 or parameter.nbytes <= _MOST_COPIED_WHOLE:
        return None
    is_plain_sgd = type(optimizer) is torch.optim.SGD and not (group["momentum"] or group["weight_decay"])
    if not (is_plain_sgd or type(optimizer) in (torch.optim.SparseAdam, torch.optim.Adagrad)):
        return None
    return gradient._indices()[0].unique()


def _sample_of(tensor: Tensor, stride: int, offset: int) -> Tensor:
    return tensor.as_strided([tensor.numel() // stride], [stride], tensor.storage_offset() + offset)


def _stride_for(tensor: Tensor) -> int | None:
    """Returns the distance between sampled elements, or None if a tensor is too small or has gaps in memory."""
    if not (tensor.is_contiguous() or tensor.permute(memory_order(tensor.stride())).is_contiguous()):
        return None
    return next((stride for stride in _STRIDES if stride * _FEWEST_SAMPLES <= tensor.numel()), None)
