"""Takes snapshots of a PyTorch program's variables.

A *whole* snapshot copies every variable that may change. If those do not fit in memory, a *partial* snapshot copies
only the buffers, and relies on the program's own weights until the next update. If that update looks harmful, the
weights are first *spilled* to a file. Neither kind holds the constants, such as large frozen weights.
"""

import time
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from dumpdb.recording.adapter import NonFinite, Sink, Snapshot
from dumpdb.recording.adapters.torch.model.sharding import local_part
from dumpdb.recording.adapters.torch.model.variables import Variable, VariableRole, Variables, values_by_variable
from dumpdb.recording.adapters.torch.process_group import has_peers
from dumpdb.recording.adapters.torch.tensors.host_copies import copy_each_to_host, copy_to_host, wait_for_copies
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of
from dumpdb.recording.adapters.torch.tensors.tensor_checks import worst_value
from dumpdb.recording.replay.spill import SpillFile

_LIMIT_WITH_PEERS = 16_000_000  # Bytes. With other ranks, whole snapshots also need each step's averaged gradients.
_MOST_FIRST_BYTES = 8_000_000
_TIME_PER_SPILL = 10  # The program runs this many times as long as a spill took, before the next one.


@dataclass(eq=False)
class TorchSnapshot:
    """Implements `Snapshot`: the values of the variables at one moment."""

    arrays: dict[str, NDArray[Any]] = field(default_factory=dict)  # By the keys of the variables.
    nbytes: int = 0
    is_partial: bool = False
    spill: SpillFile | None = None
    spilled_state: dict[str, NonFinite] = field(default_factory=dict)  # The worst value of each spilled variable.
    parameters: Sequence[Variable] = ()  # The weights that a partial snapshot reads from the program.

    def check(self) -> dict[str, NonFinite]:
        wait_for_copies()
        unkept = (
            (variable.key, variable.values()) for variable in self.parameters if variable.key not in self.spilled_state
        )
        live = {key: worst_value(values) for key, values in unkept if values is not None}
        return live | self.spilled_state | {key: NonFinite.of_array(array) for key, array in self.arrays.items()}

    def array(self, key: str) -> NDArray[Any] | None:
        """Returns a variable's values from memory or from the spill file, or None if they were not kept."""
        wait_for_copies()
        return self.arrays.get(key, self.spill.arrays.get(key) if self.spill else None)

    def updated(self, arrays: dict[str, NDArray[Any]]) -> "TorchSnapshot":
        """Returns a snapshot in which some variables have new values. A partial snapshot is returned as it is."""
        return self if self.is_partial else TorchSnapshot(self.arrays | arrays, self.nbytes)

    def releasing_pages(self) -> AbstractContextManager[None]:
        """Returns a context at whose end the memory used for reading the spill file is released."""
        return self.spill.releasing_pages() if self.spill else nullcontext()


def as_torch_snapshot(snapshot: Snapshot) -> TorchSnapshot:
    """Narrows the type. The core hands an adapter only the snapshots that this adapter made."""
    assert isinstance(snapshot, TorchSnapshot)
    return snapshot


