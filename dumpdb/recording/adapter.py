"""The protocol between the recorder's core and the adapter of a framework, in both directions.

An adapter hooks into its framework and cuts what the program does into *segments*: parts that can be replayed from the
variables alone. It hands each segment to a `Sink`, with a few metrics. The core decides when to take a snapshot or to
replay, and asks the `Adapter` to do it. docs/adapters.md gives the order of the calls.

A *variable* is a tensor that outlasts a step: a weight, a buffer or a part of an optimizer's state. The adapter gives
each one a string key, which stays the same when the program replaces the tensor, as `model.half()` does.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.errors import FatalError
from dumpdb.recording.step_contents import Feed, State, StepInputs
from dumpdb.recording.trace.batches import Sample
from dumpdb.recording.trace.ops import Frame, Trace

NORMS = ("norm", "gradient_norm", "update_norm")  # The measures that are reported as sums of squares.
RESULT = "result"  # The measure of a scalar that the program reads, such as an accuracy. It is checked, but not stored.


class NonFinite(IntEnum):
    """The worst value that a tensor holds, ordered by severity. Masks hold -Inf on purpose, so it ranks lowest."""

    NONE = 0
    NEGATIVE_INFINITY = 1
    POSITIVE_INFINITY = 2
    NAN = 3

    @classmethod
    def of_number(cls, number: float) -> "NonFinite":
        """Classifies one number."""
        if math.isfinite(number):
            return cls.NONE
        if math.isnan(number):
            return cls.NAN
        return cls.POSITIVE_INFINITY if number > 0 else cls.NEGATIVE_INFINITY

    @classmethod
    def of_array(cls, array: NDArray[Any]) -> "NonFinite":
        """Returns the worst value in an array. Integers, booleans, strings and objects count as finite."""
        if array.dtype.kind in "biuOSU" or np.isfinite(array).all():
            return cls.NONE
        if np.isnan(array).any():
            return cls.NAN
        return cls.POSITIVE_INFINITY if (array[np.isinf(array)].real > 0).any() else cls.NEGATIVE_INFINITY

    @property
    def label(self) -> str:
        """The name of the value in messages and in the journal."""
        return ("finite", "-Inf", "+Inf", "NaN")[self]


class MetricKey(NamedTuple):
    """Identifies one metric of a step.

    An adapter reports a norm as its sum of squares, and the core takes the root. Numbers with the same subject and
    measure are added, so replicas and shards may each report their own. Learning rates and loss scales are averaged.
    """

    subject: str  # What was measured: the name of a loss, a variable, an optimizer or a layer.
    measure: str  # A value of the column `vitals.measure`, or RESULT.
    layer: str | None = None
    variable: str | None = None  # The key of the variable, or for a learning rate the key of the optimizer.
    scaled_by: str | None = None  # For a gradient, the subject of the loss scale that it is still multiplied by.


class Observation(NamedTuple):
    """A fact about the training loop that belongs to no step's metrics, such as that an optimizer never steps.

    A value of 0 withdraws the earlier observations of the same subject and measure.
    """

    subject: str
    measure: str
    value: float
    layer: str | None = None
    detail: str | None = None  # A name or a list of names, for the message.


class RowCheck(NamedTuple):
    """Finds which row of its dataset each sample of a batch is, by running the program's code again."""

    run: Callable[[], Any]  # The core calls it in a forked process.
    apply: Callable[[Any], None]  # The core calls it in the job's process, with the result, or None after an error.


class SegmentData(Protocol):
    """What an adapter knows of the batches of a segment. The core asks only at an incident."""

    def samples(self) -> Iterable[Sample]:
        """Returns the samples as far as they are known without a replay, and without their fields."""

    def row_checks(self) -> Iterable[RowCheck]:
        """Returns the checks to run before a replay, for batches whose rows may not be in the sampler's order."""


@dataclass(eq=False, slots=True)
class Segment:
    """A part of the program's execution that can be replayed from the variables alone. It holds at most one step."""

    entries: list[Any] = field(default_factory=list)  # The adapter's own record of the calls to replay.
    given: dict[Any, Any] = field(default_factory=dict)  # The tensors that it receives from outside, by their keys.
    made: set[Any] = field(default_factory=set)  # The keys of the tensors that it computes.
    size: int = 0  # The bytes that it keeps alive.
    differentiable_calls: int = 0  # How many of its calls build a graph, if the adapter counts them.
    trains: bool = False  # Whether it computes gradients for variables.
    step: int | None = None  # The recorder's count of earlier steps. The core sets it.
    epoch: int | None = None
    batch: int | None = None
    global_step: int | None = None  # A trainer's count of earlier steps. Else the core takes the optimizer's.
    may_be_resumed: bool = False  # The job seems to continue an earlier one. The core sets it.
    trained: frozenset[str] = frozenset()  # The keys of the variables that it trains. The core sets it.
    calls_optimizer: bool = False  # The core sets it.
    data: SegmentData | None = None
    start: Any = None  # The adapter's record of what it began from, beside the variables. Only a saved step needs it.
    is_from_peer: bool = False  # Another rank's loss is bad, and this one's is not.
    fatal_error: FatalError | None = None  # The error that ended the program here, if a replay may explain it.
    unreplayable_reason: str | None = None  # If set, it completes the sentence "It cannot be run again: ".


