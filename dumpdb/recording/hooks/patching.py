"""Replaces attributes of a framework, and puts them back."""

import functools
from collections.abc import Callable
from typing import Any

Hook = Callable[..., Any]


def hide_frame(error: BaseException) -> None:
    """Takes the frame that has caught an error out of its traceback. A bare `raise` does not put it back."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


class Patches:
    def __init__(self, run_hook: Callable[..., Any]) -> None:
        self._run_hook = run_hook
        self._made: list[tuple[Any, str, Any, Any]] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        original = vars(owner)[name]
        functools.update_wrapper(replacement, original)
        replacement.autograph_info__ = None  # So TensorFlow does not rewrite it.
        setattr(owner, name, replacement)
        self._made.append((owner, name, original, replacement))

    def wrap(
        self, owner: Any, name: str, before: Hook | None = None, after: Hook | None = None, in_any_thread: bool = False
    ) -> None:
        """The hooks take the function's arguments, and `after` takes its result before them."""
        original, run_hook = vars(owner)[name], _call if in_any_thread else self._run_hook

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                if before:
                    run_hook(before, *args, **kwargs)
                result = original(*args, **kwargs)
                if after:
                    run_hook(after, result, *args, **kwargs)
            except BaseException as error:
                hide_frame(error)
                raise
            return result

        self.replace(owner, name, wrapper)

    def undo(self, but: str | None = None) -> None:
        """What someone else has wrapped in turn stays, and does nothing."""
        for owner, name, original, replacement in reversed(self._made):
            if name != but and vars(owner)[name] is replacement:
                setattr(owner, name, original)
        self._made.clear()


def _call(hook: Hook, /, *args: Any, **kwargs: Any) -> None:
    hook(*args, **kwargs)
