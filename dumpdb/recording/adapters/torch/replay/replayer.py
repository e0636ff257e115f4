"""Runs the entries of a segment again, with the program's own modules. Their variables hold a snapshot's values."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from dumpdb.recording.adapter import Segment
from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.capture import cuda_graphs
from dumpdb.recording.adapters.torch.model.sharding import local_part, reshard
from dumpdb.recording.adapters.torch.process_group import has_peers
from dumpdb.recording.adapters.torch.replay.module_state_swap import ModuleStateSwap
from dumpdb.recording.adapters.torch.replay.write_undo import WriteUndoMode
from dumpdb.recording.adapters.torch.segments import exec_context
from dumpdb.recording.adapters.torch.segments.entries import (
    CallEntry,
    Entry,
    Marker,
    ReceivedTensor,
    SavedGradients,
    TensorSlot,
)
from dumpdb.recording.adapters.torch.segments.parameter_attributes import tensor_at
from dumpdb.recording.adapters.torch.segments.program_rngs import ProgramRngs
from dumpdb.recording.adapters.torch.segments.segment_data import describe_feeds
from dumpdb.recording.adapters.torch.state.parameter_swap import ParameterSwap
from dumpdb.recording.adapters.torch.state.program_state import ProgramState
from dumpdb.recording.adapters.torch.state.snapshots import TorchSnapshot
from dumpdb.recording.adapters.torch.tensors.host_copies import wait_for_copies
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of, elements_of
from dumpdb.recording.adapters.torch.tensors.pytree import leaves, map_leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_freed
from dumpdb.recording.adapters.torch.tracing.joint_tracer import JointTracer, clear_grown_storages
from dumpdb.recording.adapters.torch.tracing.tracer import NoCollectivesMode, Tracer
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.hooks.patching import Patches
from dumpdb.recording.trace.ops import NO_CONTEXT, OpContext, Trace

_DIVERGED = "one of its modules behaves differently when it is run again"


class _OutputCollector(TorchFunctionMode):  # type: ignore[misc]
    """A function mode that keeps every tensor that a PyTorch function returns during a call."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.seen += leaves(result)
        return result


