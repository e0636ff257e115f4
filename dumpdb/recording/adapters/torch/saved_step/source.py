"""Describes the segments and snapshots of a PyTorch job as the plain data of a saved step."""

import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from dumpdb.recording.adapter import Segment, Snapshot
from dumpdb.recording.adapters.keras_support import is_learning_rate, keras_variables_of, unique_variable_names
from dumpdb.recording.adapters.torch.model.model_names import is_keras_layer, name_in_program, tensors_by_path
from dumpdb.recording.adapters.torch.model.sharding import local_part
from dumpdb.recording.adapters.torch.model.variables import VariableRole
from dumpdb.recording.adapters.torch.process_group import has_peers
from dumpdb.recording.adapters.torch.saved_step.random_state import plain_state
from dumpdb.recording.adapters.torch.saved_step.selections import saved_selections, source_of
from dumpdb.recording.adapters.torch.segments.entries import CallEntry, Marker, TensorSlot
from dumpdb.recording.adapters.torch.segments.exec_context import RngState
from dumpdb.recording.adapters.torch.segments.loaded_batch import LoadedBatch
from dumpdb.recording.adapters.torch.segments.segment_builder import needed_by
from dumpdb.recording.adapters.torch.segments.segment_data import LoadedData
from dumpdb.recording.adapters.torch.state.program_state import ProgramState
from dumpdb.recording.adapters.torch.state.snapshots import TorchSnapshot, as_torch_snapshot
from dumpdb.recording.adapters.torch.state.step_starts import StepStart, StepStarts
from dumpdb.recording.adapters.torch.tensors.host_copies import wait_for_copies
from dumpdb.recording.adapters.torch.tensors.numpy_conversion import array_of
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_plain, worst_value
from dumpdb.recording.adapters.unique_names import UniqueNames
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.saved_step.rows import are_identical
from dumpdb.recording.step_contents import (
    Feed,
    LazyArray,
    Rows,
    SavedBatch,
    SavedVariable,
    State,
    StepInputs,
    is_plain_value,
)

_MOST_FROZEN_BYTES = 64_000_000  # Frozen weights of more than this are left out.
_MOST_DRAWS = 64  # Of one op or module in one step.
_LACKS_FROZEN = "The frozen weights are not saved, so load those first, as the program did."
_LACKS_OPTIMIZER = "The optimizer's state was spoiled before it could be kept, so it starts anew."


