"""Runs the instrumented copy of a step function on batch after batch, in a loop inside one call of TensorFlow.

The loop leaves each step's batch and outputs in a queue, where they outlast an error. It ends after any step with a
number that is not finite, so that the recorder finds the variables as that step has left them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.functions.instrumentation import remove_suffix_from
from dumpdb.recording.adapters.tensorflow.functions.watched_function import WatchedFunction
from dumpdb.recording.adapters.tensorflow.private_api import Tensor

MOST_STEPS = 100  # Of one call.
_MOST_BYTES = 16_000_000  # A call ends once its batches and outputs take more.
# A step whose metrics sum to more than this ends the loop, as a NaN does: the optimizer's state may have overflowed.
_LARGEST_NUMBER = 1e37


class LoopedStep(NamedTuple):
    """One call of the step function."""

    batch: Sequence[Tensor]
    outputs: Sequence[Tensor]  # The function's own.
    added: Sequence[Tensor]  # Those of its instrumented copy.


class StepLoop:
    """A loop over one step function, which takes the tensors of a batch and then `captured`."""

    def __init__(self, function: WatchedFunction, captured: Sequence[Tensor], element_spec: Any) -> None:
        self.function = function
        self.captured = captured
        self.element_spec = element_spec
        self._owner = function.owner()
        self._atomic = self._owner.inference_fn
        self._batch_dtypes = [spec.dtype for spec in tf.nest.flatten(element_spec)]
        self._output_dtypes = [tensor.dtype for tensor in self._owner.graph.outputs[: function.output_count]]
        self._output_dtypes += function.instrumented.dtypes if function.instrumented else []
        with tf.device("CPU:0"):
            self._running = tf.queue.FIFOQueue(1, self._batch_dtypes)  # A batch whose step has not ended.
            self._finished = tf.queue.FIFOQueue(MOST_STEPS, [*self._batch_dtypes, *self._output_dtypes])
        signature = [tf.TensorSpec((), tf.resource), tf.TensorSpec((), tf.int32)]
        self._loop = tf.function(self._trace_loop, signature, autograph=False).get_concrete_function()

    def run(self, iterator: Any, most_steps: int) -> None:
        """Runs up to `most_steps` steps, or until the data ends, a step is bad, or the queue has grown large."""
        inputs = [iterator._iterator_resource, tf.constant(most_steps), *self._loop.captured_inputs]
        with private_api.InterpolateRuntimeError(self._atomic):  # It adds the Python stack of an op that fails.
            try:
                private_api.call_function(private_api.context.context(), self._loop.name, inputs, 1)
            except tf.errors.OpError as error:
                remove_suffix_from(error)
                raise

    def take_steps(self) -> list[LoopedStep]:
        """Returns the steps that `run` has completed."""
        outputs_at = len(self._batch_dtypes)
        added_at = outputs_at + self.function.output_count
        return [
            LoopedStep(row[:outputs_at], row[outputs_at:added_at], row[added_at:])
            for row in _dequeue_all(self._finished)
        ]

    def take_failed_batch(self) -> Sequence[Tensor] | None:
        """Returns the batch whose step has raised an error in `run`, if there is one."""
        return next(iter(_dequeue_all(self._running)), None)

    def result_of(self, step: LoopedStep) -> Any:
        """Returns a step's outputs as the step function returns them."""
        return self._owner.function_type.pack_output(step.outputs)

    def _trace_loop(self, iterator: Tensor, most_steps: Tensor) -> Tensor:
        specs = tf.nest.flatten(self.element_spec)
        types = {"output_types": self._batch_dtypes, "output_shapes": [spec.shape for spec in specs]}

        def take_batch(count: Tensor, queued_bytes: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            optional = tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **types)
            nbytes, is_good = tf.cond(
                tf.raw_ops.OptionalHasValue(optional=optional),
                lambda: self._trace_step(tf.raw_ops.OptionalGetValue(optional=optional, **types)),
                lambda: (tf.constant(0, tf.int64), tf.constant(False)),
            )
            return count + 1, queued_bytes + nbytes, is_good

        def goes_on(count: Tensor, queued_bytes: Tensor, is_good: Tensor) -> Tensor:
            return is_good & (count < most_steps) & (queued_bytes < _MOST_BYTES)

        start = tf.constant(0), tf.constant(0, tf.int64), tf.constant(True)
        return tf.while_loop(goes_on, take_batch, start, parallel_iterations=1)[0]

    def _trace_step(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Runs a step. Returns the bytes that it has queued, and whether its scalars and its metrics are all finite."""
        instrumented = self.function.instrumented
        name = instrumented.name if instrumented else self.function.name
        with tf.control_dependencies([self._running.enqueue(batch)]):
            call = private_api.add_call_op(name, self._atomic, [*batch, *self.captured], self._output_dtypes)
        with tf.control_dependencies([call]):
            self._finished.enqueue([*tf.nest.flatten(self._running.dequeue()), *call.outputs])
        numbers = [call.outputs[position] for position in self.function.results]
        numbers += call.outputs[self.function.output_count :]
        sums = [tf.reduce_sum(tf.abs(tf.cast(tensor, tf.float64))) for tensor in numbers]
        is_good = tf.add_n([tf.constant(0, tf.float64), *sums]) < _LARGEST_NUMBER
        return tf.add_n([_size_of(tensor) for tensor in (*batch, *call.outputs)]), is_good


def can_loop(function: WatchedFunction, element_spec: Any) -> bool:
    """Returns whether a StepLoop can run a function on every batch of a dataset."""
    specs = tf.nest.flatten(element_spec)
    for spec, argument in zip(specs, function.graph().inputs, strict=False):
        if type(spec) is not tf.TensorSpec or not spec.is_subtype_of(
            tf.TensorSpec(argument.shape, argument.dtype, spec.name)
        ):
            return False
    dtypes = [tensor.dtype for tensor in (*specs, *function.graph().outputs)]
    is_whole_step = not (function.initializes or function.unwritten or function.rescued or function.uncheckable)
    return function.is_pure and is_whole_step and tf.resource not in dtypes and tf.variant not in dtypes


def _size_of(tensor: Tensor) -> Tensor:
    """Returns the bytes of a tensor in a graph."""
    if tensor.dtype == tf.string:
        return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
    return tf.size(tensor, tf.int64) * tensor.dtype.size


def _dequeue_all(queue: Any) -> list[list[Tensor]]:
    """Takes all rows out of a queue."""
    attributes = "component_types", [dtype.as_datatype_enum for dtype in queue.dtypes], "timeout_ms", -1
    count = int(private_api.run_op("QueueSizeV2", [queue.queue_ref])[0]._numpy())
    return [
        private_api.run_op("QueueDequeueV2", [queue.queue_ref], attributes, len(queue.dtypes)) for _ in range(count)
    ]
