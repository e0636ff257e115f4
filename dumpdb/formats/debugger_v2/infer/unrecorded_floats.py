"""Finds float tensors that ops computed but that have no record, as happens under `op_regex` or `tensor_dtypes`.

No record gives the dtype of such a tensor. But many ops return the dtype that they take, which sorts tensors into
groups of one dtype. One member that must be a float then shows that its whole group is.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


def _op_types(spaced: str) -> frozenset[str]:
    return frozenset(spaced.split())


# These give only real or complex floats.
_INEXACT = _op_types(
    "Acos Acosh Asin Asinh Atan Atanh AvgPool Conv2D Conv3D Cos Cosh DepthwiseConv2dNative DivNoNan Elu Erf Exp "
    "Expm1 FusedBatchNormV3 L2Loss LeakyRelu Lgamma Log Log1p LogSoftmax RealDiv Reciprocal Rsqrt Selu Sigmoid Sin "
    "Sinh Softmax SoftmaxCrossEntropyWithLogits Softplus Softsign SparseSoftmaxCrossEntropyWithLogits Sqrt Tan Tanh "
    "Xlogy"
)
_DTYPE_OF_ALL_INPUTS = _op_types(
    "Add AddN AddV2 BatchMatMulV2 BiasAdd Div DivNoNan Einsum MatMul Maximum Minimum Mul Pow RealDiv "
    "SquaredDifference Sub"
)
# Ops that compute new values, and ops that only move values. Both give the dtype of their first input.
_COMPUTING = _INEXACT | _DTYPE_OF_ALL_INPUTS | {"Abs", "Cumsum", "Mean", "Neg", "Prod", "Relu", "Square", "Sum"}
_MOVING = _op_types(
    "BroadcastTo Conj ExpandDims GatherV2 Identity Max Min Pack Reshape Slice Squeeze StopGradient StridedSlice "
    "Tile Transpose"
)
_CONTRACTING = ("BatchMatMulV2", "Einsum", "MatMul")  # A gradient also computes with integer shapes, but not by these.
_GIVING_COMPLEX = ("Complex", "Conj", "Eig", "FFT", "IFFT", "RFFT")
_TAKING_COMPLEX = ("Angle", "ComplexAbs", "Conj", "FFT", "IFFT", "IRFFT", "Imag", "Real")


class ObservedOp(NamedTuple):
    """An eager op or an op of a graph, with what the dump shows of it."""

    op_type: str
    inputs: Sequence[Hashable]
    output: Hashable  # The first.
    is_recorded: bool
    has_run: bool  # Whether it is certain to have run.
    is_gradient: bool
    writes_variable: bool


class UnrecordedFloats(NamedTuple):
    """The result of searching ops for float outputs that were not recorded."""

    filtered_op_types: set[str]  # Those that computed floats without a record.
    has_complex_weights: bool  # Whether unrecorded complex values were written to a variable.


@dataclass
class _DtypeGroup:
    """Tensors that must have the same dtype. Each flag is set if it is true of at least one of them."""

    unrecorded_op_types: set[str] = field(default_factory=set)
    is_recorded: bool = False
    is_inexact: bool = False
    is_complex: bool = False
    has_gradient: bool = False
    is_written: bool = False

    @property
    def should_be_recorded(self) -> bool:
        """Whether the group is evidently of a dtype that an unfiltered dump records.

        Complex groups are left out: a bad complex value that reaches no variable shows in the floats made from it.
        """
        is_float = self.is_inexact or (self.has_gradient and self.is_written)
        return self.is_recorded or (is_float and not self.is_complex)


def find_unrecorded_floats(ops: Sequence[ObservedOp]) -> UnrecordedFloats:
    """Finds the unrecorded floats among the ops of one graph, or among the eager ops."""
    suspects = [op for op in ops if op.has_run and not op.is_recorded and op.op_type in _COMPUTING]
    if not suspects:
        return UnrecordedFloats(set(), False)
    parents: dict[Hashable, Hashable] = {}  # A union-find forest of tensors.

    def root(tensor: Hashable) -> Hashable:
        while (parent := parents.get(tensor, tensor)) != tensor:
            parents[tensor] = parents.get(parent, parent)
            tensor = parents[tensor]
        return tensor

    for op in ops:
        for tensor in _inputs_with_output_dtype(op):
            parents[root(op.output)] = root(tensor)

    groups: defaultdict[Hashable, _DtypeGroup] = defaultdict(_DtypeGroup)
    for op in suspects:
        groups[root(op.output)].unrecorded_op_types.add(op.op_type)
    for op in ops:
        base_type = op.op_type.rstrip("23D")  # FFT2D and FFT3D count as FFT.
        if group := groups.get(root(op.output)):
            group.is_recorded |= op.is_recorded
            group.is_inexact |= op.op_type in _INEXACT or (op.is_gradient and op.op_type in _CONTRACTING)
            group.is_complex |= base_type in _GIVING_COMPLEX
            group.has_gradient |= op.is_gradient and op.op_type in _COMPUTING
        if op.inputs and base_type in _TAKING_COMPLEX:
            groups[root(op.inputs[0])].is_complex = True
        if op.writes_variable and op.has_run:
            values = op.inputs if "Apply" in op.op_type else op.inputs[-1:]
            for tensor in values:
                groups[root(tensor)].is_written = True

    incomplete = [group for group in groups.values() if group.unrecorded_op_types]
    return UnrecordedFloats(
        {op_type for group in incomplete if group.should_be_recorded for op_type in group.unrecorded_op_types},
        any(group.is_complex and group.is_written and not group.is_recorded for group in incomplete),
    )


def _inputs_with_output_dtype(op: ObservedOp) -> Sequence[Hashable]:
    if op.op_type in _DTYPE_OF_ALL_INPUTS:
        return op.inputs
    if op.op_type in ("Select", "SelectV2"):
        return op.inputs[1:]
    return op.inputs[:1] if op.op_type in _COMPUTING or op.op_type in _MOVING else ()