class SnapshotTaker:
    """Takes snapshots, and adds newly found variables to the two latest snapshots."""

    def __init__(self, sink: Sink, variables: Variables) -> None:
        self._sink = sink
        self._variables = variables
        self._latest: deque[weakref.ref[TorchSnapshot]] = deque(maxlen=2)  # The same two as in the replay buffer.
        self._changing: list[Variable] | None = None  # All but the constants. None if the list is out of date.
        self._buffers: list[Variable] = []
        self._parameters: list[Variable] = []
        # The first values of small buffers and of Keras's learning rates, by key. They tell constants from state.
        self.first_values: dict[str, NDArray[Any]] = {}
        self._first_bytes = 0
        self._is_too_large = False  # For a whole snapshot.
        self._next_spill = 0.0  # The earliest time for a rate-limited spill.
        variables.on_changing = self._add

    @property
    def is_partial(self) -> bool:
        """Whether the latest snapshot is partial."""
        return bool(self._latest and (snapshot := self._latest[-1]()) and snapshot.is_partial)

    def buffers(self) -> dict[str, Tensor]:
        """Returns the program's own buffers that may change, by their keys."""
        return _values_of(self._buffers)

    def invalidate_cache(self) -> None:
        """Makes the next snapshot list the variables again. Partial ones otherwise reuse the last list."""
        self._changing = None

    def take(self, replaced: Mapping[str, Tensor]) -> TorchSnapshot:
        """Returns a new snapshot. `replaced` has the reassigned tensors, by the keys of the tensors they replaced."""
        if self._changing is None or not self._is_too_large:
            self._variables.refresh()
            self._changing = [variable for _, variable in self._variables.items() if not variable.is_constant]
            self._buffers = [variable for variable in self._changing if variable.role is VariableRole.BUFFER]
            self._parameters = [variable for variable in self._changing if variable.role is VariableRole.PARAMETER]
            self._is_too_large = not self._fits(_size_of(_values_of(self._changing)))
        tensors = _values_of(self._buffers if self._is_too_large else self._changing)
        aliases = {}
        for key, tensor in replaced.items():
            if variable := self._variables.get(tensor):
                aliases[key] = variable.key
            elif self._fits(tensor.nbytes):
                tensors[key] = local_part(tensor)
        snapshot = TorchSnapshot(is_partial=self._is_too_large)
        if snapshot.is_partial:
            snapshot.parameters = list(self._parameters)
        if _size_of(tensors) <= self._sink.memory_limit / 2 or not snapshot.is_partial:
            _copy_into([snapshot], tensors)
        snapshot.arrays |= {key: snapshot.arrays[own] for key, own in aliases.items() if own in snapshot.arrays}
        self._latest.append(weakref.ref(snapshot))
        return snapshot

    def spill(self, state: Mapping[str, NonFinite], is_rate_limited: bool) -> None:
        """Completes the latest partial snapshot by writing the weights to disk.

        The optimizers' state is written too if the disk has room. `state` has the worst value of each variable.
        """
        snapshot = self._latest[-1]()
        started = time.perf_counter()
        if not snapshot or snapshot.spill or (is_rate_limited and started < self._next_spill):
            return
        changing = [variable for _, variable in self._variables.items() if not variable.is_constant]
        for roles in ({VariableRole.PARAMETER, VariableRole.OPTIMIZER_STATE}, {VariableRole.PARAMETER}):
            tensors = _values_of(variable for variable in changing if variable.role in roles)
            with suppress(OSError):  # The verdict will say what is gone.
                arrays = ((key, array_of(tensor)) for key, tensor in tensors.items())
                snapshot.spill = SpillFile(self._sink.spill_directory, _size_of(tensors), arrays)
                snapshot.spilled_state = {key: state.get(key, NonFinite.NONE) for key in tensors}
                break
        if is_rate_limited:
            self._next_spill = started + (time.perf_counter() - started) * _TIME_PER_SPILL

    def lost_variables(self, snapshot: TorchSnapshot) -> list[Variable]:
        """Returns the weights and buffers that have turned bad, and whose earlier values are not in `snapshot`."""
        variables = self._variables
        return [
            variable
            for _, variable in variables.items()
            if (variable.is_trained or not variables.sharding.has_shards)  # Gathered parameters are stale copies.
            and variable.role is not VariableRole.OPTIMIZER_STATE
            and (snapshot.is_partial or variable.is_constant)
            and snapshot.array(variable.key) is None
            and variables.has_turned_bad(variable)
        ]

    def _add(self, variables: Sequence[Variable]) -> None:
        """Adds variables to the recent snapshots. No segment has changed them, so they had these values all along."""
        self._changing = None
        self._note_first_values(variables)
        snapshots = [snapshot for reference in self._latest if (snapshot := reference())]
        if not snapshots:
            return
        latest = snapshots[-1]
        tensors = _values_of(variables)
        if not latest.is_partial and not self._fits(latest.nbytes + _size_of(tensors)):
            self._make_partial(latest)
        if not latest.is_partial:
            _copy_into(snapshots, tensors)
            return
        parameters = [variable for variable in variables if variable.role is VariableRole.PARAMETER]
        latest.parameters = [*latest.parameters, *parameters]
        buffers = _values_of(variable for variable in variables if variable.role is VariableRole.BUFFER)
        if latest.nbytes + _size_of(buffers) <= self._sink.memory_limit / 2:
            _copy_into([latest], buffers)

    def _note_first_values(self, variables: Sequence[Variable]) -> None:
        for variable, values in values_by_variable(variables).items():
            is_wanted = variable.role is VariableRole.BUFFER or variable.name.endswith("learning_rate")
            if is_wanted and self._first_bytes + values.nbytes <= _MOST_FIRST_BYTES:
                self._first_bytes += values.nbytes
                self.first_values.setdefault(variable.key, array_of(copy_to_host(values)))

    def _make_partial(self, snapshot: TorchSnapshot) -> None:
        """Drops all but the buffers from a whole snapshot that has outgrown its limit."""
        snapshot.is_partial = True
        dropped = [variable for _, variable in self._variables.items() if variable.role is not VariableRole.BUFFER]
        snapshot.parameters = [
            variable for variable in dropped if variable.role is VariableRole.PARAMETER and not variable.is_constant
        ]
        for variable in dropped:
            snapshot.arrays.pop(variable.key, None)
        snapshot.nbytes = sum(array.nbytes for array in snapshot.arrays.values())

    def _fits(self, nbytes: int) -> bool:
        """Returns whether a snapshot of this size may be whole."""
        sharding = self._variables.sharding
        if sharding.replays_together or sharding.updates_together:  # Only the failing step can be replayed.
            return False
        return nbytes <= min(self._sink.snapshot_limit, _LIMIT_WITH_PEERS if has_peers() else nbytes)


def _values_of(variables: Iterable[Variable]) -> dict[str, Tensor]:
    return {variable.key: values for variable in variables if (values := variable.values()) is not None}


def _size_of(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _copy_into(snapshots: Sequence[TorchSnapshot], tensors: Mapping[str, Tensor]) -> None:
    """Copies tensors to the host once, and adds them to each snapshot that does not have them yet."""
    for key, copy in zip(tensors, copy_each_to_host(list(tensors.values())), strict=True):
        array = array_of(copy)
        for snapshot in snapshots:
            if key not in snapshot.arrays:
                snapshot.arrays[key] = array
                snapshot.nbytes += array.nbytes
