"""Runs an *execution* of Keras, which is `steps_per_execution` batches, so that each batch is recorded as a step.

Keras's own loop over the batches would hide them. So its compiled step is called for a single batch where the recorder
needs that, and otherwise in a `StepLoop`, which keeps the speed of Keras's loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from dumpdb.recording.adapter import Sink
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.capture.calls import CallHandler, SeenCall
from dumpdb.recording.adapters.tensorflow.capture.steps import StepTracker
from dumpdb.recording.adapters.tensorflow.functions.step_loop import MOST_STEPS, LoopedStep, StepLoop, can_loop
from dumpdb.recording.adapters.tensorflow.private_api import Tensor
from dumpdb.recording.hooks import signals
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.patching import hide_frame

_FEWEST_LOOPED_STEPS = 3  # Fewer are quicker one by one.


class ExecutionRunner:
    """Takes the place of a model's `train_function` or `test_function`."""

    def __init__(
        self,
        function: Callable[..., Any],
        model: Any,
        guard: HookGuard,
        sink: Sink,
        steps: StepTracker,
        calls: CallHandler,
    ) -> None:
        """`function` is Keras's own. Given a list in place of an iterator, it calls its compiled step for each item."""
        self._function = function
        self._count: int = model.steps_per_execution
        self._is_compiled = not model.run_eagerly
        self._tracer = tf.function(lambda batch: function([batch]), autograph=False)
        self._guard = guard
        self._sink = sink
        self._steps = steps
        self._calls = calls
        self._element_spec: Any = None  # That of the batches for which the step was traced last.
        self._last_call: SeenCall | None = None  # That of the latest single batch, if a loop can repeat it.
        self._loops: dict[bytes, StepLoop] = {}  # By the names of their step functions.
        self._first_batch: int | None = None  # The number of the execution's first batch.
        self._done = 0  # How many batches of the execution have run.
        self._is_loop_worthwhile = True  # False for the rest of an execution once a loop has ended at its first step.
        self._result: Any = None  # That of the latest batch.

    def __call__(self, iterator: Any) -> Any:
        """Runs one execution, and returns the result of its last batch. Raises StopIteration if no batch is left."""
        try:
            if not self._guard.is_open or not hasattr(iterator, "get_next_as_optional"):
                return self._function(iterator)
            self._trace_for(iterator)
            self._first_batch, self._done = self._steps.batch, 0
            self._is_loop_worthwhile = True
            while self._done < self._count:
                if self._is_loop_worthwhile and self._run_in_loop(iterator):
                    continue
                try:
                    batch = next(iterator)
                except StopIteration:
                    if not self._done:
                        raise
                    break
                self._begin_batch()
                with self._calls.noting_calls() as calls:
                    self._result = self._function([batch])
                self._last_call = self._guard.run(self._call_to_repeat, calls, batch, iterator)
            return self._result
        except BaseException as error:
            hide_frame(error)
            raise

    def _trace_for(self, iterator: Any) -> None:
        """Has the step traced for all batches of an iterator, as Keras's loop would.

        A trace for the shape of one batch may round differently.
        """
        is_compiled = self._is_compiled and not tf.config.functions_run_eagerly()
        if is_compiled and isinstance(iterator, private_api.OwnedIterator) and not self._is_traced_for(iterator):
            self._last_call = self._element_spec = None
            try:
                self._tracer.get_concrete_function(iterator.element_spec)
            except BaseException as error:
                hide_frame(error)
                raise
            self._element_spec = iterator.element_spec

    def _is_traced_for(self, iterator: Any) -> bool:
        return isinstance(iterator, private_api.OwnedIterator) and iterator.element_spec == self._element_spec

    def _begin_batch(self) -> None:
        self._steps.batch = None if self._first_batch is None else self._first_batch + self._done
        self._done += 1

    def _call_to_repeat(self, calls: list[SeenCall], batch: Any, iterator: Any) -> SeenCall | None:
        """Returns the call that a step consisted of, if a loop can make the same call with other batches."""
        if len(calls) != 1 or not self._is_traced_for(iterator) or tf.distribute.has_strategy():
            return None
        function, inputs = calls[0]
        tensors = tf.nest.flatten(batch)
        takes_batch = len(inputs) - len(tensors) == len(function.owner().captured_inputs) and all(
            given is tensor for given, tensor in zip(inputs, tensors, strict=False)
        )
        return calls[0] if takes_batch and can_loop(function, iterator.element_spec) else None

    def _run_in_loop(self, iterator: Any) -> bool:
        """Runs as many batches in a loop as the recorder allows, and returns whether there were any."""
        prepared = self._guard.run(self._prepare_loop, iterator)
        try:
            return bool(prepared) and self._run_and_record(iterator, *prepared)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if signals.pending:
                signals.deliver()

    @signals.uninterrupted  # A handler that raised would leave steps in the loop's queue.
    def _run_and_record(self, iterator: Any, loop: StepLoop, most_steps: int) -> bool:
        error = None
        try:
            with self._guard:
                loop.run(iterator, most_steps)
        except tf.errors.OpError as raised:
            error = raised
            error.__traceback__ = None  # Its frames are all the recorder's.
            raise
        finally:
            steps = loop.take_steps()
            failed_batch = loop.take_failed_batch() if error else None
            done = self._done + len(steps)
            self._guard.run(self._record, loop, iterator, steps, failed_batch, error)
            self._done = done  # Even if the recorder has failed.
        self._is_loop_worthwhile = len(steps) > 1
        if steps:
            self._result = loop.result_of(steps[-1])
        return bool(steps)

    def _prepare_loop(self, iterator: Any) -> tuple[StepLoop, int] | None:
        """Returns a loop and how many steps it may run, or None if the next batch must run by itself."""
        if not (self._last_call and self._steps.has_whole_snapshot and self._is_traced_for(iterator)):
            return None
        function, inputs = self._last_call
        most_steps = min(self._count - self._done, self._sink.steps_without_checks(function.trains), MOST_STEPS)
        if most_steps < _FEWEST_LOOPED_STEPS:
            return None
        captured = function.owner().captured_inputs
        loop = self._loops.get(function.name)
        if not loop or loop.element_spec != iterator.element_spec:
            loop = self._loops[function.name] = StepLoop(function, captured, iterator.element_spec)
        self._steps.begin_call(function, inputs, captured)  # A snapshot must keep the variables that will be written.
        return (loop, most_steps) if self._steps.has_whole_snapshot else None

    def _record(
        self,
        loop: StepLoop,
        iterator: Any,
        steps: Sequence[LoopedStep],
        failed_batch: Sequence[Tensor] | None,
        error: BaseException | None,
    ) -> None:
        """Reports the steps of a loop as if each had just run by itself, and then the step that has raised, if any."""
        tracker = self._steps

        def begin(batch: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
            self._begin_batch()
            tracker.iterators.on_batch(batch, iterator)
            inputs = [*batch, *loop.captured]
            return tracker.begin_call(loop.function, inputs, inputs), inputs

        for number, step in enumerate(steps, 1):
            keys, inputs = begin(step.batch)
            tracker.variables_are_ahead = failed_batch is not None or number < len(steps)
            tracker.end_call(loop.function, keys, inputs, step.outputs, step.added)
        tracker.variables_are_ahead = False
        if failed_batch is not None and error:
            tracker.fail_call(loop.function, begin(failed_batch)[0], error)
