"""Installs the hooks through which the recorder sees a PyTorch program. None of them changes what it computes.

Two rules hold for code here that runs between the program and PyTorch. Each such function is marked `never_compiled`,
itself or through a caller, or torch.compile would compile it. And each wrapper takes its own frame out of a traceback,
so that the program's errors look as they do without the recorder.
"""

import functools
import inspect
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from threading import get_ident
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from dumpdb.recording.adapters.torch import detection, private_api
from dumpdb.recording.adapters.torch.capture.calls import CallHandler, CallKind, RunningCall, is_builtin_optimizer
from dumpdb.recording.adapters.torch.capture.cuda_graphs import CudaGraphs
from dumpdb.recording.adapters.torch.metrics.activation_stats import ActivationProbe, takes_fast_path
from dumpdb.recording.adapters.torch.model.pyro_models import uses_effect_handlers
from dumpdb.recording.adapters.torch.segments import distribution_calls, function_kinds
from dumpdb.recording.adapters.torch.segments.distribution_calls import DistributionOp
from dumpdb.recording.adapters.torch.segments.function_kinds import FunctionKind
from dumpdb.recording.hooks import signals
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.other_threads import OtherThreads
from dumpdb.recording.hooks.patching import Patches, hide_frame

# The methods of a ProcessGroup that exchange tensors.
_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce_scatter)")
# The methods of a tensor that read its values.
_READS = ("item", "tolist", "numpy", "__float__", "__format__", "__repr__")


@dataclass(eq=False, slots=True)
class _OutermostCall:
    """The running call that is recorded as one entry. The calls and ops inside it are not recorded."""

    # Only for an optimizer's step. PyTorch calls no hook if the step raises, but this frame then leaves the stack.
    frame: FrameType | None = None
    running: RunningCall | None = None
    has_popped_mode: bool = False


