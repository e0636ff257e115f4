"""Notices frozen layers, and dropout or batch norm that a validation has left in training mode."""

from collections.abc import Iterator, Sequence

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.parameter import is_lazy

from dumpdb.recording.adapter import Sink
from dumpdb.recording.adapters import layer_lists
from dumpdb.recording.adapters.torch.model.model_names import is_keras_layer
from dumpdb.recording.adapters.torch.state.program_state import ProgramState
from dumpdb.recording.trace.ops import Frame


class ModuleSettings:
    """Looks at the modules that the program calls, and reports observations."""

    def __init__(self, sink: Sink, state: ProgramState) -> None:
        self._sink = sink
        self._models = state.models
        self._variables = state.variables
        # The stacks of the calls that were found harmless or reported.
        self._checked_calls: set[Sequence[Frame]] = set()
        # The layers in training mode, by the stack of their call.
        self._suspects: dict[Sequence[Frame], list[str]] = {}

    def report_frozen(self) -> None:
        """Reports the frozen parts of each model that is being trained."""
        for model in list(self._models.roots.values()):
            parameters = [tensor for tensor in model.parameters() if not is_lazy(tensor)]
            frozen = sum(tensor.numel() for tensor in parameters if not tensor.requires_grad)
            if frozen and not is_keras_layer(model) and self._is_trained(model):
                share = frozen / sum(tensor.numel() for tensor in parameters)
                self._sink.on_observation(layer_lists.frozen_layers(list(self._frozen_parts(model)), share))

    def on_call_without_gradients(self, model: nn.Module, stack: Sequence[Frame]) -> None:
        """Notes a call of a model in training mode, outside a step. Two in a row are a validation."""
        if stack in self._suspects:
            self._report(stack)
        elif stack not in self._checked_calls:
            names = [self._name_of(module) for module in model.modules() if _depends_on_mode(module)]
            if names and self._is_trained(model):
                self._suspects[stack] = names
            else:
                self._checked_calls.add(stack)

    def end_segment(self, trains: bool) -> None:
        """Takes a single call for a validation too, unless a step has followed it, as one follows a GAN's sampling."""
        if self._suspects and not trains:
            self._report(next(iter(self._suspects)))
        self._suspects.clear()

    def _report(self, stack: Sequence[Frame]) -> None:
        self._checked_calls.add(stack)
        self._sink.on_observation(layer_lists.layers_in_training_mode(self._suspects.pop(stack)))

    def _is_trained(self, model: nn.Module) -> bool:
        return any(variable.is_trained for variable in filter(None, map(self._variables.get, model.parameters())))

    def _name_of(self, module: nn.Module) -> str:
        return self._models.layer_of(module) or type(module).__name__

    def _frozen_parts(self, module: nn.Module) -> Iterator[str]:
        """Yields the outermost modules that are frozen as a whole, and the single parameters that are."""
        flags = [tensor.requires_grad for tensor in module.parameters()]
        if flags and not any(flags):
            yield self._name_of(module)
        elif not all(flags):
            path = self._models.layer_of(module)
            own = module.named_parameters(recurse=False)
            yield from (f"{path}.{name}" if path else name for name, tensor in own if not tensor.requires_grad)
            for child in module.children():
                yield from self._frozen_parts(child)


def _depends_on_mode(module: nn.Module) -> bool:
    """Whether a module is in training mode, and computes something else in evaluation mode."""
    if isinstance(module, _BatchNorm):
        return bool(module.training and module.track_running_stats)
    return isinstance(module, _DropoutNd) and module.training and module.p > 0
