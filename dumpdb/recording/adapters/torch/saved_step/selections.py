"""Saves the indices with which a step takes rows from a larger tensor, as in `X[rows]`, and puts them back.

Usually the rows themselves are the step's input. But the selection is an op of the step if X was computed in a recent
step, as a rollout is, or if an op of the set-up made a bad value in it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from dumpdb.recording.adapters.torch.segments.entries import CallEntry, TensorSlot
from dumpdb.recording.adapters.torch.segments.segment_builder import SegmentBuilder
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of, tensor_of
from dumpdb.recording.saved_step.injection import Injection
from dumpdb.recording.step_contents import LazyArray, is_plain_value
from dumpdb.recording.trace.ops import Frame

_NOT_TAKEN = "Today's step did not take the saved rows from a tensor of the recorded size."


def source_of(call: CallEntry) -> TensorSlot | None:
    """Returns the tensor that a call selects from, if it is a selection."""
    return call.args[0] if call.name == "__getitem__" and isinstance(call.args[0], TensorSlot) else None


def saved_selections(
    calls: Sequence[CallEntry], given: Mapping[TensorSlot, Tensor], set_up: SegmentBuilder
) -> list[dict[str, Any]]:
    """Returns the selections from tensors that the step did not compute. One from the set-up has its shape."""
    shapes = {set_up.slot_of(tensor): tuple(tensor.shape) for tensor in set_up.computed_tensors()}
    return [
        {
            "location": call.stack,
            "shape": shapes.get(source, ()) if is_of_set_up else None,
            "index": _plain_index(call.args[1], given if is_of_set_up else {}),
        }
        for call in calls
        if (source := source_of(call)) and ((is_of_set_up := source in set_up.segment.made) or source in given)
    ]


class SelectionSupplier:
    """Gives today's selections the saved indices."""

    def __init__(self, injection: Injection) -> None:
        self._injection = injection
        self._waiting = {id(step): list(step["inputs"]["details"]["selections"]) for step in injection.saved["steps"]}
        self.has_selections = any(self._waiting.values())
        if self._needs_rows():
            injection.findings.add_obstacle(_NOT_TAKEN)

    def index_for(self, tensor: Tensor, today: Any, stack: Sequence[Frame]) -> Any:
        """Returns the index to use in `tensor[today]`."""
        sources, waiting = self._injection.sources, self._waiting[id(self._injection.step)]
        for position, selection in enumerate(waiting):
            if selection["shape"] is None:  # On an edited line, a new slice may be the fix.
                fits = isinstance(selection["index"], LazyArray) or not sources.is_at_new_line(stack)
            else:
                fits = tuple(selection["shape"]) == tensor.shape
            if fits and sources.is_at(selection["location"], stack):
                del waiting[position]
                if selection["shape"] is not None and not self._needs_rows():
                    self._injection.findings.obstacles.remove(_NOT_TAKEN)
                return _index_of(selection["index"], today)
        return today

    def _needs_rows(self) -> bool:
        return any(selection["shape"] is not None for waiting in self._waiting.values() for selection in waiting)


def _plain_index(index: Any, given: Mapping[TensorSlot, Tensor]) -> Any:
    """Returns what stands between the brackets of `X[...]`. None stands for a part that today's program must give."""
    if isinstance(index, tuple):
        return {"parts": [_plain_index(part, given) for part in index]}
    if isinstance(index, slice):
        bounds = [index.start, index.stop, index.step]
        return {"slice": bounds} if is_plain_value(bounds) else None
    if isinstance(index, TensorSlot):
        return array_of(given[index]) if index in given else None
    return index if isinstance(index, np.ndarray) or is_plain_value(index) else None


def _index_of(saved: Any, today: Any) -> Any:
    if isinstance(saved, LazyArray):
        return tensor_of(saved.load()) if isinstance(today, Tensor) else saved.load()
    if isinstance(saved, dict) and "slice" in saved:
        return slice(*saved["slice"]) if isinstance(today, slice) else today
    if isinstance(saved, dict):
        fits = isinstance(today, tuple) and len(today) == len(saved["parts"])
        return tuple(map(_index_of, saved["parts"], today)) if fits else today
    return today if saved is None else saved
