"""Loads a saved state into modules, optimizers, schedulers and loss scalers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer, lr_scheduler

from dumpdb.recording.adapters.keras_support import keras_variables_of, unique_variable_names
from dumpdb.recording.adapters.torch.model.model_names import is_keras_layer, tensors_by_path
from dumpdb.recording.adapters.torch.model.sharding import is_dtensor, local_part
from dumpdb.recording.adapters.torch.state.step_starts import attributes_of
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of, tensor_of
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.saved_step.matching import are_equal, merged, merged_rate, pair_model, pair_names
from dumpdb.recording.saved_step.variables import VariableLoader
from dumpdb.recording.step_contents import LazyArray

# A scheduler's state, even while it still has its first value. Any other attribute is state only once it has changed.
_SCHEDULER_STATE = ("last_epoch", "_step_count", "best", "num_bad_epochs", "cooldown_counter", "T_cur")
_SAME_STATE = ({"Adam", "AdamW"},)  # Optimizers that can take over each other's state.
Groups = Sequence[Mapping[str, Any]]


class StateLoader:
    """Loads one saved state, object by object. Load a model before its optimizer."""

    def __init__(self, variables: VariableLoader) -> None:
        self.notes: list[str] = []  # Sentences on what was not loaded.
        self.changed: list[str] = []  # The hyperparameters that differ from the job's.
        self._variables = variables
        self._details = variables.state["details"]
        self._names: WeakIdDict[str] = WeakIdDict()  # The saved name of each tensor, or "" if it has none.
        self._loaded: set[int] = set()  # The ids of the saved optimizers and schedulers.
        self._scalers = list(self._details["scalers"])

    def has_seen(self, tensor: Tensor) -> bool:
        return self._names.get(tensor) is not None

    def load_module(self, module: Module, name: str | None) -> None:
        """Loads those parameters and buffers of a model that have not been seen before. `name` is the program's."""
        if is_keras_layer(module):
            self.load_keras(keras_variables_of(module))
            return
        tensors = {path: tensor for path, tensor in tensors_by_path(module).items() if not self.has_seen(tensor)}
        self._load(tensors, pair_model(_shapes_of(tensors), self._variables.unused_shapes(), name))

    def load_keras(self, variables: Sequence[Any]) -> None:
        """Loads Keras variables."""
        named = {name: variable.value for name, variable in unique_variable_names(variables).items()}
        self.load_tensors(named)

    def load_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Loads tensors by their whole names, such as parameters that belong to no module."""
        new = {name: tensor for name, tensor in tensors.items() if not self.has_seen(tensor)}
        self._load(new, pair_names(_shapes_of(new), self._variables.unused_shapes()))

    def _load(self, tensors: Mapping[str, Tensor], pairs: Mapping[str, str]) -> None:
        for name, tensor in tensors.items():
            self._names.put(tensor, pairs.get(name, ""))
            if not (is_lazy(tensor) or is_plain(local_part(tensor))):
                continue
            values = self._variables.values_for(name, pairs.get(name), lambda: array_of(local_part(tensor)))  # noqa: B023
            if values is None:
                continue
            if is_lazy(tensor):
                tensor.materialize(values.shape)
            with torch.no_grad():
                local_part(tensor).data.copy_(tensor_of(values))
            if tensor.is_leaf:
                tensor.grad = None

    def saved_optimizer(self, optimizer: Optimizer) -> int | None:
        """Returns the position of the saved optimizer that has the most of this one's parameters, if any has some."""
        names = {self._names.get(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        shares = [
            (len(names.intersection(name for group in saved["parameters"] for name in group if name)), position)
            for position, saved in enumerate(self._details["optimizers"])
        ]
        count, position = max(shares, default=(0, None))
        return position if count else None

    def load_optimizer(self, optimizer: Optimizer, position: int) -> None:
        """Replaces an optimizer's state, such as Adam's moments. Its hyperparameters stay."""
        saved = self._details["optimizers"][position]
        self._loaded.add(id(saved))
        kinds = {saved["type"], type(optimizer).__name__}
        optimizer.state.clear()
        if len(kinds) > 1:
            self.changed.append("the optimizer")
            if kinds not in _SAME_STATE:
                self.notes.append(f"The saved state is {saved['type']}'s, so {type(optimizer).__name__} starts anew.")
                return
        for group in optimizer.param_groups:
            is_step_on_device = group.get("fused") or group.get("capturable")
            for parameter in group["params"]:
                if state := saved["state"].get(self._names.get(parameter)):
                    optimizer.state[parameter] = {
                        key: _state_like(value, parameter, is_count=key == "step" and not is_step_on_device)
                        for key, value in state.items()
                    }
                    if group.get("amsgrad") and "max_exp_avg_sq" not in state:
                        own = optimizer.state[parameter]
                        own["max_exp_avg_sq"] = own["exp_avg_sq"].clone()

    def set_hyperparameters(self, optimizer: Optimizer, position: int, groups: Groups, todays_first: Groups) -> None:
        """Gives an optimizer the saved values of the hyperparameters that training changes, such as a scheduled rate.

        `groups` are the saved ones, and `todays_first` are today's as the program set them.
        """
        saved = self._details["optimizers"][position]
        for group, own in zip(optimizer.param_groups, todays_first, strict=False):
            names = {self._names.get(tensor) for tensor in group["params"]}
            fitting = (index for index, members in enumerate(saved["parameters"]) if names.intersection(members))
            if (index := next(fitting, len(groups))) >= min(len(groups), len(saved["first"])):
                continue
            first = saved["first"][index]
            for key in first.keys() & groups[index].keys() & own.keys():
                today = own[key].item() if isinstance(own[key], Tensor) else own[key]
                value = merged(first[key], groups[index][key], today)
                if key == "lr" and "initial_lr" in first and "initial_lr" in own:
                    ratio = float(own["initial_lr"]) / first["initial_lr"] if first["initial_lr"] else 1
                    value = groups[index][key] * ratio
                elif key == "lr" and self._variables.is_replay and today is not None:
                    value = merged_rate(first[key], groups[index][key], today)
                elif key == "lr" and value != today:
                    self._variables.note_rate(first[key], value, today)
                if not are_equal(value, groups[index][key]) and key != "initial_lr":
                    self.changed.append(f"`{key}`")
                if isinstance(group[key], Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = value

    def load_schedulers(self, schedulers: Sequence[Any], position: int) -> None:
        """Loads the schedulers of one optimizer, in the order in which they were made."""
        waiting = list(self._details["optimizers"][position]["schedulers"])
        for scheduler in schedulers:
            saved = next((saved for saved in waiting if saved["type"] == type(scheduler).__name__), None)
            if not saved:
                self.notes.append(f"No state of a {type(scheduler).__name__} is saved.")
                continue
            waiting = [other for other in waiting if other is not saved]
            self._loaded.add(id(saved))
            for name, today in attributes_of(scheduler).items():
                if name in saved["state"]:
                    value = saved["state"][name]
                    setattr(
                        scheduler,
                        name,
                        value if name in _SCHEDULER_STATE else merged(saved["first"].get(name), value, today),
                    )
            scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]

    def left_over(self) -> list[str]:
        """Returns the classes of the saved optimizers, schedulers and loss scalers that have not been loaded."""
        optimizers = self._details["optimizers"]
        saved = [*optimizers, *(scheduler for optimizer in optimizers for scheduler in optimizer["schedulers"])]
        return [part["type"] for part in saved if id(part) not in self._loaded] + ["GradScaler"] * len(self._scalers)

    def load_scaler(self, scaler: torch.amp.GradScaler) -> None:
        """Loads a loss scaler's scale, and its count of steps since that last changed."""
        if self._scalers and scaler.is_enabled():
            scaler.load_state_dict(scaler.state_dict() | self._scalers.pop(0))


def follow_schedule(scheduler: Any) -> bool:
    """Sets the learning rate by today's function, for a scheduler that has one. Returns whether that changed it."""
    if type(scheduler) is not lr_scheduler.LambdaLR:
        return False
    has_changed = False
    for group, base, factor in zip(
        scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True
    ):
        if not isinstance(group["lr"], Tensor):
            rate = base * factor(scheduler.last_epoch)
            has_changed |= not are_equal(rate, group["lr"])
            group["lr"] = rate
    return has_changed


def _shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, Sequence[int] | None]:
    return {name: None if is_lazy(tensor) else tuple(local_part(tensor).shape) for name, tensor in tensors.items()}


def _state_like(value: Any, parameter: Tensor, is_count: bool) -> Any:
    """Returns a part of an optimizer's state on its parameter's device. One value for each element takes its type."""
    if isinstance(value, list):
        return [_state_like(part, parameter, is_count) for part in value]
    if isinstance(value, dict):
        return {key: _state_like(part, parameter, is_count) for key, part in value.items()}
    if not isinstance(value, LazyArray):
        return value
    tensor = tensor_of(value.load())
    if is_count:
        return tensor
    is_elementwise = tensor.shape == local_part(parameter).shape and tensor.is_floating_point() and tensor.ndim
    tensor = tensor.to(parameter.device, parameter.dtype if is_elementwise else tensor.dtype)
    if is_elementwise and is_dtensor(parameter):
        return type(parameter)(tensor, parameter._spec, requires_grad=False)
    return tensor
