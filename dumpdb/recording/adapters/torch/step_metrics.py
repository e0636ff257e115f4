"""Measures the vitals of a step."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dumpdb.recording.adapter import NORMS, MetricKey
from dumpdb.recording.adapters.names import Names
from dumpdb.recording.adapters.torch import private
from dumpdb.recording.adapters.torch.variables import Variable

_NARROW = {torch.float16, torch.bfloat16}
_MOST_SHEETS = 64


class OptimizerScalar(NamedTuple):
    """An optimizer."""

    subject: str
    key: str


def norms_of(tensors: Sequence[Tensor]) -> list[float]:
    """One read of the device for each dtype."""
    if not tensors:
        return []
    groups: dict[tuple[Any, Any], list[int]] = {}
    for at, tensor in enumerate(tensors):
        groups.setdefault((tensor.dtype, tensor.device), []).append(at)
    found = [0.0] * len(tensors)
    for (dtype, _), places in groups.items():
        norms = private.norms([tensors[at] for at in places], dtype=torch.float32 if dtype in _NARROW else None)
        for at, norm in zip(places, torch.stack(norms).tolist(), strict=True):
            found[at] = norm
    return found


class MetricCollector:
    """Its methods expect autograd to be off."""

    def __init__(self) -> None:
        self._subjects = Names()
        self._spares: dict[Variable, Tensor] = {}  # Fresh memory takes ten times as long to fill.
        self._sheets: dict[Hashable, tuple[MetricKey, ...]] = {}
        self.begin()

    def begin(self) -> None:
        self.has_bad_gradient = False
        self.loss: float | None = None
        self.scale: float | None = None
        self.rates: dict[OptimizerScalar, float] = {}
        self.gradients: dict[Variable, float] = {}
        self.updates: dict[Variable, float] = {}
        self._norms: dict[Variable, float] = {}

    def add_loss(self, loss: float) -> None:
        self.loss = loss + (self.loss or 0)

    def add_gradients(self, gradients: dict[Variable, Tensor]) -> None:
        dense = [each.coalesce().values() if each.is_sparse else each for each in gradients.values()]
        self.gradients.update(zip(gradients, norms_of(dense), strict=True))
        self.has_bad_gradient = not math.isfinite(sum(self.gradients.values()))

    def hold(self, variables: Iterable[Variable]) -> None:
        """Before they are updated."""
        if not (new := [each for each in variables if each not in self._norms]):
            return
        tensors: list[Any] = [each.tensor() for each in new]
        for variable, tensor in zip(new, tensors, strict=True):
            spare: Any = self._spares.get(variable)
            if spare is None or (spare.dtype, spare.shape, spare.device) != (tensor.dtype, tensor.shape, tensor.device):
                self.sweep()
                self._spares[variable] = torch.empty_like(tensor, requires_grad=False)
        private.copy_each([self._spares[each] for each in new], tensors)
        self._norms.update(zip(new, norms_of(tensors), strict=True))

    def sweep(self) -> None:
        self._spares = {key: each for key, each in self._spares.items() if key.tensor() is not None}

    def add_updates(self, variables: Iterable[Variable]) -> None:
        held = [each for each in variables if each in self._norms and each not in self.updates]
        if held := [each for each in held if each.tensor() is not None]:
            changes = [self._spares[each] for each in held]
            private.subtract_each(changes, [each.tensor() for each in held])
            self.updates.update(zip(held, norms_of(changes), strict=True))

    @property
    def is_bad(self) -> bool:
        """Whether the loss or a gradient is not finite."""
        return self.has_bad_gradient or not math.isfinite(self.loss or 0)

    def shows_harm(self) -> bool:
        return not math.isfinite(sum(self.updates.values()) + (self.loss or 0))

    def gathered(self) -> tuple[tuple[MetricKey, ...], NDArray[Any]]:
        trained = tuple(self.updates)
        form = trained, tuple(self.rates), self.loss is None, self.scale is None
        if form not in self._sheets:
            if len(self._sheets) > _MOST_SHEETS:
                self._sheets.clear()
            self._sheets[form] = tuple(self._metric_keys(trained))
        norms = [*(self._norms[each] for each in trained), *(self.gradients.get(each, 0) for each in trained)]
        scalars = [each for each in (self.loss, self.scale, *self.rates.values()) if each is not None]
        return self._sheets[form], np.array([*scalars, *(each * each for each in (*norms, *self.updates.values()))])

    def _metric_keys(self, trained: Sequence[Variable]) -> Iterable[MetricKey]:
        scaled_by = None if self.scale is None else next((scalar.subject for scalar in self.rates), "scaler")
        if self.loss is not None:
            learners = frozenset(scalar.key for scalar in self.rates) or None
            yield MetricKey(self._subjects.give(learners, "loss"), "loss")
        if scaled_by:
            yield MetricKey(scaled_by, "loss_scale")
        yield from (MetricKey(scalar.subject, "learning_rate", variable=scalar.key) for scalar in self.rates)
        names = Names()
        for measure in NORMS:
            for each in trained:
                scale = scaled_by if measure == "gradient_norm" else None
                yield MetricKey(names.give(each, each.name), measure, each.layer, each.key, scale)
