"""Saves and restores what a call depends on beside its arguments: grad mode, autocast and the random number state."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.segments import device_rngs, host_rngs
from dumpdb.recording.hooks.patching import Patches

_DEVICES = ("cpu", "cuda", "xpu", "mps")


class RngState(NamedTuple):
    """The state of the global random number generators."""

    cpu: torch.Tensor
    device_restorers: tuple[device_rngs.Restorer, ...]
    python_and_numpy: tuple[Any, Any] | None  # Optional: reading them takes as long as a small module.

    @classmethod
    def now(cls, with_python: bool) -> "RngState":
        """Saves the state of PyTorch's generators, and with `with_python` also of Python's and NumPy's."""
        python_and_numpy = host_rngs.current() if with_python else None
        return cls(torch.get_rng_state(), device_rngs.restorers(), python_and_numpy)

    def restore(self) -> None:
        torch.set_rng_state(self.cpu)
        for restore in self.device_restorers:
            restore()
        if self.python_and_numpy:
            random.setstate(self.python_and_numpy[0])
            np.random.set_state(self.python_and_numpy[1])

    def has_python_drawn(self) -> bool:
        """Returns whether Python's or NumPy's generator has been used since this state was saved."""
        assert self.python_and_numpy
        python_state, numpy_state = self.python_and_numpy
        if python_state != random.getstate():
            return True
        return not all(np.array_equal(*pair) for pair in zip(numpy_state, np.random.get_state(), strict=True))


class ExecContext(NamedTuple):
    """The thread's settings at the time of a call."""

    has_grad: bool
    autocasts: tuple[tuple[str, torch.dtype], ...] = ()  # Each type of device that autocasts, with its dtype.
    rng_state: RngState | None = None  # None if the call draws no random numbers.

    @classmethod
    def now(cls, rng_state: RngState | None = None) -> "ExecContext":
        has_grad = torch.is_grad_enabled()
        if not private_api.is_autocasting():
            return cls(has_grad, (), rng_state) if rng_state else _USUAL_CONTEXTS[has_grad]
        devices = filter(torch.is_autocast_enabled, _DEVICES)
        return cls(has_grad, tuple((device, torch.get_autocast_dtype(device)) for device in devices), rng_state)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Applies these settings within a block. Only `clean_context` restores the RNG state afterwards."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for device, dtype in self.autocasts:
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            if self.rng_state:
                self.rng_state.restore()
            yield


_USUAL_CONTEXTS = {has_grad: ExecContext(has_grad) for has_grad in (False, True)}  # Shared by most entries.


@contextmanager
def clean_context() -> Iterator[None]:
    """Switches the program's autocast, inference mode and anomaly detection off for a replay.

    At the end they are restored, and so are the global random number generators.
    """
    rng_state = RngState.now(with_python=True)
    with ExitStack() as stack:
        stack.callback(rng_state.restore)
        device_rngs.avoid_cudnn_dropout(stack.enter_context(Patches()))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # The backward pass must run in this thread, since the tracer reads its Python stack.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield
