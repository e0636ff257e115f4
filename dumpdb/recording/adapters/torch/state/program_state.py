"""Checks, snapshots and restores all that the program's models and optimizers hold, even what no step has used."""

import math
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from dumpdb.recording.adapter import NonFinite, Sink
from dumpdb.recording.adapters.torch.model.model_names import ModelNames, TensorName, is_keras_layer
from dumpdb.recording.adapters.torch.model.running_averages import RunningAverages
from dumpdb.recording.adapters.torch.model.sharding import local_part
from dumpdb.recording.adapters.torch.model.variables import Variables
from dumpdb.recording.adapters.torch.segments.segment_builder import SegmentHistory, mark_assignment
from dumpdb.recording.adapters.torch.state.snapshots import SnapshotTaker, TorchSnapshot
from dumpdb.recording.adapters.torch.tensors.device_reads import norms_of
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import tensor_of
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain, worst_value
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict


class ProgramState:
    """The tensors of the known models and optimizers, and the running averages, each under a key.

    A key belongs to the attribute that holds a tensor, such as a module's buffer. So it stays the same when the program
    replaces the tensor, as `model.half()` or loading a checkpoint does.
    """

    def __init__(
        self, sink: Sink, variables: Variables, models: ModelNames, history: SegmentHistory, averages: RunningAverages
    ) -> None:
        self.snapshots = SnapshotTaker(sink, variables)
        self._nan_on_any_rank: set[str] = set()  # The keys of sharded variables, as of their last update.
        self.averages = averages
        self._has_replaced = False  # Whether the last check found a replaced tensor.
        self._sink = sink
        self.variables = variables
        self.models = models
        self.history = history
        self._keys: WeakIdDict[dict[str, str]] = WeakIdDict()  # By module or parameter, and by name within it.
        self._optimizers: WeakIdDict[weakref.ref[Optimizer]] = WeakIdDict()  # The one that last stepped a parameter.
        # Kept for the last check, which may come after the optimizer is freed. A large state is not kept. The key is
        # the id of the reference, since a dead reference cannot be hashed.
        self._small_states: dict[int, tuple[weakref.ref[Optimizer], dict[Tensor, object]]] = {}
        self.last_check: dict[str, NonFinite] = {}  # What `check` last found on this rank.

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """Notes which parameters an optimizer trains, so that its state is checked too."""
        self.variables.sharding.note_optimizer(optimizer)
        reference = weakref.ref(optimizer)
        for group in optimizer.param_groups:
            if group["params"] and self._optimizers.get(group["params"][0]) is not reference:
                self._small_states = {key: kept for key, kept in self._small_states.items() if kept[0]()}
                for parameter in group["params"]:
                    self._optimizers.put(parameter, reference)
        if self.snapshots.is_partial:
            self._small_states.clear()
        else:
            self._small_states[id(reference)] = reference, optimizer.state

    def note_models(self) -> None:
        """Gives keys to the tensors of new models and notes their initial values, so that a later change shows."""
        self._tensors()

    def note_sharded_update(self, key: str, has_nan: bool) -> None:
        """Notes whether an update has left a NaN in any rank's shard of a variable, which `check` then reports."""
        if has_nan:
            self._nan_on_any_rank.add(key)
        else:
            self._nan_on_any_rank.discard(key)

    def key_in(self, owner: torch.nn.Module | Tensor, name: str) -> str | None:
        """Returns the key of a module's tensor, or of a part of a parameter's optimizer state."""
        return (self._keys.get(owner) or {}).get(name)

    def check(self) -> dict[str, NonFinite]:
        """Returns the most severe kind of non-finite value in each weight, buffer and optimizer tensor, by its key.

        It also reports intended bad values to the core, and marks the assignments that made a tensor bad.
        """
        tensors = self._tensors()
        found = _worst_values({key: local_part(tensor) for key, tensor in tensors.items()})
        for key, tensor in tensors.items():
            if found[key] and self.history.uses_data.get(tensor) is False:  # As in `self.best = torch.tensor(inf)`.
                self._sink.on_initial_value(key, found[key])
            elif found[key] > self.last_check.get(key, NonFinite.NONE):
                mark_assignment(self.history.builders, key, tensor)
        self.last_check = found
        self._has_replaced = bool(self._replaced(tensors))
        self.snapshots.invalidate_cache()
        return found | {key: NonFinite.NAN for key in self._nan_on_any_rank if key in found}

    def snapshot(self) -> TorchSnapshot:
        """Returns a new snapshot, including the tensors that the program has assigned in place of variables.

        These are searched for again, since each step may reassign a tensor. A partial snapshot is taken after every
        step, so it skips the search unless the last `check` found a reassigned tensor.
        """
        if self.snapshots.is_partial and not self._has_replaced:
            return self.snapshots.take({})
        return self.snapshots.take(self._replaced(self._tensors()))

    def spill(self, is_rate_limited: bool) -> None:
        """Writes the weights to disk before an update changes them, since a partial snapshot has no copy of them."""
        tensors = {key: local_part(tensor) for key, tensor in self._tensors().items()}
        self.snapshots.spill(_worst_values(tensors), is_rate_limited)

    def keyed_tensors(self) -> list[tuple[str, Tensor]]:
        """Returns each variable with its snapshot key, then each reassigned tensor with the key that it took over."""
        variables = [(variable.key, tensor) for tensor, variable in self.variables.items()]
        return [*variables, *self._replaced(self._tensors()).items()]

    def restore(self, snapshot: TorchSnapshot) -> None:
        """Writes a snapshot into the program's variables.

        Optimizer state that is still bad after that was created by the failing step, and is set to zero.
        """
        with snapshot.releasing_pages():
            for key, tensor in self.keyed_tensors():
                array = snapshot.array(key)
                own = local_part(tensor)
                if array is None or tensor.is_inference() or not is_plain(own):
                    continue
                if array.shape == own.shape:
                    own.data.copy_(tensor_of(array))
                elif not self.variables.sharding.has_shards:
                    tensor.data = tensor_of(array).to(tensor.device, copy=True)
        for _, _, tensor in self._optimizer_state():
            if worst_value(own := local_part(tensor)):
                own.data.zero_()

    def _replaced(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors that have taken over another's key, as in `self.mean = self.mean + x`."""
        return {key: tensor for key, tensor in tensors.items() if not self.variables.is_key_of(key, tensor)}

    def _tensors(self) -> dict[str, Tensor]:
        """Returns the readable float tensors of the state by their keys, and gives keys to new ones."""
        found = {
            variable.key: tensor
            for tensor, variable in self.variables.items()
            if variable.is_trained and variable.values() is not None
        }
        for owner, name, tensor in (*self._module_state(), *self._optimizer_state()):
            if not tensor.is_floating_point() or is_lazy(tensor) or not is_plain(local_part(tensor)):
                continue
            if (keys := self._keys.get(owner)) is None:
                self._keys.put(owner, keys := {})
            if name not in keys:
                is_of_optimizer = isinstance(owner, Tensor)
                tensor_name = self.models.known_name_of(owner if is_of_optimizer else tensor) or TensorName("parameter")
                full_name = f"{tensor_name.name}.{name}" if is_of_optimizer else tensor_name.name
                keys[name] = self.variables.key_of(tensor, full_name, is_of_optimizer)
            found[keys[name]] = tensor
        return found | self.averages.by_key()

    def _module_state(self) -> Iterator[tuple[object, str, Tensor]]:
        """Yields (module, name, tensor) for each parameter and buffer of the known modules."""
        for module in self.models.modules():
            if is_keras_layer(module):  # Its metrics do not count, and its optimizer is not a torch Optimizer.
                optimizer = getattr(module, "optimizer", None)
                for index, variable in enumerate([*module.weights, *getattr(optimizer, "variables", ())]):
                    if variable.value is not None:
                        yield module, f"{variable.path}:{index}", variable.value
            else:
                for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                    if tensor is not None:
                        yield module, name, tensor

    def _optimizer_state(self) -> Iterator[tuple[Tensor, str, Tensor]]:
        """Yields (parameter, name, tensor) for each tensor that an optimizer keeps for a parameter."""
        for parameter, reference in self._optimizers.items():
            optimizer = reference()
            states = optimizer.state if optimizer else self._small_states.get(id(reference), (None, {}))[1]
            state = states.get(parameter)
            if not isinstance(state, dict):
                continue
            for name, value in state.items():
                for index, tensor in enumerate(leaves(value)):
                    yield parameter, str(name) if tensor is value else f"{name}.{index}", tensor


def _worst_values(tensors: dict[str, Tensor]) -> dict[str, NonFinite]:
    """Returns each tensor's worst value. It waits for a device once, and again for each norm that is not finite."""
    on_device = {key: tensor for key, tensor in tensors.items() if not tensor.is_cpu and tensor.itemsize > 1}
    with torch.no_grad():
        norms = dict(zip(on_device, norms_of(list(on_device.values())), strict=True))
    return {
        key: NonFinite.NONE if math.isfinite(norms.get(key, math.nan)) else worst_value(tensor)
        for key, tensor in tensors.items()
    }
