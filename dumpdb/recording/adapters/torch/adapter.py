"""Puts the adapter together, and answers the recorder."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from dumpdb.recording.adapters.torch import arrays, weights
from dumpdb.recording.adapters.torch.activation_stats import Survey
from dumpdb.recording.adapters.torch.calls import Calls
from dumpdb.recording.adapters.torch.capture import Capture
from dumpdb.recording.adapters.torch.generators import Generators
from dumpdb.recording.adapters.torch.hooks import Hooks
from dumpdb.recording.adapters.torch.models import Models
from dumpdb.recording.adapters.torch.replay import Replayer
from dumpdb.recording.adapters.torch.steps import Steps
from dumpdb.recording.adapters.torch.variables import Variable, Variables
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.metrics.nan_errors import is_from_a_guard
from dumpdb.recording.recorder import Recorder
from dumpdb.recording.replay.buffer import State
from dumpdb.recording.trace.ops import Trace


class TorchAdapter:
    def __init__(self, recorder: Recorder, guard: HookGuard) -> None:
        self.recorder, self.models = recorder, Models()
        self.variables, survey = Variables(recorder.tape, self.models), Survey(self.models, recorder.on_fault)
        self.steps = Steps(recorder, self.variables, survey)
        self._generators = Generators()
        self._capture = Capture(self.steps, self.variables, self.models)
        self.hooks = Hooks(guard, Calls(recorder, self.steps, self._capture, survey), survey)

    def attach(self) -> None:
        self.hooks.attach()

    def detach(self) -> None:
        self.hooks.detach()

    def end(self, error: BaseException | None) -> None:
        self.detach()
        is_refused = isinstance(error, Exception) and self._capture.has_failed_on_bad_input
        self.steps.close(by_guard=is_refused or bool(self.steps.results.refused) or is_from_a_guard(error))

    def host_device(self) -> str:
        return "cpu"

    def state(self) -> State:
        return self.variables.state()

    def value_of(self, key: Hashable) -> NDArray[Any]:
        assert isinstance(key, Variable)
        return arrays.array_of(key.tensor())

    def name_of(self, key: Hashable) -> str:
        assert isinstance(key, Variable)
        return key.name

    def elements_of(self, tensor: Tensor) -> NDArray[Any] | None:
        return arrays.elements_of(tensor)

    def replayer(self, state: State) -> Replayer:
        return Replayer(state, self.variables, self.models, self._generators, self.steps.peers.are_there)

    def other_way(self, step: int | None) -> str:
        way = "A forward hook that tests each module's output" if step is None else "torch.autograd.detect_anomaly"
        return f"{way} may show the place."

    def trace_pipeline(self, trace: Trace) -> bool:
        return False

    def save_weights(self, state: State, stem: Path) -> list[str]:
        return weights.save(state, stem, self.variables, self.models)


create = TorchAdapter
