"""What it means that the program reads a scalar, or tests one, and finds it bad."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from dumpdb.recording.adapters.torch import kinds
from dumpdb.recording.adapters.torch.arrays import is_bad, is_plain
from dumpdb.recording.adapters.torch.entries import Call, Mark, Slot
from dumpdb.recording.adapters.torch.op_context import stack_of
from dumpdb.recording.adapters.torch.pytree import leaves
from dumpdb.recording.adapters.torch.segments import SegmentBuilder
from dumpdb.recording.adapters.torch.step_metrics import MetricCollector
from dumpdb.recording.adapters.torch.variables import Variables
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.metrics.vitals import RESULT, MetricKey


class Results:
    def __init__(self, variables: Variables, metrics: MetricCollector) -> None:
        self._variables, self._gauges = variables, metrics
        self._excused: WeakIdDict[bool] | None = None

    def begin(self, builder: SegmentBuilder) -> None:
        self._draft = builder
        self.has_read = False
        self.bad: dict[MetricKey, float] = {}
        self.refused: list[Slot] = []  # The losses that failed the program's test since it last computed gradients.

    def excuse(self, arguments: Any, result: Any) -> None:
        """What comes of a bad gradient, such as its norm, may be logged much later. The update has told of it."""
        has_bad_gradient = self._gauges.has_bad_gradient
        if has_bad_gradient and self._excused is None:
            self._excused = WeakIdDict()
        if self._excused is not None and (has_bad_gradient or any(map(self._excused.get, leaves(arguments)))):
            for tensor in leaves(result):
                if not tensor.requires_grad:
                    self._excused.put(tensor, True)

    def read(self, tensor: Tensor, value: Any = None) -> None:
        """`value` is what the program got."""
        if not (tensor.is_floating_point() and is_plain(tensor)):
            return
        is_excused = self._gauges.has_bad_gradient or (self._excused is not None and self._excused.get(tensor))
        if tensor.numel() == 1:
            self.has_read, number = True, value if type(value) is float else tensor.item()
            if not (math.isfinite(number) or is_excused):
                self._add([tensor if self._variables.get(tensor) else self._draft.take(tensor, [])], number)
        elif tensor.ndim == 1 and not is_excused and is_bad(tensor) and (scalars := self._stacked_in(tensor)):
            self.has_read = True
            self._add(scalars, tensor.detach().sum().item())

    def test(self, tensor: Tensor) -> None:
        if tensor.numel() == 1 and tensor.grad_fn and is_bad(tensor):
            self.refused.append(self._draft.take(tensor, []))

    def _add(self, scalars: list[Any], value: float) -> None:
        for each in scalars:
            self._draft.add(Mark("result", each))
        self.bad[MetricKey(str(stack_of(sys._getframe())[-1:]), RESULT)] = value

    def _stacked_in(self, tensor: Tensor) -> list[Slot]:
        slot = self._draft.made(tensor)
        for call in reversed(self._draft.segment.entries) if slot else ():
            if isinstance(call, Call) and slot in call.outputs:
                if call.function is torch.stack:
                    return call.inputs
                about = kinds.known.get(call.function)
                if not (about and about.kind in (kinds.Kind.MOVE, kinds.Kind.ALIAS) and len(call.inputs) == 1):
                    break
                slot = call.inputs[0]
        return []
