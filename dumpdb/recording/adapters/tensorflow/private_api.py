"""Imports TensorFlow's non-public modules, and wraps the low-level operations that the adapter needs.

For speed, other files also use private attributes of eager tensors directly, such as `_id` and `_numpy`.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python import pywrap_tfe
from tensorflow.python.client.session import BaseSession
from tensorflow.python.data.ops.iterator_ops import OwnedIterator
from tensorflow.python.data.ops.optional_ops import _OptionalImpl as Optional
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context, execute, record
from tensorflow.python.eager.core import _FallbackException as FallbackError
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError, partitioned_call_op
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
from tensorflow.python.framework import constant_op, op_callbacks, op_def_registry
from tensorflow.python.framework.ops import _EagerTensorBase as EagerTensor
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.util import tf_decorator, tf_inspect, tf_stack

__all__ = [
    "BaseSession",
    "ConcreteFunction",
    "EagerTensor",
    "FallbackError",
    "Function",
    "InterpolateRuntimeError",
    "Optional",
    "OwnedIterator",
    "ResourceVariable",
    "constant_op",
    "context",
    "execute",
    "op_callbacks",
    "op_def_registry",
    "pywrap_tfe",
    "record",
    "structure",
]

Tensor: TypeAlias = Any
Operation: TypeAlias = Any
Graph: TypeAlias = Any
DType: TypeAlias = Any

_STRING = tf.string.as_datatype_enum
call_function = context.Context.call_function  # As it is before the recorder wraps it.


def run_op(op_type: str, inputs: Sequence[Tensor], attributes: Sequence[Any] = (), count: int = 1) -> list[Tensor]:
    """Runs an eager op that no op callback and no gradient tape sees.

    `attributes` alternate between names and values.
    """
    return execute.quick_execute(op_type, count, list(inputs), tuple(attributes) or None, context.context()) or []


def add_call_op(name: str | bytes, like: Any, inputs: Sequence[Tensor], dtypes: Sequence[DType]) -> Operation:
    """Adds a call of a registered function to the current graph, with the options of the AtomicFunction `like`."""
    options = context.context().function_call_options.as_attrs()
    must_compile = like.cached_definition.attr.get("_XlaMustCompile")
    types = [dtype.as_datatype_enum for dtype in dtypes]
    return partitioned_call_op(
        name, inputs, True, types, options["config_proto"], options["executor_type"], must_compile
    )


def copy_op(op: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Copies an op into the graph that is being traced, without the internal attributes that tie it to other ops."""
    attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    graph = tf.compat.v1.get_default_graph()
    dtypes = [tensor.dtype for tensor in op.outputs]
    with graph.device(op.device):
        return list(graph._create_op_internal(op.type, list(inputs), dtypes, attrs=attributes).outputs)


def variable_dtype(handle: Tensor) -> DType | None:
    """Returns the dtype of a variable, or None for the handle of another resource, such as a lookup table."""
    described = getattr(handle._handle_data, "shape_and_type", None)
    return tf.as_dtype(described[0].dtype) if described else None


def variable_shape(handle: Tensor) -> list[int]:
    """Returns a variable's present shape, without reading its value."""
    shape = tf.TensorShape(handle._handle_data.shape_and_type[0].shape)
    if shape.is_fully_defined():
        return list(shape)
    return list(run_op("VariableShape", [handle], ("out_type", tf.int64))[0]._numpy().tolist())


def size_of_variable(handle: Tensor) -> int:
    """Returns a variable's size in bytes. Only a variable of strings has to be read for that."""
    dtype: DType = variable_dtype(handle)
    return size_of(read(handle, dtype)) if dtype == tf.string else int(math.prod(variable_shape(handle)) * dtype.size)


def primary_of(handle: Tensor) -> Tensor:
    """Returns the handle of the first replica's copy of a mirrored variable. Any other handle is returned as it is."""
    container = getattr(handle, "_distributed_container", lambda: None)()
    return handle if container is None else components_of(container)[0].handle


