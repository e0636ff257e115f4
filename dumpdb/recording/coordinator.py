"""Makes the ranks of one job stop at the same step, since a rank that stops alone leaves the others waiting."""

import itertools
import os
from typing import Protocol

_recordings = itertools.count()


class SharedStore(Protocol):
    """Text under keys, which every rank can read and write."""

    def get(self, key: str) -> str | None:
        """Returns the value of a key, or None at once if it has none."""

    def set_if_missing(self, key: str, value: str) -> str:
        """Sets a key unless another rank was first, and returns the value that it has then."""


class Coordinator:
    def __init__(self) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # The store outlives a restart of the workers.
        self._key = f"dumpdb/{attempt}/{next(_recordings)}/stop"
        self._last_step: int | None = None

    def should_stop(self, store: SharedStore | None, wants_to_stop: bool, steps: int) -> bool:
        """Whether this rank must stop now, after `steps` steps. A single process stops as soon as it wants to.

        With several ranks the job runs one step more. No rank can finish that step before the one that asked.
        """
        if store is None:
            return wants_to_stop
        if self._last_step is None:
            agreed = store.set_if_missing(self._key, str(steps + 1)) if wants_to_stop else store.get(self._key)
            self._last_step = None if agreed is None else int(agreed)
        return self._last_step is not None and steps >= self._last_step