class TorchStepSource:
    """Implements `StepSource`, which documents the methods."""

    def __init__(self, state: ProgramState, starts: StepStarts) -> None:
        self._state = state
        self._starts = starts

    def random_state(self) -> Any:
        return plain_state(RngState.now(with_python=True))

    def rank(self) -> dict[str, int] | None:
        if not has_peers():
            return None
        rank, local_rank = torch.distributed.get_rank(), os.environ.get("LOCAL_RANK", "")
        return {
            "RANK": rank,
            "LOCAL_RANK": int(local_rank) if local_rank.isdecimal() else rank,
            "WORLD_SIZE": torch.distributed.get_world_size(),
        }

    def feeds_of(self, segments: Sequence[Segment]) -> list[Feed]:
        self._state.history.wait_for_inputs(segments)
        given = {slot: tensor for segment in segments for slot, tensor in segment.given.items()}
        skipped = {slot for segment in segments for slot in segment.made}
        calls = self._calls_of(segments)
        set_up = self._state.history.set_up.segment.made
        skipped.update(slot for call in calls if source_of(call) in set_up for slot in call.inputs)
        kept = _batches_of(segments)
        feeds = []
        for call in calls:
            for slot in call.inputs:
                is_loaded = slot.origin and slot.origin.loaded in kept
                if slot in given and not (slot in skipped or slot.variable or is_loaded) and is_plain(given[slot]):
                    skipped.add(slot)
                    values = _lazy(given[slot])
                    feeds.append(
                        Feed(
                            name=slot.name,
                            consumer=call.name,
                            location=call.stack,
                            values=values,
                            is_constant=False,
                            rows=_rows_of(slot),
                        )
                    )
        return feeds

    def inputs_of(self, segments: Sequence[Segment]) -> StepInputs:
        calls = self._calls_of(segments)
        draws: dict[str, list[Any]] = {}
        for call in calls:
            if (rng := call.exec_context.rng_state) and len(draws.setdefault(call.name, [])) < _MOST_DRAWS:
                draws[call.name].append(plain_state(rng))
        given = {slot: tensor for segment in segments for slot, tensor in segment.given.items()}
        set_up = self._state.history.set_up
        from_set_up = {slot for call in calls if not source_of(call) for slot in call.inputs} & set_up.segment.made
        self._state.history.wait_for_inputs(segments)
        start: StepStart = segments[-1].start
        return StepInputs(
            location=calls[0].stack if calls else (),
            batches=[_saved_batch(batch, content) for batch, content in _batches_of(segments).items()],
            feeds=[],
            draws=draws,
            details={
                "groups": [_plain(start.groups.get(tracked.number, [])) for tracked in self._optimizers()],
                "random": plain_state(start.rng),
                "selections": saved_selections(calls, given, set_up),
                # Such as one part of `X.split(32)`.
                "has_unsaved_rows": any(slot.produced_by and slot.produced_by[2] for slot in from_set_up),
                "epoch_random": next((_epoch_random(batch) for batch in _batches_of(segments)), None),
            },
        )

    def state_of(self, snapshot: Snapshot, segment: Segment) -> State:
        wait_for_copies()
        start: StepStart = segment.start
        tracked_numbers = {tracked.number for tracked in self._starts.optimizers if tracked.reference() is not None}
        if segment.calls_optimizer and start.groups and tracked_numbers.isdisjoint(start.groups):
            raise UnreplayableError("the program has freed its optimizer")
        reader = _StateReader(as_torch_snapshot(snapshot), self._state)
        tensors, objects = self._named_tensors()
        names = {id(tensor): name for name, tensor in tensors.items()}
        variables = {name: reader.variable(name, tensor) for name, tensor in tensors.items()}
        optimizers = self._optimizers()
        optimizer_states = [
            {
                "type": type(tracked.reference()).__name__,
                "first": _plain(tracked.first or []),
                "parameters": [
                    [names.get(id(tensor)) for tensor in group["params"]] for group in optimizer.param_groups
                ],
                "state": reader.optimizer_state(optimizer, names, segment),
                "schedulers": list(self._schedulers_of(optimizer, start)),
            }
            for tracked in optimizers
            if (optimizer := tracked.reference()) is not None
        ]
        scheduled = [tracked.reference() for tracked in self._starts.schedulers if tracked.number in start.schedulers]
        objects += _names_of([tracked.reference() for tracked in optimizers], "optimizer")
        objects += _names_of([scheduler for scheduler in scheduled if scheduler is not None], "scheduler")
        return State(
            variables=variables,
            details={
                "optimizers": optimizer_states,
                "earlier_optimizers": self._starts.optimizers_to_wait_for(
                    tensor for tensor, variable in self._state.variables.items() if variable.key in segment.trained
                ),
                "scalers": [{"scale": float(scale), "_growth_tracker": int(count)} for scale, count in start.scalers],
            },
            objects=[*objects, *["scaler"] * bool(start.scalers)],
            device=next((tensor.device.type for tensor in tensors.values() if not tensor.is_cpu), "cpu"),
            is_sharded=self._state.variables.sharding.has_shards,
            caveats=list(dict.fromkeys(reader.caveats)),
        )

    def _calls_of(self, segments: Sequence[Segment]) -> list[CallEntry]:
        """Returns the calls from the first one that the loss depends on. Earlier ones end the previous iteration."""
        of_set_up = set(map(id, self._state.history.set_up.segment.entries))
        entries = [entry for segment in segments for entry in segment.entries if id(entry) not in of_set_up]
        calls = list({id(entry): entry for entry in entries if isinstance(entry, CallEntry)}.values())
        ends = [entry.target for entry in entries if isinstance(entry, Marker) and entry.target]
        roots = [call for call in calls if call.module_states or call.has_raised]
        needed, _ = needed_by(calls, [*ends, *(slot for call in roots for slot in call.inputs)])
        return calls[min(map(calls.index, [*needed[:1], *roots[:1]]), default=0) :]

    def _named_tensors(self) -> tuple[dict[str, Tensor], list[str]]:
        """Returns each tensor of the state under a stable name, and the program's names for what holds them."""
        variables = self._state.variables
        roots = sorted(self._state.models.roots.items(), key=lambda root: -len(tensors_by_path(root[1])))
        named: dict[int, tuple[str, Tensor]] = {}
        objects = []
        for root_name, root in roots:
            if is_keras_layer(root):
                found = {
                    name: variable.value for name, variable in unique_variable_names(keras_variables_of(root)).items()
                }
            else:
                found = {f"{root_name}.{path}": tensor for path, tensor in tensors_by_path(root).items()}
            if new := {id(tensor): (name, tensor) for name, tensor in found.items() if id(tensor) not in named}:
                named |= new
                objects.append(root_name if root_name != type(root).__name__ else "model")
        unique = UniqueNames()  # Tensors that a loop visits may all be named after its variable.
        for tensor, variable in variables.items():
            if variable.role is VariableRole.PARAMETER and variable.is_trained and id(tensor) not in named:
                named[id(tensor)] = unique.assign(variable, variable.name), tensor
                objects.append(variable.name)
        readable = (pair for pair in named.values() if not is_lazy(pair[1]) and is_plain(local_part(pair[1])))
        return dict(readable), list(dict.fromkeys(objects))

    def _optimizers(self) -> list[Any]:
        """Returns the living optimizers that have been part of a step, apart from wrappers such as accelerate's."""
        known = self._state.variables.get
        return [
            tracked
            for tracked in self._starts.optimizers
            if (optimizer := tracked.reference()) is not None
            and any(known(tensor) for group in optimizer.param_groups for tensor in group["params"])
        ]

    def _schedulers_of(self, optimizer: Optimizer, start: StepStart) -> Iterator[dict[str, Any]]:
        for tracked in self._starts.schedulers:
            scheduler = tracked.reference()
            owner = getattr(scheduler, "optimizer", None)
            if tracked.number in start.schedulers and optimizer in (owner, getattr(owner, "optimizer", None)):
                attributes = start.schedulers[tracked.number]
                yield {"type": type(scheduler).__name__, "first": _plain(tracked.first), "state": _plain(attributes)}


