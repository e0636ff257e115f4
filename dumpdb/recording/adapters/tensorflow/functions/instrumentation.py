"""Makes the instrumented copy of a tf.function, which the recorder runs in place of the original.

The copy has the same ops and more outputs: the step's metrics, and what its random ops and iterators gave, which a
replay could not make a second time. It must compute the very same bits as the original, and must not hold a large
weight's old value while that weight is written, or TensorFlow would copy it.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from dumpdb.recording.adapter import RESULT, MetricKey
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.graph import graph_queries
from dumpdb.recording.adapters.tensorflow.graph.graph_annotations import OptimizerScalar, Weight, annotations_of
from dumpdb.recording.adapters.tensorflow.graph.graph_queries import TensorPath
from dumpdb.recording.adapters.tensorflow.graph.op_kinds import OpKind, kind_of
from dumpdb.recording.adapters.tensorflow.metrics.step_metrics import MetricOps
from dumpdb.recording.adapters.tensorflow.private_api import DType, Operation, Tensor
from dumpdb.recording.adapters.tensorflow.state.rescue import Rescue

_SUFFIX = "_watched"  # A copy's name is the original's, this suffix and a serial number.
_REGROUPED_OPS = ("Add", "AddN", "AddV2", "Mul", "RealDiv", "Sub")  # Grappler may regroup chains of these.
_REMOVABLE_OPS = ("Identity", "Reshape", "Sum")  # Grappler removes these if they keep their input's shape.
_MIN_SAMPLE_SIZE = 1024
_SAMPLE_STRIDE = 61  # A prime, so that the sample meets every column.
_SLICE_MASKS = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
_serials = itertools.count()


class InstrumentedFunction(NamedTuple):
    """The instrumented copy of a tf.function, as registered with TensorFlow.

    After the original's outputs it returns the tensors at `paths`, and then a vector of metrics if there are any.
    """

    name: str
    paths: list[TensorPath]
    dtypes: list[DType]  # Of all added outputs.
    metric_keys: tuple[MetricKey, ...]


class FunctionInstrumenter(MetricOps):
    """Adds nodes and outputs to a copy of a function's FunctionDef.

    Its operands are strings that name tensors as a FunctionDef does. The program's own ops gain at most control inputs,
    and nested calls are redirected to instrumented copies.
    """

    def __init__(self, function: Any, registered: list[str]) -> None:
        """Starts a copy of `function`, an AtomicFunction, that measures its gradients and saves its random outputs.

        The name of each copy that is registered with TensorFlow is appended to `registered`.
        """
        super().__init__()
        self._graph = function.graph
        self._registered = registered
        self._definition = type(function.cached_definition)()
        self._definition.CopyFrom(function.cached_definition)
        self._nodes = {node.name: node for node in self._definition.node_def}
        self._arguments: dict[str, str] = {
            tensor.name: argument.name
            for tensor, argument in zip(self._graph.inputs, self._definition.signature.input_arg, strict=False)
        }
        self._needed = graph_queries.needed_ops(self._graph, self._graph.outputs)
        # The tensors that `operand` computes a second time, by the originals' names.
        self._duplicates: dict[str, str] = {}
        self._saved: list[tuple[TensorPath, str, DType]] = []
        self._rescues: list[str] = []  # Control inputs that keep these calls from being pruned.
        self.helpers: list[Any] = []  # Functions that the copy calls, and that must live as long as it does.
        for gradients in annotations_of(self._graph).gradients:
            self.add_gradients(gradients)
        for op in self._graph.get_operations():
            if kind_of(op.type) is OpKind.CALL and op.name in self._nodes:
                self._instrument_call(op)
            elif is_saved(op) and op.name in self._nodes:
                self._saved += [((tensor.name,), self.operand(tensor), tensor.dtype) for tensor in op.outputs]

    def op(self, op_type: str, inputs: Sequence[Tensor], **attributes: Any) -> Tensor:
        node = self._definition.node_def.add(name=f"dumpdb/{len(self._definition.node_def)}", op=op_type, input=inputs)
        for name, value in attributes.items():
            if isinstance(value, tf.DType):
                node.attr[name].type = value.as_datatype_enum
            elif isinstance(value, int):
                setattr(node.attr[name], "b" if isinstance(value, bool) else "i", value)
            else:
                node.attr[name].tensor.CopyFrom(value)
        definition = private_api.op_def_registry.get(op_type) or private_api.context.get_function_def(op_type).signature
        return f"{node.name}:{definition.output_arg[0].name}:0"

    def constant(self, value: Any, dtype: DType) -> Tensor:
        return self.op("Const", [], dtype=dtype, value=tf.make_tensor_proto(value, dtype))

    def operand(self, tensor: Tensor) -> Tensor:
        """Returns a tensor of the program as an operand, without changing how the program rounds.

        Grappler regroups a chain of sums or products, but only across links that have a single consumer. A metric would
        be a second consumer, and so change the rounding. Such a link is therefore computed a second time.
        """
        op = tensor.op
        is_link = op.type in _REGROUPED_OPS + _REMOVABLE_OPS and op in self._needed
        if not is_link or graph_queries.count_consumers(tensor, self._needed) > 1:
            return self._name_of(tensor)
        if op.type in _REMOVABLE_OPS:
            input_shape = op.inputs[0].shape
            is_removed = input_shape.is_fully_defined() and input_shape == tensor.shape
            return self.operand(op.inputs[0]) if is_removed else self._name_of(tensor)
        if tensor.name not in self._duplicates:
            attributes = {name: op.get_attr(name) for name in ("T", "N") if name in op.node_def.attr}
            inputs = [self.operand(given) for given in op.inputs]
            # The extra attribute keeps Grappler from merging the duplicate with the original.
            self._duplicates[tensor.name] = self.op(op.type, inputs, **attributes, _unlike_the_original=True)
        return self._duplicates[tensor.name]

    def _name_of(self, tensor: Tensor) -> str:
        """Returns a tensor's name in the FunctionDef: that of an argument, or "node:output:index"."""
        if tensor.name in self._arguments:
            return self._arguments[tensor.name]
        op = tensor.op
        index = tensor.value_index
        for argument in op.op_def.output_arg:  # One named output may be a list of tensors.
            if argument.type_list_attr:
                count = len(op.get_attr(argument.type_list_attr))
            else:
                count = op.get_attr(argument.number_attr) if argument.number_attr else 1
            if index < count:
                break
            index -= count
        return f"{op.name}:{argument.name}:{index}"

    def watch_weight(self, weight: Weight, position: int, rescue: Rescue | None = None) -> None:
        """Adds ops that measure the norms of the weight at input `position` and of its update.

        With `rescue`, the copy also saves the weight's old value to disk if the update is bad.
        """
        handle = self._graph.inputs[position]
        writers = _writers_of(handle)
        before = self.op("ReadVariableOp", [self.operand(handle)], dtype=weight.dtype)
        if _is_one_addition(writers):
            # The addend is the update. The write waits for the norm, or it would copy the value being measured.
            norm = self.add_norm(weight, before)
            self._delay(writers, until=norm)
            change = self.add_change(weight, self._name_of(writers[0].inputs[1]))
            if rescue:
                self._delay(writers, until=self._rescue_if_bad(rescue, weight, before, norm, change))
            return
        self._delay(writers, until=before)
        after = self._read_after(handle, weight.dtype)
        norm, change = self.add_update(weight, before, after)
        if rescue:
            self._rescue_if_bad(rescue, weight, before, norm, change)

    def watch_rescued_weight(self, weight: Weight, position: int, shape: Sequence[int], rescue: Rescue) -> None:
        """Adds ops that measure a large weight, and that save its old value to disk if its update is bad.

        For a table that is updated by rows, the norm comes from a sample of rows, since a full read would copy it.
        """
        writers = _writers_of(self._graph.inputs[position])
        if len(writers) != 1 or writers[0].type not in ("ResourceScatterAdd", "ResourceScatterSub"):
            self.watch_weight(weight, position, rescue)
            return
        handle = self.operand(self._graph.inputs[position])
        stride = _stride_for(shape[0])
        indexes = self.op("Range", [self.constant(bound, tf.int64) for bound in (0, shape[0], stride)], Tidx=tf.int64)
        rows = self.op(
            "ResourceGather",
            [handle, indexes],
            dtype=weight.dtype,
            Tindices=tf.int64,
            batch_dims=0,
            validate_indices=True,
        )
        norm = self.add_estimated_norm(weight, rows, stride)
        change = self.add_change(weight, self._name_of(writers[0].inputs[2]))
        self._delay(writers, until=self._rescue_if_bad(rescue, weight, handle, norm, change, is_handle=True))

    def watch_uncheckable_weight(self, weight: Weight, position: int, shape: Sequence[int]) -> None:
        """Measures a large weight without holding its old value.

        Unless the update is a single addition, its norm is estimated from a sample of the elements.
        """
        handle = self._graph.inputs[position]
        writers = _writers_of(handle)
        if _is_one_addition(writers):
            self.watch_weight(weight, position)
            return
        count = math.prod(shape)
        stride = _stride_for(count)
        before = self.op("ReadVariableOp", [self.operand(handle)], dtype=weight.dtype)
        self._delay(writers, until=self.add_norm(weight, before))
        old_sample = self._sample(before, weight.dtype, count, stride)
        self._delay(writers, until=old_sample)
        after = self._read_after(handle, weight.dtype)
        change = self.op("Sub", [self._sample(after, weight.dtype, count, stride), old_sample], T=weight.dtype)
        self.add_estimated_change(weight, change, stride, after)

    def _read_after(self, handle: Tensor, dtype: DType) -> Tensor:
        """Reads a variable after all of the function's writes to it."""
        control_inputs = [f"^{op.name}" for op in _writers_of(handle)]
        return self.op("ReadVariableOp", [self.operand(handle), *control_inputs], dtype=dtype)

    def _sample(self, value: str, dtype: DType, count: int, stride: int) -> Tensor:
        """Returns every `stride`-th of the `count` elements of a value."""
        flat = self.op("Reshape", [value, self.constant([-1], tf.int64)], T=dtype, Tshape=tf.int64)
        bounds = [self.constant([bound], tf.int64) for bound in (0, count, stride)]
        return self.op("StridedSlice", [flat, *bounds], T=dtype, Index=tf.int64, **dict.fromkeys(_SLICE_MASKS, 0))

    def _rescue_if_bad(
        self, rescue: Rescue, weight: Weight, value: str, norm: str, change: str, is_handle: bool = False
    ) -> str:
        """Adds a call that writes the weight to disk if its update is bad, and returns the call's output."""
        dtype = tf.float64 if weight.dtype == tf.float64 else tf.float32
        numbers = [self._total_loss, *(self._as_float32(number, dtype) for number in (norm, change))]
        vitals = self.op("Pack", numbers, N=len(numbers), T=tf.float32, axis=0)
        function = rescue.function_for(weight.dtype, is_handle)
        done: str = self.op(function.name.decode(), [self.constant(weight.key, tf.int64), value, vitals])
        self._rescues.append(_control_input(done))
        return done

    @cached_property
    def _total_loss(self) -> str:
        """The sum of the function's losses, which is bad if any of them is."""
        losses = [
            self._as_float32(scalar, dtype)
            for dtype, metrics in self._scalars.items()
            for metric_key, scalar in metrics
            if metric_key.measure == "loss"
        ]
        total: str = self.op("AddN", [self.constant(0, tf.float32), *losses], N=len(losses) + 1, T=tf.float32)
        return total

    def _as_float32(self, operand: str, dtype: DType) -> Tensor:
        return self.op("Cast", [operand], SrcT=dtype, DstT=tf.float32, Truncate=False)

    def watch_optimizer_scalar(self, scalar: OptimizerScalar, positions: Mapping[int, int]) -> None:
        """Measures a learning rate or a loss scale as it is before the update.

        `positions` maps the ids of handles to the function's inputs. A schedule with state of its own is not measured.
        """
        if scalar.handle is None:
            self.add_constant_scalar(scalar)
            return
        if scalar.handle._id not in positions:
            return
        dtype = private_api.variable_dtype(scalar.handle)
        handle = self._graph.inputs[positions[scalar.handle._id]]
        value = self.op("ReadVariableOp", [self.operand(handle)], dtype=dtype)
        self._delay(_writers_of(handle), until=value)
        if scalar.schedule:
            scheduling = tf.function(lambda step: tf.reduce_sum(tf.cast(scalar.schedule(step), tf.float32)))
            helper = scheduling.get_concrete_function(tf.TensorSpec((), dtype))
            if helper.captured_inputs or any(op._is_stateful for op in helper.graph.get_operations()):
                return
            self.helpers.append(helper)
            value = self.op(helper.name.decode(), [value])
            dtype = tf.float32
        self.add_scalar(scalar.metric_key, value, dtype)

    def watch_result(self, position: int) -> None:
        """Measures the scalar that the function returns at `position`."""
        self.add_sum(MetricKey(result_subject(self._graph, position), RESULT), self._graph.outputs[position])

    def replace_saved_outputs(self, values_for: Callable[[Tensor], Any]) -> None:
        """Puts constants in place of the outputs of the function's own random and external ops, for `dumpdb replay`.

        `values_for` returns an output's array, or None to leave it.
        """
        constants = {}
        for index, (path, operand, dtype) in enumerate(self._saved):
            if len(path) == 1 and (values := values_for(self._graph.get_tensor_by_name(path[0]))) is not None:
                constants[operand] = self.constant(values, dtype)
                self._saved[index] = path, constants[operand], dtype
        for node in self._definition.node_def:
            node.input[:] = [constants.get(operand, operand) for operand in node.input]
        for name, operand in list(self._definition.ret.items()):
            self._definition.ret[name] = constants.get(operand, operand)

    def forbid_inlining(self) -> None:
        """Has the copy optimized by itself even inside a StepLoop, so that it rounds as it does in a replay."""
        self._definition.attr["_noinline"].b = True

    def register(self) -> InstrumentedFunction | None:
        """Registers the copy with TensorFlow. Returns None if it would have no more outputs than the original."""
        metric_keys, vector = self.gathered()
        outputs: list[tuple[Tensor, DType]] = [(operand, dtype) for _, operand, dtype in self._saved]
        if metric_keys:
            outputs.append((vector, tf.float64))
        if not outputs:
            return None
        signature = self._definition.signature
        for number, (operand, dtype) in enumerate(outputs):
            signature.output_arg.add(name=f"dumpdb_{number}", type=dtype.as_datatype_enum)
            self._definition.ret[f"dumpdb_{number}"] = self.op("Identity", [operand, *self._rescues], T=dtype)
        signature.name += f"{_SUFFIX}{next(_serials)}"
        private_api.context.context().add_function_def(self._definition)
        self._registered.append(signature.name)
        paths = [path for path, _, _ in self._saved]
        return InstrumentedFunction(signature.name, paths, [dtype for _, dtype in outputs], metric_keys)

    def _instrument_call(self, op: Operation) -> None:
        """Redirects a nested call to an instrumented copy of its function, and passes the added outputs on."""
        node = self._nodes[op.name]
        callee = self._graph._get_function(node.attr["f"].func.name)
        inner = FunctionInstrumenter(callee, self._registered).register()
        if not inner:
            return
        first = len(node.attr["Tout"].list.type)
        node.attr["f"].func.name = inner.name
        node.attr["Tout"].list.type.extend(dtype.as_datatype_enum for dtype in inner.dtypes)
        node.attr.pop("_output_shapes", None)  # These two describe only the original's outputs.
        node.ClearField("experimental_type")
        added = [f"{op.name}:output:{first + number}" for number in range(len(inner.dtypes))]
        self._saved += zip([(op.name, *path) for path in inner.paths], added, inner.dtypes, strict=False)
        if inner.metric_keys:
            self.add_vector(inner.metric_keys, added[-1])

    def _delay(self, ops: Sequence[Operation], until: str) -> None:
        """Makes ops of the program wait until an operand has been computed."""
        for op in ops:
            self._nodes[op.name].input.append(_control_input(until))


