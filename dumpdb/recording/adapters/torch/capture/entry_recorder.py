"""Turns the program's calls and ops into the entries of a segment.

A *call* is an outermost call of a module, an optimizer or a compiled function, and is always recorded. An *op* is a
PyTorch function that the program calls between those. Ops that only prepare data are left out, and their results are
copied as inputs when an entry uses them.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.capture.steps import StepTracker
from dumpdb.recording.adapters.torch.model.model_names import ModelNames, name_in_program, name_of_array
from dumpdb.recording.adapters.torch.model.variables import Variables
from dumpdb.recording.adapters.torch.op_context import call_site, stack_of
from dumpdb.recording.adapters.torch.segments import parameter_attributes
from dumpdb.recording.adapters.torch.segments.data_origins import note_origins, note_store
from dumpdb.recording.adapters.torch.segments.entries import CallEntry, ModuleState, ReceivedTensor, TensorSlot
from dumpdb.recording.adapters.torch.segments.exec_context import ExecContext, RngState
from dumpdb.recording.adapters.torch.segments.function_kinds import FunctionInfo, FunctionKind
from dumpdb.recording.adapters.torch.segments.segment_builder import SegmentBuilder, mark_assignment
from dumpdb.recording.adapters.torch.segments.state_saver import StateSaver
from dumpdb.recording.adapters.torch.state.program_state import ProgramState
from dumpdb.recording.adapters.torch.tensors.host_copies import copy_to_host
from dumpdb.recording.adapters.torch.tensors.pytree import leaves, map_leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_bad, is_plain
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.metrics.nan_errors import is_about_a_bad_value

_TRIAL_CALLS = 3  # After this many calls it is known whether a function draws from Python's or NumPy's generator.
_MOST_SET_UP_OPS = 1000  # Recorded before training begins.
_MOST_RECEIVED = (
    1000  # Elements of a collective's result that are copied after a backward pass under partial snapshots.
)
_WRITES = (FunctionKind.WRITE, FunctionKind.STORE)
_NEVER_RECORDED = (FunctionKind.READ, FunctionKind.COLLECTIVE)
_COMPUTE = FunctionKind.COMPUTE  # Looking up a member of an Enum is slow.
_requires_grad = attrgetter("requires_grad")
Arguments = tuple[Sequence[Any], dict[str, Any]]


class EntryRecorder:
    """Decides which ops belong in the current segment, and adds the entries to it."""

    def __init__(self, steps: StepTracker, variables: Variables, models: ModelNames, state: ProgramState) -> None:
        self.has_begun = False  # Whether the program has made its first call, or built a graph. Before that it sets up.
        self.has_failed_on_bad_input = (
            False  # Whether the latest entry raised an error, and had a NaN in its arguments.
        )
        self._steps = steps
        self._variables = variables
        self._models = models
        self._state = state
        self._saver = StateSaver(variables, self._on_new_buffer)
        self._parameter_attributes = parameter_attributes.ParameterAttributes()
        self._on_parameters: WeakIdDict[bool] = WeakIdDict()  # The tensors in their attributes before a backward pass.
        self._bad_buffers: set[str] = set()  # The keys of buffers that were replaced by a bad tensor.
        # By callee: how many calls have left Python's and NumPy's generators alone. It is negative once one has not.
        self._calls_without_draws: Counter[Hashable] = Counter()
        self._names: dict[Hashable, str] = {}  # The names of inputs, by the call site that takes them.

    def begin_op(
        self, function: Callable[..., Any], info: FunctionInfo, args: Any, kwargs: Any, frame: FrameType
    ) -> CallEntry | None:
        """Returns the entry for an op that is about to run, or None if it is left out and its result counts as data."""
        kind = info.kind
        if not self.has_begun or kind in _NEVER_RECORDED:
            return None
        if kind is _COMPUTE and (call := self._call_within_segment(function, info, args, kwargs, frame)):
            return call
        steps = self._steps
        tensors = leaves((args, kwargs) if kwargs else args)
        targets = leaves(kwargs.get("out", args[:1])) if kind in _WRITES or "out" in kwargs else []
        if targets:
            self._variables.before_write(targets)
        # Random numbers count as data, unless the op is given a bad mean or deviation and so is at fault itself.
        draws_badly = info.draws and not tensors and not all(map(math.isfinite, leaves([args, kwargs], float)))
        if not (self._belongs_in_segment(kind, tensors) or draws_badly):
            return None
        if kind is FunctionKind.BACKWARD:
            steps.before_backward()
        elif kind is FunctionKind.FLAG:
            steps.before_new_leaf()
        elif steps.trains and targets:
            with torch.no_grad():
                steps.before_write(targets)
        steps.may_have_cleared |= kind in (FunctionKind.GRADIENT, FunctionKind.FLAG)
        rng_state = RngState.now(with_python=False) if info.draws or kind is FunctionKind.BACKWARD else None
        call = self._new_call(steps.builder, function, args, kwargs, rng_state)
        if kind is FunctionKind.BACKWARD:
            self._before_backward(call)
        elif kind in _WRITES or kind is FunctionKind.FLAG:
            call.written = leaves(call.args[:1], TensorSlot)
        call.needs_gradients = kind is FunctionKind.GRADIENT or (
            steps.trains and any(map(self._variables.get, targets))
        )
        return call

    def _call_within_segment(
        self, function: Callable[..., Any], info: FunctionInfo, args: Any, kwargs: Any, frame: FrameType
    ) -> CallEntry | None:
        """Returns the entry for an op that only computes with tensors of this segment, or None for any other op.

        Most ops are of this kind. They can neither begin nor end a step, so they need none of the other checks.
        """
        slot_of = self._steps.builder.slot_of
        inputs: list[Any] = []

        def to_slot(tensor: Tensor) -> TensorSlot | None:
            inputs.append(slot := slot_of(tensor))
            return slot

        saved_args = map_leaves(args, Tensor, to_slot)
        saved_kwargs = map_leaves(kwargs, Tensor, to_slot) if kwargs else {}
        if not inputs or None in inputs or "out" in kwargs:
            return None
        context = ExecContext.now(RngState.now(with_python=False) if info.draws else None)
        return CallEntry(function, saved_args, saved_kwargs, inputs, context, *call_site(frame))

    def end_op(
        self, call: CallEntry | None, function: Any, info: FunctionInfo, arguments: Arguments, result: Any
    ) -> None:
        """Adds the entry of an op that has run. If the op has none, notes what it means for later entries."""
        kind = info.kind
        args, kwargs = arguments
        steps = self._steps
        steps.scalar_reads.follow(arguments, result)
        if call and kind is _COMPUTE:
            self._add_call(steps.builder, call, result)
            steps.averages.follow(args, result)
            if info.compares:
                self._note_comparison(info, leaves(arguments))
            return
        is_literal = kind in (FunctionKind.DATA, FunctionKind.FILL) and self._note_literal(arguments, result)
        if kind in _WRITES and args:
            steps.history.uses_data.drop(args[0])
        if kind is FunctionKind.STORE:
            note_store(steps.history.origins, function, args)
        if call:
            self._add_call(steps.builder, call, result, is_container=kind is FunctionKind.FILL and not is_literal)
            if kind not in (FunctionKind.GRADIENT, FunctionKind.BACKWARD):
                steps.averages.follow(args, result)
            if kind is FunctionKind.BACKWARD:
                self._end_backward(call, args, kwargs, result)
            elif kind in _WRITES:
                steps.after_write()
            elif kind is FunctionKind.TEST:
                self._note_comparison(info, leaves(arguments))
            elif kind is FunctionKind.ALIAS:  # A write through `.data` leaves no trace on the variable.
                self._forget_norms(args[:1])
        elif kind is FunctionKind.GRADIENT and result is not None:
            steps.history.uses_data.put(result, False)  # If it is bad, the step that computed it has reported that.
        elif not self.has_begun:
            self._end_set_up_op(function, kind, arguments, result)
        elif kind is FunctionKind.READ:
            steps.scalar_reads.read(args[0], result)
        elif kind is FunctionKind.COLLECTIVE:
            self._receive(leaves(args[:1] or kwargs))
        elif kind in (FunctionKind.MOVE, FunctionKind.DATA):
            self._pass_data_on(function, arguments, leaves(result))

    def _forget_norms(self, targets: Iterable[Tensor]) -> None:
        """Drops the cached norms of variables, given as tensors or views, for a write that bumps no version."""
        for target in targets:
            if variable := self._variables.get(target) or self._variables.get(target._base):
                self._steps.metrics.forget_norm(variable)

    def _note_comparison(self, info: FunctionInfo, operands: list[Tensor]) -> None:
        """Counts `loss < best` as reading a metric, and `loss != loss` or `isnan(loss)` as testing a loss."""
        for tensor in operands:
            if not info.is_inequality:
                self._steps.scalar_reads.test(tensor)
            elif tensor.numel() == 1:
                self._steps.scalar_reads.read(tensor)

    def begin_call(self, function: Callable[..., Any], args: Any, kwargs: Any, owners: Iterable[Any]) -> CallEntry:
        """Returns the entry for a call that is about to run. `owners` are the modules and optimizers that it uses."""
        self.has_begun = True
        builder = self._steps.builder
        callee = _callee_key(function, args)
        rng_state = RngState.now(with_python=self._calls_without_draws[callee] < _TRIAL_CALLS)
        call = self._new_call(builder, function, args, kwargs, rng_state)
        call.module_states = []
        parameters: list[Tensor | None] = []
        for owner in owners:
            if isinstance(owner, Optimizer):
                call.module_states.append(self.state_of_optimizer(owner))
            else:
                self.register_module(owner)
                saved = self._saver.save_modules(owner, builder, call.inputs)
                call.module_states += saved.states
                parameters += saved.parameters
        call.parameter_states = self._parameter_attributes.save(parameters) or ()
        call.nodes = range(private_api.next_node_number(), 0)  # `end_call` sets its end.
        return call

    def state_of_optimizer(self, optimizer: Optimizer) -> ModuleState:
        """Registers an optimizer, and returns its saved attributes."""
        self._state.note_optimizer(optimizer)
        return self._saver.save_optimizer(optimizer, self._steps.builder)

    def begin_gradient_utility(self, function: Callable[..., Any], args: Any, kwargs: Any) -> CallEntry:
        """Returns the entry for `zero_grad` or `clip_grad_norm_`."""
        call = self._new_call(self._steps.builder, function, args, kwargs, None)
        call.needs_gradients = True
        return call

    def end_call(self, call: CallEntry, result: Any) -> None:
        """Adds the entry of a call that has returned."""
        has_grad = call.exec_context.has_grad
        if rng_state := call.exec_context.rng_state:  # A gradient utility has none.
            call.nodes = range(call.nodes.start, private_api.next_node_number())
            if rng_state.python_and_numpy:
                callee = _callee_key(call.function, call.args, has_grad)
                if rng_state.has_python_drawn():
                    self._calls_without_draws[callee] = -sys.maxsize
                else:
                    self._calls_without_draws[callee] += 1
        self._add_call(self._steps.builder, call, result)
        if has_grad and call.module_states and any(slot and slot.requires_grad for slot in call.outputs):
            self._steps.scalar_reads.on_forward(call.stack, call.module_states[0].attributes.get("training", True))

    def before_conversion(self, module: Module) -> None:
        """Registers the buffers that `module.half()` or the like will replace, so that their casts are recorded."""
        if not self.has_begun:
            return
        for name, tensor in module._buffers.items():
            if tensor is not None and self._state.key_in(module, name) and not self._steps.builder.has(tensor):
                self._variables.register(tensor)

    def before_loading(self, module: Module, loaded_names: Container[str]) -> None:
        """Handles `load_state_dict`. A model that is loaded after training has begun is registered at once.

        It may be saved without ever being called, as an average of checkpoints is.
        """
        self._variables.note_finite(module.buffers())
        if self.has_begun:
            self.register_module(module)
        else:
            named = (*module.named_parameters(), *module.named_buffers())
            loaded = (tensor for name, tensor in named if name in loaded_names)
            self._variables.note_loading(loaded, stack_of(sys._getframe()))

    def after_conversion(self, module: Module) -> None:
        """Checks the buffers that `module.half()` or the like has just replaced."""
        for name, tensor in module._buffers.items():
            if tensor is not None and self._steps.builder.output_slot_of(tensor):
                self._on_new_buffer(module, name, tensor)

    def fail(self, call: CallEntry, arguments: Arguments, error: BaseException) -> None:
        """Adds the entry of a call or an op that has raised an error."""
        call.has_raised = True
        self._steps.has_graph |= call.exec_context.has_grad
        self._steps.builder.add(call)
        if call.exec_context.has_grad and is_about_a_bad_value(error):
            self._steps.scalar_reads.on_error_about_nan(call.stack)
        self.has_failed_on_bad_input = any(tensor.isnan().any() for tensor in leaves(arguments) if is_bad(tensor))

    def register_module(self, module: Module) -> None:
        """Names a module that is new, and notes the first values of its model."""
        if self._models.register(module):
            self._variables.sharding.note_model(module)
            self._variables.rename()
            self._state.note_models()

    def _belongs_in_segment(self, kind: FunctionKind, tensors: list[Tensor]) -> bool:
        """Returns whether to record an op on these operands. If the op starts the next step, this ends the segment."""
        steps = self._steps
        variables = self._variables
        builder = steps.builder
        if kind is FunctionKind.GRADIENT:
            return steps.trains and bool(variables.get(tensors[0]) or builder.has(tensors[0]))
        if kind is FunctionKind.HOOK:  # A variable keeps its hooks, so a replay must not add them again.
            return not tensors[0].is_leaf or builder.output_slot_of(tensors[0]) is not None
        if not tensors:
            if kind in (FunctionKind.DATA, FunctionKind.FILL):
                steps.before_data()
            return kind is FunctionKind.FILL
        if kind is FunctionKind.DATA:
            return any(map(builder.has, tensors))

        has_grad = torch.is_grad_enabled()
        has_known_operand = False
        graph_variables = []  # The variables that the op builds a graph on.
        for tensor in tensors:
            if builder.has(tensor):
                has_known_operand = True
            elif variable := variables.get(tensor):
                has_known_operand = True
                if has_grad and tensor.requires_grad:
                    graph_variables.append(variable)
            elif _is_parameter(tensor):
                if not (steps.trains or kind is FunctionKind.COMPUTE or (kind is FunctionKind.MOVE and has_grad)):
                    return False  # A model is being built or loaded.
                has_known_operand = bool(variables.register(tensor))
        if graph_variables and steps.trains and kind in (FunctionKind.COMPUTE, FunctionKind.MOVE):
            steps.before_use(graph_variables)
        elif not has_known_operand:
            steps.before_data()

        # Moving data is left out unless it involves a recorded tensor. `builder` may have been closed just above.
        if kind in (FunctionKind.MOVE, FunctionKind.STORE) and not any(tensor.requires_grad for tensor in tensors):
            sources = tensors if kind is FunctionKind.MOVE and tensors[-1].is_floating_point() else tensors[:1]
            return any(
                steps.builder.has(source) or variables.get(source) or steps.history.has(source) for source in sources
            )
        return True

    def _new_call(
        self, builder: SegmentBuilder, function: Any, args: Any, kwargs: Any, rng_state: RngState | None
    ) -> CallEntry:
        """Returns an entry whose arguments have slots in place of all tensors that are not variables."""
        inputs = list[TensorSlot]()
        stack, called_within = call_site(sys._getframe(2))

        def to_argument(tensor: Tensor) -> Any:
            if slot := builder.slot_of(tensor):
                inputs.append(slot)
                return slot
            if self._variables.get(tensor) or (_is_parameter(tensor) and self._variables.register(tensor)):
                return tensor
            slot = builder.add_input(tensor, inputs)
            if slot.origin and slot.origin.parents and not slot.origin.loaded and tensor.ndim:
                slot.origin.find_table(lambda table: name_in_program(table, sys._getframe()))
            if not slot.name and tensor.ndim:
                slot.name = self._name_of(tensor, (*stack[-1:], function, len(inputs)))
            return slot

        saved_args = map_leaves(args, Tensor, to_argument)
        saved_kwargs = map_leaves(kwargs, Tensor, to_argument) if kwargs else {}
        return CallEntry(function, saved_args, saved_kwargs, inputs, ExecContext.now(rng_state), stack, called_within)

    def _name_of(self, tensor: Tensor, call_site: Hashable) -> str:
        """Returns the program's name for an input, or for the tensor it was selected from. It is cached by site."""
        if call_site not in self._names:
            name = name_in_program(tensor, sys._getframe())
            origin = self._steps.history.origins.get(tensor)
            for ancestor in reversed(list(origin.ancestors())) if origin else ():
                if not name and (source := ancestor.tensor()) is not None:
                    name = name_in_program(source, sys._getframe())
            self._names[call_site] = name or name_of_array(tensor, sys._getframe()) or "input"
        return self._names[call_site]

    def _note_literal(self, arguments: Arguments, result: Any) -> bool:
        """Returns whether an op made a scalar from a literal NaN or infinity. If so, marks the value as intended."""
        numbers = leaves(arguments, float) if isinstance(result, Tensor) and result.numel() == 1 else ()
        if is_literal := not all(map(math.isfinite, numbers)):
            self._steps.history.uses_data.put(result, False)
        return is_literal

    def _on_new_buffer(self, module: Module, name: str, tensor: Tensor) -> None:
        """Handles a buffer that an assignment or a cast has replaced. If it is bad, the state is checked soon."""
        if (key := self._state.key_in(module, name)) and key not in self._bad_buffers and is_bad(tensor):
            self._bad_buffers.add(key)
            self._steps.needs_snapshot = True
            mark_assignment((self._steps.builder, *self._steps.history.builders), key, tensor)

    def _add_call(self, builder: SegmentBuilder, call: CallEntry, result: Any, is_container: bool = False) -> None:
        outputs = leaves(result)
        self.has_failed_on_bad_input = False
        self._steps.has_graph = self._steps.has_graph or any(map(_requires_grad, outputs))
        if any(map(self._variables.get, outputs)):
            outputs = [None if self._variables.get(output) else output for output in outputs]
        builder.add_call(call, outputs, is_container)

    def _before_backward(self, call: CallEntry) -> None:
        """Saves what the hooks of a backward pass may read."""
        builder = self._steps.builder
        if self._steps.retains_graph:  # The program may have switched its hooks off since the first pass.
            calls = (entry for entry in builder.segment.entries if isinstance(entry, CallEntry) and entry.module_states)
            call.module_states = [
                saved
                for owner in dict.fromkeys(entry.module_states[0].owner for entry in calls)
                if isinstance(owner, Module)
                for saved in self._saver.save_modules(owner, builder, call.inputs).states
            ]
        call.parameter_states = self._parameter_attributes.save(self._variables.trainable_tensors())
        self._on_parameters = WeakIdDict()
        for _, tensor in parameter_attributes.tensors_on(call.parameter_states):
            self._on_parameters.put(tensor, True)

    def _follow_tensors_on_parameters(self, call: CallEntry) -> None:
        """Counts what a backward pass has left on parameters, such as per-sample gradients, as its outputs."""
        builder = self._steps.builder
        states = self._parameter_attributes.save(self._variables.trainable_tensors())
        call.left_on_parameters = [
            (place, builder.add_side_output(tensor))
            for place, tensor in parameter_attributes.tensors_on(states)
            if not (self._on_parameters.get(tensor) or builder.has(tensor) or self._variables.get(tensor))
        ]

    def _end_backward(self, call: CallEntry, args: Any, kwargs: Any, result: Any) -> None:
        """Reports `backward()`, or a `torch.autograd.grad` that returned `result`, to the step tracker."""
        steps = self._steps
        targets = leaves(args[0] if args else kwargs.get("tensors", kwargs.get("outputs")))
        self._follow_tensors_on_parameters(call)
        with torch.no_grad():
            if result is None:
                steps.after_backward(call.stack, targets)
                steps.retains_graph = bool(kwargs.get("retain_graph"))
                return
            inputs = leaves(args[1] if len(args) > 1 else kwargs.get("inputs"))
            gradients = {
                self._variables.get(tensor): gradient
                for tensor, gradient in zip(inputs, result, strict=False)
                if gradient is not None
            }
            is_for_variables = any(map(_is_parameter, leaves(args[1:2]))) and None not in gradients
            if is_for_variables and not kwargs.get("create_graph"):
                steps.after_backward(call.stack, targets, gradients)  # type: ignore[arg-type]
            else:
                steps.builder.copy_producers_of(filter(None, map(steps.builder.slot_of, targets)))
                steps.after_returned_gradients(leaves(result), call.stack)

    def _end_set_up_op(self, function: Any, kind: FunctionKind, arguments: Arguments, result: Any) -> None:
        """Handles an op before training has begun. Records it as a possible cause if it puts bad values into the data.

        An op that builds an autograd graph marks the start of training. A NaN that the program writes into its data
        itself counts as bad data, and not as the fault of an op.
        """
        set_up = self._steps.history.set_up
        outputs = leaves(result)
        if kind in _WRITES:
            for target in filter(set_up.has, leaves(arguments[0][:1])):
                if not is_bad(target):  # The program has repaired it.
                    set_up.forget(target)
        elif kind in (FunctionKind.COMPUTE, FunctionKind.MOVE):
            if any(output.grad_fn for output in outputs):
                self.has_begun = True
                builder = self._steps.builder
                self._add_call(builder, self._new_call(builder, function, *arguments, None), result)
            elif self._makes_bad_data(function, kind, arguments, outputs):
                set_up.add_call(self._new_call(set_up, function, *arguments, None), outputs)
            elif kind is FunctionKind.MOVE:
                self._pass_data_on(function, arguments, outputs)

    def _makes_bad_data(self, function: Any, kind: FunctionKind, arguments: Arguments, outputs: list[Tensor]) -> bool:
        """Returns whether an op before training computes a bad value from finite inputs, or passes such a value on."""
        set_up = self._steps.history.set_up
        if len(set_up.segment.entries) >= _MOST_SET_UP_OPS:
            return False
        tensors = leaves(arguments)
        if any(map(set_up.output_slot_of, tensors)):
            return any(map(is_bad, outputs))
        if kind is not FunctionKind.COMPUTE or not tensors or not any(map(is_bad, outputs)):
            return False
        has_nan_literal = any(map(math.isnan, leaves(arguments, float)))
        is_uninitialised = "empty" in getattr(function, "__name__", "")
        return not (has_nan_literal or is_uninitialised or any(map(is_bad, tensors)))

    def _pass_data_on(self, function: Any, arguments: Arguments, outputs: list[Tensor]) -> None:
        """Labels the outputs of an unrecorded op with the batch, or the source tensor, of its first argument."""
        note_origins(self._steps.history.origins, function, *arguments, outputs, self.has_begun)
        for output in outputs:
            if output.requires_grad and output.is_leaf and type(output) is Tensor:  # An input, not a parameter.
                self._steps.builder.add_input(output, []).name = "input"

    def _receive(self, tensors: list[Tensor]) -> None:
        """Copies what a collective has written into tensors of this segment or into variables."""
        builder = self._steps.builder
        self._variables.before_write(tensors)
        self._forget_norms(tensors)
        if self._state.snapshots.is_partial:  # A partial replay ends before the gradients are averaged.
            tensors = [tensor for tensor in tensors if tensor.numel() < _MOST_RECEIVED or not self._steps.trains]
        for tensor in filter(is_plain, tensors):
            target = tensor if self._variables.get(tensor) else builder.slot_of(tensor)
            if target is not None:
                builder.add(ReceivedTensor(target, copy_to_host(tensor), stack_of(sys._getframe())))
                builder.segment.size += tensor.nbytes


def _is_parameter(tensor: Tensor) -> bool:
    """Returns whether a tensor is a Parameter, or a plain leaf that requires a gradient."""
    return isinstance(tensor, Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _callee_key(function: Any, args: Sequence[Any], has_grad: bool | None = None) -> Hashable:
    """Returns a key for calls that behave alike: the owner's class or the function's name, and grad mode."""
    owner: Any = type(args[0]) if args and isinstance(args[0], Module | Optimizer) else None
    return owner or getattr(function, "__qualname__", None), torch.is_grad_enabled() if has_grad is None else has_grad
