"""The places where the recorder hears PyTorch. None changes an argument or a result."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from dumpdb.recording.adapters.torch import kinds, private
from dumpdb.recording.adapters.torch.activation_stats import Survey, takes_fast_path
from dumpdb.recording.adapters.torch.calls import Calls, Style
from dumpdb.recording.adapters.torch.kinds import Kind
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.patching import Patches, hide_frame


class Hooks(TorchFunctionMode):  # type: ignore[misc]
    """As a mode it hears the ops outside calls. Within a call it is off PyTorch's stack, and so costs nothing."""

    def __init__(self, guard: HookGuard, calls: Calls, survey: Survey) -> None:
        super().__init__()
        self.is_inside = False
        self.patches = Patches(self.run)
        self._guard, self._calls, self._survey = guard, calls, survey
        self._thread = threading.get_ident()
        self._updating: tuple[FrameType, bool, Any] | None = None
        self._attached = ExitStack()

    def attach(self) -> None:
        private.never_compiled(HookGuard.run, with_callees=True)
        for owner, name, style in [
            (Module, "__call__", Style.MODULE),
            (private.ScriptFunction, "__call__", Style.FUNCTION),
            *((owner, name, Style.FUNCTION) for owner, name in private.transforms()),
            (Module, "zero_grad", Style.CHORE),
            (Optimizer, "zero_grad", Style.CHORE),
            (torch.nn.utils, "clip_grad_norm_", Style.CHORE),
            (private.LoaderIterator, "__next__", Style.LOADER),
        ]:
            self.patches.replace(owner, name, self._whole(vars(owner)[name], style))
        apply: Any = classmethod(self._whole(private.apply_custom_function, Style.FUNCTION))
        self._attached.enter_context(mock.patch.object(private.CustomFunction, "apply", apply))
        self.patches.replace(torch, "compile", self._compiler(torch.compile))
        self.patches.wrap(Optimizer, "__init__", before=self._calls.on_new_optimizer)
        self.patches.wrap(torch.amp.GradScaler, "scale", after=self._calls.on_scaled_loss)
        self.patches.wrap(torch.amp.GradScaler, "step", after=self._calls.on_scaled_update)
        self._attached.enter_context(register_optimizer_step_pre_hook(self._before_update))
        self._attached.enter_context(register_optimizer_step_post_hook(self._after_update))
        private.push_mode(self)

    def detach(self) -> None:
        self.is_inside = True
        private.remove_mode(self)
        self.patches.undo()
        self._attached.close()

    def run(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling() and self._hears():
            was_on_top = self._enter()
            try:
                self._guard.run(hook, *args, **kwargs)
            finally:
                self._leave(was_on_top)

    @private.never_compiled
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call, is_heard = kwargs or {}, None, False
        try:
            if is_dynamo_compiling():
                return function(*args, **kwargs)
            about = kinds.known.get(function) or kinds.learn(function)
            if about.kind is Kind.PASSIVE or not self._hears():
                return function(*args, **kwargs)
            self.is_inside = is_heard = True
            call = self._guard.run(self._calls.capture.begin_op, function, about, args, kwargs)
            result = function(*args, **kwargs)
            begun, call = call, None
            self._guard.run(self._calls.end_op, begun, function, about, (args, kwargs), result)
            return result
        except BaseException as error:
            hide_frame(error)
            if call:
                self._guard.run(self._calls.capture.fail, call, (args, kwargs))
            raise
        finally:
            if is_heard:
                self.is_inside = False

    def _hears(self) -> bool:
        if threading.get_ident() != self._thread or not self._guard.is_open:
            return False
        if self.is_inside and self._updating:
            self._leave_failed_update()
        return not (self.is_inside or private.is_transforming() or torch._C._get_tracing_state())

    def _enter(self) -> bool:
        self.is_inside = True
        if was_on_top := private.is_on_top(self):
            private.pop_mode()
        return was_on_top

    def _leave(self, was_on_top: bool) -> None:
        self.is_inside = False
        if was_on_top:
            private.push_mode(self)

    def _whole(self, original: Callable[..., Any], style: Style) -> Callable[..., Any]:
        """Makes each call of a function one entry of the tape."""

        @private.never_compiled
        def whole(*args: Any, **kwargs: Any) -> Any:
            was_on_top = begun = None
            try:
                if is_dynamo_compiling():
                    return original(*args, **kwargs)
                if not self._hears():
                    if private.is_on_top(self._survey) and takes_fast_path(args):
                        with private.without_top_mode():
                            return original(*args, **kwargs)
                    return original(*args, **kwargs)
                was_on_top = self._enter()
                if style is Style.CHORE:
                    args = tuple(list(each) if hasattr(each, "__next__") else each for each in args)
                    kwargs = {name: list(each) if hasattr(each, "__next__") else each for name, each in kwargs.items()}
                begun = self._guard.run(self._calls.begin, style, original, args, kwargs)
                if begun and begun.is_surveyed:
                    with self._survey:
                        result = original(*args, **kwargs)
                else:
                    result = original(*args, **kwargs)
                ended, begun = begun, None
                self._guard.run(self._calls.end, style, ended, args, result)
                return result
            except BaseException as error:
                hide_frame(error)
                if begun:
                    self._guard.run(self._calls.capture.fail, begun.call, (args, kwargs))
                raise
            finally:
                if was_on_top is not None:
                    self._leave(was_on_top)

        return whole

    def _compiler(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def compile(*args: Any, **kwargs: Any) -> Any:
            compiled = original(*args, **kwargs)
            if isinstance(compiled, Module) or not hasattr(compiled, "_torchdynamo_orig_callable"):
                return compiled
            return functools.update_wrapper(self._whole(compiled, Style.COMPILED), compiled)

        return compile

    @private.never_compiled
    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling():
            return
        self._guard.notice_training()
        if not self._hears():
            if threading.get_ident() == self._thread and not self._updating:
                self._guard.run(self._calls.on_update_within_call, optimizer)
        elif any(map(callable, [*args[1:], *kwargs.values()])):
            self.run(self._calls.on_update_by_closure, optimizer)
        else:
            was_on_top = self._enter()
            self._updating = sys._getframe(1), was_on_top, None
            begun = self._guard.run(self._calls.begin, Style.UPDATE, type(optimizer).step, args, kwargs)
            self._updating = sys._getframe(1), was_on_top, begun

    @private.never_compiled
    def _after_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_dynamo_compiling() and self._updating and self._updating[0] is sys._getframe(1):
            (_, was_on_top, begun), self._updating = self._updating, None
            try:
                self._guard.run(self._calls.end, Style.UPDATE, begun, args, None)
            finally:
                self._leave(was_on_top)

    def _leave_failed_update(self) -> None:
        """PyTorch calls no hook after a step that raises."""
        assert self._updating
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._updating[0]:
            frame = frame.f_back
        if not frame:
            (_, was_on_top, _), self._updating = self._updating, None
            self._leave(was_on_top)
