"""Notes what each step begins from, beside its variables: hyperparameters, schedulers, loss scales and random state."""

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from dumpdb.recording.adapters.torch.segments.exec_context import RngState
from dumpdb.recording.adapters.torch.tensors.host_copies import copy_to_host
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.hooks.patching import Patches

_MOST_OPTIMIZERS = 16  # Pyro makes one for each parameter. The hyperparameters of so many are not noted in each step.
# Not all of these call the constructor of their base class.
_SCHEDULER_TYPES = (
    lr_scheduler.LRScheduler,
    lr_scheduler.SequentialLR,
    lr_scheduler.ChainedScheduler,
    lr_scheduler.ReduceLROnPlateau,
)
Attributes = dict[str, Any]


@dataclass(eq=False, slots=True)
class StepStart:
    """What one segment began from. It keeps none of the program's objects alive."""

    rng: RngState
    is_complete: bool = False
    groups: dict[int, list[Attributes]] = field(default_factory=dict)  # By the number of the optimizer.
    schedulers: dict[int, Attributes] = field(default_factory=dict)  # By the number of the scheduler.
    scalers: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # The scale, and the steps since it changed.


@dataclass(eq=False, slots=True)
class Tracked:
    """An optimizer or a scheduler of the program's."""

    number: int
    reference: "weakref.ref[Any]"
    first: Any = None  # Its hyperparameters or attributes in the first step that it was part of.


class StepStarts:
    """Tracks the program's optimizers, schedulers and loss scalers, and copies their small state in each step."""

    def __init__(self) -> None:
        self.optimizers: list[Tracked] = []
        self.schedulers: list[Tracked] = []
        self._scalers: WeakIdDict[bool] = WeakIdDict()
        self._known: WeakIdDict[Tracked] = WeakIdDict()
        self.made_optimizers = 0
        self._made_before_training: int | None = None
        self._made_before: WeakIdDict[int] = WeakIdDict()  # By an optimizer's first parameter, at its first update.
        self._count = 0
        self._has_searched = False

    def attach(self, patches: Patches) -> None:
        """Hooks the making of optimizers and schedulers."""
        patches.wrap(Optimizer, "__init__", after=self._on_new_optimizer)
        for kind in _SCHEDULER_TYPES:
            patches.wrap(kind, "__init__", after=lambda _, made, *__, **___: self._track(made, self.schedulers))

    def note_optimizer(self, optimizer: Optimizer, start: StepStart) -> None:
        """Notes an update. If its optimizer was made before the recorder began, searches once for schedulers too."""
        if self._made_before_training is None:
            self._made_before_training = self.made_optimizers
        for tensor in optimizer.param_groups[0]["params"][:1]:
            if self._made_before.get(tensor) is None:
                self._made_before.put(tensor, self.made_optimizers)
        if self._known.get(optimizer):
            return
        self._track(optimizer, self.optimizers)
        if not self._has_searched:
            self._has_searched = True
            for found in [found for found in gc.get_objects() if issubclass(type(found), _SCHEDULER_TYPES)]:
                self._track(found, self.schedulers)
        self._note_settings(start)

    def optimizers_to_wait_for(self, tensors: Iterable[Tensor]) -> int:
        """Returns how many optimizers the program had made when it began to train a model, or 0 for its first model."""
        counts = [count for tensor in tensors if (count := self._made_before.get(tensor)) is not None]
        return min(counts) if counts and min(counts) != self._made_before_training else 0

    def _on_new_optimizer(self, _: None, optimizer: Optimizer, *__: Any, **___: Any) -> None:
        self.made_optimizers += 1
        self._track(optimizer, self.optimizers)

    def note_scaler(self, scaler: torch.amp.GradScaler) -> None:
        if not self._scalers.get(scaler):
            self._scalers.put(scaler, True)

    def complete(self, start: StepStart) -> None:
        """Fills in a step's start. Call it before the step's update, and after the last step's scheduler has run."""
        if start.is_complete:
            return
        start.is_complete = True
        self._note_settings(start)
        start.scalers = [
            (copy_to_host(scaler._scale), copy_to_host(scaler._growth_tracker))
            for scaler, _ in self._scalers.items()
            if scaler._scale is not None
        ]

    def _note_settings(self, start: StepStart) -> None:
        for tracked in self.optimizers[-_MOST_OPTIMIZERS:]:
            if (optimizer := tracked.reference()) is not None:
                start.groups[tracked.number] = groups = list(map(settings_of, optimizer.param_groups))
                tracked.first = tracked.first or groups
        for tracked in self.schedulers[-_MOST_OPTIMIZERS:]:
            if (scheduler := tracked.reference()) is not None:
                start.schedulers[tracked.number] = attributes = attributes_of(scheduler)
                tracked.first = tracked.first or attributes

    def _track(self, owner: Any, among: list[Tracked]) -> None:
        if not self._known.get(owner):
            self._count += 1
            self._known.put(owner, tracked := Tracked(self._count, weakref.ref(owner)))
            if self._count.bit_count() == 1:  # Seldom enough for a program that makes thousands.
                among[:] = [other for other in among if other.reference() is not None]
            among.append(tracked)


def settings_of(group: Attributes) -> Attributes:
    """Returns a copy of a parameter group without its parameters. A scheduler may change a tensor in it in place."""
    settings = group.copy()
    del settings["params"]
    if type(settings.get("lr")) is Tensor:
        settings["lr"] = copy_to_host(settings["lr"])
    return settings


def attributes_of(scheduler: Any) -> Attributes:
    """Returns a scheduler's numbers, and its lists of numbers."""
    return {
        name: value
        for name, value in vars(scheduler).items()
        if isinstance(value, int | float) or (type(value) is list and value and isinstance(value[0], int | float))
    }
