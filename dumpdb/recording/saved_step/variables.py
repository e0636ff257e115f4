"""Decides which value each of today's variables gets from a saved step, for any framework."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.saved_step import rows
from dumpdb.recording.saved_step.findings import Findings, listed
from dumpdb.recording.saved_step.matching import is_renamed, merged_rate
from dumpdb.recording.step_contents import State
from dumpdb.text import counted


class VariableLoader:
    """Hands out the saved variables, each once, and keeps track of what was matched."""

    def __init__(self, state: State, is_replay: bool, keeps_initial_state: bool = False) -> None:
        """In a replay, what training never changed stays as today's program made it, since a fix may be there.

        With `keeps_initial_state` that goes for all variables.
        """
        self.state = state
        self.is_replay = is_replay
        self.loaded = 0
        self._keeps_initial_state = keeps_initial_state
        self._unused = dict(state["variables"])
        self._renamed: list[str] = []
        self._rates: list[str] = []
        self._new: list[str] = []
        self._edited: list[str] = []  # Constants that differ today.

    def unused_shapes(self) -> dict[str, Sequence[int] | None]:
        """Returns the shapes of the saved variables that have not been handed out."""
        return {name: variable["shape"] for name, variable in self._unused.items()}

    def values_for(self, name: str, saved_name: str | None, today: Callable[[], NDArray[Any]]) -> NDArray[Any] | None:
        """Returns the values to give today's variable, or None to leave it. `today` returns its present values."""
        if saved_name is None:
            self._new.append(name)
            return None
        saved = self._unused.pop(saved_name)
        self.loaded += 1
        if is_renamed(name, saved_name):
            self._renamed.append(f"{name} from {saved_name}")
        if saved["values"] is None:
            return None
        values = saved["values"].load()
        if saved["first"] is not None:
            rate = float(today())
            if self.is_replay or float(values) == saved["first"]:
                rate = merged_rate(saved["first"], float(values), rate)
                if np.array(rate, values.dtype) != values:
                    self._edited.append(name)
                return np.array(rate, values.dtype)
            self.note_rate(saved["first"], float(values), rate)
        elif self.is_replay and (saved["is_constant"] or self._keeps_initial_state):
            if saved["is_constant"] and not rows.are_identical([values], [today()]):
                self._edited.append(name)
            return None
        return values

    def note_rate(self, first: float, saved: float, today: float) -> None:
        """Notes that a learning rate which training had changed takes the place of one that the user may have set."""
        if today not in (first, saved):
            self._rates.append(f"The learning rate is now the saved {saved:.3g}, and no longer {today:.3g}.")

    def sentences(self) -> list[str]:
        """Returns a sentence for each kind of variable that was not matched by its name, and one on a replaced rate."""
        kinds = [
            (self._renamed, "Matched by shape and order, not by name: {}."),
            (self._new, "Not in the saved step, and left as the program made them: {}."),
            (list(self._unused), "Saved, but not loaded into anything: {}."),
        ]
        return [sentence.format(listed(names)) for names, sentence in kinds if names] + self._rates[:1]

    def add_to(self, findings: Findings) -> None:
        """Enters the matches in a replay's findings. A step on mostly other weights is not the saved step."""
        findings.unused_variables = len(self._unused)
        if self._edited:
            findings.add_change(listed(self._edited))
        if self._keeps_initial_state:
            findings.add_note("The job failed in its first step, so the weights are today's initial ones.")
            return
        findings.matched.insert(0, counted(self.loaded, "variable"))
        findings.notes += [*self.sentences(), *(caveat for caveat in self.state["caveats"] if "frozen" not in caveat)]
        if len(self._unused) > 2 * self.loaded:
            findings.add_obstacle("Most of the saved variables have no counterpart in today's model.")
