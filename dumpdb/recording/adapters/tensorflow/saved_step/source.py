"""Describes the segments and snapshots of a TensorFlow job as the plain data of a saved step."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dumpdb.recording.adapter import Segment, Snapshot
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.capture.iterators import IteratorBatch
from dumpdb.recording.adapters.tensorflow.capture.steps import StepStart
from dumpdb.recording.adapters.tensorflow.private_api import Graph, Tensor
from dumpdb.recording.adapters.tensorflow.saved_step.loading import named_variables
from dumpdb.recording.adapters.tensorflow.segments.array_batches import ArrayBatch
from dumpdb.recording.adapters.tensorflow.segments.entries import CallEntry, Marker, OpEntry
from dumpdb.recording.adapters.tensorflow.state import variable_values
from dumpdb.recording.adapters.tensorflow.state.snapshots import TensorFlowSnapshot, as_tensorflow_snapshot
from dumpdb.recording.adapters.tensorflow.state.variable_lookup import key_of, variables_by_key, variables_of_metrics
from dumpdb.recording.adapters.tensorflow.state.variables import Variables
from dumpdb.recording.errors import UnreplayableError
from dumpdb.recording.step_contents import (
    Feed,
    LazyArray,
    SavedBatch,
    SavedVariable,
    State,
    StepInputs,
    python_random_state,
)

_MOST_FROZEN_BYTES = 64_000_000  # Frozen weights of more than this are left out.
# The ops whose first operand is a shape, and those whose later operands are.
_SHAPE_FIRST = re.compile(r"Fill|Empty|(Stateless)?(Random(Uniform|Normal|Standard|Gamma|Poisson)|TruncatedNormal)\w*")
_SHAPE_SECOND = re.compile(r"Reshape|BroadcastTo|Tile")
_LACKS_FROZEN = "The frozen weights are not saved, so load those first, as the program did."
_LACKS_OPTIMIZER = "The optimizer's state was too large to keep, so it starts anew. A larger --memory-mb keeps it."
_LACKS_AVERAGES = "Weights that training writes but the loss does not use, such as `{}`, were too large to keep."
_PARTLY_UPDATED = "Large weights whose update in that step was finite have had that update."


class TensorFlowStepSource:
    """Implements `StepSource`, which documents the methods."""

    def __init__(self, variables: Variables, model: Callable[[], Any], first_rates: Mapping[int, float]) -> None:
        """`model` returns the model that Keras last trained. `first_rates` has learning rates by their handles' ids."""
        self._variables = variables
        self._model = model
        self._first_rates = first_rates

    def random_state(self) -> Any:
        return python_random_state()

    def rank(self) -> None:
        return None

    def feeds_of(self, segments: Sequence[Segment]) -> list[Feed]:
        given = {key: tensor for segment in segments for key, tensor in segment.given.items()}
        skipped = {key for segment in segments for key in segment.made}
        skipped.update(tensor._id for batch in _batches_of(segments) for tensor in batch.tensors)
        feeds = []
        for entry in _entries_of(segments):
            if isinstance(entry, OpEntry) and entry.site.phase != "forward":
                continue
            for position, key in enumerate(entry.inputs):
                if _is_shape(entry, position):  # Today's Python code works it out from today's tensors.
                    continue
                if key in given and key not in skipped and private_api.has_elements(given[key].dtype):
                    skipped.add(key)
                    name = entry.op_type if isinstance(entry, OpEntry) else _function_name(entry)
                    feeds.append(
                        Feed(
                            name=None,
                            consumer=f"{name}:{position}",
                            location=entry.site.stack if isinstance(entry, OpEntry) else (),
                            values=_lazy(given[key]),
                            is_constant=False,
                            rows=None,
                        )
                    )
        return feeds

    def inputs_of(self, segments: Sequence[Segment]) -> StepInputs:
        entries = _entries_of(segments)
        draws: dict[str, list[Any]] = {}
        has_unsaved_data = False
        for entry in entries:
            if isinstance(entry, OpEntry) and entry.drawn:
                draws.setdefault(entry.op_type, []).append(list(map(_lazy, entry.drawn)))
            elif isinstance(entry, CallEntry):
                has_unsaved_data |= any("Iterator" in op_type for op_type in entry.function.unsaved_op_types)
                has_unsaved_data |= len(entry.saved) < len(entry.function.saved_paths)
                for path, tensor in zip(entry.function.saved_paths, entry.saved, strict=False):
                    if private_api.has_elements(tensor.dtype):
                        draws.setdefault(path[-1], []).append(_lazy(tensor))
                    else:
                        has_unsaved_data = True
        start: StepStart | None = segments[-1].start
        return StepInputs(
            location=entries[0].site.stack if entries and isinstance(entries[0], OpEntry) else (),
            batches=[_saved_batch(batch, segments[-1]) for batch in _batches_of(segments)],
            feeds=[],
            draws=draws,
            details={"random": start and start.random, "has_unsaved_data": has_unsaved_data},
        )

    def state_of(self, snapshot: Snapshot, segment: Segment) -> State:
        start = as_tensorflow_snapshot(snapshot)
        of_metrics = variables_of_metrics()
        named = named_variables(variable for key, variable in variables_by_key().items() if key not in of_metrics)
        keys = {name: key for name, variable in named.items() if (key := key_of(variable)) is not None}
        model = self._model()
        weights = {key_of(weight) for weight in model.weights} if model is not None else set()
        keys = {name: key for name, key in keys.items() if key in start or key in start.left_out or key in weights}
        if not any(key in start for key in keys.values()):
            raise UnreplayableError("no snapshot has its variables")
        written = self._variables.ever_written
        frozen_bytes = sum(self._variables.snapshots.sizes.get(key, 0) for key in keys.values() if key not in written)
        caveats = [_PARTLY_UPDATED] * start.is_mixed
        variables = {}
        for name, key in keys.items():
            handle = private_api.components_of(named[name])[0].handle
            values = None
            if (
                key not in written
                and frozen_bytes > _MOST_FROZEN_BYTES
                and self._variables.snapshots.is_large(private_api.size_of_variable(handle))
            ):
                caveats.append(_LACKS_FROZEN)
            elif key in start.left_out and (
                key in weights or variable_values.worst_of(variable_values.value_of(handle))
            ):
                caveats.append(_LACKS_AVERAGES.format(name) if key in weights else _LACKS_OPTIMIZER)
                continue
            else:
                shape = tuple(private_api.variable_shape(handle))
                values = LazyArray(shape, private_api.size_of_variable(handle), partial(_value_in, start, handle))
            variables[name] = SavedVariable(
                shape=private_api.variable_shape(handle),
                values=values,
                is_constant=key not in written
                and key not in self._variables.snapshots.updated
                and not getattr(named[name], "trainable", False),
                first=self._first_rates.get(key),
            )
        handles = (private_api.components_of(named[name])[0].handle for name in keys)
        return State(
            variables=variables,
            details={},
            objects=["model"] if model is not None and segment.batch is not None else ["model", "optimizer"],
            device="cpu" if all(map(variable_values.is_on_host, handles)) else "gpu",
            is_sharded=False,
            caveats=list(dict.fromkeys(caveats))[:3],
        )


