"""The options of `dumpdb run` and `dumpdb.record`, and the memory limits that follow from them."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dumpdb.errors import InputError

MEGABYTE = 1_000_000
VALUES_MB = 200  # The default limit for tensor values on disk.
MEMORY_MB = 4000  # The default limit for snapshots and saved batches in memory.
SNAPSHOT_MB = 64  # By default, a model that is larger than this gets partial snapshots.


@dataclass(frozen=True)
class Settings:
    """The user's options for one recording."""

    steps: str = ""  # The steps of which every op is measured, such as "0,100-102" or "all".
    keep_going: bool = True  # If False, a spoiled job is stopped.
    values_mb: float = VALUES_MB
    memory_mb: float | None = None  # None means MEMORY_MB, with partial snapshots of a large model.
    health: Mapping[str, Any] = field(default_factory=dict)  # The arguments of Database.health.
    on_alert: str | None = None  # A shell command to start for each new incident and warning.
    replayed_step: str | None = None  # Under `dumpdb replay`, the path of the saved step to put into the program.

    def __post_init__(self) -> None:
        _ = self.chosen_steps  # A mistake is refused before the program starts.

    @property
    def window_bytes(self) -> float:
        """The memory limit for one window (a snapshot and the segments after it), which is a third of the total.

        The replay buffer keeps two windows, and pending replays may keep one more.
        """
        return (MEMORY_MB if self.memory_mb is None else self.memory_mb) * MEGABYTE / 3

    @property
    def snapshot_bytes(self) -> float:
        """The size above which a snapshot is partial. It is small unless the user has set a memory limit."""
        return SNAPSHOT_MB * MEGABYTE if self.memory_mb is None else self.window_bytes

    def threshold_of(self, rule: str, default: float) -> float:
        """Returns the threshold that the user has given for a rule of `health`, or else `default`."""
        return float(self.health.get("thresholds", {}).get(rule, default))

    def is_chosen(self, step: int | None) -> bool:
        """Whether the user asked for every op of a step."""
        return bool(self.steps) and step is not None and any(step in span for span in self.chosen_steps)

    @cached_property
    def chosen_steps(self) -> list[range]:
        """Parses `steps` into ranges of step numbers. Raises InputError if it is malformed."""
        if not self.steps:
            return []
        if self.steps == "all":
            return [range(sys.maxsize)]
        chosen = []
        for text in self.steps.split(","):
            match = re.fullmatch(r" *([0-9]{1,10})(?:-([0-9]{1,10}))? *", text)
            span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
            if not span:
                raise InputError(f"'{self.steps}' names no steps to record. Write them as 0,100-102 or all.")
            chosen.append(span)
        return chosen
