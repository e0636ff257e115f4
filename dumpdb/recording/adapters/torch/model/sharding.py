"""Recognises models whose parameters are sharded over ranks (FSDP, DTensor), or whose modules run collectives."""

import math
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from dumpdb.recording.adapters.torch.process_group import has_peers
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict

_LOCAL_TYPES = (Tensor, Parameter)
_DATA_PARALLEL = ("DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel")


def is_dtensor(tensor: Tensor) -> bool:
    """Returns whether a tensor is a DTensor. It tests the name of the class, since importing DTensor is slow."""
    return type(tensor).__name__ == "DTensor"


def local_part(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    if type(tensor) in _LOCAL_TYPES:
        return tensor
    if is_dtensor(tensor):
        tensor = tensor._local_tensor
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def reshard(modules: Iterable[Module]) -> None:
    """Frees the parameters that FSDP keeps gathered after an evaluation, so that a replay gathers its own."""
    for module in modules:
        if any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__):
            module.reshard()
        elif handle := _flat_handle_of(module):
            handle.reshard(free_unsharded_flat_param=True)
            handle._prefetched = False


def _flat_handle_of(module: Module) -> Any:
    """Returns the object in which an FSDP1 module keeps its flat parameter, or None for any other module."""
    return vars(module).get("_handle") if type(module).__name__ == "FullyShardedDataParallel" else None


class Sharding:
    """What has been seen so far of how the job's ranks depend on each other."""

    def __init__(self) -> None:
        self.has_shards = False
        self.replays_together = False  # A module exchanges tensors with other ranks, as SyncBatchNorm does.
        self.updates_together = False  # An optimizer exchanges tensors with other ranks.
        self.is_data_parallel = False  # A model is wrapped by DDP or FSDP, so each rank should have its own data.
        # The number of shards of each FSDP1 parameter. These are plain tensors, which do not know it themselves.
        self._flat_shards: WeakIdDict[int] = WeakIdDict()

    def note_model(self, model: Module) -> None:
        """Notes how a model is wrapped, and the parameters that FSDP1 has flattened in it."""
        if not has_peers():
            return
        for module in model.modules():
            self.is_data_parallel |= any(kind.__name__ in _DATA_PARALLEL for kind in type(module).__mro__)
            if handle := _flat_handle_of(module):
                self.has_shards = self.replays_together = True
                for parameter in (handle.flat_param, *(handle.flat_param._params or ())):
                    self._flat_shards.put(parameter, handle.world_size if handle.uses_sharded_strategy else 1)

    def note_variable(self, tensor: Tensor) -> None:
        """Notes that the model is sharded if a variable is a DTensor."""
        if is_dtensor(tensor):
            self.has_shards = self.replays_together = True

    def note_optimizer(self, optimizer: Optimizer) -> None:
        """Notes whether an optimizer is a distributed one, such as ZeroRedundancyOptimizer."""
        self.updates_together |= type(optimizer).__module__.startswith("torch.distributed.")

    def is_flattened(self, tensor: Tensor) -> bool:
        """Returns whether a tensor is an FSDP1 flat parameter, or one of the parameters in it."""
        return self._flat_shards.get(tensor) is not None

    def shard_count(self, tensor: Tensor) -> int:
        """Returns into how many distinct shards a variable is split. Replicas do not count."""
        if not is_dtensor(tensor):
            return self._flat_shards.get(tensor) or 1
        sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
        return math.prod(size for size, placement in sizes if not (placement.is_replicate() or placement.is_partial()))