def _is_shape(entry: OpEntry | CallEntry, position: int) -> bool:
    if not isinstance(entry, OpEntry):
        return False
    return bool(_SHAPE_SECOND.fullmatch(entry.op_type) if position else _SHAPE_FIRST.fullmatch(entry.op_type))


def _function_name(entry: CallEntry) -> str:
    graph: Graph = entry.function.graph()
    return str(graph.name)


def _value_in(snapshot: TensorFlowSnapshot, handle: Tensor) -> NDArray[Any]:
    """Returns a variable's value in a snapshot, or else its present one, which no recent step has changed."""
    snapshot.trim()
    value = snapshot.values.get(handle._id)
    return _elements_of(variable_values.value_of(handle) if value is None else value)


def _elements_of(tensor: Tensor) -> NDArray[Any]:
    return np.asarray(tensor._numpy(), object if tensor.dtype == tf.string else None)


def _lazy(tensor: Tensor) -> LazyArray:
    return LazyArray(tuple(tensor.shape), private_api.size_of(tensor), partial(_elements_of, tensor))


def _entries_of(segments: Sequence[Segment]) -> list[OpEntry | CallEntry]:
    """Returns the ops and calls from the first that the loss depends on. Earlier ones end the last iteration."""
    entries = [entry for segment in segments for entry in segment.entries]
    needed = {entry.tensor for entry in entries if isinstance(entry, Marker)}
    running = [entry for entry in entries if isinstance(entry, OpEntry | CallEntry)]
    first = None
    for index, entry in reversed(list(enumerate(running))):
        is_step = isinstance(entry, CallEntry) and (entry.function.trains or entry.has_raised)
        if is_step or not needed.isdisjoint(entry.outputs):
            needed.update(entry.inputs)
            first = index
    return running[first or 0 :]


def _batches_of(segments: Sequence[Segment]) -> Iterator[IteratorBatch]:
    starts: list[StepStart] = [segment.start for segment in segments if segment.start]
    yield from {id(batch): batch for start in starts for batch in start.batches}.values()


def _saved_batch(batch: IteratorBatch, segment: Segment) -> SavedBatch:
    parts = [_lazy(tensor) for tensor in batch.tensors if private_api.has_elements(tensor.dtype)]
    keys = segment.data.rows_of([part.load() for part in parts]) if isinstance(segment.data, ArrayBatch) else None
    return SavedBatch(
        loader=batch.dataset_pass.dataset_id,
        location=batch.dataset_pass.location,
        content=parts,
        epoch=batch.dataset_pass.number,
        number=batch.number,
        keys=keys,
        dataset_size=segment.data.arrays.size if keys and isinstance(segment.data, ArrayBatch) else None,
        random=None,
        is_bad_again=False,
    )