def result_subject(graph: Any, position: int) -> str:
    """Names a scalar that a function returns. A function that is traced anew keeps its name."""
    return f"result at {graph.name}:{position}"


def remove_suffix_from(error: tf.errors.OpError) -> None:
    """Makes an error's message name the program's own function in place of its instrumented copy."""
    error._message = re.sub(_SUFFIX + "[0-9]+", "", error.message)


def _control_input(operand: str) -> str:
    return f"^{operand.split(':')[0]}"


def _writers_of(handle: Tensor) -> list[Operation]:
    return [op for op in dict.fromkeys(handle.consumers()) if kind_of(op.type) is not OpKind.READ]


def _stride_for(count: int) -> int:
    """Returns a stride that samples at least _MIN_SAMPLE_SIZE of `count` items, or 1 if there are too few."""
    return max(1, min(_SAMPLE_STRIDE, count // _MIN_SAMPLE_SIZE))


def _is_one_addition(writers: Sequence[Operation]) -> bool:
    return len(writers) == 1 and writers[0].type in ("AssignAddVariableOp", "AssignSubVariableOp")


def is_saved(op: Operation) -> bool:
    """Whether the instrumented copy returns an op's outputs, so that a replay can use them in place of the op.

    This is true of random and external ops, unless they return a dataset or a handle, which cannot be saved as a value.
    """
    if kind_of(op.type) not in (OpKind.RANDOM, OpKind.EXTERNAL) or "Dataset" in op.type:
        return False
    return all(
        tensor.dtype != tf.resource and (tensor.dtype != tf.variant or "Optional" in op.type) for tensor in op.outputs
    )
