"""Finds the forward op of each op that a GradientTape made, which no record states.

A tape calls one gradient function for each forward op, so the ops of one such call are consecutive. The function's
name gives the type of the forward op. Three clues then narrow down the ops of that type: the forward op is in the
call's name scope, the call reads its inputs and outputs, and it feeds the op whose gradient the call was given.

Ops are referred to by their index in the list that `find_forward_ops` is given.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import NamedTuple

from dumpdb.formats.debugger_v2.decode.stacks import Stack
from dumpdb.formats.debugger_v2.infer.executions import Execution
from dumpdb.formats.debugger_v2.infer.stack_roles import CUSTOM_FAMILY, StackRole, op_family

OPERAND_OPS = ("Const", "Placeholder")  # These are made only for the sake of the op that reads them.
# Families whose gradient function can return its input without making an op.
_PASS_GRADIENT_ON = {"add", "addn", "sub", "biasadd", "identity", "identityn", "ensureshape", "snapshot", "cast"}
# Equal eager scalars are one tensor, so a tensor that no op made is a clue only where it scales a gradient.
_SCALING = ("Mul", "RealDiv", "MatMul")
_CUSTOM_GRADIENT_WRAPPERS = ("Identity", "IdentityN")  # What tf.custom_gradient adds to the ops of a function.
# These keep the work linear. Beyond them the answer is unknown.
_MAX_CANDIDATES = 8
_MAX_WALK = 64


class OpView(NamedTuple):
    """A common view of a graph op or an eager op. Tensors are identified by op name in a graph, and otherwise by id."""

    name: str
    op_type: str
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    stack: Stack
    role: StackRole

    @classmethod
    def of_execution(cls, op: Execution) -> "OpView":
        """Returns the view of an eager op."""
        return cls(op.node_name, op.op_type, op.inputs, op.outputs, op.stack, op.role)


@dataclass
class _GradientCall:
    """The ops collected so far for one call of a gradient function, and the forward ops that it may belong to."""

    family: str  # The `op_family` of the forward op. Empty for ops that the tape makes itself.
    # The previous call's candidates, kept while this call may still prove to be a continuation of it.
    previous_candidates: AbstractSet[int] = frozenset()
    candidates: AbstractSet[int] | None = None  # The possible forward ops; None until there is a clue.
    members: list[int] = field(default_factory=list)
    site_counts: Counter[tuple[str, Stack]] = field(default_factory=Counter)  # Of members, by op type and stack.
    outputs: set[Hashable] = field(default_factory=set)
    last: OpView | None = None

    def may_end_before(self, op: OpView) -> bool:
        """Returns whether `op` may be the first op of the next call of the same gradient function.

        The sign is a source line that runs again. But that also happens within a call: `g * y * z`, `g * y, g * x`.
        """
        count = self.site_counts[op.op_type, op.stack]
        last = self.last
        if last and count == 1 and last.stack == op.stack and last.inputs[:1] == op.inputs[:1]:
            return last.inputs == op.inputs
        return count > 0 and len(self.outputs.intersection(op.inputs)) < 2  # A new call is given just one gradient.

    def add(self, index: int, op: OpView) -> None:
        """Appends an op to the call."""
        self.members.append(index)
        self.last = op
        self.site_counts[op.op_type, op.stack] += 1
        self.outputs.update(op.outputs)


def find_forward_ops(ops: Sequence[OpView]) -> dict[int, AbstractSet[int]]:
    """Maps each op that a GradientTape created to the candidates for its forward op, all by index in `ops`.

    `ops` must be in order of creation. An op with no candidate, or too many, is left out.
    """
    matcher = _ForwardOpMatcher(ops)
    earlier: list[list[int]] = []  # The groups of ops that are not yet candidates. Only a tape needs any.
    for tape, group in groupby(range(len(ops)), key=lambda index: ops[index].role.tape):
        indices = list(group)
        if tape:
            for candidates in earlier:
                matcher.add_candidates(candidates)
            earlier.clear()
            matcher.match([index for index in indices if ops[index].op_type not in OPERAND_OPS])
        earlier.append(indices)  # Also a tape's ops: a later tape may take the gradient of a gradient.
    return matcher.forward_ops


def _intersection(sets: Sequence[AbstractSet[int]]) -> AbstractSet[int]:
    common, *others = sorted(sets, key=len)
    for other in others:
        common = common & other
    return common


class _ForwardOpMatcher:
    """Indexes possible forward ops, and matches the ops of each backward pass against those before it."""

    def __init__(self, ops: Sequence[OpView]) -> None:
        self._ops = ops
        self._families = {op.role.gradient_of for op in ops}  # No op of another family is ever looked for.
        self._producers: dict[Hashable, int] = {}
        self._by_family: defaultdict[str, set[int]] = defaultdict(set)
        self._by_scope: defaultdict[tuple[str, str], set[int]] = defaultdict(set)  # By family and name scope.
        self._by_tensor: defaultdict[tuple[str, Hashable], set[int]] = defaultdict(set)  # An input or an output.
        # For each tensor of the current backward pass, the candidates of the call that made it.
        self._gradients: dict[Hashable, AbstractSet[int]] = {}
        self.forward_ops: dict[int, AbstractSet[int]] = {}

    def add_candidates(self, indices: Sequence[int]) -> None:
        """Indexes the ops at `indices`, so that later backward ops can be matched with them."""
        for index in indices:
            op = self._ops[index]
            family = op_family(op.op_type)
            for tensor in op.outputs:
                self._producers[tensor] = index
            if family not in self._families:
                continue
            self._by_family[family].add(index)
            for scope in (op.name, op.name.rpartition("/")[0]):
                self._by_scope[family, scope].add(index)
            for tensor in (*op.inputs, *op.outputs):
                self._by_tensor[family, tensor].add(index)
        for custom_call, group in groupby(indices, key=lambda index: self._ops[index].role.custom_call):
            if custom_call:
                self._add_custom_candidates(list(group))

    def _add_custom_candidates(self, indices: Sequence[int]) -> None:
        """Indexes consecutive calls of a tf.custom_gradient function. A call's last non-Identity op represents it."""
        calls: list[dict[tuple[str, Stack], int]] = [{}]
        for index in indices:
            op = self._ops[index]
            if (op.op_type, op.stack) in calls[-1]:  # A repeated op begins the next call.
                calls.append({})
            calls[-1][op.op_type, op.stack] = index
        for call in calls:
            members = list(call.values())
            real_ops = [member for member in members if self._ops[member].op_type not in _CUSTOM_GRADIENT_WRAPPERS]
            last = (real_ops or members)[-1]
            for member in members:
                op = self._ops[member]
                for tensor in (*op.inputs, *op.outputs):
                    self._by_tensor[CUSTOM_FAMILY, tensor].add(last)
                # In a graph, an IdentityN ends every call. An eager call may leave no op at all, so the list of
                # eager calls would be incomplete.
                if op.op_type == "IdentityN":
                    self._by_family[CUSTOM_FAMILY].add(last)

    def match(self, indices: Sequence[int]) -> None:
        """Splits one backward pass into calls of gradient functions, and finds the forward op of each."""
        self._gradients = {tensor: frozenset() for index in indices for tensor in self._ops[index].outputs}
        call = _GradientCall("")
        for index in indices:
            op = self._ops[index]
            if op.role.gradient_of != call.family:
                self._finish(call)
                call = _GradientCall(op.role.gradient_of or "")
            if not call.family:  # A sum of gradients goes where each of its terms would.
                candidates = next(filter(None, map(self._gradients.get, op.inputs)), frozenset())
                self._gradients |= dict.fromkeys(op.outputs, candidates)
                continue
            if call.may_end_before(op):
                call = _GradientCall(call.family, previous_candidates=self._finish(call))
            if clues := list(self._clues(op, call.family)):
                call = self._narrow(call, _intersection(clues))
            call.add(index, op)
        self._finish(call)

    def _narrow(self, call: _GradientCall, candidates: AbstractSet[int]) -> _GradientCall:
        """Intersects a call's possible forward ops with `candidates`, those of the next backward op.

        Returns `call`, or finishes it and returns a new call if that op cannot belong to it.
        """
        common = candidates if call.candidates is None else _intersection([candidates, call.candidates])
        # Where it first turns out that a new call has begun, the ops so far may still belong to the previous one.
        leaves_previous = call.previous_candidates and call.previous_candidates.isdisjoint(common)
        if call.members and (leaves_previous or not common):
            self._finish(call)
            return _GradientCall(call.family, candidates=candidates)
        if leaves_previous:
            call.previous_candidates = frozenset()
        call.candidates = common
        return call

    def _clues(self, op: OpView, family: str) -> Iterator[AbstractSet[int]]:
        """Yields sets of op indices, each of which must contain the forward op of `op`."""
        for tensor in op.inputs:
            if tensor in self._gradients:
                continue
            if tensor in self._producers or (op.op_type in _SCALING and self._by_tensor[family, tensor]):
                yield self._by_tensor[family, tensor]
        if op.name.startswith("gradient_tape/"):
            scope = op.name.removeprefix("gradient_tape/").rpartition("/")[0]
            while scope and (family, scope) not in self._by_scope:
                scope = scope.rpartition("/")[0]
            if (family, scope) in self._by_scope:
                yield self._by_scope[family, scope]

    def _finish(self, call: _GradientCall) -> AbstractSet[int]:
        """Settles a call's candidate forward ops, narrowing them by its input gradients. Stores and returns them.

        Returns an empty set if there are none, or too many.
        """
        candidates = self._by_family[call.family] if call.candidates is None else call.candidates
        call_inputs = (tensor for member in call.members for tensor in self._ops[member].inputs)
        for tensor in call_inputs:
            if len(candidates) > 1 and (consumers := self._gradients.get(tensor)):
                feeders = list(islice(self._feeders(consumers), _MAX_WALK))
                if len(feeders) == _MAX_WALK:
                    continue
                if consumers is call.previous_candidates:
                    feeders += call.previous_candidates
                candidates = {feeder for feeder in feeders if feeder in candidates} or candidates
        if not 0 < len(candidates) <= _MAX_CANDIDATES:
            return frozenset()
        final = frozenset(candidates)
        for member in call.members:
            self.forward_ops[member] = final
            if call.family != CUSTOM_FAMILY:  # The inputs of a custom function's last op are not the function's.
                self._gradients |= dict.fromkeys(self._ops[member].outputs, final)
        return final

    def _feeders(self, consumers: AbstractSet[int]) -> Iterator[int]:
        """Yields the ops that feed `consumers`, directly or through ops such as Add that pass a gradient on as is."""
        queue = list(consumers)
        for consumer in queue:
            for tensor in self._ops[consumer].inputs:
                if (producer := self._producers.get(tensor)) is not None:
                    yield producer
                    if op_family(self._ops[producer].op_type) in _PASS_GRADIENT_ON:
                        queue.append(producer)
