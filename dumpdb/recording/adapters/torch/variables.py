"""The tensors that outlast a step and change in place: parameters, buffers and the state of optimizers."""

import weakref
from dataclasses import dataclass

from torch import Tensor
from torch.nn.parameter import is_lazy

from dumpdb.recording.adapters.torch.arrays import array_of, is_plain
from dumpdb.recording.adapters.torch.models import Models, Naming
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.replay.buffer import State, Tape


@dataclass(eq=False, slots=True)
class Variable:
    """Its own key in a State."""

    tensor: "weakref.ref[Tensor]"
    name: str
    layer: str | None
    is_trained: bool = False  # An update has changed it.


class Variables(WeakIdDict[Variable]):
    def __init__(self, tape: Tape, models: Models) -> None:
        super().__init__()
        self._tape, self._models = tape, models
        self._trainable: list[Variable] = []

    def meet(self, tensor: Tensor, naming: Naming | None = None) -> Variable | None:
        if known := self.get(tensor):
            return known
        if is_lazy(tensor) or tensor.is_sparse or tensor.is_meta:
            return None
        if not is_plain(tensor):
            raise NotImplementedError(f"Variables of the type {type(tensor).__name__}, as under FSDP, are not covered.")
        variable = Variable(weakref.ref(tensor), *(naming or self._models.naming_of(tensor)))
        self.put(tensor, variable)
        self._tape.meet(variable, array_of(tensor, copy=True))
        if not naming and (tensor.is_floating_point() or tensor.is_complex()):
            self._trainable.append(variable)
        return variable

    def rename(self) -> None:
        """A parameter may have been met before its model was whole."""
        for tensor, variable in self.items():
            variable.name, variable.layer = self._models.known_naming_of(tensor) or (variable.name, variable.layer)

    def gradients(self) -> dict[Variable, Tensor]:
        return {
            variable: gradient
            for variable in self._trainable
            if (tensor := variable.tensor()) is not None and tensor.is_leaf and (gradient := tensor.grad) is not None
        }

    def state(self) -> State:
        self.sweep()
        self._trainable = [each for each in self._trainable if each.tensor() is not None]
        return {variable: array_of(tensor, copy=True) for tensor, variable in self.items() if not tensor.is_meta}
