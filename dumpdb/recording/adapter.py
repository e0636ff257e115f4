"""What the recorder needs of a framework."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

from dumpdb.recording.replay.buffer import Segment, State
from dumpdb.recording.trace.ops import Trace


class UnreplayableError(Exception):
    """Its message goes on from "The step cannot be run again: "."""


class Replayer(Protocol):
    """Runs segments on copies of the variables, and changes nothing that the program can see."""

    def run(self, segment: Segment, trace: Trace | None = None) -> None: ...

    def state(self) -> State: ...


class Adapter(Protocol):
    def host_device(self) -> str: ...

    def state(self) -> State:
        """A copy on the host of each variable that is still in use. It ends the use of those that are not."""

    def value_of(self, key: Hashable) -> NDArray[Any]: ...

    def name_of(self, key: Hashable) -> str: ...

    def elements_of(self, tensor: Any) -> NDArray[Any] | None: ...

    def replayer(self, state: State) -> Replayer: ...

    def other_way(self, step: int | None) -> str:
        """A sentence on how to see the ops of a step that cannot be run again."""

    def trace_pipeline(self, trace: Trace) -> bool:
        """Looks for the op of the input pipeline that made the trace's bad data. Returns whether it added ops."""

    def save_weights(self, state: State, stem: Path) -> list[str]:
        """Returns, for each file, a sentence on how to load it."""

    def end(self, error: BaseException | None) -> None:
        """Hands over the last segment."""

    def attach(self) -> None: ...

    def detach(self) -> None: ...
