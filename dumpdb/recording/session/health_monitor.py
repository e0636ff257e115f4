"""Decides when to ask `health` about a running job, and prints each warning once. The rules themselves are in SQL."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from dumpdb.recording.metrics.growth import SURGE_FACTOR
from dumpdb.recording.session.analysis_client import AnalysisError, HealthFinding
from dumpdb.recording.session.console import say
from dumpdb.recording.threads import start_hidden

_FEWEST_STEPS = 4
_FIRST_PAUSE = 2.0  # In seconds.
_TIME_PER_QUESTION = 200  # The longest pause between two questions, as a multiple of a question's duration.
_LEFT_TO_THE_VERDICT = ("not_finite", "loss_spike")  # The causes that the report of an incident covers.


class HealthLock(Protocol):
    """Lets only one process at a time ask `health` for the whole job."""

    def may_ask_health(self) -> bool:
        """Takes the lock if it is free, and returns whether this process has it."""

    def stop_asking_health(self) -> None:
        """Releases the lock."""


class HealthMonitor:
    """Runs `health` on the job at growing intervals, and sooner if the loss or a norm has tripled in between."""

    def __init__(self, ask: Callable[[], Sequence[HealthFinding]], lock: HealthLock | None = None) -> None:
        self.warned_of: set[str] = set()  # The causes of the warnings that have been printed.
        self.is_on = True
        self._ask = ask
        self._lock = lock
        self._lows: dict[str, float] = {}  # The lowest level of each measure since the last question.
        self._has_surged = False
        self._steps_asked = _FEWEST_STEPS - 1
        self._pause = 0.0  # Seconds from one question to the next.
        self._surge_pause = _FIRST_PAUSE  # The same, after a surge.
        self._longest_pause = math.inf
        self._asked_at = -math.inf  # When the last question was answered, or infinity while one is open.

    def ask_soon(self) -> None:
        """Has the next question come early, since there is an incident to report."""
        self._has_surged = True
        self._steps_asked = 0

    def update(self, steps: int, levels: Mapping[str, float]) -> None:
        """Asks `health` in a thread if that is due, and returns at once.

        `steps` is the number of steps so far, and `levels` has the greatest loss and norms of the latest ones.
        """
        for measure, level in levels.items():
            self._has_surged |= level > SURGE_FACTOR * self._lows.get(measure, math.inf)
            self._lows[measure] = min(level or math.inf, self._lows.get(measure, math.inf))
        waited = time.monotonic() - self._asked_at
        is_early = self._has_surged and self._surge_pause < waited < self._pause
        if not (self.is_on and (is_early or waited > self._pause)):
            return
        if steps <= self._steps_asked:
            if self._lock:  # This process has not trained since. Let a process that trains ask.
                self._lock.stop_asking_health()
        elif not self._lock or self._lock.may_ask_health():
            if is_early:
                self._surge_pause = min(1.5 * self._surge_pause, self._longest_pause / 4)
            else:
                self._pause = min(4 * max(self._pause, _FIRST_PAUSE), self._longest_pause)
            self._lows = {}
            self._has_surged = False
            self._asked_at = math.inf
            self._steps_asked = steps
            self.update(steps, levels)  # Only sets the new lows, since a question is open.
            start_hidden(self._ask_and_warn)

    def _ask_and_warn(self) -> None:
        began = time.monotonic()
        with suppress(AnalysisError):  # The question at the end will say what is wrong.
            for finding in self._ask():
                is_new = finding.cause not in (*self.warned_of, *_LEFT_TO_THE_VERDICT)
                if self.is_on and finding.severity == "warning" and is_new:
                    self.warned_of.add(finding.cause)
                    say(f"\ndumpdb: Warning: {finding.line}")
        self._asked_at = time.monotonic()
        self._longest_pause = _TIME_PER_QUESTION * (self._asked_at - began)