def read(handle: Tensor, dtype: DType) -> Tensor:
    """Returns a variable's value, unseen by op callbacks and tapes."""
    return run_op("ReadVariableOp", [handle], ("dtype", dtype))[0]


def assign(handle: Tensor, value: Tensor) -> None:
    """Sets a variable's value, unseen by op callbacks and tapes."""
    run_op("AssignVariableOp", [handle, value], ("dtype", value.dtype), 0)


def components_of(variable: Any) -> Sequence[Any]:
    """Returns the plain tf.Variables behind a Keras variable or a distributed variable, one for each replica.

    The first replica's variable identifies the whole group.
    """
    value = variable if isinstance(variable, tf.Variable) else getattr(variable, "_value", None)
    return getattr(value, "_values", [value])


def has_elements(dtype: DType) -> bool:
    """Whether tensors of this dtype can be read as NumPy arrays."""
    return not (dtype in (tf.resource, tf.variant) or dtype.is_quantized)


def elements_of(tensor: Tensor) -> NDArray[Any] | None:
    """Returns a tensor's values, or None if it has none.

    The array may share the tensor's memory: do not write to it.
    """
    if not has_elements(tensor.dtype):
        return None
    return np.asarray(tensor._numpy(), object if tensor.dtype == tf.string else None)


def size_of(tensor: Tensor) -> int:
    """Returns an eager tensor's size in bytes."""
    if tensor._datatype_enum() == _STRING:
        return int(run_op("StringLength", [tensor])[0]._numpy().sum())
    return int(tensor._num_elements() * _item_size(tensor._datatype_enum()))


@cache
def _item_size(dtype: int) -> int:
    return int(tf.as_dtype(dtype).size)


def parameters_of(raw_op: Any) -> list[str]:
    """Returns the names of the parameters of a function in `tf.raw_ops`."""
    return list(tf_inspect.getfullargspec(tf_decorator.unwrap(raw_op)[1]).args)


class VariableSpec(NamedTuple):
    """The device and the handle data (dtype and shape) that a variable's copy must share with the original.

    If either differs, TensorFlow optimizes a function again for the copy, and the result may round differently.
    """

    device: str
    handle_data: Any


def new_variable(value: Tensor, like: VariableSpec) -> Tensor:
    """Returns the handle of a new variable, which no strategy mirrors.

    It shares the value's memory until it is written.
    """
    described = like.handle_data.shape_and_type[0]
    dtype, shape = tf.as_dtype(described.dtype), tf.TensorShape(described.shape)
    with tf.device(like.device):
        (handle,) = run_op("VarHandleOp", [], ("dtype", dtype, "shape", shape, "shared_name", context.anonymous_name()))
        handle._handle_data = like.handle_data
        assign(handle, value)
    return handle


def is_initialized(tensor: Tensor) -> bool:
    """Returns False for the handle of a variable that has no value yet, and True for any other tensor."""
    return tensor.dtype != tf.resource or not variable_dtype(tensor) or bool(run_op("VarIsInitializedOp", [tensor])[0])


def concrete_function_calling(frame: FrameType | None) -> Any:
    """Returns the innermost ConcreteFunction that is being called on this stack."""
    while frame and frame.f_code.co_name != "_call_flat":
        frame = frame.f_back
    assert frame, "A function was called in a way that the recorder does not know."
    return frame.f_locals["self"]


class HiddenFiles(tf_stack.StackTraceFilter):  # type: ignore[misc]
    """A context manager that hides these files from the op stacks that TensorFlow stores and quotes in errors."""

    def __init__(self, paths: Iterable[str]) -> None:
        super().__init__()
        self._paths = frozenset(paths)

    def get_filtered_filenames(self) -> frozenset[str]:
        return self._paths | (self.parent.get_filtered_filenames() if self.parent else frozenset())
