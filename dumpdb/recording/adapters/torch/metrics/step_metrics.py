"""Measures each step's loss, loss scale and learning rates, and the norms of its weights, gradients and updates."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dumpdb.recording.adapter import NORMS, MetricKey
from dumpdb.recording.adapters.torch.metrics.update_sizes import UpdateSizes
from dumpdb.recording.adapters.torch.model.variables import Variable, values_by_variable
from dumpdb.recording.adapters.torch.tensors.device_reads import DeviceReads
from dumpdb.recording.adapters.unique_names import UniqueNames

_NO_ROWS: Mapping[Variable, Tensor] = {}
_MOST_LAYOUTS = 64  # The caches of metric keys and variable groups are cleared above this size.


class OptimizerId(NamedTuple):
    """Identifies an optimizer in the metrics."""

    subject: str  # Its name for the user, such as `Adam`.
    key: str  # Unique in the job.


@dataclass(slots=True)
class _StepValues:
    """The numbers of one step. A number that has not yet arrived from its device is 0."""

    loss: float | None = None
    scale: float | None = None
    rates: dict[OptimizerId, float] = field(default_factory=dict)
    norms: dict[Variable, float] = field(default_factory=dict)
    gradients: dict[Variable, float] = field(default_factory=dict)
    updates: dict[Variable, float] = field(default_factory=dict)

    def add_loss(self, loss: float) -> None:
        self.loss = loss + (self.loss or 0)


class MetricCollector:
    """Collects the numbers of the current step.

    Call its methods with autograd off. The numbers arrive through `reads`, and each property waits for the device.
    """

    def __init__(self, reads: DeviceReads) -> None:
        self.reads = reads
        self._subjects = UniqueNames()
        self._update_sizes = UpdateSizes(reads)
        self._keys: dict[Hashable, tuple[MetricKey, ...]] = {}  # By the layout of a step's values.
        # For each combination of optimizers: the variables that they have updated, with their latest norms.
        self._groups: dict[Hashable, dict[Variable, float]] = {}
        self.begin()

    def begin(self) -> None:
        """Starts a new step. Numbers that are still on a device will be stored in the step that measured them."""
        self.numbers = _StepValues()
        self.rates = self.numbers.rates
        self.gradients = self.numbers.gradients
        self.updates = self.numbers.updates

    def add_loss(self, loss: Tensor, scale: Tensor | float | None = None) -> None:
        """Adds an unscaled loss to the step's total, and notes the scale that was applied to it."""
        self.numbers.add_loss(0)  # The step has a loss even before its value arrives.
        self.reads.add_scalar(loss, self.numbers.add_loss)
        if scale is not None:
            self.numbers.scale = 1
            self.reads.add_scalar(scale, partial(setattr, self.numbers, "scale"))

    def add_rate(self, optimizer: OptimizerId, rates: Iterable[Tensor | float]) -> None:
        """Notes an optimizer's learning rate, taken as the one of largest magnitude among its parameter groups."""
        greatest = self.rates
        greatest[optimizer] = 0
        for rate in rates:
            self.reads.add_scalar(
                rate, lambda rate: greatest.update({optimizer: max(rate, greatest[optimizer], key=abs)})
            )

    def add_gradients(self, gradients: Mapping[Variable, Tensor]) -> None:
        """Measures the norms of gradients."""
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients.values()]
        self.gradients.update(dict.fromkeys(gradients, 0.0))
        self.reads.add_norms(list(gradients), dense, self.gradients.update)

    def measure_before_update(self, variables: Iterable[Variable], rows: Mapping[Variable, Tensor] = _NO_ROWS) -> None:
        """Measures the norms of variables that are about to be updated, and keeps their values for `add_updates`.

        `rows` has the rows that the update will touch, for the variables whose update is sparse.
        """
        norms = self.numbers.norms
        tensors = values_by_variable([variable for variable in variables if variable not in norms])
        if tensors:
            norms.update(dict.fromkeys(tensors, 0.0))
            self._update_sizes.before_update(tensors, rows, norms)

    def forget_norm(self, variable: Variable) -> None:
        """Drops a variable's cached norm, so that the next update reads the variable again."""
        self._update_sizes.known_norms.forget(variable)

    def add_updates(self, variables: Iterable[Variable]) -> None:
        """Measures how far variables have moved since `measure_before_update`."""
        tensors = values_by_variable(
            [variable for variable in variables if variable in self.numbers.norms and variable not in self.updates]
        )
        if tensors:
            self.updates.update(dict.fromkeys(tensors, 0.0))
            self._update_sizes.after_update(tensors, self.updates)

    def sweep(self) -> None:
        """Frees what is kept for variables that are gone."""
        self._update_sizes.sweep()

    @property
    def loss(self) -> float:
        self.reads.fetch()
        return self.numbers.loss or 0

    @property
    def has_bad_gradient(self) -> bool:
        self.reads.fetch()
        return not math.isfinite(sum(self.gradients.values()))

    @property
    def is_bad(self) -> bool:
        """Whether the loss or a gradient is not finite."""
        return self.has_bad_gradient or not math.isfinite(self.loss)

    @property
    def has_bad_loss_or_update(self) -> bool:
        return not math.isfinite(self.loss + sum(self.updates.values()))

    def collect(
        self, more: Mapping[MetricKey, float], on_late_bad_update: Callable[[], None]
    ) -> tuple[tuple[MetricKey, ...], NDArray[Any]]:
        """Returns the keys and values of the step's metrics, followed by those in `more`.

        Values that are still on a device are filled into the array later. `on_late_bad_update` is called if an update
        then turns out to be bad.
        """
        numbers = self.numbers
        group = self._group_of_step()
        trained = tuple(group)
        layout = trained, tuple(self.rates), numbers.loss is None, numbers.scale is None
        if layout not in self._keys:
            if len(self._keys) > _MOST_LAYOUTS:
                self._keys.clear()
            self._keys[layout] = tuple(self._metric_keys(trained))
        values = np.array([*_listed(numbers, group, trained), *more.values()])

        def fill_in() -> None:
            values[: len(values) - len(more)] = _listed(numbers, group, trained)
            if not math.isfinite(sum(numbers.updates.values())):
                on_late_bad_update()

        if self.reads.is_waiting:
            self.reads.then(fill_in)
        return (*self._keys[layout], *more) if more else self._keys[layout], values

    def _group_of_step(self) -> dict[Variable, float]:
        """Returns the variables to report, with their latest norms.

        With LayerDrop or a mixture of experts, each step updates different variables. Every variable that this step's
        optimizers have updated so far is reported, so that all steps have the same metric keys.
        """
        if not self.updates:
            return {}
        group = self._groups.get(optimizers := tuple(self.rates))
        if group is None or group.keys().isdisjoint(self.updates):
            if len(self._groups) > _MOST_LAYOUTS:
                self._groups.clear()
            group = self._groups[optimizers] = {}
        group.update(zip(self.updates, map(self.numbers.norms.__getitem__, self.updates), strict=True))
        return group

    def _metric_keys(self, trained: Sequence[Variable]) -> Iterable[MetricKey]:
        """Yields the keys of the step's metrics, in the order of `_listed`."""
        scaled_by = (
            None if self.numbers.scale is None else next((optimizer.subject for optimizer in self.rates), "scaler")
        )
        if self.numbers.loss is not None:
            optimizer_keys = frozenset(optimizer.key for optimizer in self.rates) or None
            yield MetricKey(self._subjects.assign(optimizer_keys, "loss"), "loss")
        if scaled_by:
            yield MetricKey(scaled_by, "loss_scale")
        yield from (MetricKey(optimizer.subject, "learning_rate", variable=optimizer.key) for optimizer in self.rates)
        names = UniqueNames()
        for measure in NORMS:
            for variable in trained:
                scale = scaled_by if measure == "gradient_norm" else None
                yield MetricKey(names.assign(variable, variable.name), measure, variable.layer, variable.key, scale)


def _listed(numbers: _StepValues, last_norms: Mapping[Variable, float], trained: Sequence[Variable]) -> list[float]:
    """Returns a step's values in the order of its keys. The norms are squared, as `MetricKey` asks."""
    scalars = [value for value in (numbers.loss, numbers.scale, *numbers.rates.values()) if value is not None]
    norms = [last_norms[variable] for variable in trained]
    norms += [numbers.gradients.get(variable, 0) for variable in trained]
    norms += [numbers.updates.get(variable, 0) for variable in trained]
    return [*scalars, *map(operator.mul, norms, norms)]
