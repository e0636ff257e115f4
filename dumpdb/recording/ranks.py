"""Finds this process's rank in a distributed job, from the launcher's environment variables or the process group."""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

# The names of the programs that start a training script in several processes.
LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)|(accelerate|deepspeed)([.-].*)?")
# For each launcher, its variables for the rank and for the number of processes.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("PMI_RANK", "PMI_SIZE"),
)
_JOB_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_RESTART_COUNT",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)


class ProcessGroup(NamedTuple):
    """The process group that this process has joined."""

    rank: int
    size: int | None  # None if the other ranks are only simulated.
    agree: Callable[[str, str], str]  # Proposes a value for a key, and returns the first proposal. It does not wait.
    is_reachable: Callable[[], bool]  # Whether `agree` still works. Not once the group or its first rank has ended.


def launcher_rank() -> int | None:
    """Returns the rank that a launcher has given this process, or None if it is the job's only process."""
    for rank, size in _LAUNCHERS:
        if os.environ.get(rank, "").isdecimal() and os.environ.get(size, "1") != "1":
            return int(os.environ[rank])
    return None


def launcher_job() -> list[str | None]:
    """Returns the values of the environment variables that identify a launch. All its processes share them."""
    return [os.environ.get(name) for name in (*_JOB_VARIABLES, *(size for _, size in _LAUNCHERS))]


def rank_variables() -> list[str | None]:
    """Returns the values of the environment variables that hold the rank. A child that is not a rank inherits them."""
    return [os.environ.get(name) for name in ("LOCAL_RANK", *(rank for rank, _ in _LAUNCHERS))]


def attempt() -> int:
    """Returns how often the launcher has restarted the job."""
    count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0
