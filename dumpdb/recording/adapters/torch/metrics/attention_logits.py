"""Finds the largest logit of an attention. A fused one hides its logits, so some of them are computed again."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain

FUNCTIONS = ("softmax", "scaled_dot_product_attention", "multi_head_attention_forward")
_MOST_POSITIONS = 128  # The first queries and keys of the first samples stand for all.
_MOST_SAMPLES = 2


def largest_logit(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Returns the largest logit of a call of one of FUNCTIONS, or None if that is no attention or cannot be told.

    A mask only lowers logits, so it is ignored. Call it with autograd off.
    """
    if name == "softmax":
        return args[0].amax().float() if args and _is_readable(args[0]) and args[0].ndim >= 3 else None
    query = args[0] if args else kwargs["query"]
    key = args[1] if len(args) > 1 else kwargs["key"]
    if not (_is_readable(query) and _is_readable(key) and query.ndim >= 3):
        return None
    if name == "multi_head_attention_forward":
        return _largest_of_multi_head(query, key, *args[4:7]) if len(args) >= 7 else None
    has_heads_first = query.ndim == 3 and kwargs.get("enable_gqa")
    samples = slice(None if has_heads_first else _MOST_SAMPLES)
    queries, keys = (tensor[samples, ..., :_MOST_POSITIONS, :] for tensor in (query, key))
    if kwargs.get("enable_gqa"):
        keys = keys.repeat_interleave(queries.shape[-3] // keys.shape[-3], -3)
    return _largest_product(queries, keys, kwargs.get("scale"))


def _largest_of_multi_head(query: Tensor, key: Tensor, heads: int, weight: Any, bias: Any) -> Tensor | None:
    """Projects the inputs of `nn.MultiheadAttention`, whose axes are the position, the sample and the feature."""
    if not _is_readable(weight):  # Its keys have another size than its queries.
        return None
    projected = []
    for index, tensor in enumerate((query, key)):
        own_bias = bias.chunk(3)[index].float() if _is_readable(bias) else None
        features = tensor[:_MOST_POSITIONS, :_MOST_SAMPLES].float()
        features = torch.nn.functional.linear(features, weight.chunk(3)[index].float(), own_bias)
        projected.append(features.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3))
    return _largest_product(projected[0], projected[1], None)


def _largest_product(queries: Tensor, keys: Tensor, scale: float | None) -> Tensor:
    products = queries.float() @ keys.float().transpose(-1, -2)
    return products.amax().float() * (scale or 1 / math.sqrt(queries.shape[-1]))


def _is_readable(value: Any) -> bool:
    return isinstance(value, Tensor) and is_plain(value) and value.is_floating_point() and value.numel() > 0
