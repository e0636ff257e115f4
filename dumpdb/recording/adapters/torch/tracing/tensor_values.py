"""Gives a trace access to a tensor's values. A device computes the statistics, and only those reach the host."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dumpdb.formats import moments
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of, as_storable
from dumpdb.recording.adapters.torch.tensors.tensor_checks import name_of_dtype, stored_part_of
from dumpdb.recording.trace.traced_values import (
    BLOCK_ELEMENTS,
    ArrayValues,
    Block,
    TracedValues,
    blocks_of,
    index_in_whole,
    memory_order,
)


def values_of(tensor: Tensor) -> TracedValues | None:
    """Returns a tensor's values without copying them, or None if it has none to look at."""
    if (stored := stored_part_of(tensor)) is None:
        return None
    is_shared_with_numpy = stored.is_cpu and not (stored.is_conj() or stored.is_neg())
    if is_shared_with_numpy and as_storable(stored.new_empty(0)).dtype is stored.dtype:
        return ArrayValues(array_of(stored))
    return TensorValues(stored)


class TensorValues:
    """Implements `TracedValues` with PyTorch's ops, block by block, so that it needs little memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.detach().as_subclass(Tensor)
        dtype = as_storable(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype
        self.dtype = name_of_dtype(dtype)
        self.shape = tuple(tensor.shape)
        self.nbytes = int(tensor.numel() * dtype.itemsize)

    def moments(self) -> moments.Moments:
        tensor = self._tensor.permute(memory_order(self._tensor.stride()))
        rows = torch.stack([_moments_of(_widened(tensor[block])) for block in self._blocks(tensor)])
        return moments.merge(np.array(rows.tolist()))

    def first_bad(self, is_nan: bool) -> tuple[tuple[int, ...], bytes]:
        for block in self._blocks(self._tensor):
            flags = (torch.isnan if is_nan else torch.isinf)(_widened(self._tensor[block]))
            if flags.any():
                index = index_in_whole(block, flags.shape, int(flags.to(torch.uint8).argmax()))
                return index, array_of(self._tensor[index]).tobytes()
        return (), b""

    def blank_rows(self) -> NDArray[np.bool_]:
        is_blank = torch.ones(self.shape[0], dtype=torch.bool, device=self._tensor.device)
        for block in self._blocks(self._tensor):
            is_blank[block[:1]].logical_and_((_widened(self._tensor[block]) == 0).flatten(1).all(1))
        return array_of(is_blank)

    def pick(self, classes: NDArray[np.int64]) -> NDArray[Any]:
        indexes = torch.from_numpy(classes).to(self._tensor.device).unsqueeze(1)
        return array_of(self._tensor.gather(1, indexes).squeeze(1))

    def fetch(self) -> NDArray[Any]:
        # To copy a strided tensor at once, PyTorch would first make it contiguous on its device.
        on_host = torch.empty(self.shape, dtype=self._tensor.dtype, device="cpu")
        blocks = [()] if self._tensor.is_contiguous() else self._blocks(self._tensor)  # () indexes the whole tensor.
        for block in blocks:
            on_host[block].copy_(self._tensor[block])
        return array_of(on_host)

    @staticmethod
    def _blocks(tensor: Tensor) -> list[Block]:
        return list(blocks_of(tensor.shape, BLOCK_ELEMENTS // 4 if tensor.is_complex() else BLOCK_ELEMENTS))


def _widened(block: Tensor) -> Tensor:
    """Returns a copy in the widest real type of its device. A finite complex number becomes its magnitude."""
    wide = torch.float32 if block.is_mps else torch.float64
    block = as_storable(block)
    if not block.is_complex():
        return block.to(wide, copy=True)
    parts = torch.view_as_real(block.resolve_conj()).to(wide)
    magnitudes = torch.hypot(*parts.unbind(-1)).clamp_(max=torch.finfo(wide).max)
    magnitudes.masked_fill_((parts == -math.inf).any(-1), -math.inf).masked_fill_((parts == math.inf).any(-1), math.inf)
    return magnitudes.masked_fill_(parts.isnan().any(-1), math.nan)


def _moments_of(wide: Tensor) -> Tensor:
    """Returns a row of `formats.moments` for a block, without waiting for the device. It overwrites its argument."""
    nans, highs, lows, zeros = (
        flags.count_nonzero() for flags in (wide.isnan(), wide == math.inf, wide == -math.inf, wide == 0)
    )
    finite = wide.numel() - nans - highs - lows
    low = wide.nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf).amin()
    high = wide.nan_to_num(nan=-math.inf, posinf=-math.inf, neginf=-math.inf).amax()
    scale = torch.maximum(low.abs(), high.abs()).clamp_(min=torch.finfo(wide.dtype).tiny)  # Keeps squares in range.
    mean = wide.nan_to_num_(nan=math.nan, posinf=math.nan, neginf=math.nan).div_(scale).nansum() / finite
    std = (wide.sub_(mean).square_().nansum() / finite).sqrt()
    counts = torch.stack([nans, highs, lows, zeros, finite]).to(wide.dtype)
    return torch.cat([counts, torch.stack([low, high, mean * scale, std * scale])])
