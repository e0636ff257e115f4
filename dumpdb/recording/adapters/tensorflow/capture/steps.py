"""Writes the program's ops and calls into segments, and decides where a step ends.

A step is one computation of gradients for variables, with the update that follows. A segment holds at most one step;
work such as a validation gets segments of its own. TensorFlow announces neither, so a segment ends:

- at the start and the end of a Keras batch, and when Keras's optimizer has updated every weight;
- when every weight that has a gradient has been written by the program's own eager code;
- after a function that completes a step or returns a scalar result (`_is_complete_after`);
- before a gradient tape or a function that begins a new step (`_tape_begins_new_step`, `_call_begins_new_step`);
- when it has grown too large (`_is_overdue`).
"""

import math
import threading
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dumpdb.recording.adapter import RESULT, MetricKey, NonFinite, Segment, Sink, StepMetrics
from dumpdb.recording.adapters.float16_state import float16_state_metrics
from dumpdb.recording.adapters.keras_arrays import KerasArrays
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.capture.iterators import IteratorBatch, IteratorWatcher
from dumpdb.recording.adapters.tensorflow.functions.instrumentation import result_subject
from dumpdb.recording.adapters.tensorflow.functions.watched_function import WatchedFunction
from dumpdb.recording.adapters.tensorflow.graph import graph_queries
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import Gradients, OpSite, OptimizerScalar
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind
from dumpdb.recording.adapters.tensorflow.graph.reserve_space import reserved_outputs
from dumpdb.recording.adapters.tensorflow.metrics import optimizer_checks
from dumpdb.recording.adapters.tensorflow.metrics.activation_stats import (
    ActivationRows,
    activation_site_of,
    measured_tensor,
    statistics_of,
)
from dumpdb.recording.adapters.tensorflow.metrics.step_metrics import EagerMetricOps, VectorLayout
from dumpdb.recording.adapters.tensorflow.metrics.untrained_weights import UntrainedWeights
from dumpdb.recording.adapters.tensorflow.metrics.update_sizes import UpdateSizes
from dumpdb.recording.adapters.tensorflow.private_api import Tensor
from dumpdb.recording.adapters.tensorflow.segments.array_batches import ArrayBatch
from dumpdb.recording.adapters.tensorflow.segments.entries import (
    CallEntry,
    GradientsTaken,
    Marker,
    OpEntry,
    RaisedOnBadValue,
    UpdateLeftOut,
)
from dumpdb.recording.adapters.tensorflow.segments.segment_builder import RESOURCE, ScalarResult, SegmentBuilder
from dumpdb.recording.adapters.tensorflow.state.variables import Variables
from dumpdb.recording.errors import FatalError
from dumpdb.recording.metrics.activation_stats import survey_metrics
from dumpdb.recording.metrics.nan_errors import is_about_a_bad_value
from dumpdb.recording.step_contents import python_random_state
from dumpdb.recording.trace.ops import Trace

_IDLE_ENTRIES = 20_000  # A segment that trains nothing is ended after this many entries.
_FLOATS = {dtype.as_datatype_enum for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)}
_VARIABLE_ACCESSES = (OpKind.READ, OpKind.WRITE)


@dataclass(slots=True)
class _Progress:
    """How far the program has come in the open segment."""

    has_tape: bool = False  # It has entered a GradientTape eagerly.
    has_gradients: bool = False  # It has computed gradients for variables, eagerly or in a function.
    has_raised: bool = False  # A function has raised an error. Eager ops are ignored until the segment ends.
    has_raised_on_bad_value: bool = False  # That function trains, and its error is about a NaN or an infinity.

    @property
    def is_idle(self) -> bool:
        """Whether no training step is under way."""
        return not (self.has_tape or self.has_gradients)

    @property
    def is_in_forward_pass(self) -> bool:
        """Whether an eager training step has begun and has no gradients yet."""
        return self.has_tape and not self.has_gradients


