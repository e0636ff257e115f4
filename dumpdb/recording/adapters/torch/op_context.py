"""Finds an op's module, phase (forward, backward or update) and source line by walking Python's stack.

A *program frame* runs the user's code or a library's, as opposed to a framework's or the recorder's.
"""

import re
from enum import Enum, auto
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from dumpdb.formats.ownership import FRAMEWORK, USER, ownerships_of
from dumpdb.recording.adapters.keras_support import PUBLIC_KERAS_FUNCTION
from dumpdb.recording.trace.ops import Frame


class _FrameRole(Enum):
    """What a frame's code is. A role with a string value marks the start of that phase."""

    USER = auto()
    LIBRARY = auto()
    FRAMEWORK = auto()
    MODULE = auto()
    PUBLIC = auto()  # A function of the framework that a user knows by name, such as a loss.
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


# PyTorch's functions that have a role of their own, as `path:function`. Checkpointing repeats a forward pass.
_PATTERNS = {
    _FrameRole.MODULE: r".*/torch/nn/modules/module\.py:_call_impl",
    _FrameRole.FORWARD: r".*/torch/utils/checkpoint\.py:(backward|recompute_fn)",
    _FrameRole.BACKWARD: r".*/torch/autograd/graph\.py:_engine_run_backward",
    _FrameRole.UPDATE: r".*/torch/optim/optimizer\.py:wrapper",
    _FrameRole.PUBLIC: (
        r".*/torch/(functional|nn/functional|nn/utils/\w+)\.py:[a-z]\w*"
        rf"|.*/torch/distributions/\w+\.py:([a-z]\w*|__init__)|{PUBLIC_KERAS_FUNCTION}"
    ),
}
_PROGRAM = (_FrameRole.USER, _FrameRole.LIBRARY)
_PUBLIC = _FrameRole.PUBLIC  # Looking up a member of an Enum is slow.
# By the id of the code, since hashing a code object takes longer than running an op. Storing it prevents id reuse.
_roles: dict[int, tuple[_FrameRole, CodeType]] = {}


class StackInfo(NamedTuple):
    """What Python's stack says about the running op."""

    modules: list[Any]  # Innermost first.
    phase: str | None
    stack: list[Frame]  # The program frames, outermost first.
    is_in_program: bool  # Whether a program frame runs inside that phase, as a gradient hook does.
    function: str | None  # The public function of the framework that the innermost program frame has called.


def stack_of(frame: FrameType | None) -> tuple[Frame, ...]:
    """Returns the program frames from the outermost one down to `frame`."""
    return call_site(frame)[0]


def call_site(frame: FrameType | None) -> tuple[tuple[Frame, ...], str | None]:
    """Returns `stack_of(frame)`, and the framework's public function that the innermost program frame has called."""
    stack = list[Frame]()
    public_code = None
    while frame:
        role, code = _roles.get(id(frame.f_code)) or _classify(frame.f_code)
        if role in _PROGRAM:
            stack.append((code.co_filename, frame.f_lineno, code.co_name))
        elif role is _PUBLIC and not stack:
            public_code = code
        frame = frame.f_back
    stack.reverse()
    return tuple(stack), public_code and _public_name(public_code)


def stack_info(frame: FrameType | None, outermost: FrameType | None) -> StackInfo:
    """Returns the modules, the phase and the program frames between `frame` and `outermost`, which is left out."""
    modules = []
    phase = None
    stack = list[Frame]()
    is_in_program = False
    public_code = None
    while frame and frame is not outermost:
        role, code = _roles.get(id(frame.f_code)) or _classify(frame.f_code)
        if role in _PROGRAM:
            stack.append((code.co_filename, frame.f_lineno, code.co_name))
        elif role is _FrameRole.MODULE:
            modules.append(frame.f_locals["self"])
        elif role is _FrameRole.PUBLIC:
            public_code = public_code if stack else code
        elif isinstance(role.value, str) and not phase:
            phase = role.value
            is_in_program = bool(stack)
        frame = frame.f_back
    return StackInfo(modules, phase, stack[::-1], is_in_program, public_code and _public_name(public_code))


def is_program_frame(frame: FrameType) -> bool:
    """Returns whether a frame runs the user's code or a library's."""
    return (_roles.get(id(frame.f_code)) or _classify(frame.f_code))[0] in _PROGRAM


def frames_of_program(frame: FrameType | None) -> list[FrameType]:
    """Returns the user's frames, and then those of libraries and Keras, each from the outermost."""
    users = []
    others = []
    while frame:
        role, code = _roles.get(id(frame.f_code)) or _classify(frame.f_code)
        if role is _FrameRole.USER:
            users.append(frame)
        elif role is _FrameRole.LIBRARY or "keras" in code.co_filename:
            others.append(frame)
        frame = frame.f_back
    return [*reversed(users), *reversed(others)]


def _public_name(code: CodeType) -> str:
    """Returns a function's name, with its class if Python tells it (from 3.11 on), as in `Normal.log_prob`."""
    name: str = getattr(code, "co_qualname", code.co_name)
    return PurePath(code.co_filename).stem if name == "__init__" else name.removesuffix(".__init__")


def _classify(code: CodeType) -> tuple[_FrameRole, CodeType]:
    """Works out the role of a code object, caches it, and returns the cached entry."""
    site = f"{PurePath(code.co_filename).as_posix()}:{code.co_name}"
    role = next((special for special, pattern in _PATTERNS.items() if re.fullmatch(pattern, site)), None)
    if role is None:
        owner = ownerships_of([code.co_filename])[code.co_filename]
        role = {FRAMEWORK: _FrameRole.FRAMEWORK, USER: _FrameRole.USER}.get(owner, _FrameRole.LIBRARY)
    _roles[id(code)] = role, code
    return role, code