@dataclass(slots=True)
class StepMetrics:
    """What an adapter measured in one segment."""

    keys: tuple[MetricKey, ...]  # The same tuple from step to step saves the core a lookup.
    values: NDArray[Any]  # One number for each key.
    # For each optimizer of the step, by a key: its own count of earlier updates, or None if it keeps none.
    optimizer_counts: Mapping[str, int | None] = field(default_factory=dict)
    evaluates: bool = False  # Whether the segment is a validation or a test.
    rejected_loss: NonFinite = NonFinite.NONE  # A training loss that the program found bad, and did not differentiate.
    stack: Sequence[Frame] = ()  # Where the program tested or differentiated its loss.
    raised_on_bad_value: bool = False  # Whether the segment ends the program with an error about a NaN or an infinity.
    inherits_bad_gradient: bool = False  # The program has not cleared the bad gradients of the step before.
    is_provisional: bool = False  # The sizes of the updates are filled into `values` before the next segment ends.
    needs_snapshot: bool = False  # The variables may have changed in a way that a replay would not repeat.
    # Later segments have run too, so no snapshot can be taken now. This one's numbers are all finite.
    variables_are_ahead: bool = False


class Isolation(Enum):
    """What a replay needs in order not to change the job."""

    NOT_NEEDED = auto()  # A replay runs none of the program's code, and works on copies.
    FORK = auto()  # It runs the program's code, which is safe in a forked process.
    IMPOSSIBLE = auto()  # It runs the program's code and a fork cannot be used, as on a GPU. The replay has to wait.
    TOGETHER = auto()  # As IMPOSSIBLE, and all ranks must replay at once, since the model exchanges tensors.


class Snapshot(Protocol):
    """The values of all variables at one moment. The adapter decides where they are kept."""

    @property
    def is_partial(self) -> bool:
        """Whether the snapshot leaves out the large variables, and reads their live values from the program instead.

        A partial snapshot is valid only until the next update, so the core asks for a new one after each step. The
        adapter should copy the large variables before an update spoils them.
        """

    @property
    def nbytes(self) -> int:
        """The memory that the values need. If that is over `Sink.memory_limit`, they were not kept."""

    def check(self) -> Mapping[str, NonFinite]:
        """Returns the worst non-finite value in each variable, by the variable's key."""


class Replayer(Protocol):
    """Runs segments again, one after another, on its own copies of the variables."""

    def run(self, segment: Segment, trace: Trace | None = None) -> None:
        """Runs one segment, and adds its ops to the trace if there is one. May raise UnreplayableError."""

    def snapshot(self) -> Snapshot:
        """Returns the current values of the replayer's copies of the variables."""


class SharedStore(Protocol):
    """A key-value store that every rank of a distributed job can read and write."""

    rank_count: int

    def get(self, key: str) -> bytes | None:
        """Returns the value of a key, or None at once if it has none."""

    def set_if_missing(self, key: str, value: bytes) -> bytes:
        """Sets a key unless it has a value already, and returns the value that the key ends up with."""

    def append(self, key: str, value: bytes) -> int:
        """Appends to the value of a key, and returns how many ranks have appended to it so far."""

    def delete(self, key: str) -> None:
        """Removes a key that has been appended to or set."""


class StepSource(Protocol):
    """Describes segments as the plain data of a saved step. The core may call it in a forked process.

    Where it takes several segments, the last is a step, and the others computed bad values that this step was given.
    """

    def random_state(self) -> Any:
        """Returns the present state of the global random number generators."""

    def rank(self) -> dict[str, int] | None:
        """Returns RANK, LOCAL_RANK and WORLD_SIZE, if this process is part of a distributed job."""

    def feeds_of(self, segments: Sequence[Segment]) -> list[Feed]:
        """Returns the tensors that the segments took from outside, other than batches of loaders, in order of use."""

    def inputs_of(self, segments: Sequence[Segment]) -> StepInputs:
        """Returns all else that the segments used. The core fills in the feeds."""

    def state_of(self, snapshot: Snapshot, segment: Segment) -> State:
        """Returns the state that a segment began from. `snapshot` has its variables. May raise UnreplayableError."""


