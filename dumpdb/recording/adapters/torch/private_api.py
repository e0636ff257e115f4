"""Wraps the private parts of PyTorch that the adapter uses most.

A *mode* is a TorchFunctionMode, which intercepts calls of PyTorch's Python functions. A *dispatch mode* is a
TorchDispatchMode, which intercepts the operators below autograd. Each thread has one stack of each.
"""

import sys
import weakref
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils.data import dataloader

from dumpdb.recording.hooks.patching import Patches

Function = TypeVar("Function", bound=Callable[..., Any])

_FAKE = torch._C._TorchDispatchModeKey.FAKE
HAS_MPS = torch.backends.mps.is_available()
RUN_BACKWARD = "_engine_run_backward"
DispatchMode = _python_dispatch.TorchDispatchMode
LoaderIterator = dataloader._BaseDataLoaderIter
apply_custom_function = vars(torch._C._FunctionBase)["apply"]
# The class on which to patch `apply`. In older releases, Function wraps it in a method of its own.
_is_direct = vars(torch.autograd.Function)["apply"] is apply_custom_function
CustomFunction = torch.autograd.Function if _is_direct else torch.autograd.function._SingleLevelFunction
ScriptFunction = torch._C.ScriptFunction

without_dispatch_modes = torch._C._DisableTorchDispatch
push_mode = torch._C._push_on_torch_function_stack
pop_mode = torch._C._pop_torch_function_stack
mode_count = torch._C._len_torch_function_stack
mode_at = torch._C._get_function_stack_at
without_top_mode = torch.overrides._pop_mode_temporarily
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
pop_dispatch_mode = torch._C._pop_torch_dispatch_stack
is_transforming = torch._C._are_functorch_transforms_active
next_node_number = torch.autograd._get_sequence_nr  # The sequence number that the next autograd node will get.
running_node = torch._C._current_autograd_node
norms = torch._foreach_norm
copy_each = torch._foreach_copy_
subtract_each = torch._foreach_sub_


def is_on_top(mode: Any) -> bool:
    """Returns whether a mode is at the top of this thread's stack."""
    return bool((count := mode_count()) and mode_at(count - 1) is mode)


def is_dispatching_to(mode: Any) -> bool:
    """Returns whether a dispatch mode intercepts this thread's ops. False while the mode is handling an op."""
    return any(active is mode for active in _python_dispatch._get_current_dispatch_mode_stack())


def is_autocasting() -> bool:
    """Returns whether autocast is enabled for any type of device."""
    return bool(torch._C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps"))  # The first leaves MPS out.


def is_capturing() -> bool:
    """Returns whether this thread's stream is capturing a CUDA graph."""
    try:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # The device has failed, which the program's own next op will report.
        return False


def graph_types() -> list[type]:
    """Returns the classes of captured graphs that this release has."""
    found = torch.cuda.CUDAGraph, getattr(torch.xpu, "XPUGraph", None), getattr(torch.accelerator, "Graph", None)
    return [graph_type for graph_type in found if graph_type]


def may_compile_to_graphs() -> bool:
    """Returns whether compiled code may replay CUDA graphs, as with `mode="reduce-overhead"`."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def insert_mode(mode: Any) -> None:
    """Puts a function mode at the bottom of the stack, so that code which pushed another mode still pops that mode.

    Only the mode that sets the default device stays below it, because PyTorch requires that mode to be lowest.
    """
    others = []
    while (count := mode_count()) and not isinstance(mode_at(count - 1), DeviceContext):
        others.append(pop_mode())
    for pushed in (mode, *reversed(others)):
        push_mode(pushed)


def run_backward() -> Any:
    """Returns the function through which `backward` and `grad` reach autograd's engine."""
    return getattr(torch.autograd, RUN_BACKWARD)


def is_tracing() -> bool:
    """Returns whether a tool such as torch.jit.trace or torch.export is running the program's code."""
    return bool(torch._C._is_tracing() or torch._C._get_dispatch_mode(_FAKE) or torch.compiler.is_exporting())


def allow_swapping(patches: Patches) -> None:
    """Makes `swap_tensors` accept tensors that the recorder holds weak references to.

    `swap_tensors` refuses any tensor with a weak reference. The recorder's references have no callback, so this hides
    all references without a callback from it.
    """

    def with_callbacks(tensor: torch.Tensor) -> list[Any]:
        return [reference for reference in weakref.getweakrefs(tensor) if getattr(reference, "__callback__", True)]

    patches.set(torch.utils, "weakref", SimpleNamespace(**vars(weakref) | {"getweakrefs": with_callbacks}))


def keep_fast_paths(patches: Patches, mode: Any) -> None:
    """Hides a mode from `has_torch_function`, so that a direct `forward` of a Transformer keeps its fast path."""
    original = torch.overrides.has_torch_function

    @never_compiled
    def has_torch_function(arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # Dynamo cannot trace the original once it has been replaced.
            return torch.overrides.has_torch_function_variadic(*arguments)
        if not is_on_top(mode):
            return original(arguments)
        with without_top_mode():
            return original(arguments)

    torch.jit._builtins._register_builtin(has_torch_function, "aten::has_torch_function")
    patches.set(torch.overrides, "has_torch_function", has_torch_function)


def is_in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_in_compiled_call(frame: FrameType | None) -> bool:
    """Returns whether a frame runs inside a function or module that torch.compile returned."""
    while frame and frame.f_globals.get("__name__") != "torch._dynamo.eval_frame":
        frame = frame.f_back
    return frame is not None


def remove_mode(mode: Any) -> None:
    """Removes a mode from anywhere in the stack, and keeps the order of the others."""
    for popped in reversed([pop_mode() for _ in range(mode_count())]):
        if popped is not mode:
            push_mode(popped)


def version_of(tensor: torch.Tensor) -> int | None:
    """Returns the counter that each in-place op increases, or None for an inference tensor, which has none."""
    return None if tensor.is_inference() else int(tensor._version)


def set_version(tensor: torch.Tensor, version: int | None) -> None:
    """Sets a tensor's version counter back to what `version_of` returned."""
    if version is not None:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def transforms() -> list[tuple[Any, str]]:
    """Returns the (module, name) of each function through which torch.func calls code with wrapped tensors."""
    from torch._functorch import apis, eager_transforms

    return [(apis, "vmap_impl"), (eager_transforms, "grad_and_value_impl")]


def never_compiled(function: Function, with_callees: bool = False) -> Function:
    """Makes torch.compile skip a function, and with `with_callees` also all that it calls.

    torch.compile then compiles the same frames as it would without the recorder.
    """
    frames = torch._C._dynamo.eval_frame
    action = frames._FrameAction
    strategy = frames._FrameExecStrategy(action.SKIP, action.SKIP if with_callees else action.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function
