"""Notices training in any thread, without recording it."""

from collections.abc import Callable
from typing import Any

import torch

from dumpdb.recording.adapters.torch import private
from dumpdb.recording.hooks.patching import Patches, hide_frame


def on_training(patches: Patches, callback: Callable[[], None]) -> None:
    """Calls back before each backward pass that gives gradients to parameters."""
    original = private.run_backward()

    @private.never_compiled
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        try:
            notice(args, kwargs)
            return original(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    def notice(args: Any, kwargs: Any) -> None:
        inputs = (each for arg in args if isinstance(arg, tuple) for each in arg)
        trains = kwargs.get("accumulate_grad") or any(isinstance(each, torch.nn.Parameter) for each in inputs)
        if trains and not private.is_in_backward_pass():  # Checkpointing starts one pass from within another.
            callback()

    private.never_compiled(notice, with_callees=True)
    patches.replace(torch.autograd, private.RUN_BACKWARD, run_backward)
