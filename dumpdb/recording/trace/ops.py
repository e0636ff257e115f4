"""The trace of one replayed step: its ops, with the statistics of their outputs, as an adapter adds them.

A value is *bad* if it is NaN or infinite. A *feed* is a tensor of data that comes into the step from outside.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.formats import moments
from dumpdb.recording.trace.batches import BatchPart
from dumpdb.recording.trace.traced_values import ArrayValues, TracedValues
from dumpdb.recording.trace.value_cache import CachePriority, ValueCache

Frame = tuple[str, int, str]  # A file's path, a line number and a function's name.
Elements = TracedValues | NDArray[Any] | None  # A tensor's values, or None if they are unknown or it has none.
_SMALL_BYTES = 1_000_000  # Values up to this size are offered to the cache whatever its budget.
# The largest share of the cache's budget for a tensor that no data flows into.
_WEIGHT_SHARE = 0.005
_WEIGHT_SHARE_AT_ORIGIN = 0.1
CLASS_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")  # In which PyTorch's `cross_entropy` ends.
# These ops pick some of the elements of their first input, or add them up.
_REDUCTIONS = (
    *("gather", "mean", *CLASS_LOSSES, "sum"),
    *("GatherV2", "Mean", "SparseSoftmaxCrossEntropyWithLogits", "Sum"),
)
# What a search for details raises on an op with shapes or values that it does not expect. The verdict still stands.
UNEXPECTED_OP_ERRORS = (ArithmeticError, LookupError, MemoryError, TypeError, ValueError)
READ_OPS = ("read", "ReadVariableOp")  # These ops read a variable.
HEALTHY_OPS = 100_000  # Past this many, only the ops that meet a bad value are added.


class TracePurpose(Enum):
    """Why a step is traced."""

    COMPARISON = auto()  # The user chose the step, or it is the one before a failure.
    FAILURE = auto()
    SAMPLE_LOSSES = auto()  # Only the forward pass matters.


class OpContext(NamedTuple):
    """Where in the model and in the program an op ran."""

    layer: str | None = None
    phase: str = "forward"
    stack: Sequence[Frame] = ()  # Outermost first.
    function: str | None = None  # The framework's public function that the op is a part of, such as `cross_entropy`.


NO_CONTEXT = OpContext()


@dataclass(eq=False, slots=True)
class Output:
    """One output tensor of a traced op."""

    node: "TracedOp"
    slot: int
    dtype: str | None = None  # None for what has no elements to look at, such as a handle.
    shape: tuple[int, ...] = ()
    statistics: tuple[float | None, ...] = ()  # Those of layout.COUNTS and layout.MAGNITUDES.
    has_nan: bool = False
    is_bad: bool = False
    first_bad_index: tuple[int, ...] = ()
    first_bad_bytes: bytes = b""  # A NaN that was computed often has other bits than one that was written down.
    values: NDArray[Any] | None = None  # Set while the ValueCache keeps them.
    priority: int = -1  # The priority of its values in the cache.

    @property
    def zero_count(self) -> int:
        """The number of elements that are 0."""
        return int(self.statistics[4] or 0) if self.statistics else 0

    @property
    def low(self) -> float | None:
        """The least finite element, or None if it has none."""
        return self.statistics[5] if self.statistics else None

    @property
    def high(self) -> float | None:
        """The greatest finite element, or None if it has none."""
        return self.statistics[6] if self.statistics else None

    @property
    def has_only_negative_infinity(self) -> bool:
        """Whether its bad values are all -Inf, as those of a mask are."""
        nans_and_positive_infinities = self.statistics[1:3]
        return self.is_bad and not any(nans_and_positive_infinities)

    @property
    def fingerprint(self) -> Hashable:
        """A key that is equal for copies of one tensor.

        Statistics that are sums depend on the order of the elements, so the key includes only one: the rounded norm.
        """
        *exact, _, _, norm = self.statistics
        return self.dtype, self.shape, *exact, norm and f"{norm:.6g}", self.first_bad_index, self.first_bad_bytes


@dataclass(eq=False, slots=True)
class TracedOp:
    """One execution of an op."""

    name: str
    op_type: str
    device: str
    context: OpContext
    attributes: dict[str, Any]
    inputs: list[tuple[int, Output]]  # Each with its index among the op's inputs.
    role: str | None = None  # "feed", "fetch" or "result", as docs/recording-format.md describes.
    forward: "TracedOp | None" = None  # For an op of the backward pass, the op whose gradient it computes.
    writes: bool = False  # Whether it changes a variable.
    results: tuple[str, ...] = ()  # The subjects of the metrics that the program reads from it.
    outputs: list[Output] = field(default_factory=list)
    culprit: tuple[Output, tuple[int, ...]] | None = None  # The input at fault, and the index of its offending element.
    picked: NDArray[Any] | None = None  # For one of CLASS_LOSSES, the score of each target's class.
    feeds: int = 0  # A bit mask of the entries of `Trace.feeds` that flow into it.

    @property
    def operands(self) -> list[Output]:
        """A new list of its inputs, without their indexes."""
        return [given for _, given in self.inputs]


class Trace:
    """The ops of one replayed step, in the order of execution."""

    def __init__(self, cache: ValueCache, device: str, purpose: TracePurpose = TracePurpose.COMPARISON) -> None:
        self.nodes: list[TracedOp] = []
        self.feeds: list[tuple[Output, set[int]]] = []  # Each with the indexes of its samples that are all zeros.
        self.batches: dict[Output, BatchPart] = {}  # For the feeds whose samples the adapter knows.
        self.device = device  # The default device of the ops.
        self.purpose = purpose
        self.cache = cache
        self.failed_op: TracedOp | None = None  # The latest op that raised an error.
        # Any value of the failing step matters more than all those of the step before.
        self._priority_bonus = len(CachePriority) if purpose is TracePurpose.FAILURE else 0
        self._variables: dict[Hashable, Output] = {}
        self._bad_by_fingerprint: dict[Hashable, Output] = {}

    @property
    def lists_samples(self) -> bool:
        """Whether the adapter should describe the step's batches."""
        return self.purpose is not TracePurpose.COMPARISON

    @property
    def is_full(self) -> bool:
        """Whether the adapter should now add only the ops that take or make a bad value."""
        return len(self.nodes) >= HEALTHY_OPS

    def add(
        self,
        name: str,
        op_type: str,
        inputs: Sequence[tuple[Output, Elements]] = (),
        outputs: Sequence[Elements] = (),
        context: OpContext = NO_CONTEXT,
        device: str | None = None,
        attributes: dict[str, Any] | None = None,
    ) -> TracedOp:
        """Adds an op, and measures its outputs.

        Each input comes with its values, which are kept if this op shows that they matter.
        """
        given = [(index, output) for index, (output, _) in enumerate(inputs)]
        node = TracedOp(name, op_type, device or self.device, context, attributes or {}, given)
        node.outputs = [_with_statistics(Output(node, slot), values) for slot, values in enumerate(outputs)]
        self.nodes.append(node)
        is_origin = makes_bad(node) or reduces_a_mask(node)
        for output, values in inputs:
            node.feeds |= output.node.feeds
            producer = output.node.context
            if is_origin:
                self._keep(output, values, CachePriority.ORIGIN)
            elif (
                producer.layer != context.layer and producer.phase in (context.phase, "backward") and output.node.inputs
            ):
                self._keep(output, values, CachePriority.LAYER_OUTPUT)
        for output, values in zip(node.outputs, outputs, strict=True):
            self._keep(output, values, CachePriority.ORIGIN if is_origin else CachePriority.OTHER)
            if output.is_bad:
                self._bad_by_fingerprint[output.fingerprint] = output
        if self.lists_samples and context.phase == "forward":
            self._keep_terms(node, inputs)
        return node

    def note_failure(self, node: TracedOp, inputs: Sequence[tuple[Output, Elements]]) -> None:
        """Notes that the op just added has raised an error, and keeps the values of its inputs."""
        self.failed_op = node
        for output, values in inputs:
            self._keep(output, values, CachePriority.ORIGIN)

    def add_external(
        self,
        elements: Elements,
        name: str | None = None,
        context: OpContext = NO_CONTEXT,
        is_assigned: bool = False,
    ) -> Output:
        """Adds a tensor that no op of the trace made, as a feed (input data) or a constant, and returns its output.

        If the tensor is a copy of a bad tensor in the trace, that tensor's output is returned instead. `is_assigned`
        makes it a constant even if it looks like data.
        """
        values = _as_values(elements)
        if values and self._bad_by_fingerprint:
            original = self._bad_by_fingerprint.get(fingerprint_of(values))
            if original:
                return original
        if values is None or is_assigned or (name is None and not _looks_like_data(values)):
            return self.add("constant", "constant", outputs=[values], context=context).outputs[0]
        attributes = {"input_name": name} if name else {}
        node = self.add(
            name or "input", "input", outputs=[values], context=OpContext(phase="input"), attributes=attributes
        )
        node.role = "feed"
        node.feeds = 1 << len(self.feeds)
        self.feeds.append((node.outputs[0], _blank_samples(values)))
        self._keep(node.outputs[0], values, CachePriority.BATCH)
        return node.outputs[0]

    def name_input(self, output: Output, name: str) -> None:
        """Gives `name` to the feed (input data) behind `output`, if `output` is that feed or a conversion of it."""
        feeds = [feed for feed, _ in self.feeds_of(output.node)]
        if len(feeds) == 1 and _is_conversion(output, feeds[0]):
            feeds[0].node.name = feeds[0].node.attributes["input_name"] = name

    def feeds_of(self, node: TracedOp) -> list[tuple[Output, set[int]]]:
        """Returns the entries of `feeds` that flow into an op."""
        return [feed for bit, feed in enumerate(self.feeds) if node.feeds >> bit & 1]

    def variable_output(self, key: Hashable, name: str) -> Output:
        """Returns the output that represents a variable. It is the first input of the ops that read or write it."""
        if key not in self._variables:
            node = self.add(name, "variable", outputs=[None], attributes={"variable_path": name})
            self._variables[key] = node.outputs[0]
        return self._variables[key]

    def add_endpoint(self, op_type: str, output: Output) -> TracedOp:
        """Adds an op that marks an output as a loss ("loss"), or as the cause of a guard's error ("raise")."""
        node = self.add(op_type, op_type, [(output, None)])
        node.role = "fetch" if op_type == "loss" else None
        return node

    def mark_result(self, output: Output, subject: str) -> None:
        """Notes that the program reads an output as a metric."""
        output.node.role = output.node.role or "result"
        output.node.results += (subject,)

    def blame_guard(self, candidates: Iterable[Output]) -> None:
        """Adds a `raise` op for the bad output that most likely made a check in the program raise its error.

        It prefers a NaN to an infinity, and then a later output to an earlier one. If an op raised the error, a mask
        is not to blame.
        """
        bad = [output for output in candidates if output.is_bad]
        if bad := [output for output in bad if not (self.failed_op and output.has_only_negative_infinity)]:
            self.add_endpoint("raise", max(reversed(bad), key=lambda output: output.has_nan))

    def bad_outputs(self) -> Iterable[Output]:
        """Yields the outputs that hold a NaN or an infinity, in the order of execution."""
        return (output for node in self.nodes for output in node.outputs if output.is_bad)

    def _keep_terms(self, node: TracedOp, inputs: Sequence[tuple[Output, Elements]]) -> None:
        """If an op reduces data to a scalar, keeps its inputs, from which each sample's own loss is worked out.

        The scores of a language model are too large for that, so only those of the targets are kept.
        """
        if not (node.feeds and node.outputs and math.prod(node.outputs[0].shape) == 1):
            return
        is_class_loss = node.op_type in CLASS_LOSSES
        for output, values in inputs[1:] if is_class_loss else inputs:
            self._keep(output, values, CachePriority.LOSS_TERMS)
        if is_class_loss and (scores := _as_values(inputs[0][1])) and len(scores.shape) > 1:
            targets = inputs[1][0].values
            if targets is not None:
                node.picked = scores.pick(targets.astype(np.int64).clip(0, scores.shape[1] - 1))

    def _keep(self, output: Output, elements: Elements, priority: CachePriority) -> None:
        """Offers an output's values to the cache, unless they exceed their share of its budget. Weights get less."""
        if not (values := _as_values(elements)):
            return
        # A tensor that no data flows into is a weight, or its view or cast. Large weights would crowd out the rest.
        if output.node.feeds:
            share = 1.0
        elif priority >= CachePriority.ORIGIN:
            share = _WEIGHT_SHARE_AT_ORIGIN
        else:
            share = _WEIGHT_SHARE
        if values.nbytes <= max(_SMALL_BYTES, self.cache.budget * share):
            self.cache.add(output, values, priority + self._priority_bonus)


def origins(trace: Trace) -> list[TracedOp]:
    """Returns the ops that a verdict may blame: those that make a bad value, misuse a mask, or raised the error."""
    return [node for node in trace.nodes if makes_bad(node) or reduces_a_mask(node) or "raised" in node.attributes]


def makes_bad(node: TracedOp) -> bool:
    """Whether an op makes a NaN or an infinity that none of its inputs accounts for."""
    inputs = node.operands
    return any(
        not any(given.has_nan if output.has_nan else given.is_bad for given in inputs)
        for output in node.outputs
        if output.is_bad
    )


def reduces_a_mask(node: TracedOp) -> bool:
    """Whether an op picks or adds up a -Inf of its input, as a loss does whose label is on a masked logit."""
    if node.op_type not in _REDUCTIONS or not (node.inputs and node.outputs):
        return False
    given, output = node.inputs[0][1], node.outputs[0]
    is_smaller = math.prod(output.shape) < math.prod(given.shape)
    return given.has_only_negative_infinity and output.is_bad and not output.has_nan and is_smaller


def fingerprint_of(values: TracedValues) -> Hashable:
    """Returns the fingerprint that an output with these values would have."""
    return _with_statistics(Output(TracedOp("", "", "", NO_CONTEXT, {}, []), 0), values).fingerprint


