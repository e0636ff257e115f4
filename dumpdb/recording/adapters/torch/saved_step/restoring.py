"""The PyTorch part of `dumpdb.restore`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from dumpdb.errors import InputError
from dumpdb.recording.adapters.keras_support import build_optimizers
from dumpdb.recording.adapters.torch.capture.loaders import generators_of
from dumpdb.recording.adapters.torch.model.model_names import is_keras_layer, name_in_program, unwrapped
from dumpdb.recording.adapters.torch.process_group import has_peers
from dumpdb.recording.adapters.torch.saved_step.loading import StateLoader
from dumpdb.recording.adapters.torch.saved_step.random_state import set_state
from dumpdb.recording.adapters.torch.segments.exec_context import RngState
from dumpdb.recording.adapters.torch.state.step_starts import settings_of
from dumpdb.recording.saved_step.variables import VariableLoader
from dumpdb.recording.step_contents import SavedStep, loaded


def own_rank() -> int | None:
    """Returns this process's rank, if it is part of a distributed job."""
    return int(torch.distributed.get_rank()) if has_peers() else None


def restore(saved: SavedStep, objects: Sequence[Any], variables: VariableLoader, caller: FrameType) -> list[str]:
    """Loads a saved state into the objects, and returns sentences on what it could not load."""
    loader = StateLoader(variables)
    details = saved["steps"][0]["inputs"]["details"]
    modules = [item for item in objects if isinstance(item, Module)]
    tensors = [item for item in objects if isinstance(item, Tensor)]
    optimizers = [_inner(item, "optimizer") for item in objects if isinstance(item, Optimizer)]
    scalers = [item for item in objects if isinstance(item, torch.amp.GradScaler)]
    keras_optimizers = [item for item in objects if hasattr(item, "apply_gradients")]
    schedulers = [_inner(item, "scheduler") for item in objects if _is_scheduler(item)]
    for item in objects:
        is_known = isinstance(item, Module | Tensor | Optimizer | torch.amp.GradScaler) or _is_scheduler(item)
        if not (is_known or hasattr(item, "apply_gradients")):
            kind = type(item).__name__
            raise InputError(f"A {kind} cannot be restored. Pass models, optimizers, schedulers and scalers.")

    build_optimizers([module for module in modules if is_keras_layer(module)], keras_optimizers)
    for module in modules:
        loader.load_module(unwrapped(module), name_in_program(module, caller))
    loader.load_keras([variable for optimizer in keras_optimizers for variable in optimizer.variables])
    trained = [tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]]
    loose = [
        tensor
        for tensor in {id(tensor): tensor for tensor in (*tensors, *trained)}.values()
        if not loader.has_seen(tensor)
    ]
    loader.load_tensors(
        {name_in_program(tensor, caller) or f"parameter#{number}": tensor for number, tensor in enumerate(loose)}
    )

    for optimizer in optimizers:
        if (position := loader.saved_optimizer(optimizer)) is None:
            loader.notes.append(f"No state of this {type(optimizer).__name__} is saved.")
            continue
        loader.load_optimizer(optimizer, position)
        groups = list(map(settings_of, optimizer.param_groups))
        loader.set_hyperparameters(optimizer, position, details["groups"][position], groups)
    for scheduler in schedulers:
        if (position := loader.saved_optimizer(scheduler.optimizer)) is not None:
            loader.load_schedulers([*getattr(scheduler, "_schedulers", ()), scheduler], position)
    for scaler in scalers:
        loader.load_scaler(scaler)
    set_state(details["random"])
    left_over = [
        f"The saved state of the {kind} was not loaded: pass that too." for kind in dict.fromkeys(loader.left_over())
    ]
    return [*loader.notes, *left_over]


def rewound(saved: SavedStep, loader: Iterable[Any], count: int) -> Iterator[Any]:
    """Yields a loader's batches in the order of the saved epoch, from batch number `count` on.

    Shuffling and loading the earlier batches leave the global random number generators as they are.
    """
    present = RngState.now(with_python=True)
    if shuffling := saved["steps"][0]["inputs"]["details"]["epoch_random"]:
        set_state(shuffling["global"])
        for generator, state in zip(generators_of(loader), loaded(shuffling["own"]), strict=False):
            generator.set_state(torch.from_numpy(state))
    batches = iter(loader)
    if count:  # The state before the epoch's first batch is that from before the shuffling.
        for _ in itertools.islice(batches, count):
            pass
        present.restore()
    yield from batches


def _is_scheduler(item: Any) -> bool:
    return isinstance(_inner(item, "scheduler"), LRScheduler)


def _inner(wrapper: Any, attribute: str) -> Any:
    """Returns the optimizer or the scheduler inside the wrappers of accelerate and Lightning."""
    while (inner := getattr(wrapper, attribute, None)) is not None and hasattr(inner, "step"):
        wrapper = inner
    return wrapper
