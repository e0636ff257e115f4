"""The entries of a segment: the calls that the program made, and the facts that a replay needs beside them.

Their defaults are empty tuples and not lists, since each long-lived object costs the garbage collector time.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

from torch import Tensor

from dumpdb.recording.adapters.torch.model.variables import Variable
from dumpdb.recording.adapters.torch.segments.data_origins import DataOrigin
from dumpdb.recording.adapters.torch.segments.exec_context import ExecContext
from dumpdb.recording.trace.ops import Frame

TENSOR_HOLDERS = ("_parameters", "_buffers")  # The dictionaries in which a module keeps its variables.
BatchPosition = tuple[int | None, int | None]  # An epoch and a batch.
ParameterState = tuple[weakref.ref[Tensor], dict[str, Any]]  # A parameter, and its Python attributes at a call.


@dataclass(eq=False, slots=True)
class TensorSlot:
    """A placeholder for a tensor that an entry computes, or that the segment takes from outside.

    Entries refer to slots, so that they do not keep the program's tensors alive.
    """

    requires_grad: bool = False
    uses_data: bool = True  # False if it is computed only from variables and from literals in the program.
    # The name and stack of its call, and which output it is.
    produced_by: tuple[str, Sequence[Frame], int] | None = None
    name: str | None = None
    origin: DataOrigin | None = None  # For data from outside.
    variable: Variable | None = None  # Set if an optimizer later turns out to train the tensor.
    device: Any = None  # Of a tensor from outside, since its copy is kept on the host.

    @property
    def batch_position(self) -> BatchPosition | None:
        """The epoch and the batch, for data from a loader."""
        return self.origin.loaded.position if self.origin and self.origin.loaded else None


@dataclass(eq=False, slots=True)
class EscapedTensor:
    """A tensor with a graph that left a call through an attribute or a hook, and not as the call's result."""

    slot: TensorSlot
    node: tuple[int, int]  # Its autograd node, counted from the start of the call, and the index of the output.
    ordinal: int | None = None  # Its index among the results of all torch functions in the call, once known.


@dataclass(eq=False, slots=True)
class ModuleState:
    """The attributes of a module or an optimizer at the time of a call."""

    owner: Any
    attributes: dict[str, Any]
    frozen: Sequence[Tensor] = ()  # The module's variables that require no gradient.

    @property
    def parameters(self) -> Iterable[Any]:
        """The module's own parameters. A script module shows none."""
        holder = self.attributes.get("_parameters")
        return holder.values() if type(holder) is dict else ()


@dataclass(eq=False, slots=True)
class CallEntry:
    """One call of a module, an optimizer, a compiled function or a single op.

    In `args` and `kwargs`, variables appear as themselves, and all other tensors as slots.
    """

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    inputs: list[TensorSlot]
    exec_context: ExecContext
    stack: Sequence[Frame]
    called_within: str | None = None  # The public function that made this call, such as `Normal.log_prob`.
    module_states: Sequence[ModuleState] = ()
    parameter_states: Sequence[ParameterState] = ()
    # The tensors that the hooks of a backward pass left on parameters: each one's parameter, attribute and index.
    left_on_parameters: Sequence[tuple[tuple[Tensor, str, int], TensorSlot]] = ()
    outputs: Sequence[TensorSlot | None] = ()  # None for an output that is a variable.
    written: Sequence[TensorSlot] = ()  # The inputs that it changes in place.
    nodes: range = range(0)  # The sequence numbers of the autograd nodes that it created.
    escapes: tuple[EscapedTensor, ...] = ()
    has_raised: bool = False
    needs_gradients: bool = False  # It reads or clears the gradients of variables, or updates with them.

    @property
    def name(self) -> str:
        """The name of the module's class, or else of the function."""
        return (
            type(self.args[0]).__name__ if self.module_states and self.args else getattr(self.function, "__name__", "")
        )

    @property
    def public_function(self) -> str | None:
        """The name of the PyTorch function that the program called. One that is written in C++ has no stack frame."""
        is_builtin = isinstance(self.function, BuiltinFunctionType | MethodDescriptorType)
        is_public = is_builtin and not self.name.startswith("_") and not self.module_states
        return self.called_within or (self.name if is_public else None)


@dataclass(eq=False, slots=True)
class SavedGradients:
    """Copies of gradients that a replay of this segment cannot compute itself."""

    values: dict[Variable, Tensor | None]  # None means zeros.
    is_from_peers: bool = False  # They are averaged over the ranks. Otherwise they are left from the step before.


@dataclass(eq=False, slots=True)
class ReceivedTensor:
    """A copy of what a collective has written into a tensor, so that a replay needs no other rank."""

    target: TensorSlot | Tensor
    value: Tensor
    stack: Sequence[Frame]


@dataclass(eq=False, slots=True)
class Marker:
    """Says what a tensor means to the program, or what the program did about a bad value."""

    # loss: the target was differentiated.
    # result: the program read the target, which was bad.
    # write: the target has replaced a buffer.
    # skip: a gradient was bad, and the update was left out.
    # raise: the program rejected a bad value, by a test or an error.
    # peer: a gradient was bad, and another rank may have sent it.
    role: str
    target: TensorSlot | None = None
    name: str = ""  # The subject of a result, or the key of the buffer that the tensor has replaced.


Entry = CallEntry | SavedGradients | ReceivedTensor | Marker
