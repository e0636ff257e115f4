"""Converts the state of the global random number generators to plain data, and back."""

from functools import partial
from typing import Any

import torch

from dumpdb.recording.adapters.torch.segments.exec_context import RngState
from dumpdb.recording.step_contents import loaded, set_python_random_state


def plain_state(state: RngState) -> dict[str, Any]:
    """Returns a state as a saved step holds it. Each accelerator's generator has its device, seed and offset."""
    names = {
        id(generator): f"{kind}:{index}"
        for kind in ("cuda", "xpu")
        for index, generator in enumerate(getattr(torch, kind).default_generators)
    }
    calls = [restorer.args for restorer in state.device_restorers if isinstance(restorer, partial)]
    devices = [(names[id(generator)], *numbers) for generator, *numbers in calls if id(generator) in names]
    return {"cpu": state.cpu.numpy(), "devices": devices, "python": state.python_and_numpy}


def set_state(state: dict[str, Any]) -> None:
    """Undoes `plain_state`, for the devices that this process has started."""
    torch.set_rng_state(torch.from_numpy(loaded(state["cpu"])))
    if state["python"]:
        set_python_random_state(state["python"])
    for name, seed, offset in state["devices"]:
        device = torch.device(name)
        backend = getattr(torch, device.type, None)
        if backend and backend.is_initialized() and (device.index or 0) < len(backend.default_generators):
            generator = backend.default_generators[device.index or 0]
            generator.manual_seed(seed)
            generator.set_offset(offset)
