"""What the user asks of the recorder."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from dumpdb.errors import InputError

MEGABYTE = 1_000_000
VALUES_MB, MEMORY_MB = 200, 4000


@dataclass(frozen=True)
class Settings:
    steps: str = ""  # The steps of which every op is measured.
    keep_going: bool = True
    values_mb: float = VALUES_MB
    memory_mb: float = MEMORY_MB
    health: Mapping[str, object] = field(default_factory=dict)  # The arguments of Database.health.

    def __post_init__(self) -> None:
        self.chosen_steps()  # A mistake is refused before the program starts.

    def chosen_steps(self) -> list[range]:
        if self.steps == "all":
            return [range(sys.maxsize)]
        spans = [re.fullmatch(r" *([0-9]{1,10})(?:-([0-9]{1,10}))? *", text) for text in self.steps.split(",")]
        chosen = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
        if self.steps and not all(chosen):
            raise InputError(f"'{self.steps}' names no steps to record. Write them as 0,100-102 or all.")
        return chosen
