"""Tells a tensor that differs by itself from one that differs because an input does."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum, auto

from dumpdb.query.datum import Datum
from dumpdb.query.session import Session

Node = tuple[str, str]  # Device and name.
Tensor = tuple[Node, int | None]

_WRITES_VARIABLE = re.compile(r"Assign\w*VariableOp|Resource(Sparse)?Apply|ResourceScatter|ResourceStridedSliceAssign")


class _Turn(Enum):
    """Which occurrences of an upstream tensor can have reached the tensor in question."""

    SAME = auto()
    EARLIER = auto()  # Behind a loop's back edge.
    ANY = auto()  # Behind a loop's exit.
    BY_TIME = auto()  # Written to a variable.


def _tensor(datum: Datum) -> Tensor:
    return (datum.device, datum.node_name), datum.output_slot


class Upstream:
    """One side's graph in one run, with the first differing occurrence of each tensor."""

    def __init__(self, session: Session, side: str, step: int, differing: list[Datum]) -> None:
        graph_id = differing[0].graph_id
        self._first: dict[Tensor, Datum] = {}
        for datum in sorted(differing, key=lambda datum: datum.occurrence):
            self._first.setdefault(_tensor(datum), datum)
        counts = session.rows(
            f"""
            SELECT device_{side} AS device, node_name, output_slot, max(occurrence) + 1 AS count
            FROM diff_pairs WHERE step = $step GROUP BY ALL HAVING bool_or(state IN ('equal', 'open'))
            """,
            step=step,
        )
        self._paired: dict[Tensor, int] = {((r.device, r.node_name), r.output_slot): r.count for r in counts}
        nodes = session.rows("SELECT device, node_name, op_type FROM nodes WHERE graph_id = $id", id=graph_id)
        self._ops: dict[Node, str] = {(row.device, row.node_name): row.op_type or "" for row in nodes}
        self._inputs: defaultdict[Node, list[Tensor]] = defaultdict(list)
        self._writers: defaultdict[Node, list[Node]] = defaultdict(list)
        for edge in session.rows("FROM edges WHERE graph_id = $id AND kind <> 'control'", id=graph_id):
            source, target = (edge.src_device, edge.src_node), (edge.dst_device, edge.dst_node)
            self._inputs[target].append((source, edge.src_slot))
            if edge.dst_index == 0 and _WRITES_VARIABLE.match(self._ops.get(target, "")):
                self._writers[source].append(target)

    def knows(self, datum: Datum) -> bool:
        return _tensor(datum)[0] in self._ops

    def differing_input(self, datum: Datum) -> str | None:
        """Looks through whatever was not compared, as far as the nearest paired tensors."""
        pending = list(self._sources(_tensor(datum)[0], _Turn.SAME))
        seen = set(pending)
        while pending:
            tensor, turn = pending.pop()
            if tensor not in self._paired:
                fresh = [source for source in self._sources(tensor[0], turn) if source not in seen]
                seen.update(fresh)
                pending += fresh
            elif (
                (source := self._first.get(tensor)) and tensor != _tensor(datum) and self._reaches(source, datum, turn)
            ):
                return str(source.tensor_name)
        return None

    def _sources(self, node: Node, turn: _Turn) -> Iterator[tuple[Tensor, _Turn]]:
        if turn is _Turn.SAME and self._ops.get(node) in ("Exit", "RefExit"):
            turn = _Turn.ANY
        for tensor in self._inputs[node]:
            back = turn is _Turn.SAME and self._ops.get(tensor[0]) in ("NextIteration", "RefNextIteration")
            yield tensor, _Turn.EARLIER if back else turn
            yield from self._written(self._writers[tensor[0]])

    def _written(self, writers: Iterable[Node]) -> Iterator[tuple[Tensor, _Turn]]:
        return ((tensor, _Turn.BY_TIME) for writer in writers for tensor in self._inputs[writer])

    def _reaches(self, source: Datum, datum: Datum, turn: _Turn) -> bool:
        sources, own = self._paired[_tensor(source)], self._paired[_tensor(datum)]
        if turn is _Turn.ANY or (turn is _Turn.SAME and 1 in (sources, own)):
            return True
        # A loop's condition runs once more than its body. Within one loop, timestamps can be out of causal order.
        if turn is not _Turn.BY_TIME and abs(sources - own) <= 1:
            return bool(source.occurrence + (turn is _Turn.EARLIER) <= datum.occurrence)
        return bool(source.timestamp <= datum.timestamp)
