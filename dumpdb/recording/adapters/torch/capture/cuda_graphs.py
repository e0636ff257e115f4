"""Follows the program's CUDA graphs.

While a graph is captured, the recorder must run no op and read no value, so it only notes the modules, optimizers and
losses that take part. Each launch of the graph is then one entry, which the recorder cannot replay.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from dumpdb.recording.adapter import Sink
from dumpdb.recording.adapters.torch import private_api
from dumpdb.recording.adapters.torch.capture.entry_recorder import EntryRecorder
from dumpdb.recording.adapters.torch.capture.steps import StepTracker
from dumpdb.recording.adapters.torch.model.variables import Variable
from dumpdb.recording.adapters.torch.segments.entries import CallEntry
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.hooks.patching import Patches

_CAPTURED_EARLIER = "The program replays a CUDA graph that was captured before the recording began."


@dataclass
class _CapturedGraph:
    """What the program did while it captured a graph. Each launch writes to the same tensors again."""

    owners: dict[int, "weakref.ref[Module | Optimizer]"] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    scaled: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)  # (scaled loss, loss, scale)


class CudaGraphs:
    """Hooks the capture and the launch of graphs, and measures the step that a launch runs."""

    def __init__(self, sink: Sink, steps: StepTracker, entry_recorder: EntryRecorder) -> None:
        self._sink = sink
        self._steps = steps
        self._entry_recorder = entry_recorder
        self._graphs: weakref.WeakKeyDictionary[Any, _CapturedGraph] = weakref.WeakKeyDictionary()
        self.capturing: _CapturedGraph | None = None
        self._running: tuple[CallEntry, list[Variable]] | None = None  # A launch, and the variables that it trains.

    def attach(self, patches: Patches) -> None:
        """Hooks each type of graph. A capture may run in any thread."""
        for kind in private_api.graph_types():
            patches.wrap(kind, "capture_begin", after=self._begin_capture, in_any_thread=True)
            patches.wrap(kind, "capture_end", before=self._end_capture, in_any_thread=True)
            patches.wrap(kind, "replay", self._before_replay, self._after_replay)
        patches.wrap(torch.amp.GradScaler, "scale", after=self._note_scaled_loss, in_any_thread=True)

    def is_capturing(self) -> bool:
        """Returns whether a graph is being captured. A sync would then fail, and an op would join the graph."""
        return self.capturing is not None or private_api.is_capturing()

    def note_owner(self, owner: Module | Optimizer) -> None:
        """Notes a module or an optimizer that is called while a graph is captured."""
        if self.capturing:
            self.capturing.owners[id(owner)] = weakref.ref(owner)

    def note_call(self, function: Callable[..., Any], args: Any) -> None:
        """Notes the losses of a backward pass that runs while a graph is captured."""
        captured = self.capturing
        if captured and function.__name__ == "backward":
            for target in leaves(args[:1]):
                matches = (scaled for scaled, _, _ in captured.scaled if scaled.data_ptr() == target.data_ptr())
                captured.losses.append(next(matches, target.detach()))

    @private_api.never_compiled
    def _note_scaled_loss(self, scaled: Any, scaler: Any, outputs: Any) -> None:
        if self.capturing and scaled is not outputs and isinstance(outputs, Tensor):
            self.capturing.scaled.append((scaled.detach(), outputs.detach(), scaler._scale))

    def _begin_capture(self, _: None, graph: Any, *__: Any, **___: Any) -> None:
        self.capturing = self._graphs[graph] = _CapturedGraph()

    def _end_capture(self, *_: Any) -> None:
        self.capturing = None

    def _before_replay(self, graph: Any) -> None:
        steps = self._steps
        if graph not in self._graphs:
            self._sink.on_gap("not_watched", _CAPTURED_EARLIER)
        captured = self._graphs.setdefault(graph, _CapturedGraph())
        owners = [owner for reference in captured.owners.values() if (owner := reference()) is not None]
        optimizers = [owner for owner in owners if isinstance(owner, Optimizer)]
        # Modules need to be registered only at the first launch.
        captured.owners = {id(optimizer): weakref.ref(optimizer) for optimizer in optimizers}
        steps.before_call()
        if captured.losses and steps.trains:
            steps.before_backward()
        call = self._entry_recorder.begin_call(_refuse, (), {}, owners)
        trained = []
        with torch.no_grad():
            for optimizer in optimizers:
                trained += steps.before_update(optimizer, has_gradients=False)
        self._running = call, trained

    def _after_replay(self, _: None, graph: Any) -> None:
        assert self._running
        steps = self._steps
        captured = self._graphs[graph]
        call, trained = self._running
        self._running = None
        self._entry_recorder.end_call(call, None)
        with torch.no_grad():
            for scaled in captured.scaled:
                steps.add_scaled_loss(*scaled)
            if captured.losses:
                steps.after_backward(call.stack, captured.losses)
            if trained:
                steps.after_update(trained)


def refuse_replays(patches: Patches) -> None:
    """Keeps a replayed step from running a graph, which would write to the program's own tensors."""
    for kind in private_api.graph_types():
        patches.set(kind, "replay", _refuse)


def _refuse(*_: Any) -> NoReturn:
    raise UnreplayableError("it runs a CUDA graph")
