"""Gives each pass over a loader the number of its epoch.

An epoch is a pass that the program trains on. A look at the first batch does not count, and a pass for validation has
the number of the epoch that it follows.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

from dumpdb.recording.adapters.frame_locals import locals_of
from dumpdb.recording.adapters.torch.op_context import stack_of
from dumpdb.recording.adapters.torch.segments.loaded_batch import LoaderPass

_MOST_REMEMBERED = 256
_LIGHTNING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")


@dataclass(eq=False, slots=True)
class _Pass:
    """What identifies a pass's loader, and how it has been counted."""

    sampler: "weakref.ref[Any] | None"  # It lives as long as the loader.
    sampler_id: int
    dataset_id: int
    site: Hashable  # The program's stack when it took the first batch.
    is_from_trainer: bool
    epoch: int | None = None  # Set once the program has trained on it.
    first_step: int = -1  # The number of the first segment that did.
    generation: int = -1

    @property
    def is_loader_alive(self) -> bool:
        return self.sampler is not None and self.sampler() is not None


class EpochCounter:
    """Counts the epochs of each loader. One that is made anew in each epoch goes on with the count of the last."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, _Pass] = {}  # The latest pass that was trained on, by sampler, dataset and site.
        self._untrained: dict[int, tuple[_Pass, int]] = {}  # By sampler: its latest pass, and how many came before.
        self._epoch: int | None = None  # Of the latest training.
        self._generation = 0  # How many optimizers the program has made.

    def begin_pass(self, sampler: Any, dataset: Any, frame: FrameType) -> LoaderPass:
        """Returns a new pass, with the epoch that it has unless the program trains on it."""
        epoch = _epoch_of_trainer(frame)
        reference = weakref.ref(sampler) if type(sampler).__weakrefoffset__ else None
        location = stack_of(frame)
        facts = _Pass(reference, id(sampler), id(dataset), location, epoch is not None)
        if epoch is None:
            epoch = self._count_untrained(facts) if self._epoch is None else self._epoch
        return LoaderPass(epoch, partial(self._on_trained, facts), location)

    def on_new_optimizer(self) -> None:
        """Starts the count again for new loaders, as for the next fold of a cross-validation."""
        self._generation += 1
        if self._epoch is not None:
            self._epoch = 0

    def _count_untrained(self, facts: _Pass) -> int:
        """Counts the passes over one loader, for a program that has not trained on any."""
        earlier, count = self._untrained.get(facts.sampler_id, (None, 0))
        count = count + 1 if earlier and earlier.is_loader_alive else 0
        if len(self._untrained) > _MOST_REMEMBERED:
            self._untrained.clear()
        self._untrained[facts.sampler_id] = facts, count
        return count

    def _on_trained(self, facts: _Pass, loader_pass: LoaderPass, step: int) -> None:
        if facts.epoch is None:
            facts.first_step = step
            facts.epoch = loader_pass.epoch = loader_pass.epoch if facts.is_from_trainer else self._next_epoch(facts)
        self._epoch = facts.epoch
        if facts.generation != self._generation:
            facts.generation = self._generation
            if len(self._latest) > _MOST_REMEMBERED:
                self._latest.clear()
            self._latest |= dict.fromkeys([("sampler", facts.sampler_id), facts.dataset_id, facts.site], facts)

    def _next_epoch(self, facts: _Pass) -> int:
        """Returns the epoch after that of the same loader, or else of the loader that this one replaces."""
        same = self._latest.get(("sampler", facts.sampler_id))
        if same and same.is_loader_alive:
            return (same.epoch or 0) + 1
        for key in (facts.dataset_id, facts.site):
            earlier = self._latest.get(key)
            if not earlier or earlier.generation != self._generation:
                continue
            if earlier.first_step == facts.first_step:  # The program zips the two.
                return earlier.epoch or 0
            if key == facts.dataset_id or not earlier.is_loader_alive:
                return (earlier.epoch or 0) + 1
        return 0


def _epoch_of_trainer(frame: FrameType | None) -> int | None:
    """Returns the epoch of a running Trainer of transformers or Lightning, which goes on after a resume."""
    while frame:
        module = frame.f_globals.get("__name__")
        epoch = None
        if module == "transformers.trainer" and "epoch" in frame.f_code.co_varnames:
            epoch = locals_of(frame).get("epoch")
        elif type(module) is str and module.startswith(_LIGHTNING_LOOPS):
            epoch = getattr(getattr(locals_of(frame).get("self"), "trainer", None), "current_epoch", None)
        if type(epoch) is int:
            return epoch
        frame = frame.f_back
    return None
