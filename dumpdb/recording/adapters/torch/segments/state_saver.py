"""Saves the Python attributes of modules and optimizers before a call, and registers their tensors as variables.

These are such things as `training`, a learning rate or a counter. They seldom change, so what was saved for an earlier
call is used again for as long as every attribute is still the same object.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from dumpdb.recording.adapters.torch.model.model_names import TensorName
from dumpdb.recording.adapters.torch.model.variables import Variables
from dumpdb.recording.adapters.torch.segments import program_rngs
from dumpdb.recording.adapters.torch.segments.entries import TENSOR_HOLDERS, ModuleState, TensorSlot
from dumpdb.recording.adapters.torch.segments.segment_builder import SegmentBuilder
from dumpdb.recording.adapters.torch.tensors.pytree import leaves

_CHANGING = program_rngs.KINDS | {Tensor}  # Attributes of these types need more than a shallow copy.
# A copy of an optimizer's state that has only these can be used again. Snapshots hold the elements of the tensors.
_REUSABLE_TYPES = frozenset({Tensor, int, float, bool, type(None)})
_MODULE_STATE_BYTES = 700  # An estimate of the memory that the copy of a module's attributes takes.
_requires_grad = attrgetter("requires_grad")


class _Contents:
    """Remembers which objects some dictionaries hold. The comparison runs no Python code for each value."""

    __slots__ = ("_dictionaries", "_lengths", "_values")

    def __init__(self, dictionaries: list[dict[Any, Any]]) -> None:
        self._dictionaries = dictionaries
        self._lengths = list(map(len, dictionaries))
        self._values = list(chain.from_iterable(map(dict.values, dictionaries)))

    def are_unchanged(self) -> bool:
        values = chain.from_iterable(map(dict.values, self._dictionaries))
        return list(map(len, self._dictionaries)) == self._lengths and all(map(is_, values, self._values))


@dataclass(eq=False, slots=True)
class SavedModules:
    """The attributes of a module and of all its submodules."""

    states: Sequence[ModuleState]
    parameters: Sequence[Any]
    # The rest tells whether these are still up to date. `contents` is None if they must be saved anew for each call.
    contents: _Contents | None = None
    requires_grad: Sequence[bool] = ()  # Of each of `variables`.
    variables: Sequence[Tensor] = ()
    other_tensors: Sequence[Tensor] = ()  # In plain attributes, such as masks.

    def is_up_to_date(self, builder: SegmentBuilder) -> bool:
        return (
            self.contents is not None
            and self.contents.are_unchanged()
            and list(map(_requires_grad, self.variables)) == self.requires_grad
            and not any(map(builder.belongs_to_step, self.other_tensors))
        )


class StateSaver:
    """Saves modules and optimizers. What it may use again is kept by the recent segments, and is freed with them."""

    def __init__(self, variables: Variables, on_new_buffer: Callable[[Module, str, Tensor], None]) -> None:
        """`on_new_buffer` gets each buffer that is not yet a variable."""
        self._variables = variables
        self._on_new_buffer = on_new_buffer

    def save_modules(self, root: Module, builder: SegmentBuilder, inputs: list[TensorSlot]) -> SavedModules:
        """Saves a module with its submodules. A tensor of this step that one of them holds is added to `inputs`."""
        saved: SavedModules | None = builder.saved_state_of(root)
        if not (saved and saved.is_up_to_date(builder)):
            saved = self._copy_modules(root, builder, inputs)
            builder.segment.size += _MODULE_STATE_BYTES * len(saved.states)
        builder.saved_states[id(root)] = root, saved
        return saved

    def save_optimizer(self, optimizer: Optimizer, builder: SegmentBuilder) -> ModuleState:
        """Returns an optimizer's attributes, and registers the tensors of its state as variables."""
        attributes = vars(optimizer).copy()
        attributes["param_groups"] = list(map(_with_cloned_tensors, optimizer.param_groups))
        live = optimizer.state  # The key, since a segment must not keep the optimizer itself alive.
        state, contents = builder.saved_state_of(live) or (None, None)
        if not (contents and contents.are_unchanged()):
            state, contents = self._copy_optimizer_state(live)
        builder.saved_states[id(live)] = live, (state, contents)
        attributes["state"] = state
        if "found_inf" in attributes:  # A scaler hands these to a fused optimizer.
            attributes = _with_cloned_tensors(attributes)
        return ModuleState(optimizer, attributes)

    def _copy_modules(self, root: Module, builder: SegmentBuilder, inputs: list[TensorSlot]) -> SavedModules:
        states = []
        dictionaries = []
        variables = list[Tensor]()
        other_tensors = []
        is_reusable = True
        waiting = [root]
        while waiting:
            module = waiting.pop()
            module = vars(module).get("_actual_script_module", module)  # Of torch.jit.trace.
            attributes = vars(module).copy()
            dictionaries += [vars(module), *(attributes[holder] for holder in ("_modules", *TENSOR_HOLDERS))]
            if not _CHANGING.isdisjoint(map(type, attributes.values())):
                for name, value in attributes.items():
                    if type(value) in program_rngs.KINDS:
                        attributes[name] = copy.deepcopy(value)
                        is_reusable = False
                    elif type(value) is Tensor and not self._variables.get(value):
                        other_tensors.append(value)
                        if builder.belongs_to_step(value):
                            attributes[name] = builder.add_input(value, inputs)
                            is_reusable = False
            own = []
            for holder in TENSOR_HOLDERS:
                tensors = dict(attributes[holder].items())
                for name, tensor in tensors.items():
                    if tensor is None:
                        continue
                    if holder == "_buffers" and not self._variables.get(tensor):
                        self._on_new_buffer(module, name, tensor)
                    if self._is_computed(tensor, builder):
                        tensors[name] = builder.add_input(tensor, inputs)
                        is_reusable = False
                    elif self._variables.register(tensor):
                        own.append(tensor)
                    else:  # Such as a lazy parameter, which becomes a variable later.
                        is_reusable = False
                if tensors and type(attributes[holder]) is dict:  # A script module's are views of its C++ object.
                    attributes[holder] = tensors
            variables += own
            states.append(ModuleState(module, attributes, [tensor for tensor in own if not tensor.requires_grad] or ()))
            if children := attributes["_modules"]:
                waiting += [child for child in children.values() if child is not None]
        parameters = [tensor for saved in states for tensor in saved.parameters]
        if not (is_reusable and all(isinstance(dictionary, dict) for dictionary in dictionaries)):
            return SavedModules(states, parameters)
        requires_grad = list(map(_requires_grad, variables))
        return SavedModules(states, parameters, _Contents(dictionaries), requires_grad, variables, other_tensors)

    def _is_computed(self, tensor: Tensor, builder: SegmentBuilder) -> bool:
        """Returns whether a module's parameter or buffer is a tensor of this step, and so no variable."""
        return (
            type(tensor) is Tensor and not self._variables.get(tensor) and bool(tensor.grad_fn or builder.has(tensor))
        )

    def _copy_optimizer_state(self, live: dict[Any, Any]) -> tuple[dict[Any, Any], _Contents | None]:
        """Returns a copy of an optimizer's state, and its contents unless it holds something that changes in place."""
        parts = {owner: part for owner, part in live.items() if type(part) is dict}
        for owner, part in parts.items():
            for name, value in part.items():
                for tensor in leaves(value):
                    if not self._variables.get(tensor):
                        known = self._variables.get(owner)
                        self._variables.register(tensor, TensorName(f"{known.name if known else 'optimizer'}.{name}"))
        is_reusable = isinstance(live, dict) and all(
            _REUSABLE_TYPES.issuperset(map(type, part.values())) for part in parts.values()
        )
        contents = _Contents([live, *parts.values()]) if is_reusable else None
        return {owner: part.copy() for owner, part in parts.items()}, contents


def _with_cloned_tensors(values: dict[str, Any]) -> dict[str, Any]:
    """Copies a dict and the tensors in it, since a scheduler changes a tensor learning rate in place."""
    if Tensor not in map(type, values.values()):
        return values.copy()
    return {name: value.clone() if type(value) is Tensor else value for name, value in values.items()}
