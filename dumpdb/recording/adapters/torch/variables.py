"""The tensors that outlast a step and change in place: parameters, buffers and the state of optimizers."""

import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn.parameter import is_lazy

from dumpdb.recording.adapter import Sink
from dumpdb.recording.adapters.torch.arrays import array_of, is_plain, size_of, worst_value
from dumpdb.recording.adapters.torch.models import Models, Naming
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.replay.snapshots import HostSnapshot, HostSnapshots, VariableToCopy


@dataclass(eq=False, slots=True)
class Variable:
    tensor: "weakref.ref[Tensor]"
    key: str
    name: str
    layer: str | None
    is_trained: bool = False  # An update has changed it.


class Variables(WeakIdDict[Variable]):
    """The variables that segments have used, by their tensors."""

    def __init__(self, sink: Sink, models: Models) -> None:
        super().__init__()
        self._sink, self._models = sink, models
        self._snapshots = HostSnapshots(sink.memory_limit)
        self._keys: WeakIdDict[str] = WeakIdDict()
        self._was_finite: WeakIdDict[bool] = WeakIdDict()
        self._namesakes: dict[str, int] = {}
        self._trainable: list[Variable] = []

    def key_of(self, tensor: Tensor, name: str, is_optimizer_state: bool = False) -> str:
        """Returns a tensor's key: its name, with `#2` for the second of that name.

        The value that a new tensor has counts as intended. That does not hold for an optimizer's state, which is first
        seen after an update.
        """
        if key := self._keys.get(tensor):
            return key
        count = self._namesakes[name] = self._namesakes.get(name, 0) + 1
        self._keys.put(tensor, key := name if count == 1 else f"{name}#{count}")
        is_initial_value = not ((is_optimizer_state and tensor.ndim) or self._was_finite.get(tensor))
        if is_initial_value and (value := worst_value(tensor)):
            self._sink.on_initial_value(key, value)
        return key

    def note_finite(self, tensors: Iterable[Tensor]) -> None:
        """Notes which new tensors are finite before a checkpoint is loaded into them, so its NaNs are not intended."""
        for tensor in tensors:
            if not (self._keys.get(tensor) or is_lazy(tensor) or worst_value(tensor)):
                self._was_finite.put(tensor, True)

    def is_key_of(self, key: str, tensor: Tensor) -> bool:
        return self._keys.get(tensor) == key

    def name_of(self, key: str) -> str:
        return next((variable.name for _, variable in self.items() if variable.key == key), key.partition("#")[0])

    def meet(self, tensor: Tensor, naming: Naming | None = None) -> Variable | None:
        """Returns a tensor's variable, which may be new. Only an optimizer's state comes with a naming."""
        if known := self.get(tensor):
            return known
        if is_lazy(tensor) or tensor.is_sparse or tensor.is_meta:
            return None
        if not is_plain(tensor):
            raise NotImplementedError(f"Variables of the type {type(tensor).__name__}, as under FSDP, are not covered.")
        name, layer = naming or self._models.naming_of(tensor)
        variable = Variable(weakref.ref(tensor), self.key_of(tensor, name, naming is not None), name, layer)
        self.put(tensor, variable)
        self._snapshots.add_variable(_to_copy(variable.key, tensor))
        if not naming and (tensor.is_floating_point() or tensor.is_complex()):
            self._trainable.append(variable)
        return variable

    def rename(self) -> None:
        """Gives variables the names that they have in their models. One may have been met on its own first."""
        for tensor, variable in self.items():
            variable.name, variable.layer = self._models.known_naming_of(tensor) or (variable.name, variable.layer)

    def gradients(self) -> dict[Variable, Tensor]:
        return {
            variable: gradient
            for variable in self._trainable
            if (tensor := variable.tensor()) is not None and tensor.is_leaf and (gradient := tensor.grad) is not None
        }

    def snapshot(self, replaced: Mapping[str, Tensor]) -> HostSnapshot:
        """Copies the variables. Each tensor in `replaced` is also kept under the key of the one that it replaced."""
        self.sweep()
        self._trainable = [variable for variable in self._trainable if variable.tensor() is not None]
        tensors = {variable.key: tensor for tensor, variable in self.items() if not tensor.is_meta}
        aliases = {key: variable.key for key, tensor in replaced.items() if (variable := self.get(tensor))}
        tensors |= {key: tensor for key, tensor in replaced.items() if key not in aliases}
        snapshot = self._snapshots.take(_to_copy(key, tensor) for key, tensor in tensors.items())
        snapshot.arrays |= {key: snapshot.arrays[own] for key, own in aliases.items() if own in snapshot.arrays}
        return snapshot


def _to_copy(key: str, tensor: Tensor) -> VariableToCopy:
    return VariableToCopy(key, size_of(tensor), partial(array_of, tensor, copy=True))
