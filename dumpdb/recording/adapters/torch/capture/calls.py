"""Handles the events that the hooks report, such as the call of a module, an optimizer, a loader or a single op.

It passes each event to the `EntryRecorder`, which records it, and to the `StepTracker`, which may end the step.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from dumpdb.recording.adapter import Sink
from dumpdb.recording.adapters.torch.capture.entry_recorder import Arguments, EntryRecorder
from dumpdb.recording.adapters.torch.capture.loaders import LoaderWatcher
from dumpdb.recording.adapters.torch.capture.reachable_owners import reachable_owners
from dumpdb.recording.adapters.torch.capture.steps import StepTracker
from dumpdb.recording.adapters.torch.metrics.activation_stats import ActivationProbe, takes_fast_path
from dumpdb.recording.adapters.torch.model.variables import Variable
from dumpdb.recording.adapters.torch.segments.entries import CallEntry
from dumpdb.recording.adapters.torch.segments.function_kinds import FunctionInfo
from dumpdb.recording.adapters.torch.tensors.pytree import leaves


class CallKind(Enum):
    """What is being called, for the calls that are recorded as a whole and not op by op."""

    MODULE = auto()
    FUNCTION = auto()  # A TorchScript function, or a custom autograd function.
    TRANSFORM = auto()  # `vmap` or `grad` of torch.func.
    COMPILED = auto()  # A function that torch.compile returned.
    UPDATE = auto()  # An optimizer's step.
    GRADIENT_UTILITY = auto()  # `zero_grad` or `clip_grad_norm_`.
    LOADER = auto()  # A DataLoader fetching its next batch.


class RunningCall(NamedTuple):
    """What `CallHandler.begin` hands to `CallHandler.end`."""

    call: CallEntry
    measures_activations: bool = False
    trained: Sequence[tuple[Variable, int]] = ()  # The variables that it may update, with their version counters.
    module_type: type | None = None  # If it calls a module.


class CallHandler:
    """Receives the events of `TorchHooks`. Its methods run inside the hook guard, so they may use PyTorch."""

    def __init__(self, sink: Sink, steps: StepTracker, entry_recorder: EntryRecorder, probe: ActivationProbe) -> None:
        self._entry_recorder = entry_recorder
        self._steps = steps
        self._probe = probe
        self._expected: list[Optimizer] = []  # The optimizers that the running call is known to use.
        self._running: CallEntry | None = None
        # The other optimizers that have stepped inside the running call, with the variables that they update.
        self._updated_within: dict[Optimizer, list[Variable]] = {}
        self.loaders = LoaderWatcher(sink, steps.history)

    def has_begun(self) -> bool:
        """Returns whether the program has ended its set-up."""
        return self._entry_recorder.has_begun

    @property
    def has_gradients(self) -> bool:
        """Whether the current segment has computed gradients."""
        return self._steps.trains

    def begin(self, call_kind: CallKind, function: Callable[..., Any], args: Any, kwargs: Any) -> RunningCall | None:
        """Handles the start of an outermost call. Returns None if the call is not recorded."""
        if call_kind is CallKind.LOADER:
            self._steps.before_data()
            return None
        if call_kind is CallKind.GRADIENT_UTILITY:
            return self._begin_gradient_utility(function, args, kwargs)
        if call_kind is CallKind.UPDATE:
            return self._begin_update(function, args, kwargs)
        if call_kind is CallKind.MODULE and _is_symbolic(args):
            return None
        return self._begin_forward(call_kind, function, args, kwargs)

    def _begin_gradient_utility(self, function: Callable[..., Any], args: Any, kwargs: Any) -> RunningCall | None:
        is_clearing = function.__name__ == "zero_grad"
        if is_clearing:
            self._steps.before_clearing()
        if not self._steps.trains:
            return None
        if is_clearing:
            args = (_stand_in_for(args[0], vars(args[0])), *args[1:])
        return RunningCall(self._entry_recorder.begin_gradient_utility(function, args, kwargs))

    def _begin_update(self, function: Callable[..., Any], args: Any, kwargs: Any) -> RunningCall:
        optimizer = args[0]
        self._expected = [optimizer]
        call = self._running = self._entry_recorder.begin_call(function, args, kwargs, [optimizer])
        call.args = (_stand_in_for(optimizer, {}), *call.args[1:])
        call.module_states[0].owner = call.args[0]  # A replay gives the stand-in the saved attributes.
        call.needs_gradients = True
        with torch.no_grad():
            trained = self._steps.before_update(optimizer)
            if not hasattr(optimizer, "found_inf"):  # A GradScaler sets it, and a bad update is then skipped.
                self._steps.before_applying()
        return RunningCall(call, trained=[(variable, _version(variable)) for variable in trained])

    def _begin_forward(self, call_kind: CallKind, function: Callable[..., Any], args: Any, kwargs: Any) -> RunningCall:
        """Begins the call of a module or a function. A function that can reach an optimizer may run a whole step."""
        steps = self._steps
        steps.before_call()
        if call_kind is CallKind.MODULE:
            owners = [args[0]]
        else:
            reachable = reachable_owners([getattr(function, "__wrapped__", None), *args])
            owners = list({id(owner): owner for owner in reachable}.values())
        self._expected = [owner for owner in owners if isinstance(owner, Optimizer)]
        if self._expected:
            steps.before_backward()
        call = self._running = self._entry_recorder.begin_call(function, args, kwargs, owners)
        if call_kind is CallKind.MODULE and not call.exec_context.has_grad:
            steps.on_call_without_gradients(args[0], call.stack)
        trained = []
        for optimizer in self._expected:
            with torch.no_grad():
                trained += steps.before_update(optimizer, has_gradients=False)
        measures_activations = steps.wants_activation_stats and not takes_fast_path(args)
        if measures_activations and (
            call_kind is CallKind.COMPILED or any(_is_compiled(saved.owner) for saved in call.module_states)
        ):
            self._probe.miss("compiled code")
            measures_activations = False
        versions = [(variable, _version(variable)) for variable in trained]
        return RunningCall(
            call, measures_activations, versions, type(args[0]) if call_kind is CallKind.MODULE else None
        )

    def end(self, call_kind: CallKind, running: RunningCall | None, args: Any, result: Any) -> None:
        """Handles the return of an outermost call. `running` is what `begin` returned."""
        if call_kind is CallKind.LOADER:
            self.loaders.on_batch(args[0], result)
        elif running:
            self._entry_recorder.end_call(running.call, result)
            trained = [variable for variable, _ in running.trained]
            self._expected = []
            self._running = None
            with torch.no_grad():
                if call_kind is CallKind.UPDATE:
                    self._steps.after_update(trained)
                elif any(_version(variable) != version for variable, version in running.trained):
                    self._steps.after_whole_step(leaves(result), trained)
                elif call_kind is CallKind.TRANSFORM and running.call.nodes:
                    self._steps.after_returned_gradients(leaves(result), running.call.stack)
        if self._updated_within:
            self._end_updates_within()

    def begin_op(
        self, function: Callable[..., Any], info: FunctionInfo, args: Any, kwargs: Any, frame: FrameType
    ) -> CallEntry | None:
        """Handles the start of an op outside any module. Returns None if the op is not recorded."""
        self._running = self._entry_recorder.begin_op(function, info, args, kwargs, frame)
        return self._running

    def fail(self, call: CallEntry, arguments: Arguments, error: BaseException) -> None:
        """Handles a call or an op that has raised an error."""
        self._entry_recorder.fail(call, arguments, error)

    def end_op(
        self, call: CallEntry | None, function: Any, info: FunctionInfo, arguments: Arguments, result: Any
    ) -> None:
        """Handles the return of an op outside any module. `call` is what `begin_op` returned."""
        self._entry_recorder.end_op(call, function, info, arguments, result)
        if self._steps.has_graph and not self._steps.trains and self._steps.wants_activation_stats:
            self._probe.look_at(function, arguments, result)
        if self._updated_within:
            self._end_updates_within()

    def on_new_optimizer(self, _: None, optimizer: Optimizer, *__: Any, **___: Any) -> None:
        self._steps.on_new_optimizer(optimizer)
        self.loaders.epochs.on_new_optimizer()

    def before_conversion(self, module: Module, *_: Any, **__: Any) -> None:
        self._entry_recorder.before_conversion(module)

    def after_conversion(self, module: Module, *_: Any, **__: Any) -> None:
        self._entry_recorder.after_conversion(module)

    def before_loading(self, module: Module, state_dict: Any = None, *_: Any, **__: Any) -> None:
        self._entry_recorder.before_loading(module, state_dict if isinstance(state_dict, Mapping) else {})

    def on_collective_in_module(self) -> None:
        self._steps.on_collective_in_module()

    def before_group_destroyed(self, group: Any = None) -> None:
        """Tells the step tracker that the default process group is about to be destroyed. Ignores other groups."""
        if group is None or group is torch.distributed.group.WORLD:
            self._steps.before_group_destroyed()

    def before_saving(self, *_: Any, **__: Any) -> None:
        self._steps.before_checkpoint()

    def on_update_by_closure(self, optimizer: Optimizer) -> None:
        """Handles `optimizer.step(closure)`, where the closure computes the gradients.

        The optimizer's ops are then recorded one by one, unless the hooks can wrap the closure to see its end.
        """
        self._steps.before_call()
        self._entry_recorder.state_of_optimizer(optimizer)
        self._steps.add_rate_of(optimizer)

    def after_trial(self) -> None:
        """Marks the current step as a line search trial, if it has computed gradients."""
        self._steps.is_trial = self._steps.trains

    def on_update_within_call(self, optimizer: Optimizer) -> None:
        """Handles an optimizer that steps inside compiled code or a hook.

        All of its steps within the running call count as one update.
        """
        if optimizer in self._updated_within or any(expected is optimizer for expected in self._expected):
            return
        with torch.no_grad():
            self._updated_within[optimizer] = self._steps.before_update(optimizer)
        state = self._entry_recorder.state_of_optimizer(optimizer)
        if self._running:
            self._running.module_states = [*self._running.module_states, state]

    def _end_updates_within(self) -> None:
        updates = self._updated_within
        self._updated_within = {}
        with torch.no_grad():
            self._steps.after_update([variable for trained in updates.values() for variable in trained])

    def on_scaled_loss(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        """Handles the return of `GradScaler.scale`."""
        if scaled is not outputs and isinstance(outputs, Tensor):
            self._steps.starts.note_scaler(scaler)
            self._steps.add_scaled_loss(scaled, outputs, scaler._scale)

    def on_scaled_update(self, _: Any, scaler: Any, optimizer: Optimizer, *__: Any, **___: Any) -> None:
        """Handles the return of `GradScaler.step`, which may have skipped the optimizer's step."""
        if scaler.is_enabled():
            with torch.no_grad():
                self._steps.after_scaled_update(optimizer)


def is_builtin_optimizer(owner: Any) -> bool:
    """Returns whether an object is one of PyTorch's own optimizers, whose behaviour is known."""
    return type(owner).__module__.startswith("torch.optim.")


def _stand_in_for(owner: Any, attributes: dict[str, Any]) -> Any:
    """Returns a new object of a built-in optimizer's class with `attributes`, for a segment to store in its place.

    The segment then does not keep the optimizer alive. Any other owner is returned as it is.
    """
    if not is_builtin_optimizer(owner):
        return owner
    stand_in = object.__new__(type(owner))
    stand_in.__dict__ = attributes
    return stand_in


def _version(variable: Variable) -> int:
    return -1 if (tensor := variable.tensor()) is None else int(tensor._version)


def _is_compiled(owner: Any) -> bool:
    return isinstance(owner, Module) and bool(owner._compiled_call_impl or type(owner).__name__ == "OptimizedModule")


def _is_symbolic(args: Sequence[Any]) -> bool:
    """Returns whether a model is called with placeholders, as by tools that export it or work out its shapes."""
    return any(
        type(argument).__name__ in ("Proxy", "FakeTensor", "FunctionalTensor")
        or (isinstance(argument, Tensor) and argument.is_meta)
        for argument in args
    )
