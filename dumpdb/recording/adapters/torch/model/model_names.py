"""Finds the names that the program gives its modules and tensors.

A module does not know its own path, such as `encoder.0.linear`. So the variables of the program's frames are searched
for the outermost models, and the paths are taken from those.
"""

import re
import sys
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from dumpdb.recording.adapters.frame_locals import locals_of
from dumpdb.recording.adapters.torch.model.pyro_models import name_in_param_store
from dumpdb.recording.adapters.torch.op_context import frames_of_program
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict

# The attribute that holds the wrapped module, by the wrapper's class.
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module", "DataParallel": "module"}
# What wrappers insert into a module's path.
_WRAPPED = re.compile(r"(^|\.)(_module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(?=\.|$)")
_MOST_SEARCHED_ITEMS = 100  # Of one list or dict of the program's.


class TensorName(NamedTuple):
    """The name of a parameter or a buffer, and the path of the module that holds it."""

    name: str
    layer: str | None = None


def unwrapped(module: Module) -> Module:
    """Returns the module inside the wrappers of torch.compile, DistributedDataParallel and DataParallel."""
    while inner := _WRAPPERS.get(type(module).__name__):
        module = getattr(module, inner)
    return module


def tensors_by_path(model: Module) -> dict[str, Tensor]:
    """Returns a model's parameters and buffers by their paths, without what wrappers have put into those."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {_WRAPPED.sub("", path).lstrip("."): tensor for path, tensor in named}


def is_keras_layer(module: Module) -> bool:
    return hasattr(type(module), "torch_params")


class ModelNames:
    """The names of the modules that the program has called, and of their tensors."""

    def __init__(self) -> None:
        # The outermost models, by their names in the program.
        self.roots: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._paths: WeakIdDict[str] = WeakIdDict()
        self._tensor_names: WeakIdDict[TensorName] = WeakIdDict()

    def modules(self) -> list[Module]:
        """Returns every module that has been called or named, and that still exists."""
        return [module for module, _ in self._paths.items()]

    def layer_of(self, module: Module) -> str | None:
        """Returns a module's path, or None for an outermost model without a prefix and for an unknown module."""
        return self._paths.get(module) or None

    def register(self, module: Module) -> bool:
        """Names a module that is being called, and returns whether it is a new model.

        A module without tensors, such as a loss, is not a model. It gets a name only as a part of a model.
        """
        if self._paths.get(module) is not None:
            return False
        self._paths.put(module, "")
        if is_model := bool(_tensors_of(module)):
            self.search(sys._getframe(1), module)
        return is_model

    def known_name_of(self, tensor: Tensor) -> TensorName | None:
        """Returns the name that a tensor has in a known model, without searching."""
        return self._tensor_names.get(tensor)

    def find_name_of(self, tensor: Tensor) -> TensorName:
        """Returns a tensor's name in its model, or else that of the program's variable that holds it."""
        if not self._tensor_names.get(tensor):
            self.search(sys._getframe(1))
        found = self._tensor_names.get(tensor)
        return found or TensorName(
            name_in_param_store(tensor) or name_in_program(tensor, sys._getframe(1)) or "parameter"
        )

    def search(self, frame: FrameType, called: Module | None = None) -> None:
        """Names all new models found in the variables of the program's stack frames, and the module being called."""
        seen: dict[int, tuple[str, Module]] = {}
        for name, value in [*_program_values(frame), (type(called).__name__, called)]:
            if issubclass(type(value), Module) and hasattr(value, "_modules") and _tensors_of(value):
                model = unwrapped(value)
                seen.setdefault(id(model), (type(model).__name__ if name == "self" else name, model))
        roots = _outermost(list(seen.values()))
        # Of one model and its copies, such as an average or a target network, the first needs no prefix.
        has_one_architecture = len({_architecture_of(model) for _, model in roots}) == 1
        omits_first_prefix = has_one_architecture and (len(roots) == 1 or roots[0][1]._modules)
        for index, (name, model) in enumerate(roots):
            if all(map(self._tensor_names.get, _tensors_of(model))):
                continue  # It is known, or a part of a known model that these frames do not hold.
            if is_keras_layer(model):
                self.name_keras(model)
            else:
                self.roots[name] = model
                self._name(model, "" if omits_first_prefix and index == 0 else name)

    def _name(self, model: Module, prefix: str) -> None:
        """Names the modules and tensors of a model. Those that have a name already keep it."""
        for whole_path, module in model.named_modules(prefix=prefix):
            path = _WRAPPED.sub("", whole_path).lstrip(".")
            self._paths.put(module, self._paths.get(module) or path)
            for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
                if tensor is not None and not self._tensor_names.get(tensor):
                    self._tensor_names.put(tensor, TensorName(f"{path}.{name}".lstrip("."), path or None))

    def name_keras(self, model: Any) -> None:
        """Names the layers and variables of a Keras model. As under TensorFlow, a layer's path omits the model."""
        if hasattr(model, "fit"):
            self.roots["model"] = model
        for layer in model._flatten_layers():
            if layer is model and hasattr(model, "fit"):
                path = ""
            else:
                path = (layer.path or layer.name).removeprefix(f"{model.name}/")
            self._paths.put(layer, path)
            for variable in [*layer._trainable_variables, *layer._non_trainable_variables]:
                self._tensor_names.put(variable.value, TensorName(variable.path, path or None))
        for variable in [*getattr(getattr(model, "optimizer", None), "variables", ()), *model.metrics_variables]:
            self._tensor_names.put(variable.value, TensorName(variable.path))