def _as_values(elements: Elements) -> TracedValues | None:
    return ArrayValues(np.asarray(elements)) if isinstance(elements, np.ndarray | np.generic) else elements


def _blank_samples(values: TracedValues) -> set[int]:
    """Returns the indexes of the samples of a batch that are all zeros, or none if every sample is."""
    if len(values.shape) < 2 or math.prod(values.shape) <= values.shape[0] or values.dtype == "object":
        return set()
    is_blank = values.blank_rows()
    return set() if is_blank.all() else set(np.flatnonzero(is_blank).tolist())


def _looks_like_data(values: TracedValues) -> bool:
    """Guesses whether an unnamed tensor is input data, and not a constant. A scalar is data only if it is NaN."""
    if values.dtype.startswith(("int", "uint")):
        return len(values.shape) > 1 or math.prod(values.shape) > 6  # A few integers are a shape, or axes.
    return bool(values.shape) or (values.dtype != "object" and bool(values.moments()[moments.NAN]))


def _is_conversion(output: Output, feed: Output) -> bool:
    """Whether an output is a feed, or comes from it by ops outside any layer that keep its number of elements."""
    while output is not feed and math.prod(output.shape) == math.prod(feed.shape):
        inputs = [given for _, given in output.node.inputs if given.node.feeds]
        if len(inputs) != 1 or output.node.context.layer:
            return False
        output = inputs[0]
    return output is feed


def _with_statistics(output: Output, elements: Elements) -> Output:
    """Fills in an output's dtype, shape and statistics from its values, and returns it."""
    if not (values := _as_values(elements)):
        return output
    output.dtype = values.dtype
    output.shape = values.shape
    count = math.prod(values.shape)
    if values.dtype == "object":
        output.statistics = (count, *[None] * 9)
    elif not count:
        output.statistics = (0, 0, 0, 0, 0, *[None] * 5)
    else:
        row = values.moments().tolist()
        finite = row[moments.FINITE]
        mean, std = row[moments.MEAN :]
        magnitudes = [*row[moments.MIN :], math.sqrt(finite) * math.hypot(mean, std)] if finite else [None] * 5
        output.statistics = (count, *map(int, row[: moments.FINITE]), *magnitudes)
        output.has_nan = row[moments.NAN] > 0
        output.is_bad = finite < count
        if output.is_bad:
            output.first_bad_index, output.first_bad_bytes = values.first_bad(output.has_nan)
    return output