class TorchHooks(TorchFunctionMode):  # type: ignore[misc]
    """Patches PyTorch to see outermost calls, and is a function mode that sees the ops between them.

    During a call the mode is taken off PyTorch's stack, so the ops inside a model cost nothing extra.
    """

    def __init__(
        self,
        guard: HookGuard,
        calls: CallHandler,
        probe: ActivationProbe,
        other_threads: OtherThreads,
        graphs: CudaGraphs,
    ) -> None:
        super().__init__()
        self.patches = Patches(self.run)
        self._guard = guard
        self._calls = calls
        self._probe = probe
        self._graphs = graphs
        self._other_threads = other_threads
        self._watches_other_threads = threading.Lock()  # Acquired once, and never released.
        self._thread = get_ident()
        self._update_lock = threading.RLock()
        self._is_inside = False  # An op, an outermost call or a hook is running.
        self._outermost: _OutermostCall | None = None
        self._passing_thread: int | None = None  # Set while the inner calls of this thread need no attention at all.
        # By a module's class: whether the calls inside its `forward` are recorded, and not that as one entry.
        self._is_split: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
        self._attached = ExitStack()

    def attach(self) -> None:
        """Installs all hooks, for the calling thread."""
        self._hide_from_compiler()
        self._patch_calls()
        self._patch_events()
        private_api.allow_swapping(self.patches)
        private_api.keep_fast_paths(self.patches, self)
        self._graphs.attach(self.patches)
        # On a device, autograd runs hooks in threads of its own while the program waits.
        self._guard.is_watched_thread = lambda: self._is_inside and private_api.is_in_backward_pass()
        detection.on_training(self.patches, self._before_backward)
        self._attached.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._attached.enter_context(register_optimizer_step_post_hook(self._after_update))
        private_api.push_mode(self)

    @staticmethod
    def _hide_from_compiler() -> None:
        """Makes torch.compile skip the hooks' helpers, since it inspects every frame that runs in a compiled call."""
        functions: list[Callable[..., Any]] = [
            HookGuard.run,
            CallHandler.has_begun,
            TorchHooks.run,
            TorchHooks._is_listening,
            TorchHooks._enter,
            TorchHooks._leave,
            TorchHooks._splits,
            TorchHooks._split_training_module,
            CudaGraphs.note_call,
            CudaGraphs.note_owner,
            private_api.is_capturing,
            private_api.is_on_top,
            takes_fast_path,
            hide_frame,
            signals.deliver,
            function_kinds.classify,
            distribution_calls.outputs_of,
        ]
        for function in functions:
            private_api.never_compiled(function, with_callees=True)

    def _patch_calls(self) -> None:
        """Wraps the functions whose outermost calls are handled as a whole."""
        for owner, name, call_kind in [
            (Module, "__call__", CallKind.MODULE),
            (private_api.ScriptFunction, "__call__", CallKind.FUNCTION),
            *((owner, name, CallKind.TRANSFORM) for owner, name in private_api.transforms()),
            (Module, "zero_grad", CallKind.GRADIENT_UTILITY),
            (Optimizer, "zero_grad", CallKind.GRADIENT_UTILITY),
            (torch.nn.utils, "clip_grad_norm_", CallKind.GRADIENT_UTILITY),
            (private_api.LoaderIterator, "__next__", CallKind.LOADER),
        ]:
            self.patches.replace(owner, name, self._recorded_as_entry(vars(owner)[name], call_kind))
        apply = self._recorded_as_entry(private_api.apply_custom_function, CallKind.FUNCTION)
        self.patches.set(private_api.CustomFunction, "apply", classmethod(apply))
        self.patches.replace(torch, "compile", self._compiler(torch.compile))
        for (distribution_type, name), ops in distribution_calls.ops_by_method().items():
            self.patches.replace(distribution_type, name, self._recorded_as_op(vars(distribution_type)[name], ops))

    def _patch_events(self) -> None:
        """Hooks the functions that are not recorded as entries, but affect a step or the state."""
        patches = self.patches
        calls = self._calls
        patches.wrap(Optimizer, "__init__", after=calls.on_new_optimizer)
        patches.wrap(Optimizer, "__init__", before=self._split_training_module, in_any_thread=True)
        patches.wrap(Module, "_apply", calls.before_conversion, calls.after_conversion)
        patches.wrap(Module, "load_state_dict", before=calls.before_loading)
        calls.loaders.attach(patches, self._guard.watches_this_thread)
        patches.wrap(torch, "save", before=calls.before_saving)
        if torch.distributed.is_available():
            patches.wrap(torch.distributed, "destroy_process_group", before=calls.before_group_destroyed)
            group_type = torch.distributed.ProcessGroup
            for name in filter(_COLLECTIVE.match, list(vars(group_type))):
                patches.wrap(group_type, name, before=self._on_collective, in_any_thread=True)
        patches.wrap(torch.amp.GradScaler, "scale", after=calls.on_scaled_loss)
        patches.wrap(torch.amp.GradScaler, "step", after=calls.on_scaled_update)
        private_api.never_compiled(torch.amp.GradScaler.step)  # All wrappers of `wrap` share this one's code.

    def detach(self) -> None:
        """Removes the hooks. A wrapper that the program still refers to then only calls the original function."""
        self._is_inside = True
        self._outermost = None
        private_api.remove_mode(self)
        self.patches.undo()
        self._attached.close()

    def run(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Runs a hook of `patches`, unless the program is inside a recorded call or in another thread."""
        if not is_dynamo_compiling() and self._is_listening():
            call = _OutermostCall()
            try:
                self._enter(call)
                self._guard.run(hook, *args, **kwargs)
            finally:
                self._leave(call)
                if signals.pending:
                    signals.deliver()

    @private_api.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs an op that the program calls outside its modules, and reports its start and its end."""
        kwargs = kwargs or {}
        call = None
        is_recorded = False
        try:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            info = function_kinds.known.get(function) or function_kinds.classify(function)
            if info.kind is FunctionKind.PASSIVE or not self._is_listening():
                if info.kind is FunctionKind.BACKWARD:
                    self._graphs.note_call(function, args)
                return function(*args, **kwargs)
            self._is_inside = is_recorded = True
            call = self._guard.run(self._calls.begin_op, function, info, args, kwargs, sys._getframe())
            result = function(*args, **kwargs)
            running, call = call, None  # An error from here on is not the op's.
            self._guard.run(self._calls.end_op, running, function, info, (args, kwargs), result)
            return result
        except BaseException as error:
            hide_frame(error)
            if call:
                self._guard.run(self._calls.fail, call, (args, kwargs), error)
            raise
        finally:
            if is_recorded:
                self._is_inside = False

    def _is_listening(self) -> bool:
        """Returns whether a call or an op that starts now is an outermost one of the recorded thread."""
        if get_ident() != self._thread or not self._guard.is_open:
            return False
        if self._outermost and self._outermost.frame:
            self._leave_failed_update(self._outermost)
        return not (
            self._is_inside or private_api.is_transforming() or private_api.is_tracing() or self._graphs.is_capturing()
        )

    @signals.uninterrupted
    def _enter(self, call: _OutermostCall) -> None:
        """Starts an outermost call, and takes this mode off the stack for its duration."""
        self._is_inside = True
        self._outermost = call
        if private_api.is_on_top(self):
            private_api.pop_mode()
            call.has_popped_mode = True

    @signals.uninterrupted
    def _leave(self, call: _OutermostCall) -> None:
        """Ends an outermost call, unless it has been ended already."""
        if self._outermost is call:
            self._is_inside = False
            self._outermost = self._passing_thread = None
            if call.has_popped_mode:
                private_api.insert_mode(self)

    def _recorded_as_entry(self, original: Callable[..., Any], call_kind: CallKind) -> Callable[..., Any]:
        """Returns a wrapper that reports each outermost call of a function, and passes the inner ones on."""

        @private_api.never_compiled
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            call = None
            try:
                if is_dynamo_compiling() or (self._passing_thread == get_ident() and not self._graphs.capturing):
                    return original(*args, **kwargs)
                if not self._is_listening():
                    if call_kind is CallKind.MODULE:
                        self._graphs.note_owner(args[0])
                        if get_ident() != self._thread:
                            self._on_module_in_other_thread(args[0])
                    if private_api.is_on_top(self._probe) and takes_fast_path(args):
                        with private_api.without_top_mode():
                            return original(*args, **kwargs)
                    return original(*args, **kwargs)
                if call_kind is CallKind.MODULE and self._splits(*args):
                    return original(*args, **kwargs)
                self._enter(call := _OutermostCall())
                if call_kind is CallKind.GRADIENT_UTILITY:
                    # The program and a replay both need the parameters, and an iterator gives them only once.
                    args = tuple(list(value) if hasattr(value, "__next__") else value for value in args)
                    kwargs = {
                        name: list(value) if hasattr(value, "__next__") else value for name, value in kwargs.items()
                    }
                call.running = self._guard.run(self._calls.begin, call_kind, original, args, kwargs)
                if call.running and call.running.measures_activations:
                    with self._probe:
                        result = original(*args, **kwargs)
                else:
                    self._passing_thread = self._thread
                    result = original(*args, **kwargs)
                running, call.running = call.running, None  # An error from here on is not the call's.
                if self._outermost is call:
                    self._guard.run(self._calls.end, call_kind, running, args, result)
                return result
            except BaseException as error:
                hide_frame(error)
                if call and call.running:
                    self._guard.run(self._calls.fail, call.running.call, (args, kwargs), error)
                raise
            finally:
                if call:
                    self._leave(call)
                    if signals.pending:
                        signals.deliver()

        return wrapper

    def _recorded_as_op(self, original: Callable[..., Any], ops: dict[type, DistributionOp]) -> Callable[..., Any]:
        """Returns a wrapper that reports each outermost call of a distribution's method as one op."""

        @private_api.never_compiled
        def wrapper(distribution: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():  # It inlines this function, and can do so only if the closure has just functions.
                return original(distribution, *args, **kwargs)
            try:
                return run(distribution, args, kwargs)
            except BaseException as error:
                hide_frame(error)
                raise

        @private_api.never_compiled
        def run(distribution: Any, args: Any, kwargs: Any) -> Any:
            call = entry = None
            try:
                # The op that begins the training is recorded only after it has run, too late for its random state.
                if not ((op := ops.get(type(distribution))) and self._is_listening() and self._calls.has_begun()):
                    return original(distribution, *args, **kwargs)
                self._enter(call := _OutermostCall())
                operands = (vars(distribution).copy(), *args)
                entry = self._guard.run(self._calls.begin_op, op, op.info, operands, kwargs, sys._getframe())
                result = original(distribution, *args, **kwargs)
                running, entry = entry, None  # An error from here on is not the op's.
                outputs = distribution_calls.outputs_of(result, distribution, operands[0])
                self._guard.run(self._calls.end_op, running, op, op.info, (operands, kwargs), outputs)
                return result
            except BaseException as error:
                hide_frame(error)
                if entry:
                    self._guard.run(self._calls.fail, entry, (operands, kwargs), error)
                raise
            finally:
                if call:
                    self._leave(call)
                    if signals.pending:
                        signals.deliver()

        return wrapper

    def _compiler(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a `torch.compile` that wraps the functions it compiles. A compiled module needs no wrapper."""

        def compile(*args: Any, **kwargs: Any) -> Any:
            compiled = original(*args, **kwargs)
            if isinstance(compiled, Module) or not hasattr(compiled, "_torchdynamo_orig_callable"):
                return compiled
            return functools.update_wrapper(self._recorded_as_entry(compiled, CallKind.COMPILED), compiled)

        return compile

    @functools.partial(private_api.never_compiled, with_callees=True)
    def _on_module_in_other_thread(self, module: Module) -> None:
        """Starts to watch the values that other threads read, once one of those threads calls a model.

        A function mode applies to one thread only, so this has to patch Tensor. Most programs never need these patches.
        """
        if module._parameters and self._guard.is_open and not private_api.is_in_backward_pass():
            self._other_threads.note_model()
            if self._watches_other_threads.acquire(blocking=False):  # Only the first thread gets it.
                self._other_threads.watch(self.patches, torch.Tensor, _READS)

    @functools.partial(private_api.never_compiled, with_callees=True)
    def _on_collective(self, *_: Any, **__: Any) -> None:
        """Reports a collective that runs inside a recorded call other than an optimizer's step."""
        call = self._outermost
        if call and call.running and not call.frame and get_ident() == self._thread:
            self._guard.run(self._calls.on_collective_in_module)

    def _splits(self, module: Module, *arguments: Any) -> bool:
        """Returns whether to record the calls and ops inside a module, since its own call cannot be replayed."""
        # A closure may hold tensors of this step, which a replay of the whole call could not replace.
        if FunctionType in map(type, arguments) and not module._modules:
            return True
        if (is_split := self._is_split.get(type(module))) is None:
            is_split = self._is_split[type(module)] = uses_effect_handlers(module)
        return is_split

    def _split_training_module(self, *_: Any, **__: Any) -> None:
        """Switches from recording the running module as one entry to recording the calls inside it.

        This is for a module that trains inside its `forward`, which is then treated like any training loop.
        """
        if is_dynamo_compiling():
            return
        call = self._outermost
        if not (call and call.running and call.running.module_type) or get_ident() != self._thread:
            return
        if not (
            private_api.is_transforming()
            or self._graphs.is_capturing()
            or private_api.is_in_compiled_call(sys._getframe())
        ):
            self._is_split[call.running.module_type] = True
            call.running = None
            self._leave(call)

    def _before_backward(self) -> None:
        self._guard.notice_training()
        self._split_training_module()

    @private_api.never_compiled
    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """PyTorch's hook before an optimizer's step. Returns other arguments for the step, or None to leave them."""
        return None if is_dynamo_compiling() else self._begin_update(sys._getframe(1), optimizer, args, kwargs)

    @functools.partial(private_api.never_compiled, with_callees=True)
    def _begin_update(self, frame: FrameType, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Reports an optimizer's step, which runs in `frame`. Returns new (args, kwargs) for the step, or None."""
        self._guard.notice_training()
        self._split_training_module()
        if self._graphs.is_capturing():
            self._graphs.note_owner(optimizer)
        elif not self._is_listening():
            if self._guard.watches_this_thread() and not (self._outermost and self._outermost.frame):
                with self._update_lock:  # Each device has a thread.
                    self._guard.run(self._calls.on_update_within_call, optimizer)
        elif any(map(callable, [*args[1:], *kwargs.values()])):
            self.run(self._calls.on_update_by_closure, optimizer)
            if _begins_with_closure(optimizer):
                after = functools.partial(self._begin_update_after_closure, frame, optimizer)
            elif _has_line_search(optimizer):
                after = functools.partial(self._mark_line_search_trial, itertools.count())
            else:
                return None
            return (optimizer, _wrap_closure(kwargs.get("closure") or args[1], after)), {}
        else:
            self._enter(call := _OutermostCall(frame))
            call.running = self._guard.run(self._calls.begin, CallKind.UPDATE, type(optimizer).step, args, kwargs)
        return None

    @private_api.never_compiled
    def _begin_update_after_closure(self, frame: FrameType, optimizer: Optimizer) -> None:
        """Records the rest of `optimizer.step(closure)` as one entry. Lightning passes such a closure."""
        if self._calls.has_gradients:
            self._begin_update(frame, optimizer, (optimizer,), {})

    @private_api.never_compiled
    def _mark_line_search_trial(self, call_numbers: Iterator[int]) -> None:
        """Records each call of a line search's closure as a trial, except the first, which is at the starting point."""
        if next(call_numbers):
            self.run(self._calls.after_trial)

    @private_api.never_compiled
    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """PyTorch's hook after an optimizer's step. It ends the call that began in the same frame."""
        if not is_dynamo_compiling() and (call := self._outermost) and call.frame is sys._getframe(1):
            try:
                self._guard.run(self._calls.end, CallKind.UPDATE, call.running, args, None)
            finally:
                self._leave(call)
                if signals.pending:
                    signals.deliver()

    def _leave_failed_update(self, call: _OutermostCall) -> None:
        """Ends the call of an optimizer's step if its frame has left the stack, which means that it raised."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not call.frame:
            frame = frame.f_back
        if not frame:
            self._leave(call)


def _wrap_closure(closure: Callable[[], Any], after: Callable[[], None]) -> Callable[[], Any]:
    """Wraps the closure of `optimizer.step(closure)`, so that `after` runs each time that it has returned."""

    @private_api.never_compiled
    def wrapper() -> Any:
        try:
            loss = closure()
        except BaseException as error:
            hide_frame(error)
            raise
        after()
        return loss

    return wrapper


def _begins_with_closure(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer is known to call its closure once, before it does anything else."""
    return is_builtin_optimizer(optimizer) and type(optimizer) is not LBFGS


def _has_line_search(optimizer: Optimizer) -> bool:
    """Returns whether an optimizer is L-BFGS with a line search, which calls its closure at trial points."""
    # A subclass with a `step` of its own may take other arguments.
    is_lbfgs = inspect.unwrap(type(optimizer).step) is inspect.unwrap(LBFGS.step)
    return is_lbfgs and optimizer.param_groups[0].get("line_search_fn") is not None
