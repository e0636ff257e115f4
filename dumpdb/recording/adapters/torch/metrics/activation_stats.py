"""Measures the outputs of layers while a step computes them: how large they are, and how many units are idle."""

import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dumpdb.formats.units import IDLE_KINDS, Reductions, count_idle_units
from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.metrics import attention_logits
from dumpdb.recording.adapters.torch.model.model_names import ModelNames, is_keras_layer
from dumpdb.recording.adapters.torch.op_context import stack_info
from dumpdb.recording.adapters.torch.tensors.device_reads import DeviceReads
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.patching import hide_frame
from dumpdb.recording.metrics.activation_stats import ATTENTION, GRADIENT, ActivationSite

_WITH_FAST_PATH = nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer
# The functions whose outputs are measured, by the shape of the curve that they compute.
_CURVES = {
    "linear": r"linear|addmm|b?mm|_?_?r?matmul_?_?|einsum|conv(_transpose)?[123]d|multi_head_attention_forward",
    "rectified": r"relu6?_?",
    "tanh": r"tanh_?",
    "sigmoid": r"sigmoid_?",
    "exponential": r"exp_?",
}
# They reduce over all axes but the last, since reshaping to rows could copy the tensor.
_REDUCTIONS = Reductions(
    max_per_unit=lambda tensor: tensor.amax(tuple(range(tensor.ndim - 1))),
    share_per_unit=lambda tensor: tensor.mean(tuple(range(tensor.ndim - 1)), dtype=torch.float32),
    count_true=lambda tensor: tensor.sum(),
)


@cache
def _curve_of(name: str) -> str | None:
    return next((curve for curve, pattern in _CURVES.items() if re.fullmatch(pattern, name)), None)


def takes_fast_path(args: Sequence[Any]) -> bool:
    """Returns whether a call's first argument is a Transformer module that would take its inference fast path.

    PyTorch leaves that path while any function mode is active, which changes the results. So no mode may be active
    during such a call.
    """
    if not (args and isinstance(module := args[0], _WITH_FAST_PATH)) or module.training:
        return False
    return not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters()))


class ActivationProbe(TorchFunctionMode):  # type: ignore[misc]
    """A function mode that measures the outputs of linear layers and activation functions.

    It is active only in the steps for which the core wants these statistics. For a float16 linear layer it also
    measures the gradient of the output.
    """

    def __init__(self, models: ModelNames, guard: HookGuard, reads: DeviceReads) -> None:
        super().__init__()
        # This step's measurements. A site without numbers could not be measured.
        self.seen: list[tuple[ActivationSite, Sequence[float] | None]] = []
        self.layers_without_gradients: set[str | None] = set()  # Those that the model itself has run under `no_grad`.
        self._models = models
        self._guard = guard
        self._reads = reads
        self._has_channels_first = False  # Whether the latest linear op was a convolution with its units on axis 1.

    @private_api.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **(kwargs or {}))
        except BaseException as error:
            hide_frame(error)
            raise
        if not torch.compiler.is_dynamo_compiling():
            self._within_call(self.look_at, function, (args, kwargs or {}), result)
        return result

    def miss(self, name: str) -> None:
        """Notes that a part of the model, such as compiled code, could not be measured."""
        self.seen.append((ActivationSite(name, None, "linear", 0), None))

    def look_at(self, function: Any, arguments: tuple[Any, Any], result: Any) -> None:
        """Measures the first output of a linear op or an activation function, and the logits of an attention."""
        name = getattr(function, "__name__", "")
        curve = _curve_of(name)
        if not (curve or name in attention_logits.FUNCTIONS) or private_api.is_transforming():
            return
        output = next(iter(leaves(result)), None)
        if output is None or not (
            output.is_floating_point() and output.ndim > 1 and is_plain(output) and output.numel()
        ):
            return
        found = stack_info(sys._getframe(), None)
        layer = next(filter(None, map(self._models.layer_of, found.modules)), None)
        op = f"{name} in line {found.stack[-1][1]}" if found.stack else name
        if name in attention_logits.FUNCTIONS:
            self._measure_logits(ActivationSite(layer or op, layer, ATTENTION, 0), name, arguments)
        if not curve:
            return
        if layer and not torch.is_grad_enabled():
            self.layers_without_gradients.add(layer)
        if curve == "linear":
            self._has_channels_first = name.startswith("conv") and not any(map(is_keras_layer, found.modules))
        if not layer:
            subject = op
        elif not found.modules[0]._modules or is_keras_layer(found.modules[0]):  # The op is the whole layer.
            subject = layer
        else:
            subject = f"{layer} ({op})"
        site = ActivationSite(subject, layer, curve, torch.finfo(output.dtype).max)
        self._measure(site, 1 if self._has_channels_first else -1, output)
        if curve == "linear" and output.dtype is torch.float16 and output.requires_grad:
            output.register_hook(partial(self._within_call, self._measure, site._replace(curve=GRADIENT), -1))

    def _measure_logits(self, site: ActivationSite, name: str, arguments: tuple[Any, Any]) -> None:
        # A FLOP counter must not see these ops, and a shape that was not foreseen is no fault of the recorder's.
        with torch.no_grad(), private_api.without_dispatch_modes(), suppress(RuntimeError):
            if (logit := attention_logits.largest_logit(name, *arguments)) is not None:
                self._reads.add(logit.reshape(1), lambda found: self.seen.append((site, [*found, 0, 0, 0])))

    def _within_call(self, work: Callable[..., None], *args: Any) -> None:
        """Runs a measurement inside the program's call, where the recorder's other hooks are off."""
        if self._guard.is_open and not private_api.is_capturing():
            self._guard.run_always(work, args, {})

    def _measure(self, site: ActivationSite, axis: int, tensor: Tensor | None) -> None:
        """Queues the statistics of a tensor whose units lie along `axis`."""
        if tensor is None:
            return
        counts = tensor.shape[axis], tensor.numel() // tensor.shape[axis]
        with torch.no_grad(), private_api.without_dispatch_modes():
            numbers = _size_and_idle_units(tensor.detach().movedim(axis, -1), site.curve)
            self._reads.add(numbers, lambda found: self.seen.append((site, [*found, *counts])))


def _size_and_idle_units(tensor: Tensor, curve: str) -> Tensor:
    """Returns a tensor's size and its number of idle (dead or saturated) units, as a vector on its device.

    The units are on the last axis. The size is the largest magnitude, or for a gradient the root mean square of the
    elements that are not zero.
    """
    if curve == GRADIENT:
        size = torch.linalg.vector_norm(tensor, dtype=torch.float32) / tensor.count_nonzero().clamp(min=1).sqrt()
    else:
        size = torch.maximum(tensor.amax(), -tensor.amin())
    idle = count_idle_units(tensor, curve, _REDUCTIONS) if curve in IDLE_KINDS else torch.zeros_like(size)
    dtype = torch.promote_types(size.dtype, torch.float32)
    return torch.stack([size.to(dtype), idle.to(dtype)])
