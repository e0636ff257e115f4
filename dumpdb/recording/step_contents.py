"""What a saved step holds. It is plain data: dictionaries, lists, numbers, texts and arrays."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from dumpdb.recording.trace.ops import Frame


class LazyArray(NamedTuple):
    """An array that is read only when it is needed, so that a model's state is never in memory all at once."""

    shape: tuple[int, ...]
    nbytes: int
    load: Callable[[], NDArray[Any]]

    @classmethod
    def of(cls, array: NDArray[Any]) -> "LazyArray":
        return cls(array.shape, array.nbytes, lambda: array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class SavedVariable(TypedDict):
    """A weight, a buffer, or a variable of a Keras optimizer."""

    shape: Sequence[int]
    values: LazyArray | None  # None for a large frozen weight, which the program loads itself.
    is_constant: bool  # Training has not changed it, so a replay uses today's value.
    first: float | None  # For a learning rate, its value in the job's first step.


class SavedBatch(TypedDict):
    """A batch as a DataLoader or a tf.data iterator returned it."""

    loader: int  # Batches of one loader share this number.
    location: Sequence[Frame]  # Where the program took the first batch of that pass over the loader.
    content: Any
    epoch: int | None
    number: int  # Within its epoch.
    keys: Sequence[int] | None  # Its indices in the loader's dataset.
    dataset_size: int | None
    random: Any  # The state of the random number generators before the dataset was read, if they alone decided.
    is_bad_again: bool  # Its rows held a NaN or an infinity again when the job read them a second time.


class Rows(TypedDict):
    """Which rows of a larger tensor a feed is."""

    indices: Sequence[int]
    table_size: int


class Feed(TypedDict):
    """A tensor that a step took from outside, and that came from no loader, such as `X[rows]` or random noise."""

    name: str | None  # The program's name for it.
    consumer: str  # The op or module that used it first, with the position of the operand where that is known.
    location: Sequence[Frame]
    values: LazyArray
    is_constant: bool  # The job's first steps had the same values here.
    rows: Rows | None


class Position(TypedDict):
    """Where in the training a step is."""

    step: int | None
    global_step: int | None
    epoch: int | None
    batch: int | None


class StepInputs(TypedDict):
    """All that one step used, apart from the variables."""

    location: Sequence[Frame]  # Of its first op.
    batches: list[SavedBatch]
    feeds: list[Feed]
    draws: dict[str, list[Any]]  # By random op or module: the generators' state, or what it drew, for each call.
    details: dict[str, Any]  # What only the framework's adapter reads, such as hyperparameters.


class Step(TypedDict):
    """One of the steps that a replay runs."""

    position: Position
    trained: list[str]  # The names of the variables that it trains.
    inputs: StepInputs


class State(TypedDict):
    """The state that the first of the steps began from."""

    variables: dict[str, SavedVariable]
    details: dict[str, Any]  # What only the framework's adapter reads, such as optimizers and schedulers.
    objects: list[str]  # What to pass to `dumpdb.restore`, by the program's names as far as they are known.
    device: str  # Its type, such as "cpu" or "cuda".
    is_sharded: bool
    caveats: list[str]  # Sentences on what is missing or not exact.


class Program(TypedDict):
    """How the job was started, and its source."""

    command: list[str]  # What follows `python`. It is empty in a notebook.
    directory: str  # The working directory.
    origin: str  # A hash of the host, the user and the recording's path.
    main: str | None  # The path of the main module.
    sources: dict[str, str]  # The text of each of the user's own modules, by its path.
    rank: dict[str, int] | None  # The variables RANK, LOCAL_RANK and WORLD_SIZE of a distributed job.
    random: Any  # The state of the random number generators when the framework was imported.


class SavedStep(TypedDict):
    """The whole content of a saved step."""

    framework: str
    trigger: str
    is_good: bool  # Whether no variable of `state` is spoiled yet.
    has_data: bool  # False if the user has asked for no tensor values to be kept.
    other_trained: list[str]  # The variables that only other steps of the job train, such as a GAN's other half.
    program: Program
    state: State
    steps: list[Step]  # The last is the failing one.


def python_random_state() -> tuple[Any, Any]:
    """Returns the state of Python's and NumPy's global random number generators."""
    return random.getstate(), np.random.get_state(legacy=False)


def set_python_random_state(state: Sequence[Any]) -> None:
    """Undoes `python_random_state`, also after its result has been saved and read back."""
    (version, numbers, gauss), of_numpy = loaded(state)
    random.setstate((version, tuple(numbers), gauss))
    np.random.set_state(of_numpy)


def loaded(value: Any) -> Any:
    """Returns a copy of plain data in which each LazyArray is replaced by its array."""
    if isinstance(value, LazyArray):
        return value.load()
    if isinstance(value, dict):
        return {key: loaded(part) for key, part in value.items()}
    return [loaded(part) for part in value] if isinstance(value, list | tuple) else value


def arrays_in(value: Any) -> list[LazyArray]:
    """Returns the arrays within plain data, in order."""
    if isinstance(value, LazyArray | np.ndarray):
        return [value if isinstance(value, LazyArray) else LazyArray.of(value)]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [array for part in parts for array in arrays_in(part)]


def is_plain_value(value: Any) -> bool:
    """Whether a value is a number, a text or None, or a list or tuple of those."""
    if isinstance(value, list | tuple):
        return all(map(is_plain_value, value))
    return value is None or isinstance(value, bool | int | float | str | np.integer | np.floating | np.bool_)
