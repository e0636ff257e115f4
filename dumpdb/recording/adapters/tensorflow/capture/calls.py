"""Intercepts each eager call of a tf.function, and runs the function's instrumented copy in its place."""

import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from dumpdb.recording.adapter import MetricKey, Sink
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.capture.steps import StepTracker
from dumpdb.recording.adapters.tensorflow.functions.instrumentation import remove_suffix_from
from dumpdb.recording.adapters.tensorflow.functions.watched_function import WatchedFunction
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import Weight
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind, kind_of
from dumpdb.recording.adapters.tensorflow.private_api import Tensor
from dumpdb.recording.adapters.tensorflow.replay.interpreter import Interpreter
from dumpdb.recording.adapters.tensorflow.replay.replayer import interpret
from dumpdb.recording.adapters.tensorflow.state.variables import Variables
from dumpdb.recording.adapters.tensorflow.tracing.tracer import ReplayValue, Tracer
from dumpdb.recording.hooks.guard import HookGuard
from dumpdb.recording.hooks.other_threads import OtherThreads
from dumpdb.recording.hooks.patching import hide_frame

_HIDDEN_LOSSES = (
    "The tf.function `{}` trains inside a loop or a branch, where only its weights can be watched. "
    "Let it return its loss."
)


class _RunningCall(NamedTuple):
    """A call that is being recorded."""

    function: WatchedFunction
    keys: list[int]  # The ids of its inputs.
    is_live: bool  # Whether it runs op by op and is traced as it runs, since it could not be replayed.


class SeenCall(NamedTuple):
    """A recorded call that has returned."""

    function: WatchedFunction
    inputs: Sequence[Tensor]


class CallHandler:
    """Keeps a WatchedFunction for each function that the program calls, and reports each call to the StepTracker."""

    def __init__(
        self,
        guard: HookGuard,
        sink: Sink,
        steps: StepTracker,
        variables: Variables,
        weight_of: Callable[[Any], Weight | None],
        other_threads: OtherThreads,
    ) -> None:
        self._guard = guard
        self._sink = sink
        self._steps = steps
        self._variables = variables
        self._weight_of = weight_of
        self._other_threads = other_threads
        self._functions: dict[bytes, WatchedFunction] = {}  # By the names under which TensorFlow registers them.
        self._seen: list[SeenCall] | None = None  # Set within `noting_calls`.

    @property
    def holds_random_state(self) -> bool:
        """Whether an instrumented copy may hold the state of random ops, and so must stay in use after the recording.

        The original function would draw its random numbers again from the start.
        """
        return any(function.instrumented and not function.is_pure for function in self._functions.values())

    @contextmanager
    def noting_calls(self) -> Iterator[list[SeenCall]]:
        """Yields a list that receives the calls which are recorded within a block."""
        self._seen = seen = list[SeenCall]()
        try:
            yield seen
        finally:
            self._seen = None

    def wrapper(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the replacement for `Context.call_function`, through which TensorFlow runs every function."""
        guard, functions = self._guard, self._functions

        def call_function(context: Any, name: bytes, tensor_inputs: Sequence[Tensor], num_outputs: int) -> Any:
            # The caller is AtomicFunction.call_flat, whose `self` is the function. No frame may come in between.
            running: _RunningCall | None = guard.run(self._begin, name, tensor_inputs, sys._getframe(1))
            instrumented = functions[name].instrumented if name in functions else None
            if not running:  # The copy runs all the same, since it holds the state of the random ops.
                self._other_threads.note_model()
                if name in functions and functions[name].trains:
                    guard.notice_training()
            try:
                with guard if running else nullcontext():
                    if running and running.is_live:
                        outputs = self._run_live(running.function, tensor_inputs)
                    elif instrumented:
                        outputs = original(
                            context, instrumented.name.encode(), tensor_inputs, num_outputs + len(instrumented.dtypes)
                        )
                    else:
                        outputs = original(context, name, tensor_inputs, num_outputs) or []
            except BaseException as error:
                if isinstance(error, tf.errors.OpError):
                    remove_suffix_from(error)
                if running:
                    guard.run(self._steps.fail_call, running.function, running.keys, error)
                hide_frame(error)
                raise
            if running:
                own, added = outputs[:num_outputs], outputs[num_outputs:]
                if self._seen is not None:
                    self._seen.append(SeenCall(running.function, tensor_inputs))
                guard.run(self._steps.end_call, running.function, running.keys, tensor_inputs, own, added)
            return outputs[:num_outputs] or None

        return call_function

    def _begin(self, name: bytes, inputs: Sequence[Tensor], caller: FrameType) -> _RunningCall | None:
        """Begins to record a call. Returns None for one that is not recorded."""
        if name not in self._functions:
            self._watch(name, inputs, caller)
        function = self._functions[name]
        if function.initializes:
            return self._begin_initializing(function, inputs)
        keys = self._steps.begin_call(function, inputs, inputs)
        if not function.unsaved_op_types:
            return _RunningCall(function, keys, is_live=False)
        is_live = function.trains and self._sink.wants_trace and not function.would_block
        # A random op whose outputs were not saved does not prevent a replay, which draws new numbers.
        lost = [op_type for op_type in function.unsaved_op_types if is_live or kind_of(op_type) is not OpKind.RANDOM]
        if lost:
            self._steps.mark_unreplayable(f"what its op {min(lost)} gave is lost")
        return _RunningCall(function, keys, is_live)

    def _watch(self, name: bytes, inputs: Sequence[Tensor], caller: FrameType) -> None:
        """Analyses and instruments a function at its first call."""
        owner = private_api.concrete_function_calling(caller)
        function = WatchedFunction(caller.f_locals["self"], owner, inputs, self._weight_of, self._variables)
        self._functions[name] = function
        weakref.finalize(owner, self._forget, name).atexit = False
        if function.hides_losses:
            self._sink.on_gap("not_watched", _HIDDEN_LOSSES.format(owner.graph.name))

    def _begin_initializing(self, function: WatchedFunction, inputs: Sequence[Tensor]) -> _RunningCall | None:
        """Begins a call that may give new variables their first values.

        Such a call cannot be replayed, as its variables have no earlier values. Returns None if it is not recorded.
        """
        initialized = list(filter(private_api.is_initialized, inputs))
        function.initializes = len(initialized) < len(inputs)
        if function.initializes and not function.trains:
            return None
        keys = self._steps.begin_call(function, inputs, initialized)
        if function.initializes:
            self._steps.mark_unreplayable("it made variables")
        return _RunningCall(function, keys, is_live=False)

    def _forget(self, name: bytes) -> None:
        self._functions.pop(name).release()

    def _run_live(self, function: WatchedFunction, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Runs a user-chosen step op by op, on the program's own variables, and records its trace and its metrics."""
        steps = self._steps
        in_use = self._variables.in_use
        steps.live_trace = self._sink.new_trace()
        interpreter = Interpreter(is_live=True)
        interpreter.tracer = Tracer(steps.live_trace, self._variables.name_of)
        before = {weight: private_api.read(in_use[weight.key], weight.dtype) for weight in function.updated}
        values = [ReplayValue(tensor, variable=tensor._id if tensor._id in in_use else None) for tensor in inputs]
        outputs = interpret(interpreter, function, values)
        for subject, loss in interpreter.losses:
            steps.metrics.add_sum(MetricKey(subject, "loss"), loss)
        for weight, value in before.items():
            steps.metrics.add_update(weight, value, private_api.read(in_use[weight.key], weight.dtype))
        return [value.tensor for value in outputs]
