"""Follows today's program under `dumpdb replay`: says when the saved step begins, and ends the process after it.

The adapter's `StepInjector` puts the values in. From then on the recorder watches the step like any other.
"""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from dumpdb.recording.adapter import Segment, StepMetrics
from dumpdb.recording.replay import sandbox
from dumpdb.recording.saved_step import files
from dumpdb.recording.saved_step.batches import BatchSupplier
from dumpdb.recording.saved_step.feeds import FeedSupplier
from dumpdb.recording.saved_step.findings import Findings
from dumpdb.recording.saved_step.locations import SourceMap
from dumpdb.recording.saved_step.program import ReadFiles, user_files_among
from dumpdb.recording.saved_step.variables import VariableLoader
from dumpdb.recording.step_contents import Step
from dumpdb.recording.trace.ops import Frame
from dumpdb.text import counted

PATIENCE_SECONDS = 60  # For how long today's program may train at other lines before it reaches the saved step.
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, GeneratorExit)


class ReplayHost(Protocol):
    """What a replay needs from the recorder."""

    def on_state_replaced(self) -> None:
        """Takes a new snapshot, since no replay can repeat the injection."""

    def end_replay(self, error: BaseException | None) -> None:
        """Ends the recording and the process."""


class Injection:
    """The progress of a replay through its saved steps. An adapter's injector asks it what to put in."""

    def __init__(self, path: Path, directory: Path, host: ReplayHost) -> None:
        """`path` is the saved step, and `directory` is the replay's own recording."""
        self.saved = files.read(path)
        self.findings = Findings(path.name)
        self.variables = VariableLoader(self.saved["state"], True, self.keeps_initial_state)
        self.sources = SourceMap(self.saved["program"])
        self.batches = BatchSupplier(self.saved["steps"], self.sources, self.findings)
        self.has_begun = False  # Whether the saved state is in the program.
        # Whether the program has come to the saved model, if the job trained others before it.
        self.is_model_due: Callable[[], bool] = lambda: True
        self.on_protection: Callable[[], None] = lambda: None  # Switches off the framework's own ways to save.
        self._directory = directory
        self._read_files = ReadFiles(directory)
        self._host = host
        self._number = 0  # Of the current one among the saved steps.
        self._feed_count = 0
        self._is_protected = False
        self._deadline = float("inf")
        self._begin_step()

    @property
    def step(self) -> Step:
        """The saved step that is running, or that comes next."""
        return self.saved["steps"][self._number]

    @property
    def is_at_failing_step(self) -> bool:
        return self.has_begun and self._number == len(self.saved["steps"]) - 1

    @property
    def keeps_initial_state(self) -> bool:
        """Whether the job failed in its very first step. A fix may then be in how the program makes its weights."""
        return self.saved["steps"][0]["position"]["step"] == 0

    @property
    def may_end_at_update(self) -> bool:
        """Whether the step is over with its update. Otherwise the code after it may be what spoils the state."""
        return self.is_at_failing_step and self.saved["trigger"] in ("loss", "gradient", "stall")

    def is_due(self, stack: Sequence[Frame], starts_training: bool, uses_batch: bool) -> bool:
        """Whether the saved step begins with the op at `stack`, which has not run yet.

        `starts_training` says that the op builds a graph for gradients. That decides if the recorded line is lost.
        `uses_batch` says that one of its operands comes from a saved batch.
        """
        if self.has_begun or not self.is_model_due():
            return False
        location = self.step["inputs"]["location"]
        if self.batches.has_batches:
            return self.batches.has_delivered and (starts_training or uses_batch)
        return self.sources.is_in_loop_of(location, stack) if self.sources.can_find(location) else starts_training

    def begin(self) -> None:
        """Notes that the injector is about to put the saved state in. From now on the program can write no file."""
        self.has_begun = True
        if self.keeps_initial_state and not self.batches.has_batches and self.sources.changed_files():
            # Today's program makes that step's data itself, and so shows a fix in the code that makes it.
            self.feeds = FeedSupplier((), self.sources, self.findings)
            self.findings.add_note("The step ran on the first data that today's program makes.")
        self.protect_files()
        self._end_at_errors(sys._getframe())

    def on_state_replaced(self) -> None:
        self._host.on_state_replaced()

    def next_draw(self, name: str, fits: Callable[[Any], bool] = lambda draw: True) -> Any:
        """Returns the first of the saved draws of a random op or module that fits, or None. Each is returned once."""
        waiting = self._draws.get(name, []) if self.has_begun else []
        return next((waiting.pop(index) for index, draw in enumerate(waiting) if fits(draw)), None)

    def label(self, segment: Segment) -> None:
        """Gives a segment the position of the saved step, so that the verdict names that."""
        if self.has_begun:
            position = self.step["position"]
            segment.epoch, segment.batch = position["epoch"], position["batch"]
            segment.global_step = position["step"] if position["global_step"] is None else position["global_step"]

    def after_segment(self, segment: Segment, metrics: StepMetrics, trained: Sequence[str], has_failed: bool) -> None:
        """Goes on to the next saved step, or ends the replay. `trained` names the segment's trained variables."""
        if self.has_begun and has_failed:
            self._host.end_replay(None)
        if not (segment.trains or metrics.rejected_loss):
            return
        is_other_model = bool(trained and self.step["trained"]) and set(trained).issubset(self.saved["other_trained"])
        if not self.has_begun or is_other_model:
            self._wait()
        elif self.is_at_failing_step:
            self.findings.has_run = True
            self._host.end_replay(None)
        else:
            self.batches.note_step()
            self._feed_count += self.feeds.count
            self._number += 1
            self._begin_step()

    def finish(self, has_failed: bool) -> Findings:
        """Completes the findings."""
        findings = self.findings
        findings.has_failed = self.has_begun and has_failed
        findings.has_run |= findings.has_failed
        findings.setting_hashes.append(self._read_files.hash())
        findings.changes[:0] = self.sources.changed_files()
        if self.has_begun:
            self.variables.add_to(findings)
            self.batches.finish()
            self.feeds.finish()
            if count := self._feed_count + self.feeds.count:
                findings.matched.append(counted(count, "input tensor"))
        return findings

    def _begin_step(self) -> None:
        inputs = self.step["inputs"]
        self.feeds = FeedSupplier(inputs["feeds"], self.sources, self.findings)
        self._draws = {name: list(draws) for name, draws in inputs["draws"].items()}

    def _wait(self) -> None:
        """Lets a step pass that is not a saved one, such as a step of an earlier phase."""
        self._deadline = min(self._deadline, time.monotonic() + PATIENCE_SECONDS)
        if time.monotonic() > self._deadline:
            self._host.end_replay(None)

    def protect_files(self) -> None:
        """Stops the program from writing files. It is due at the first gradient, also of an earlier model."""
        if not self._is_protected:
            self._is_protected = True
            self.on_protection()
            sandbox.protect_files(self._directory)

    def _end_at_errors(self, frame: FrameType | None) -> None:
        """Ends the replay as soon as an error reaches one of the user's running functions, before its handlers run."""

        def on_event(frame: FrameType, event: str, argument: Any) -> Callable[..., Any]:
            if event == "exception" and not isinstance(error := argument[1], _CONTROL_FLOW):
                self._host.end_replay(error.with_traceback(argument[2]))
            return on_event

        if sys.gettrace():  # The user is in a debugger.
            return
        sys.settrace(lambda *_: None)
        while frame:
            if user_files_among([frame.f_code.co_filename]):
                frame.f_trace, frame.f_trace_lines = on_event, False
            frame = frame.f_back