class TorchReplayer:
    """Implements `Replayer` for a whole snapshot: it repeats every entry, including the update."""

    is_on_host = False  # Whether it leaves the variables' device alone.

    def __init__(
        self, snapshot: TorchSnapshot, state: ProgramState, directory: Path, generators: ProgramRngs | None
    ) -> None:
        """`generators` are restored after each segment. A forked process passes None, as it need not undo anything."""
        self._swap = ParameterSwap(snapshot, state.variables, directory, self.is_on_host)
        self._state = state
        self._variables = state.variables
        self._directory = directory
        self._generators = generators
        self._has_peers = has_peers()
        self._is_together = state.variables.sharding.replays_together
        self._replaced: dict[str, Tensor] = {}  # The tensors that have taken the place of buffers, by their keys.
        self._tracer: Tracer | None = None
        self._values: dict[TensorSlot, Tensor] = {}  # The replay's tensor for each slot.
        self._given: dict[Any, Tensor] = {}  # The saved inputs of the running segment.
        self._installed = ModuleStateSwap(self._resolve)

    def snapshot(self) -> TorchSnapshot:
        swapped = self._swap.snapshot()
        return swapped.updated({key: array_of(tensor, copy=True) for key, tensor in self._replaced.items()})

    def run(self, segment: Segment, trace: Trace | None = None) -> None:
        self._use_trace(trace)
        self._given = segment.given
        wait_for_copies()
        if self._is_together:
            reshard(self._state.models.modules())
        with exec_context.clean_context(), self._without_side_effects(), self._swap.in_place(), ExitStack() as stack:
            stack.callback(self._installed.undo)
            if self._generators:  # This is the job's own process.
                stack.enter_context(self._generators.kept())
                if not self.is_on_host and (shared := self._swap.unswapped()):
                    writes = WriteUndoMode(shared)
                    stack.callback(writes.undo)
                    stack.enter_context(writes)
            if self._tracer:
                for _, variable in self._variables.items():
                    if (values := variable.values()) is not None:
                        self._tracer.storages.of(values).variable = variable
            self._run_entries(segment)
        if self._tracer:
            segment.epoch, segment.batch = self._tracer.find_bad_batch((segment.epoch, segment.batch))
            with torch._C.DisableTorchFunction():
                describe_feeds(self._tracer.trace, self._tracer.feed_slots)

    def _use_trace(self, trace: Trace | None) -> None:
        """Creates the tracer for `trace`. If the last segment had the same trace, keeps its tensors, detached."""
        if self._tracer and self._tracer.trace is trace:
            self._values = {
                slot: tensor.detach().requires_grad_(tensor.requires_grad) for slot, tensor in self._values.items()
            }
        else:
            tracer_type = JointTracer if self._is_together else Tracer
            self._tracer = tracer_type(trace, self._state.models) if trace else None
            self._values = {}

    def _run_entries(self, segment: Segment) -> None:
        for entry in segment.entries:
            self._run_entry(entry)

    def _run_entry(self, entry: Entry) -> None:
        if isinstance(entry, CallEntry):
            self._call(entry)
        elif isinstance(entry, SavedGradients):
            self._set_gradients(entry)
        elif isinstance(entry, ReceivedTensor):
            self._receive(self._resolve(entry.target), entry.value, OpContext(stack=entry.stack))
        elif entry.role == "write" and entry.target:
            self._replace_buffer(entry.name, self._resolve(entry.target))
        elif self._tracer and entry.role != "peer":
            self._mark(entry, self._tracer)

    @contextmanager
    def _without_side_effects(self) -> Iterator[None]:
        """Disables `torch.save`, CUDA graphs, and DistributedDataParallel's exchanges with other ranks.

        `torch.save` needs this because it writes its files without Python's `open`.
        """
        with Patches() as patches:
            patches.set(torch, "save", lambda *_, **__: None)
            cuda_graphs.refuse_replays(patches)
            if self._has_peers:
                patches.set(DistributedDataParallel, "forward", forward_alone)
            if self._is_together:
                clear_grown_storages(patches)
            yield

    def _resolve(self, value: TensorSlot | Tensor) -> Tensor:
        """Returns the replay's tensor for a slot or a program tensor. The latter is cloned unless it is a variable."""
        if isinstance(value, Tensor):
            is_shared = isinstance(value, Parameter) or self._variables.get(value) or is_freed(value)
            return value if is_shared else value.detach().clone()
        if value.variable and (tensor := value.variable.tensor()) is not None:
            return tensor
        if value not in self._values:
            if value not in self._given:
                raise UnreplayableError(_DIVERGED)
            given = self._given[value]
            copy = given.to("cpu" if self.is_on_host else value.device, copy=not is_freed(given))
            tensor = self._values[value] = copy.requires_grad_(value.requires_grad)
            if self._tracer:
                self._tracer.storages.of(tensor).given = value
        return self._values[value]

    def _call(self, call: CallEntry) -> None:
        """Replays a call, and stores its outputs under their slots. A call that raised in the job may raise again."""
        if any(escape.ordinal is None for escape in call.escapes):
            self._find_escapes(call)
        outputs = _OutputCollector()
        try:
            result = self._run(call, self._tracer, outputs if call.escapes else nullcontext())
        except Exception:
            if call.has_raised:
                return
            raise
        tensors = leaves(result)
        if len(tensors) != len(call.outputs) and not call.has_raised:
            raise UnreplayableError(_DIVERGED)
        self._values.update((slot, tensor) for slot, tensor in zip(call.outputs, tensors, strict=False) if slot)
        self._values.update((escape.slot, outputs.seen[escape.ordinal or 0]) for escape in call.escapes)
        for place, slot in call.left_on_parameters:
            if (left := tensor_at(*place)) is not None:
                self._values[slot] = left
        if self._tracer and getattr(call.function, "__name__", None) == "__set__":
            self._follow_new_data(call, self._tracer)

    def _run(self, call: CallEntry, tracer: Tracer | None, mode: AbstractContextManager[Any]) -> Any:
        """Calls an entry's function with its saved attributes and settings, inside `mode`, and returns the result."""
        args, kwargs = map_leaves((call.args, call.kwargs), TensorSlot, self._resolve)
        self._installed.install(call)
        dispatch_mode: NoCollectivesMode | None = tracer
        if not tracer and self._has_peers and not self._is_together:
            dispatch_mode = NoCollectivesMode()
        if tracer:
            tracer.outer_frame = sys._getframe()
            tracer.outer_stack = call.stack
            tracer.outer_function = call.public_function
        # Compiled code would hide its ops from the modes, and a CUDA graph would write to the program's tensors.
        is_eager = dispatch_mode or call.escapes or private_api.may_compile_to_graphs()
        stance = torch.compiler.set_stance("force_eager" if is_eager else "eager_on_recompile")
        buffers = self._buffers_of(call)
        with stance, call.exec_context.restored(), dispatch_mode or nullcontext(), mode:
            result = call.function(*args, **kwargs)
        for key, tensor in self._buffers_of(call).items():
            if tensor is not buffers.get(key):
                self._replace_buffer(key, tensor)
        return result

    def _buffers_of(self, call: CallEntry) -> dict[str, Tensor]:
        """Returns the buffers of a call's modules and the state of its optimizers, by their keys."""
        holders: list[tuple[Any, Any]] = []  # Each module or parameter, with its tensors by name.
        for saved in call.module_states:
            if isinstance(saved.owner, Optimizer):
                holders += saved.owner.state.items()
            else:
                holders.append((saved.owner, getattr(saved.owner, "_buffers", {})))
        buffers = {}
        for holder, tensors in holders:
            if hasattr(tensors, "items"):
                for name, tensor in tensors.items():
                    if isinstance(tensor, Tensor) and (key := self._state.key_in(holder, name)):
                        buffers[key] = tensor
        return buffers

    def _replace_buffer(self, key: str, tensor: Tensor) -> None:
        """Notes that a tensor has replaced a buffer, and traces that as a write."""
        self._replaced[key] = tensor
        if self._tracer:
            self._tracer.add_write(
                key, self._variables.name_of(key), (self._tracer.output_of(tensor), None), NO_CONTEXT
            )

    def _find_escapes(self, call: CallEntry) -> None:
        """Locates the tensors that left a call through an attribute or a hook, by matching their autograd nodes.

        This runs the call once more, on copies of the variables. That run is not traced, since only then does autograd
        number its nodes as it did in the job.
        """
        first = private_api.next_node_number()
        outputs = _OutputCollector()
        with ParameterSwap(self.snapshot(), self._variables, self._directory, self.is_on_host).in_place():
            self._run(call, None, outputs)
        ordinals = {
            (tensor.grad_fn._sequence_nr() - first, tensor.output_nr): ordinal
            for ordinal, tensor in enumerate(outputs.seen)
            if tensor.grad_fn
        }
        for escape in call.escapes:
            if escape.node not in ordinals:
                raise UnreplayableError("a tensor leaves a module other than as its result, and cannot be found again")
            escape.ordinal = ordinals[escape.node]

    def _follow_new_data(self, call: CallEntry, tracer: Tracer) -> None:
        """Traces `parameter.data = ...` as a write, since no op shows such an update."""
        tensor = call.args[0]
        if self._variables.get(tensor) and not (storage := tracer.storages.of(tensor)).variable:
            output = tracer.output_of(tensor)
            storage.variable = self._variables.get(tensor)
            storage.note(tensor, output, is_written=True)
            assert storage.variable
            tracer.add_write(
                storage.variable, storage.variable.name, (output, elements_of(tensor)), OpContext(stack=call.stack)
            )

    def _set_gradients(self, entry: SavedGradients) -> None:
        """Gives variables the gradients that the job saved for them."""
        for variable, value in entry.values.items():
            if (tensor := variable.tensor()) is None:
                continue
            if entry.is_from_peers and tensor.grad is not None and value is not None and not value.is_sparse:
                self._receive(tensor.grad, value, OpContext(variable.layer, "backward"))
            else:
                tensor.grad = torch.zeros_like(tensor) if value is None else value.to(tensor.device, copy=True)

    def _receive(self, tensor: Tensor, value: Tensor, context: OpContext) -> None:
        """Overwrites a tensor with what a collective put into it in the job."""
        sent = [self._tracer.output_of(tensor)] if self._tracer else []
        tensor.data.copy_(value)
        if self._tracer:
            self._tracer.add_received(tensor, sent, context)

    def _mark(self, mark: Marker, tracer: Tracer) -> None:
        """Adds to the trace what a marker says: a skipped update, an error, a metric or a loss."""
        if mark.role == "skip":
            gradients = [output for output in tracer.trace.bad_outputs() if output.node.context.phase == "backward"]
            if gradients:
                tracer.trace.add("skip", "skip", [(gradients[-1], None)], context=OpContext(phase="update"))
        elif mark.target is None:
            tracer.trace.blame_guard(tracer.trace.bad_outputs())
        elif mark.role == "result":
            tracer.trace.mark_result(tracer.output_of(local_part(self._resolve(mark.target))), mark.name)
        else:
            tracer.trace.add_endpoint(mark.role, tracer.output_of(local_part(self._resolve(mark.target))))


def forward_alone(model: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """Replaces DistributedDataParallel's `forward`. It moves the inputs to the device too, but exchanges nothing."""
    if model.device_ids:
        device = next(model.parameters()).device
        args, kwargs = map_leaves((args, kwargs), Tensor, lambda tensor: tensor.to(device))
    return model.module(*args, **kwargs)
