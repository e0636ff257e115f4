"""Saves the last good weights."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from dumpdb.recording.adapters.torch.arrays import tensor_of
from dumpdb.recording.adapters.torch.models import Models, is_of_keras
from dumpdb.recording.adapters.torch.replay import ParameterSwap
from dumpdb.recording.adapters.torch.state import State
from dumpdb.recording.adapters.torch.variables import Variables
from dumpdb.recording.replay.snapshots import HostSnapshot


def save(snapshot: HostSnapshot, stem: Path, variables: Variables, models: Models, state: State) -> list[str]:
    """Saves a state_dict for each model in use, and returns a sentence on how to load it."""
    arrays = {id(tensor): snapshot.arrays[key] for key, tensor in state.keyed_tensors() if key in snapshot.arrays}

    def good_value(value: Any) -> Any:
        if id(value) in arrays:
            return tensor_of(arrays[id(value)], "cpu")
        return value.detach() if isinstance(value, Tensor) else value

    def state_dict(model: Module) -> dict[str, Any]:
        named: dict[str, Any] = model.state_dict(keep_vars=True)
        values = {id(value): good_value(value) for value in named.values()}  # Tied weights stay one tensor.
        named.update({name: values[id(value)] for name, value in named.items()})
        return named

    used = {name: model for name, model in models.roots.items() if any(map(variables.get, model.parameters()))}
    if keras_model := next((model for model in used.values() if is_of_keras(model) and hasattr(model, "fit")), None):
        with ParameterSwap(snapshot, variables).in_place():
            return _save_of_keras(keras_model, stem)
    loose = {
        variable.name: good_value(tensor)
        for tensor, variable in variables.items()
        if variable.is_trained and not models.known_naming_of(tensor)
    }
    saved, path = {name: state_dict(model) for name, model in used.items()}, stem.with_name(f"{stem.name}.pt")
    if len(saved) == 1 and not loose:
        torch.save(*saved.values(), path)
        return [f"The last good weights load with model.load_state_dict(torch.load({str(path)!r}))."]
    if not saved and not loose:
        return []
    torch.save(saved | loose, path)
    return [f"The last good weights are in torch.load({str(path)!r}), under {', '.join(saved | loose)}."]


def _save_of_keras(model: Any, stem: Path) -> list[str]:
    path = stem.with_name(f"{stem.name}.weights.h5")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_weights(path)
    return [f"The last good weights load with model.load_weights({str(path)!r})."]
