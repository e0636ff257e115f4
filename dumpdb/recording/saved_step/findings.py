"""What the replayed program has found out, for the command that started it. It travels as a JSON file."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path

_MOST_NAMED = 3


@dataclass
class Findings:
    """What a replay has matched, and what differs from the recorded job."""

    saved_step: str = ""  # The name of its file.
    has_run: bool = False  # Whether today's program has reached the failing step.
    has_failed: bool = False  # Whether an incident occurred from there on.
    matched: list[str] = field(default_factory=list)  # Phrases, such as "6 variables".
    changes: list[str] = field(default_factory=list)  # Phrases on what the user has changed, such as "train.py".
    notes: list[str] = field(default_factory=list)  # Sentences on what was not matched.
    obstacles: list[str] = field(default_factory=list)  # Sentences on why a clean step would prove nothing.
    bypasses_dataset: bool = False  # Whether saved data was used that today's dataset could not be compared with.
    unused_variables: int = 0  # How many of the saved ones today's program lacks.
    # Hashes of the environment, and of the project's files that the program has read, such as its config.
    setting_hashes: list[str] = field(default_factory=list)
    device: str | None = None

    def add_change(self, phrase: str) -> None:
        _add_once(self.changes, phrase)

    def add_note(self, sentence: str) -> None:
        _add_once(self.notes, sentence)

    def add_obstacle(self, sentence: str) -> None:
        _add_once(self.obstacles, sentence)

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, path: Path) -> "Findings | None":
        """Returns the findings in a file, or None if the program did not get to write them."""
        try:
            return cls(**json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError):
            return None


def _add_once(texts: list[str], text: str) -> None:
    if text not in texts:
        texts.append(text)


def listed(names: Collection[str]) -> str:
    """Returns the first few names in backticks, and how many more there are."""
    shown = ", ".join(f"`{name}`" for name in list(names)[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")