class _StateReader:
    """Finds the value that each tensor had before a step: in the snapshot, or else in the program."""

    def __init__(self, snapshot: TorchSnapshot, state: ProgramState) -> None:
        self.caveats: list[str] = []
        self._snapshot = snapshot
        self._state = state
        self._keys = {id(tensor): key for key, tensor in state.keyed_tensors()}
        frozen = [tensor for tensor, variable in state.variables.items() if variable.is_constant]
        is_too_large = sum(local_part(tensor).nbytes for tensor in frozen) > _MOST_FROZEN_BYTES
        self._left_out = set(map(id, frozen)) if is_too_large else set()

    def variable(self, name: str, tensor: Tensor) -> SavedVariable:
        """Returns a weight or a buffer."""
        shape = tuple(local_part(tensor).shape)
        if id(tensor) in self._left_out:
            self.caveats.append(_LACKS_FROZEN)
            return SavedVariable(shape=shape, values=None, is_constant=True, first=None)
        variable = self._state.variables.get(tensor)
        key = self._keys.get(id(tensor), "")
        if variable and self._snapshot.array(key) is None and self._state.variables.has_turned_bad(variable):
            raise UnreplayableError(f"`{variable.name}` was spoiled before it could be kept")
        values = self._values(tensor)
        first = self._state.snapshots.first_values.get(key)
        is_buffer = not isinstance(tensor, torch.nn.Parameter)
        is_constant = is_buffer and first is not None and are_identical([first], [values.load()])
        is_constant |= is_buffer and bool(variable and variable.is_constant)
        rate = float(first) if first is not None and is_learning_rate(name) else None
        return SavedVariable(shape=values.shape, values=values, is_constant=is_constant, first=rate)

    def optimizer_state(self, optimizer: Optimizer, names: dict[int, str], segment: Segment) -> dict[str, Any]:
        """Returns an optimizer's state by the names of its parameters, as it was before a segment's update."""
        at_update = (
            saved.attributes["state"]
            for call in segment.entries
            if isinstance(call, CallEntry)
            for saved in call.module_states
            if isinstance(saved.owner, Optimizer) and saved.attributes["defaults"] is optimizer.defaults
        )
        found = {}
        for parameter, state in next(at_update, optimizer.state).items():
            if id(parameter) not in names or not isinstance(state, dict):
                continue
            unkept = [tensor for tensor in leaves(state) if self._kept(tensor) is None]
            if any(worst_value(local_part(tensor)) for tensor in unkept):
                self.caveats.append(_LACKS_OPTIMIZER)
            else:
                found[names[id(parameter)]] = {key: self._plain(value) for key, value in state.items()}
        return found

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._values(value.to_dense() if value.is_sparse else value)
        if isinstance(value, list | tuple):
            return [self._plain(part) for part in value]
        if isinstance(value, dict):
            return {key: self._plain(part) for key, part in value.items()}
        return value if is_plain_value(value) else None

    def _kept(self, tensor: Tensor) -> NDArray[Any] | None:
        return self._snapshot.array(self._keys.get(id(tensor), ""))

    def _values(self, tensor: Tensor) -> LazyArray:
        if (array := self._kept(tensor)) is None:
            return _lazy(local_part(tensor))

        def load() -> NDArray[Any]:
            if self._snapshot.spill:  # Frees the pages of the arrays that have been written.
                self._snapshot.spill.release_pages()
            return array

        return LazyArray(array.shape, array.nbytes, load)


