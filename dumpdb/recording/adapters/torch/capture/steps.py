"""Decides where one segment ends and the next begins, and hands each segment to the core with its metrics.

A PyTorch loop does not announce its steps. So a step ends after an update, at the point where work on the next batch
begins. An update is an optimizer's step, or a *manual update*: in-place ops on the variables that have gradients.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from dumpdb.recording.adapter import MetricKey, NonFinite, Sink, StepMetrics
from dumpdb.recording.adapters.torch.metrics.activation_stats import ActivationProbe
from dumpdb.recording.adapters.torch.metrics.early_checks import EarlyChecks
from dumpdb.recording.adapters.torch.metrics.global_norms import GlobalNorms
from dumpdb.recording.adapters.torch.metrics.gradient_use import UnclearedGradients, UnusedGradients
from dumpdb.recording.adapters.torch.metrics.program_counts import ProgramCounts
from dumpdb.recording.adapters.torch.metrics.scalar_reads import ScalarReads
from dumpdb.recording.adapters.torch.metrics.step_metrics import MetricCollector, OptimizerId
from dumpdb.recording.adapters.torch.metrics.survey import Surveyor
from dumpdb.recording.adapters.torch.metrics.update_sizes import touched_rows
from dumpdb.recording.adapters.torch.model.sharding import local_part
from dumpdb.recording.adapters.torch.model.variables import Variable, values_by_variable
from dumpdb.recording.adapters.torch.process_group import has_peers
from dumpdb.recording.adapters.torch.segments.entries import BatchPosition, Marker, SavedGradients, TensorSlot
from dumpdb.recording.adapters.torch.segments.exec_context import RngState
from dumpdb.recording.adapters.torch.segments.loaded_batch import LoadedBatch
from dumpdb.recording.adapters.torch.segments.segment_builder import SegmentBuilder
from dumpdb.recording.adapters.torch.state.program_state import ProgramState
from dumpdb.recording.adapters.torch.state.step_starts import StepStart, StepStarts
from dumpdb.recording.adapters.torch.tensors.device_reads import DeviceReads, norms_of
from dumpdb.recording.adapters.torch.tensors.host_copies import copy_to_host
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from dumpdb.recording.adapters.torch.tensors.tensor_checks import is_bad, is_plain, size_of, worst_value
from dumpdb.recording.adapters.torch.weak_id_dict import WeakIdDict
from dumpdb.recording.adapters.unique_names import UniqueNames
from dumpdb.recording.trace.ops import Frame

_MOST_ENTRIES = 100_000  # A segment ends above this length, even without an update.


class StepTracker:
    """Follows what the current segment has done. Many of its `before_` and `after_` methods may end the segment."""

    def __init__(self, sink: Sink, state: ProgramState, probe: ActivationProbe, reads: DeviceReads) -> None:
        self.history = state.history
        self.averages = state.averages
        self.metrics = MetricCollector(reads)
        self.scalar_reads = ScalarReads(state.variables, self.metrics)
        self.counts = ProgramCounts(sink)
        self.starts = StepStarts()
        self.batch_position: BatchPosition | None = None  # Set by a trainer that knows it, such as Keras.
        self._sink = sink
        self._state = state
        self._variables = state.variables
        self._probe = probe
        self._reads = reads
        self._surveyor = Surveyor(sink, state, probe, self.metrics)
        self._uncleared = UnclearedGradients(sink)
        self._unused = UnusedGradients(sink, state.models)
        self._global_norms = GlobalNorms(sink, state)
        self._early_checks = EarlyChecks(sink, state, self.metrics, on_bad_tensor=self._request_snapshot)
        # For each scaled loss: the slot of the unscaled one, its value, and the scale.
        self._scaled_losses: WeakIdDict[tuple[TensorSlot | None, Tensor, Tensor | float]] = WeakIdDict()
        self._optimizers: WeakIdDict[OptimizerId] = WeakIdDict()
        self._optimizer_numbers = itertools.count()
        self._max_backward_passes = 0  # The most backward passes that one update has accumulated.
        self._is_functional = True  # Until the program makes an optimizer, or calls `backward`.
        self._has_cleared = False  # Whether `zero_grad` was called since the last backward pass.
        # The random state after the last update. The next batch may be drawn with NumPy before the segment ends.
        self._rng_after_update: RngState | None = None
        self._begin()

    def _begin(self) -> None:
        """Starts a new segment."""
        self.builder = SegmentBuilder(self.history)
        self._start = self.builder.segment.start = StepStart(self._rng_after_update or RngState.now(with_python=True))
        self._rng_after_update = None
        self.metrics.begin()
        self.scalar_reads.begin(self.builder)
        self.trains = False  # The segment has computed gradients or run an update.
        self.is_trial = False  # The step evaluates a trial point of a line search.
        self.has_graph = False  # It has computed a tensor that requires a gradient.
        self.needs_snapshot = False  # The core should check and snapshot the state after it.
        self.may_have_cleared = False  # The program has touched the gradients since the last backward pass.
        # The last backward pass has kept its graph, and no call has come since. So the step may differentiate it again,
        # even after `zero_grad`, as ghost clipping does.
        self.retains_graph = False
        self._has_stepped = False  # An optimizer has stepped.
        self._expects_optimizer = False  # An optimizer has just been made for this step's gradients.
        self._inherits_bad_gradient = False  # The step before has left a bad gradient that was not cleared.
        self._is_known_clean = False  # The loss and the gradients were read before the update, and are finite.
        self._backward_passes = 0
        # The variables that a manual update has yet to write, by data_ptr, and those that it has written.
        self._unwritten: dict[int, Variable] | None = None
        self._written: list[Variable] = []
        self._unconnected: list[Variable] = []  # An optimizer has them, but they got no gradient.

    @property
    def wants_activation_stats(self) -> bool:
        """Whether the call that starts now should have its layers' outputs measured."""
        return self._sink.wants_activation_stats and torch.is_grad_enabled()

    def before_call(self) -> None:
        """Runs before a call. Ends the segment if it is complete, or if the program has updated weights by hand."""
        if self.retains_graph and self._has_cleared:
            self._note_dropped_gradients()
        self._expects_optimizer = self.retains_graph = False
        if self._written:
            self.close()
        else:
            self.before_data()
        if not (self.trains or self.has_graph):
            self.counts.read_trainer()
            self.starts.complete(self._start)

    def on_call_without_gradients(self, model: torch.nn.Module, stack: Sequence[Frame]) -> None:
        """Notes the call of a module under `no_grad`, which outside a step may be a validation."""
        if model.training and not self.has_graph:
            self._surveyor.module_settings.on_call_without_gradients(model, stack)

    def before_data(self) -> None:
        """Ends the segment if it is complete, since the program is turning to new data."""
        segment = self.builder.segment
        scalar_reads = self.scalar_reads
        if scalar_reads.has_bad_loss_candidates:
            scalar_reads.reject_candidates()
        is_updated = (self._has_stepped and not self._expects_optimizer) or (self._written and not self._unwritten)
        has_finding = scalar_reads.has_bad_reading or scalar_reads.rejected_loss or self.needs_snapshot
        is_evaluated = not self.trains and (has_finding or (scalar_reads.has_read and not self.has_graph))
        is_rejected = scalar_reads.rejected_loss and not self._variables.gradients()
        is_long = segment.size > self._sink.memory_limit / 2 or len(segment.entries) > _MOST_ENTRIES
        if is_updated or is_evaluated or is_rejected or is_long:
            self.close()

    def before_use(self, variables: Iterable[Variable | None]) -> None:
        """Ends the segment if an op builds a graph on variables that have just been updated."""
        if any(variable in self.metrics.updates or variable in self._written for variable in variables):
            self.close()

    def before_new_leaf(self) -> None:
        """Ends the segment in a loop without an optimizer, where `requires_grad_` makes the next step's weights."""
        if self._is_functional and self.trains and not self._written:
            self.close()

    def before_backward(self) -> None:
        """Ends the segment if it has skipped its update, and saves the gradients that an earlier step has left."""
        if self.trains and not self.retains_graph and self._has_skipped_update():
            self.close()
        if not self.trains:
            self.counts.read_trainer()
            self.starts.complete(self._start)
            self._note_left_gradients()
        elif self.may_have_cleared:
            self._reads.then(self._uncleared.forget)

    def _has_skipped_update(self) -> bool:
        """Returns whether the program has dropped a bad step, so that a new backward pass begins the next one.

        A pass that only accumulates gradients must not wait for the device, so that case is ruled out first.
        """
        is_overdue = 0 < self._max_backward_passes <= self._backward_passes
        if self._reads.is_waiting and not (self._written or is_overdue or self.may_have_cleared):
            return False
        if self._written:
            return self.metrics.is_bad
        if not self.metrics.has_bad_gradient:
            return False
        return is_overdue or not (any(map(is_bad, self._variables.gradients().values())) or self._keeps_bad_sum())

    def _keeps_bad_sum(self) -> bool:
        """Returns whether a bad gradient outlasts `zero_grad` in an attribute of a parameter, as Opacus's sums do."""
        return any(map(is_bad, leaves([vars(tensor) for tensor, _ in self._variables.items()])))

    def _note_left_gradients(self) -> None:
        """Saves the gradients that the last step has left, unless they are zeros or the snapshots are partial."""
        left = {variable: gradient for variable, gradient in self._variables.gradients().items() if variable.is_trained}
        if not left:
            self._reads.then(self._uncleared.forget)
            return
        self._uncleared.mark(left)
        norms: dict[Variable, float] = {}

        def on_norms() -> None:
            self._inherits_bad_gradient = not math.isfinite(sum(norms.values()))
            self._uncleared.on_left_norms(norms)

        dense = [gradient._values() if gradient.is_sparse else gradient for gradient in left.values()]
        with torch.no_grad():
            self._reads.add_norms(list(left), dense, norms.update)
        self._reads.then(on_norms)
        if self._state.snapshots.is_partial:
            return
        saved: dict[Variable, Tensor | None] = {}
        for variable, gradient in left.items():
            # While the norms are still on a device, `zero_grad` is trusted to have left zeros.
            is_zero = norms[variable] == 0 if variable in norms else self._has_cleared
            saved[variable] = None if is_zero else gradient
        self._save_gradients(saved)

    def after_backward(
        self, stack: Sequence[Frame], targets: Sequence[Tensor], returned: dict[Variable, Tensor] | None = None
    ) -> None:
        """Measures the losses and gradients of a backward pass from `targets`.

        `returned` has the gradients if `torch.autograd.grad` returned them, and did not put them into `.grad`.
        """
        self.trains = True
        self._unwritten = None
        self._has_cleared = self.may_have_cleared = self._is_known_clean = False
        self._backward_passes += 1
        self._is_functional &= returned is not None
        losses = [self._add_loss(target) for target in targets]
        if self.scalar_reads.has_bad_loss_candidates and _is_single_zero(losses):
            self.scalar_reads.reject_candidates()  # A zero stands in for a rejected loss.
        self.builder.copy_producers_of(filter(None, map(self.builder.slot_of, targets)))
        gradients = self._variables.gradients() if returned is None else returned
        if returned is None and has_peers() and not self._state.snapshots.is_partial:
            changing = {variable: gradient for variable, gradient in gradients.items() if not variable.is_constant}
            self._save_gradients(changing, is_from_peers=True)
        self.metrics.add_gradients(gradients)
        if returned is not None:  # The program will assign them.
            self._reads.then(self._uncleared.forget)
        if untouched := self._uncleared.untouched(gradients):
            self._reads.then(partial(self._uncleared.discard, untouched))
        if not self._variables.sharding.has_shards:
            self._unused.after_backward(gradients)
        self.scalar_reads.on_backward(stack)
        self._reads.then(partial(self._note_bad_batch, self.builder, self.builder.origin))

    def _note_bad_batch(self, builder: SegmentBuilder, origin: LoadedBatch | None) -> None:
        """Remembers the first batch of a segment whose loss or gradient is bad."""
        if not builder.bad_origin and self.metrics.is_bad:
            builder.bad_origin = origin

    def after_returned_gradients(self, gradients: Sequence[Tensor], stack: Sequence[Frame]) -> None:
        """Measures gradients of tensors that are not variables, such as those that `torch.func.grad` returns.

        An update that creates new tensors cannot be seen, so a bad gradient counts as a rejected step.
        """
        final = [gradient for gradient in gradients if not gradient.requires_grad and is_plain(gradient)]
        if any(worst_value(gradient) > NonFinite.NEGATIVE_INFINITY for gradient in final):
            self.scalar_reads.on_error_about_nan(stack)
            if self._is_functional:
                self.close()
        elif final and self._is_functional:
            self.scalar_reads.readings[MetricKey("gradients", "gradient_norm")] = math.hypot(*norms_of(final)) ** 2
            self.trains = True
            self.close()

    def after_whole_step(self, results: Sequence[Tensor], trained: Sequence[Variable]) -> None:
        """Measures a call that has both computed gradients and updated. Its first scalar result counts as the loss."""
        loss = next((result for result in results if result.numel() == 1), None)
        if loss is not None:
            self._add_loss(loss)
        self.metrics.add_gradients(self._variables.gradients())
        self._reads.then(self._uncleared.forget)  # The call may have cleared them.
        self.after_update(trained)

    def add_scaled_loss(self, scaled: Tensor, loss: Tensor, scale: Tensor | float) -> None:
        """Notes that `scaled` is `loss` times `scale`, so that its backward pass reports the unscaled loss."""
        self.counts.note_loss_scaling()
        if loss.numel() == 1:
            self._scaled_losses.put(scaled, (self.builder.slot_of(loss), loss.detach(), scale))

    def _add_loss(self, target: Tensor) -> Tensor | None:
        """Adds the target of a backward pass to the step's loss, if it is a float scalar, and returns it unscaled."""
        if not (target.numel() == 1 and target.is_floating_point()):
            return None
        slot, loss, scale = self._scaled_losses.get(target) or (self.builder.slot_of(target), target, None)
        loss = local_part(loss)
        self.metrics.add_loss(loss, scale)
        if slot:
            self.builder.add(Marker("loss", slot))
        return loss

    def before_update(self, optimizer: Optimizer, has_gradients: bool = True) -> list[Variable]:
        """Measures the variables that an optimizer is about to change, and returns them.

        `has_gradients` is false if the gradients will only be computed inside the call that updates.
        """
        trained = []
        unmeasured = {}
        sparse_rows = {}
        sharding = self._variables.sharding
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                if not (variable := self._variables.get(tensor) or self._register_parameter(tensor)):
                    continue
                if (gradient := tensor.grad) is not None:
                    trained.append(variable)
                    if variable not in self.metrics.gradients:
                        unmeasured[variable] = local_part(gradient)
                    if (
                        gradient.is_sparse
                        and has_gradients
                        and (rows := touched_rows(optimizer, group, tensor)) is not None
                    ):
                        sparse_rows[variable] = rows
                elif tensor.requires_grad and (not has_gradients or sharding.is_flattened(tensor)):
                    trained.append(variable)
                elif tensor.requires_grad and not variable.is_trained:
                    self._unconnected.append(variable)
        self._unused.on_step(optimizer, bool(trained))
        self._variables.before_update(trained)
        if unmeasured:
            self.metrics.add_gradients(unmeasured)
        self.metrics.measure_before_update(trained, sparse_rows)
        self.add_rate_of(optimizer)
        if sharding.has_shards:
            self.builder.segment.is_from_peer = self._global_norms.before_update(trained, self.metrics)
        return trained

    def before_applying(self) -> None:
        """Runs before an update, and does nothing unless the snapshot is partial (has no copy of the weights).

        Checks the buffers and the gradients, and saves the weights to disk if the update may make them NaN.
        """
        if self._is_known_clean or not self._state.snapshots.is_partial:  # Another optimizer may have stepped first.
            return
        self._early_checks.check_tensors(self._state.snapshots.buffers())
        self._is_known_clean = not self.metrics.is_bad
        self._early_checks.spill_if_harmful(self.builder.segment.is_from_peer)

    def after_update(self, trained: Sequence[Variable]) -> None:
        """Measures an optimizer's update. Ends the segment at once if the step is bad or the job must stop."""
        self._has_stepped = self.trains = True
        self._rng_after_update = RngState.now(with_python=True)
        self._expects_optimizer = False
        if not all(variable.is_trained for variable in trained):
            self.needs_snapshot = True  # Replaying this step would create the optimizer's state a second time.
            for variable in trained:
                variable.is_trained = True
        self.metrics.add_updates(trained)
        if self._variables.sharding.has_shards:
            self._global_norms.after_update(trained, self.metrics)
        must_stop = self._sink.must_stop_soon()
        self.needs_snapshot |= must_stop
        is_bad_step = not self._reads.is_waiting and self.metrics.has_bad_loss_or_update
        # The gradients that are left may belong to other optimizers, whose updates are part of this step.
        if must_stop or (
            (is_bad_step or self._sink.ends_with_update) and not self._is_waiting_for_update(self.metrics.gradients)
        ):
            self.close()

    def after_write(self) -> None:
        """Ends the segment after the last write of a manual update, if the job must be stopped."""
        if self._written and self._unwritten == {} and self._sink.must_stop_soon():
            self.needs_snapshot = True
            self.close()

    def before_checkpoint(self) -> None:
        """Has the core check the state before `torch.save`, unless a step is still waiting for its update."""
        if self._has_stepped or self._written or not self.trains:
            self.close()
            self._sink.on_checkpoint()

    def after_scaled_update(self, optimizer: Optimizer) -> None:
        """Counts an optimizer's step that a GradScaler has skipped as an update of size zero."""
        if self.trains and self._optimizers.get(optimizer) not in self.metrics.rates:
            self.after_update(self.before_update(optimizer))

    def on_collective_in_module(self) -> None:
        """Notes that a module exchanges tensors with other ranks, which must then replay together."""
        if has_peers() and not self._variables.sharding.replays_together:
            self._variables.sharding.replays_together = self.needs_snapshot = True

    def before_group_destroyed(self) -> None:
        """Lets ranks that must replay together do so before their process group is destroyed."""
        if self._variables.sharding.replays_together:
            self.close()
            self._sink.before_group_destroyed()

    def add_rate_of(self, optimizer: Optimizer) -> None:
        """Notes the learning rate of a PyTorch optimizer."""
        self.starts.note_optimizer(optimizer, self._start)
        self.add_rate(optimizer, [0 if (rate := group.get("lr")) is None else rate for group in optimizer.param_groups])

    def add_rate(self, optimizer: Any, rates: Sequence[Tensor | float], name: str | None = None) -> None:
        """Notes the learning rates of a PyTorch or Keras optimizer. A new one gets a name that is not in use."""
        optimizer_id = self._optimizers.get(optimizer)
        if not optimizer_id:
            names = UniqueNames()
            for _, other in self._optimizers.items():
                names.assign(other.key, other.subject)
            subject = names.assign(None, name or type(optimizer).__name__)
            optimizer_id = OptimizerId(subject, f"optimizer {next(self._optimizer_numbers)}")
            self._optimizers.put(optimizer, optimizer_id)
        self.metrics.add_rate(optimizer_id, rates)
        self.counts.before_update(optimizer)

    def before_write(self, targets: Iterable[Tensor], is_applied: bool = True) -> None:
        """Treats an in-place op on a variable that has a gradient, or on a view of it, as part of a manual update.

        `is_applied` is false if the update is only expected, and nothing is about to be written.
        """
        if self._unwritten is None:
            waiting = (variable for variable in self.metrics.gradients if variable not in self.metrics.updates)
            self._unwritten = {tensor.data_ptr(): variable for variable, tensor in values_by_variable(waiting).items()}
        if not self._unwritten:
            return
        for target in filter(is_plain, map(local_part, targets)):
            if target.data_ptr() not in self._unwritten:
                continue
            if not self._written:  # The update begins.
                self._variables.before_update(self._unwritten.values())
                self.metrics.measure_before_update(self._unwritten.values())
                if is_applied:
                    self.before_applying()
            variable = self._unwritten.pop(target.data_ptr())
            variable.is_trained = True
            self._written.append(variable)

    def before_clearing(self) -> None:
        """Notes a call of `zero_grad`."""
        self._has_cleared = self.may_have_cleared = True
        if not self.retains_graph:
            self._note_dropped_gradients()

    def _note_dropped_gradients(self) -> None:
        """Counts a bad step whose gradients are dropped without an update as a skipped update."""
        if self._is_bad_without_update() and not self._keeps_bad_sum():
            self.expect_update()

    def _is_bad_without_update(self) -> bool:
        return self.trains and not (self.metrics.updates or self._written) and self.metrics.is_bad

    def expect_update(self) -> None:
        """Starts to measure the update of every variable that has a gradient, so that a skipped update is noticed."""
        with torch.no_grad():
            self.before_write(values_by_variable(self.metrics.gradients).values(), is_applied=False)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """Releases the recorded history, which in a hyperparameter sweep would keep the last model on its device.

        An optimizer that is made for gradients which wait for their update, as in Pyro, is part of the current step.
        """
        self._is_functional = False
        self._unused.on_new_optimizer(optimizer)
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"] if tensor.grad is not None]
        variables = [self._variables.get(tensor) for tensor in tensors]  # None if a module has made it in this step.
        if self.trains and (None in variables or self._is_waiting_for_update(variables)):
            self._expects_optimizer = True
            return
        self.before_data()
        if not self.has_graph:
            self.close()
            self.history.builders.clear()
            if self._sink.release_history():
                self.metrics.sweep()

    def _is_waiting_for_update(self, variables: Iterable[Variable | None]) -> bool:
        """Returns whether one of the variables has got a gradient in this segment, and has not been updated with it."""
        gradients, updates = self.metrics.gradients, self.metrics.updates
        return any(
            variable in gradients and variable not in updates and variable not in self._written
            for variable in variables
        )

    def close(self, raised_on_bad_value: bool = False) -> None:
        """Ends the segment, unless it is empty, and hands it to the core.

        `raised_on_bad_value` says that an error about a NaN or an infinity has ended the program.
        """
        scalar_reads = self.scalar_reads
        if not (self.builder.segment.entries or scalar_reads.readings):
            return
        if self._is_bad_without_update():
            self.expect_update()
        averages = self.averages.end_segment(is_step=self.trains)
        if self._written or averages:
            with torch.no_grad():
                self.metrics.add_updates(self._written)
                self._early_checks.check_tensors(averages)

        # A step that is known to be clean need not wait for the device. Its last numbers come with the next step's.
        is_provisional = self._is_known_clean and self._reads.is_waiting and not raised_on_bad_value
        if not is_provisional:
            self._reads.fetch()
        has_updated = is_provisional or any(self.metrics.updates.values())
        has_bad_gradient = not is_provisional and self.metrics.has_bad_gradient
        scalar_reads.end(has_died=raised_on_bad_value, is_bad_step=not is_provisional and self.metrics.is_bad)
        self._surveyor.module_settings.end_segment(self.trains)
        self._unused.withdraw_trained()
        if has_updated:
            if self._backward_passes:
                self._reads.then(partial(self._uncleared.after_update, self.metrics.updates))
            self._max_backward_passes = max(self._max_backward_passes, self._backward_passes)
        keys, values = self.metrics.collect(self._other_metrics(), on_late_bad_update=self._request_snapshot)

        if has_bad_gradient and has_peers():
            self.builder.add(Marker("peer"))
        if has_bad_gradient and not has_updated:
            self.builder.add(Marker("skip"))
        if raised_on_bad_value and not scalar_reads.rejected_loss:
            self.builder.add(Marker("raise"))
            self.trains |= self.has_graph

        self._send_segment(
            StepMetrics(
                keys,
                values,
                evaluates=scalar_reads.has_read and bool(self.builder.segment.made),
                rejected_loss=scalar_reads.rejected_loss,
                stack=scalar_reads.stack,
                raised_on_bad_value=raised_on_bad_value,
                inherits_bad_gradient=self._inherits_bad_gradient,
                is_provisional=is_provisional,
                needs_snapshot=self.needs_snapshot or bool(self.builder.segment.unreplayable_reason),
            )
        )

    def close_on_failed_device(self) -> None:
        """Hands the segment to the core without reading anything from the device."""
        self._reads.discard()
        self.builder.add(Marker("raise"))
        self.trains |= self.has_graph
        self._send_segment(StepMetrics((), np.empty(0), raised_on_bad_value=True))

    def _send_segment(self, metrics: StepMetrics) -> None:
        self.builder.segment.trains = self.trains
        segment = self.builder.close()
        if self.batch_position:
            segment.epoch, segment.batch = self.batch_position
        segment.global_step, metrics.optimizer_counts = self.counts.end_segment()
        self._probe.seen.clear()
        self._begin()
        self._sink.on_segment(segment, metrics)

    def _request_snapshot(self) -> None:
        self.needs_snapshot = True

    def _other_metrics(self) -> dict[MetricKey, float]:
        """Returns the metrics that the program has read, plus `trial` in a line search and the survey's in a survey."""
        readings = self.scalar_reads.readings
        if self.is_trial:
            readings = readings | {MetricKey("line_search", "trial"): 1.0}
        if not (self.trains and self._sink.wants_activation_stats):
            return readings
        stepped = [(its.subject, optimizer) for optimizer, its in self._optimizers.items() if its in self.metrics.rates]
        return self._surveyor.survey(self.builder.segment, stepped, self._unconnected) | readings

    def _register_parameter(self, tensor: Tensor) -> Variable | None:
        """Registers a tensor that an optimizer trains, which this segment may have taken for an input."""
        variable = self._variables.register(tensor)
        if slot := self.builder.slot_of(tensor):
            slot.variable = variable
        return variable

    def _save_gradients(self, gradients: Mapping[Variable, Tensor | None], is_from_peers: bool = False) -> None:
        """Adds copies of gradients to the segment. None means zeros."""
        copies = {
            variable: None if gradient is None else copy_to_host(gradient) for variable, gradient in gradients.items()
        }
        self.builder.add(SavedGradients(copies, is_from_peers))
        self.builder.segment.size += sum(size_of(copy) for copy in copies.values() if copy is not None)


def _is_single_zero(losses: Sequence[Tensor | None]) -> bool:
    return len(losses) == 1 and losses[0] is not None and not losses[0].any()