def name_in_program(wanted: object, frame: FrameType) -> str | None:
    """Returns the name of the variable, key or attribute under which the program holds a tensor or a dataset."""
    return next((name for name, value in _program_values(frame) if value is wanted and name != "_"), None)


def name_of_array(tensor: Tensor, frame: FrameType) -> str | None:
    """Returns the program's name for the NumPy array whose memory a tensor has, as after `torch.from_numpy`."""
    if not (is_plain(tensor) and tensor.is_cpu):
        return None
    extent = tensor.data_ptr(), tensor.nbytes
    arrays = ((name, value) for name, value in _program_values(frame) if type(value) is np.ndarray and name != "_")
    return next((name for name, array in arrays if (array.ctypes.data, array.nbytes) == extent), None)


def _tensors_of(module: Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _architecture_of(module: Module) -> Hashable:
    """Returns a value that is equal for a model and its copies."""
    shapes = ((name, None if is_lazy(tensor) else tensor.shape) for name, tensor in module.named_parameters())
    return type(module), *shapes


def _outermost(models: list[tuple[str, Module]]) -> list[tuple[str, Module]]:
    """Drops each model that is a part or a slice of another model, meaning that the other has all of its tensors."""
    contents = [(frozenset(map(id, _tensors_of(model))), len(list(model.modules()))) for _, model in models]

    def is_contained(tensors: frozenset[int], module_count: int) -> bool:
        return any(
            tensors < other_tensors or (tensors == other_tensors and module_count < other_count)
            for other_tensors, other_count in contents
        )

    return [named for named, content in zip(models, contents, strict=True) if not is_contained(*content)]


def _program_values(innermost: FrameType) -> Iterator[tuple[str, Any]]:
    """Yields the (name, value) of what the program's frames hold, with the best names first.

    Variables come first, starting with the user's outermost frame. Then come the objects called `self`, and last the
    items of short containers and the attributes of a `self` that is not a module, such as a trainer.
    """
    frames = frames_of_program(innermost)
    namespaces = {id(namespace): namespace for frame in frames for namespace in (locals_of(frame), frame.f_globals)}
    named = [pair for namespace in namespaces.values() for pair in list(namespace.items())]
    yield from ((name, value) for name, value in named if name != "self")
    yield from ((name, value) for name, value in named if name == "self")
    for name, value in named:
        kind = type(value)
        if kind in (list, tuple):
            yield from ((f"{name}[{index}]", item) for index, item in enumerate(value[:_MOST_SEARCHED_ITEMS]))
        elif issubclass(kind, tuple):  # A named tuple, such as a sample of a replay buffer.
            yield from zip(getattr(kind, "_fields", ()), value, strict=False)
        elif kind is dict and len(value) <= _MOST_SEARCHED_ITEMS:
            yield from ((str(key), item) for key, item in value.items())
        elif name == "self" and not isinstance(value, Module):
            yield from list(getattr(value, "__dict__", {}).items())