class StepStart(NamedTuple):
    """What a segment began from, beside its variables and the tensors that it was given."""

    batches: Sequence[IteratorBatch]
    random: Any  # The state of Python's and NumPy's generators. It is not noted under `fit`, where it costs too much.


class StepTracker:
    """Collects ops and calls from the hooks into segments, and passes each to the core with its metrics.

    A segment is the log of at most one training step, from which a replay can repeat the step.
    """

    def __init__(
        self, sink: Sink, variables: Variables, untrained: UntrainedWeights, iterators: IteratorWatcher
    ) -> None:
        self.iterators = iterators
        self._random_state: Any = None  # Python's and NumPy's, after the last segment.
        self.epoch: int | None = None  # These two are set by the Keras hooks.
        self.batch: int | None = None
        self.keras_arrays = KerasArrays()
        # The ids of the variables that the latest function has written, unless that function trains.
        self.written_by_last_evaluation: frozenset[int] = frozenset()
        # The Keras optimizers, by the keys of their learning rates.
        self.optimizers: weakref.WeakValueDictionary[MetricKey, Any] = weakref.WeakValueDictionary()
        # Whether the program has begun to train or to evaluate. Until then it only builds its model, and its scalars
        # are not results.
        self.has_begun = False
        # The sites of the segment's ops, by the ids of their tuples of attributes. See OpSiteFinder.find.
        self.sites_by_attributes: dict[int, tuple[Any, OpSite]] = {}
        self.variables_are_ahead = False  # Set while a step is recorded after later steps have already run.
        self._sink = sink
        self._variables = variables
        self._untrained = untrained
        self._builder = SegmentBuilder(variables)
        self._activation_rows: ActivationRows = []
        self._vector_layout = VectorLayout(())  # That of the latest step.
        self._reset_step()

    @property
    def made(self) -> Container[int]:
        """The ids of the tensors that the open segment has computed."""
        return self._builder.segment.made

    @property
    def has_whole_snapshot(self) -> bool:
        """Whether the latest snapshot holds all variables, and so serves for many steps."""
        snapshots = self._variables.snapshots
        latest = snapshots.latest
        return bool(latest and not (latest.is_partial or latest.omits_optimizer or snapshots.is_outdated))

    def _reset_step(self) -> None:
        self.metrics = EagerMetricOps()
        self.live_trace: Trace | None = None  # Of a step that was traced as it ran.
        self._updates = UpdateSizes(self._variables, self.metrics)
        self._progress = _Progress()

    # Eager ops

    def add_op(
        self,
        op_type: str,
        kind: OpKind,
        attributes: Any,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        site: OpSite,
    ) -> None:
        """Records an eager op that has just run, and ends the segment if the op completes a step."""
        variables = self._variables
        progress = self._progress
        if kind in _VARIABLE_ACCESSES:
            if op_type.startswith(graph_queries.ROW_ACCESSES):
                variables.snapshots.accessed_by_rows.add(inputs[0]._id)
            if not variables.is_known(inputs[0]._id):
                if op_type == "AssignVariableOp":
                    variables.note_first_assignments(inputs[0], inputs[1], is_checked=self.has_begun)
                    return
                if not self.has_begun:
                    return
        if progress.has_raised:
            return

        if kind is OpKind.WRITE:
            self._add_write(op_type, attributes, inputs, outputs, site)
        else:
            builder = self._builder
            # A test such as `is_nan(loss)` gives no float, and leaves the loss a result.
            gives_float = any(tensor._datatype_enum() in _FLOATS for tensor in outputs)
            input_ids = builder.add_inputs(inputs, consumes_results=gives_float)
            drawn = outputs if kind is OpKind.RANDOM else None
            entry = OpEntry(op_type, attributes, input_ids, builder.add_outputs(outputs), site, drawn, ())
            builder.add(entry, drawn or ())
            if kind is OpKind.READ and not progress.has_gradients and (progress.has_tape or site.layer):
                variables.note_needed([inputs[0]._id])
        self.sites_by_attributes[id(attributes)] = attributes, site
        if progress.has_tape and outputs and self._sink.wants_activation_stats:
            self._measure_op_activations(op_type, site, measured_tensor(op_type, inputs, outputs))
        if self.has_begun and kind is OpKind.PURE and site.phase == "forward":
            for slot, output in enumerate(outputs):
                if not output._rank() and output._datatype_enum() in _FLOATS and slot not in reserved_outputs(op_type):
                    self._builder.results[output._id] = ScalarResult(output, op_type, site.stack)

        if kind is OpKind.WRITE:
            self._after_write(inputs[0]._id, site)
        elif self._is_overdue():
            self.close()

    def _add_write(
        self, op_type: str, attributes: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], site: OpSite
    ) -> None:
        builder = self._builder
        written = [tensor._id for tensor in inputs if tensor._datatype_enum() == RESOURCE]
        met_late = [key for key in written if not self._variables.is_known(key)]  # Before add_inputs makes them known.
        input_ids = builder.add_inputs(inputs)
        builder.add(OpEntry(op_type, attributes, input_ids, builder.add_outputs(outputs), site, None, met_late))
        self._variables.note_writes(written, is_update=self._progress.has_gradients, has_happened=True)

    def _after_write(self, handle_id: int, site: OpSite) -> None:
        was_updating = bool(self._updates.unwritten)
        self._updates.on_writes([handle_id])
        if was_updating:
            if site.phase != "update":  # A Keras optimizer may write more, and its hook says when it is done.
                self.end_update()
        elif self._is_overdue():
            self.close()

    def begin_tape(self) -> None:
        """Notes that the program is about to enter a GradientTape eagerly."""
        if self._tape_begins_new_step():
            self.close()
        self.has_begun = True
        self._progress.has_tape = True

    def add_gradients(self, gradients: Gradients) -> None:
        """Records gradients that the program has just computed eagerly."""
        self._progress.has_gradients = True
        for loss in gradients.losses:
            self.mark("loss", loss)
        weights = [weight for weight, _ in gradients.of_weights]
        gradient_ids = self._builder.add_inputs([gradient for _, gradient in gradients.of_weights])
        self._builder.add(GradientsTaken({key: weight.key for key, weight in zip(gradient_ids, weights, strict=True)}))
        self.metrics.add_gradients(gradients)
        if gradients.scale:
            self.metrics.add_optimizer_scalar(gradients.scale)
        self._updates.expect(weights)

    def add_optimizer_scalar(self, scalar: OptimizerScalar) -> None:
        """Measures the learning rate of an eager update, if the update belongs to a step."""
        if self._progress.has_gradients:
            self.metrics.add_optimizer_scalar(scalar)

    def mark(self, role: str, tensor: Tensor, name: str = "") -> None:
        """Records that a tensor is a "loss", or the "input" of a model with this name."""
        (key,) = self._builder.add_inputs([tensor])
        self._builder.add(Marker(role, key, name))

    def end_update(self) -> None:
        """Ends the step, if every weight that has a gradient has been written."""
        if self._progress.has_gradients and not self._updates.unwritten:
            self.close()

    # Calls of functions

    def before_call(self, trains: bool) -> None:
        """Ends the open segment if a call begins a new step. `trains` says whether the function computes gradients."""
        if self._call_begins_new_step(trains):
            self.close()

    def begin_call(
        self, function: WatchedFunction, inputs: Sequence[Tensor], initialized: Sequence[Tensor]
    ) -> list[int]:
        """Prepares for a call, and returns the ids of `initialized`: its inputs, less variables with no value yet."""
        self.before_call(function.trains)
        self.has_begun |= function.trains or self.batch is not None
        if not function.saved_paths:  # Any other function must first take its batch, or draw its random numbers.
            self._measure_call_activations(function, initialized)
        variables = self._variables
        snapshots = variables.snapshots
        if function.row_accessed_inputs:
            snapshots.accessed_by_rows.update(inputs[index]._id for index in function.row_accessed_inputs)
        if function.has_remote_peers and not snapshots.lasts_one_step:
            snapshots.lasts_one_step = True
            snapshots.is_outdated = True
        keys = self._builder.add_inputs(initialized)
        ids = keys if initialized is inputs else [tensor._id for tensor in inputs]
        follows_gradients = self._progress.has_gradients
        if function.trains or not follows_gradients:
            variables.note_needed([ids[index] for index in function.needed_inputs])
        if function.rescued or function.uncheckable:
            variables.prepare_update(function.written, function.rescued, function.uncheckable)
        written = [ids[index] for index in function.written_inputs]
        is_update = function.trains or follows_gradients
        variables.note_writes(written, is_update=is_update)
        self.written_by_last_evaluation = frozenset(() if is_update else written)
        return keys

    def end_call(
        self,
        function: WatchedFunction,
        keys: list[int],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        added: Sequence[Tensor],
    ) -> None:
        """Records a call that has returned, and ends the segment if the call completes it.

        `keys` is what `begin_call` returned. `added` are the extra outputs of the instrumented copy.
        """
        builder = self._builder
        saved = added[: len(function.saved_paths)]
        if saved:
            self._measure_call_activations(function, [*inputs, *saved])
        alive = function.owner(), function.graph()
        builder.add_call(CallEntry(function, alive, keys, builder.add_outputs(outputs), saved))
        if added and function.instrumented and function.instrumented.metric_keys:
            if self._is_whole_step(function):  # The usual case. Its metrics need no further op.
                self._send_segment(self._metrics_of(function.instrumented.metric_keys, added[-1]), trains=True)
                return
            self.metrics.add_vector(function.instrumented.metric_keys, added[-1])
        self._progress.has_gradients |= function.trains
        if function.unwritten:
            self._updates.expect(function.unwritten)
        self._updates.on_writes(function.written)
        if self.has_begun and not function.trains:
            for index in function.results:
                subject = result_subject(function.graph(), index)
                builder.results[outputs[index]._id] = ScalarResult(outputs[index], subject)
        if self._is_complete_after(function) or self._is_overdue():
            self.close()

    def fail_call(self, function: WatchedFunction, keys: list[int], error: BaseException) -> None:
        """Records a call that has raised. Whether the program catches the error is not known until later."""
        alive = function.owner(), function.graph()
        self._builder.add(CallEntry(function, alive, keys, outputs=[], saved=(), has_raised=True))
        self._progress.has_gradients |= function.trains
        self._progress.has_raised = True
        self._progress.has_raised_on_bad_value = function.trains and is_about_a_bad_value(error)

    def note_fatal_error(self, error: BaseException | None) -> None:
        """Notes on the open segment the error that ended the program, if one of its functions has raised it."""
        if self._progress.has_raised:
            self._builder.segment.fatal_error = FatalError.of(error, is_in_step=not self._progress.is_idle)

    def mark_unreplayable(self, reason: str) -> None:
        """Notes why the open segment cannot be replayed."""
        self._builder.segment.unreplayable_reason = reason

    # Where a segment ends

    def _tape_begins_new_step(self) -> bool:
        """Whether the open segment must end before the tape that the program is about to enter."""
        is_later_replica = getattr(threading.current_thread(), "replica_id", 0)
        if is_later_replica or private_api.record.could_possibly_record():  # A nested tape is part of the same step.
            return False
        progress = self._progress
        if progress.has_gradients or progress.has_raised or not self.has_begun:
            return True
        follows_validation = bool(self._builder.results) and not progress.has_tape
        return follows_validation or self._has_many_entries() or self._rejected_loss() is not None

    def _call_begins_new_step(self, trains: bool) -> bool:
        """Whether the open segment must end before a call."""
        progress = self._progress
        if progress.has_raised:
            return True
        return trains and not progress.has_tape and (progress.has_gradients or not self.has_begun)

    def _is_whole_step(self, function: WatchedFunction) -> bool:
        """Whether a call computes gradients and applies them all, and the segment has nothing else to measure."""
        applies_all_gradients = bool(function.updated) and not function.unwritten
        return applies_all_gradients and self._progress.is_idle and not self._builder.results

    def _is_complete_after(self, function: WatchedFunction) -> bool:
        """Whether a call has finished a step's update or, outside a step, has left a scalar result."""
        if self._progress.has_gradients:
            return bool(function.updated) or not self._updates.unwritten
        return not self._progress.has_tape and bool(self._builder.results)

    def _is_overdue(self) -> bool:
        """Whether the segment has grown so large that it must end wherever the program is."""
        if self._variables.rescue.sizes and self._updates.unwritten:
            # To end it in the middle of a rescue would lose the weights that are yet to be written.
            return self._has_many_entries()
        segment = self._builder.segment
        if segment.size > self._sink.memory_limit / 2:
            return True
        return len(segment.entries) > _IDLE_ENTRIES and self._progress.is_idle

    def _has_many_entries(self) -> bool:
        return len(self._builder.segment.entries) > _IDLE_ENTRIES

    def _rejected_loss(self) -> ScalarResult | None:
        """Returns a loss that the program seems to have skipped, or None.

        That is a NaN or infinite scalar that was computed under a gradient tape, with no gradients taken afterwards.
        """
        if not self._progress.is_in_forward_pass:
            return None
        results = self._builder.results.values()
        return next((result for result in results if not math.isfinite(result.scalar._numpy())), None)

    # Ending a segment

    def close(self, raised_on_bad_value: bool = False, ends_with_error: bool = False) -> None:
        """Ends the open segment and hands it to the core, unless it is empty.

        `ends_with_error` says that an error has ended the program, and `raised_on_bad_value` that this error is about
        a NaN or an infinity.
        """
        segment = self._builder.segment
        progress = self._progress
        if not segment.entries:
            return
        self._updates.finish()
        rejected = self._rejected_loss()
        if not rejected:
            for key, result in self._builder.results.items():
                self.metrics.add_sum(MetricKey(result.subject, RESULT), result.scalar)
                segment.entries.append(Marker("result", key, result.subject))
        metrics = self._metrics_of(*self.metrics.gathered())

        was_caught = progress.has_raised and not (raised_on_bad_value or ends_with_error)
        if rejected:
            metrics.rejected_loss = NonFinite.of_number(float(rejected.scalar._numpy()))
            metrics.stack = rejected.stack
        elif was_caught and progress.has_raised_on_bad_value:
            metrics.rejected_loss = NonFinite.NAN
        if raised_on_bad_value or metrics.rejected_loss:
            segment.entries.append(RaisedOnBadValue())
        metrics.raised_on_bad_value = raised_on_bad_value
        metrics.needs_snapshot = was_caught

        trains = progress.has_gradients and (raised_on_bad_value or not progress.has_raised)
        trace = self.live_trace
        self._reset_step()
        try:
            self._send_segment(metrics, trains, trace)
        finally:
            # The core may replay the segment to explain its error, but no later replay can pass through it: it is
            # unknown which of its writes came before the error.
            if was_caught:
                segment.unreplayable_reason = "it raised an error, which the program caught"

    def _metrics_of(self, keys: tuple[MetricKey, ...], vector: Tensor | None) -> StepMetrics:
        """Reads a vector of metrics from the device."""
        if self._vector_layout.keys is not keys:
            self._vector_layout = VectorLayout(keys)
        return self._vector_layout.metrics_of(np.empty(0) if vector is None else vector._numpy())

    def _send_segment(self, metrics: StepMetrics, trains: bool, trace: Trace | None = None) -> None:
        segment = self._builder.finish()
        segment.trains = trains
        segment.epoch = self.epoch
        segment.batch = self.batch
        segment.start = StepStart(self.iterators.batches_among(segment.given), self._random_state)
        self._random_state = python_random_state() if self.batch is None else None
        if self.batch is not None and (arrays := self.keras_arrays.current):
            segment.data = ArrayBatch(arrays, self.epoch, self.batch)
        self.sites_by_attributes.clear()
        self._check_snapshot(segment, metrics)
        activation_rows = self._activation_rows
        self._activation_rows = []
        if trains and metrics.keys and self._sink.wants_activation_stats:
            found = self._survey(activation_rows, metrics)
            metrics.keys = (*metrics.keys, *found)
            metrics.values = np.append(metrics.values, list(found.values()))
        metrics.variables_are_ahead = self.variables_are_ahead
        metrics.evaluates = self.batch is not None and bool(metrics.keys)
        metrics.needs_snapshot |= bool(segment.unreplayable_reason) or (trains and self._sink.must_stop_soon())
        self._sink.on_segment(segment, metrics, trace)

    def _check_snapshot(self, segment: Segment, metrics: StepMetrics) -> None:
        """Runs at the end of a segment. Sets `metrics.needs_snapshot` if the latest snapshot is no longer usable.

        It also finishes any rescue (saving large weights to disk), and notes in the segment if its update cannot be
        replayed.

        A partial snapshot is gone after this step, so whatever the step has spoiled must be found now.
        """
        variables = self._variables
        latest = variables.snapshots.latest
        metrics.needs_snapshot |= variables.snapshots.is_outdated
        if segment.trains:
            variables.snapshots.on_step()
        is_rescuing = bool(variables.rescue.sizes)
        if not (is_rescuing or (segment.trains and latest and (latest.is_partial or latest.omits_optimizer))):
            return

        numbers = list(zip(metrics.keys, metrics.values.tolist(), strict=True))
        changes = [
            (variables.handle_id(str(key.variable)), number) for key, number in numbers if key.measure == "update_norm"
        ]
        if is_rescuing and not variables.end_rescue({weight for weight, change in changes if change}):
            segment.unreplayable_reason = "the disk had no room to spare for the weights from before it"
        is_bad = any(key.measure in ("loss", "gradient_norm") and not math.isfinite(number) for key, number in numbers)
        if is_rescuing or (is_bad and latest and latest.omits_optimizer):
            spoiled = frozenset(weight for weight, change in changes if not math.isfinite(change))
            segment.entries.append(UpdateLeftOut(spoiled))
        metrics.needs_snapshot |= variables.has_spoiled_buffer(dict(changes)) or variables.is_about_to_forget_a_write()

    # Surveys

    def _survey(self, activation_rows: ActivationRows, metrics: StepMetrics) -> dict[MetricKey, float]:
        """Returns what a survey measures beside the step's `metrics`."""
        stepped = [(key.subject, optimizer) for key, optimizer in self.optimizers.items() if key in metrics.keys]
        found = survey_metrics(activation_rows) | dict.fromkeys(self._untrained.metric_keys(), 1.0)
        for name, optimizer in stepped:
            found |= optimizer_checks.gradients_over_epsilon(self._sink, name, optimizer, self._variables, metrics)
            optimizer_checks.check_underflow(self._sink, name, optimizer)
        return found | float16_state_metrics(stepped)

    def _measure_call_activations(self, function: WatchedFunction, arguments: Sequence[Tensor]) -> None:
        is_part_of_step = function.trains or self._progress.has_tape
        if self._sink.wants_activation_stats and is_part_of_step and not function.initializes:
            self._activation_rows += function.measure_activations(arguments)

    def _measure_op_activations(self, op_type: str, site: OpSite, output: Tensor) -> None:
        line = f" in line {site.stack[-1][1]}" if site.stack else ""
        if activation_site := activation_site_of(op_type, op_type + line, site, output):
            with private_api.record.stop_recording():
                self._activation_rows.append(
                    (activation_site, statistics_of(output, activation_site.curve).numpy().tolist())
                )
