"""Runs one rank of a distributed job without the others.

The program gets its recorded rank and world size, so it takes the same branches and the same share of the data. Its
process group is PyTorch's fake one, whose collectives exchange nothing.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from dumpdb.recording.adapters.torch import process_group
from dumpdb.recording.adapters.torch.replay.replayer import forward_alone
from dumpdb.recording.hooks.patching import Patches

_RANK_POSITION = 4  # Among the arguments of `init_process_group`.


def run_alone(patches: Patches, rank: int, world_size: int) -> None:
    """Patches PyTorch so that this process is the given rank of a job, and starts no other."""
    c10d = distributed.distributed_c10d
    original_init = c10d.init_process_group

    def init_process_group(*args: Any, **kwargs: Any) -> None:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401  Registers the backend.

        asked = kwargs.get("rank", args[_RANK_POSITION] if len(args) > _RANK_POSITION else -1)
        if asked not in (-1, rank):  # The program has started this process as another rank. It ends with the replay.
            threading.Event().wait()
        original_init("fake", store=distributed.HashStore(), rank=rank, world_size=world_size)

    def start_processes(function: Callable[..., Any], args: Any = (), *_: Any, **__: Any) -> None:
        function(rank, *args)

    def all_gather_object(gathered: list[Any], own: Any, *_: Any, **__: Any) -> None:
        gathered[:] = [own] * len(gathered)

    process_group.is_alone = True
    for module in (distributed, c10d):
        patches.set(module, "init_process_group", init_process_group)
        patches.set(module, "broadcast_object_list", lambda *_, **__: None)
        patches.set(module, "all_gather_object", all_gather_object)
    for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        patches.set(module, "start_processes", start_processes)
    patches.set(DistributedDataParallel, "forward", forward_alone)
