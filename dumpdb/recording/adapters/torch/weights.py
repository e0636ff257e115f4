"""Saves the last good weights."""

import warnings
from pathlib import Path
from typing import Any

import torch

from dumpdb.recording.adapters.torch.arrays import tensor_of
from dumpdb.recording.adapters.torch.models import Models, is_of_keras
from dumpdb.recording.adapters.torch.replay import ParameterSwap
from dumpdb.recording.adapters.torch.variables import Variable, Variables
from dumpdb.recording.replay.buffer import State


def save(state: State, stem: Path, variables: Variables, models: Models) -> list[str]:
    used = {name: model for name, model in models.roots.items() if any(map(variables.get, model.parameters()))}
    path = stem.with_name(f"{stem.name}.pt")
    with ParameterSwap(state).in_place():
        if keras_model := next((each for each in used.values() if is_of_keras(each) and hasattr(each, "fit")), None):
            return _save_of_keras(keras_model, stem)
        loose = {
            key.name: tensor_of(array, "cpu")
            for key, array in state.items()
            if isinstance(key, Variable) and key.is_trained and _is_loose(key, models)
        }
        saved = {name: model.state_dict() for name, model in used.items()}
        if len(saved) == 1 and not loose:
            torch.save(*saved.values(), path)
            return [f"The last good weights load with model.load_state_dict(torch.load({str(path)!r}))."]
        if not saved and not loose:
            return []
        torch.save(saved | loose, path)
    return [f"The last good weights are in torch.load({str(path)!r}), under {', '.join(saved | loose)}."]


def _is_loose(variable: Variable, models: Models) -> bool:
    return (tensor := variable.tensor()) is not None and not models.known_naming_of(tensor)


def _save_of_keras(model: Any, stem: Path) -> list[str]:
    path = stem.with_name(f"{stem.name}.weights.h5")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_weights(path)
    return [f"The last good weights load with model.load_weights({str(path)!r})."]