def _lazy(tensor: Tensor) -> LazyArray:
    return LazyArray(tuple(tensor.shape), tensor.nbytes, partial(array_of, tensor))


def _plain(value: Any) -> Any:
    """Returns hyperparameters with tensors as numbers, and without what is no plain data, such as a function."""
    if isinstance(value, dict):
        parts = {name: _plain(part) for name, part in value.items()}
        return {name: part for name, part in parts.items() if is_plain_value(part)}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _rows_of(slot: TensorSlot) -> Rows | None:
    origin = slot.origin
    if not (origin and origin.table and (found := origin.table_rows())):
        return None
    rows, axis = found
    return Rows(indices=rows, table_size=origin.table.shape[0]) if axis.axis in (0, None) else None


def _batches_of(segments: Sequence[Segment]) -> dict[LoadedBatch, Any]:
    """Returns the loaders' batches of which the segments have a copy, in the order in which they were loaded."""
    data = [segment.data for segment in segments if isinstance(segment.data, LoadedData)]
    copies = {batch: content for its in data for batch, content in its.contents.items()}
    return dict(sorted(copies.items(), key=lambda pair: pair[0].serial))


def _saved_batch(batch: LoadedBatch, content: Any) -> SavedBatch:
    keys = list(batch.keys)
    has_indices = bool(keys) and all(isinstance(key, int | np.integer) for key in keys)
    return SavedBatch(
        loader=batch.source.dataset_id,
        location=batch.loader_pass.location,
        content=_with_arrays(content),
        epoch=batch.loader_pass.epoch,
        number=batch.number,
        keys=keys if has_indices else None,
        dataset_size=batch.loader_pass.dataset_size,
        random=batch.rng and plain_state(batch.rng),
        is_bad_again=batch.is_bad_again is True,
    )


def _with_arrays(content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _with_arrays(part) for key, part in content.items()}
    if isinstance(content, list):
        return [_with_arrays(part) for part in content]
    return _lazy(content) if isinstance(content, Tensor) else content


def _epoch_random(batch: LoadedBatch) -> dict[str, Any] | None:
    """Returns the state of the generators that shuffled a batch's epoch, as it was before they did."""
    if not (shuffling := batch.loader_pass.shuffling):
        return None
    return {"global": plain_state(shuffling.rng), "own": [state.numpy() for state in shuffling.generators]}


def _names_of(objects: Sequence[Module | Any], default: str) -> list[str]:
    """Returns the program's names for some objects, if it has a plain name for each, and otherwise `default`."""
    names = [name_in_program(wanted, sys._getframe()) for wanted in objects]
    if all(name and name.isidentifier() for name in names):
        return list(filter(None, names))
    return [default]
