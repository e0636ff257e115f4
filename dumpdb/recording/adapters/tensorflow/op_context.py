"""Reads an op's layer, phase and source line off Python's stack."""

import re
from enum import Enum, auto
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from dumpdb.recording.adapters.tensorflow.notes import Note, notes_of

_KERAS = r".*/(?:tf_)?keras/src/"


class _Role(Enum):
    LAYER = auto()
    UPDATE = auto()
    TAPE = auto()
    TAPED_GRADIENT = auto()
    GRAPH_GRADIENT = auto()
    FRAMEWORK = auto()
    PROGRAM = auto()


_PATTERNS = {
    _Role.LAYER: _KERAS + r"(layers/layer|engine/base_layer)\.py:__call__",
    _Role.UPDATE: _KERAS + r".*optimizer\.py:_?(apply|apply_gradients|distributed_.*|backend_.*)",
    _Role.TAPE: r".*/tensorflow/python/eager/backprop\.py:gradient",
    _Role.TAPED_GRADIENT: r".*/tensorflow/python/eager/backprop\.py:_gradient_function",
    _Role.GRAPH_GRADIENT: r".*/tensorflow/python/ops/gradients_util\.py:_GradientsHelper",
    _Role.FRAMEWORK: _KERAS + r".*|.*/tensorflow/python/.*|.*/dumpdb/recording/.*",
}


class OpContexts:
    def __init__(self) -> None:
        self.models: set[str] = set()  # The names of the outermost, which a layer's path leaves out.
        self._roles: dict[int, tuple[_Role, CodeType]] = {}  # To hash code would take longer than to run an op.

    def note(self, frame: FrameType | None, by_attributes: dict[int, tuple[Any, Note]]) -> Note:
        layers, stack, phase, forward = [], [], None, None
        while frame:
            role, code = self._roles.get(id(frame.f_code)) or self._learn(frame.f_code)
            if role is _Role.FRAMEWORK:
                pass
            elif role is _Role.PROGRAM:
                stack.append((code.co_filename, frame.f_lineno, code.co_name))
            elif role is _Role.LAYER:
                layers.append(frame.f_locals["self"])
            elif not phase:
                phase = "update" if role is _Role.UPDATE else "backward"
                if role is _Role.TAPED_GRADIENT:
                    forward = by_attributes.get(id(frame.f_locals["attr_tuple"]), (None, None))[1]
                elif role is _Role.GRAPH_GRADIENT and (op := frame.f_locals.get("op")):
                    forward = notes_of(op.graph).ops.get(op.name)
            frame = frame.f_back
        if layers and hasattr(layers[-1], "fit"):
            self.models.add(layers.pop().name)
        path = "/".join([layer.name for layer in reversed(layers)])
        return Note(path or None, phase or "forward", stack[::-1], forward)

    def layer_of_variable(self, path: str) -> str | None:
        names = path.split("/")[:-1]
        return "/".join(names[bool(names) and names[0] in self.models :]) or None

    def _learn(self, code: CodeType) -> tuple[_Role, CodeType]:
        site = f"{PurePath(code.co_filename).as_posix()}:{code.co_name}"
        role = next((role for role, pattern in _PATTERNS.items() if re.fullmatch(pattern, site)), _Role.PROGRAM)
        self._roles[id(code)] = role, code
        return role, code