class Adapter(Protocol):
    """What the core asks of a framework. The core calls it with the adapter's own hooks switched off."""

    framework: str  # Whose ops it traces: a framework of the table op_kinds, with a file in sql/library/ops/.
    host_device: str  # The device of a traced op that has no other.

    @property
    def step_source(self) -> StepSource:
        """What the core asks when it saves a step for `dumpdb replay`."""

    def attach(self) -> None:
        """Installs the hooks."""

    def detach(self) -> None:
        """Removes the hooks. It may be called twice, or after `attach` has failed."""

    def end(self, error: BaseException | None) -> None:
        """Passes the last segment to the Sink. `error` is what ended the program."""

    def check_state(self) -> Mapping[str, NonFinite]:
        """Returns the worst non-finite value in each live variable, by the variable's key. It needs no snapshot."""

    def name_of(self, key: str) -> str:
        """Returns the name by which the user knows a variable. Two variables may have the same name."""

    def snapshot(self) -> Snapshot:
        """Copies the variables. The adapter adds a variable that it finds later, since no earlier segment used it."""

    def restore(self, snapshot: Snapshot) -> None:
        """Writes a snapshot into the program's own variables. Called only if the user asked to stop the job."""

    def save_weights(self, snapshot: Snapshot, stem: Path) -> list[str]:
        """Saves a snapshot in the framework's format, at `stem` plus a suffix. Returns sentences on how to load it."""

    def isolation(self) -> Isolation:
        """Returns how a replay would have to be isolated at this moment, so that it does not change the job."""

    def before_fork(self) -> Callable[[], None]:
        """Prepares for a replay in a forked process, and returns a function for that process to call first."""

    def replayer(self, snapshot: Snapshot) -> Replayer:
        """Returns a replayer that starts from a snapshot. Raises UnreplayableError if values that it needs are gone."""

    def elements_of(self, tensor: Any) -> NDArray[Any] | None:
        """Returns the values of a tensor in `Segment.given`, or None for one without values, such as a handle."""

    def fallback_advice(self, step: int | None) -> str:
        """Returns a sentence on another way to see the ops of a step that cannot be replayed."""

    def trace_input_pipeline(self, trace: Trace, program_has_ended: bool) -> bool:
        """Adds the ops of the input pipeline that made the trace's bad data. Returns whether it found them."""

    def shared_store(self) -> SharedStore | None:
        """Returns a store that all ranks of the job can reach, or None for a single process."""


class Sink(Protocol):
    """The recorder's core as an adapter sees it. It receives the segments, and answers the adapter's questions."""

    @property
    def steps(self) -> int:
        """The number of training steps so far."""

    @property
    def memory_limit(self) -> float:
        """The most bytes that one snapshot may keep. A segment should end before its size reaches half of this."""

    @property
    def snapshot_limit(self) -> float:
        """The size in bytes above which a snapshot should be partial, if the adapter supports partial snapshots."""

    @property
    def spill_directory(self) -> Path:
        """The directory for a SpillFile, which keeps variables on disk that are too large for a snapshot in memory."""

    @property
    def may_stop(self) -> bool:
        """Whether the user asked to stop a spoiled job. The whole last good state must then be restorable."""

    @property
    def wants_activation_stats(self) -> bool:
        """Whether the next step is a survey, which also measures the outputs of layers."""

    @property
    def wants_trace(self) -> bool:
        """Whether the user asked for every op of the next step."""

    @property
    def ends_with_update(self) -> bool:
        """Whether the process is to end with this step's update, as under `dumpdb replay`."""

    def steps_without_checks(self, trains: bool) -> int:
        """Returns how many steps, or batches of an evaluation, may run before the first of them is handed over.

        The adapter must still end such a series at a segment with a number that is not finite.
        """

    def new_trace(self) -> Trace:
        """Returns an empty trace, for a step that `wants_trace` asks for and that must be measured as it runs."""

    def on_segment(self, segment: Segment, metrics: StepMetrics, trace: Trace | None = None) -> None:
        """Receives a segment that has run. It may replay, and raises Stopped if a spoiled job is to be stopped."""

    def on_observation(self, observation: Observation) -> None:
        """Receives a fact about the training loop for `health`. The same one may come again and again."""

    def on_reading_in_thread(self, subject: str, value: float) -> None:
        """Receives a metric that the program has read in an unrecorded thread. It is called in that thread."""

    def must_stop_soon(self) -> bool:
        """Whether a variable has just turned bad under `--stop`. If so, the adapter should end the segment at once."""

    def on_checkpoint(self) -> None:
        """Checks the variables before the program saves them, since it may free them next. It may raise Stopped.

        It also writes the vitals, since the job may be killed next.
        """

    def on_checkpoint_loaded(self) -> None:
        """Notes that the program has loaded saved state. Before the first step, that may mean a resumed job."""

    def on_initial_value(self, key: str, value: NonFinite) -> None:
        """Notes that the program gave a variable a NaN or an infinity on purpose, as a mask has from the start."""

    def on_training_end(self) -> None:
        """Notes that the model that was trained last will not be trained further."""

    def before_group_destroyed(self) -> None:
        """Runs the replays that need all ranks, since the program is about to close their connections."""

    def means_over_ranks(self, values: Mapping[str, float]) -> dict[str, float] | None:
        """Returns each value's mean over the ranks that have it, or None if the ranks do not all make this call."""

    def release_history(self) -> bool:
        """Empties the replay buffer, so that it keeps no old model alive.

        Returns False and does nothing before the first step, or if the buffer was emptied only a moment ago.
        """

    def on_gap(self, kind: str, message: str) -> None:
        """Notes something that the adapter cannot see. The recording then never counts as healthy."""

    def on_fault(self, error: Exception) -> None:
        """Reports a fault in the recorder, which then stops. The program goes on."""
