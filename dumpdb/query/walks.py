"""Trees and shortest paths. SQL gives the edges; a recursive CTE that carried depths would not end on a loop."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dumpdb.errors import InputError
from dumpdb.query.graph import Node, locate_nodes
from dumpdb.query.rows import Answer, Row, rows_of
from dumpdb.query.session import Scope, Session
from dumpdb.text import counted

DEFAULT_DEPTH = 20
_COLUMNS = ("node_name", "device", "op_type", "depth", "parent", "parent_device", "kind", "dump", "run")

Place = tuple[str, str]  # A node's name and device.
Steps = dict[Place, list[tuple[Place, str | None, str]]]  # To each neighbour, with its op type and the edge's kind.


class _Visit(NamedTuple):
    op_type: str | None
    depth: int
    parent: Place | None = None
    kind: str | None = None


class Tree(Answer[Row]):
    """The rows are in drawing order, each below its parent. `roots` is the node itself, once for each device."""

    roots: list[Node]
    cut: bool  # Whether there are nodes beyond the depth that was asked for.


def tree(
    session: Session, name: str, upstream: bool, control: bool, depth: int, scope: Scope, device: str | None
) -> Tree:
    if depth < 1:
        raise InputError(f"A tree cannot have depth {depth}. Give a number from 1.")
    [roots] = locate_nodes(session, [name], scope, device)
    visits = _breadth_first(_steps(session, roots[0].graph_id, upstream, control), roots)
    shown = [place for place in _parents_first(visits) if 0 < visits[place].depth <= depth]
    found = Tree(_rows(shown, visits, roots[0]), _COLUMNS, notes=[Scope(roots[0].dump, roots[0].run).as_origin()])
    found.roots, found.cut = roots, len(shown) + len(roots) < len(visits)
    if found.cut and depth > 1:
        left, deepest = len(visits) - len(shown) - len(roots), max(visit.depth for visit in visits.values())
        found.notes.append(
            f"The tree is cut at depth {depth}, leaving out {counted(left, 'node')}. It ends at {deepest}."
        )
    return found


def shortest_path(session: Session, source: str, destination: str, control: bool, scope: Scope) -> Answer[Row]:
    starts, ends = locate_nodes(session, [source, destination], scope)
    steps = _steps(session, starts[0].graph_id, False, control)
    visits = _breadth_first(steps, starts)
    place = min(_among(ends, visits), key=lambda end: visits[end].depth, default=None)
    backwards = []
    while place is not None:
        backwards.append(place)
        place = visits[place].parent
    found = _rows(backwards[::-1], visits, starts[0])
    found.notes.append(Scope(starts[0].dump, starts[0].run).as_origin())
    if not found:
        hint = " There is one the other way." if _among(starts, _breadth_first(steps, ends)) else ""
        found.notes.append(f"There is no path from '{starts[0]}' to '{ends[0]}'.{hint}")
    return found


def _steps(session: Session, graph_id: int, upstream: bool, control: bool) -> Steps:
    near, far = ("dst", "src") if upstream else ("src", "dst")
    edges = session.connection.execute(
        f"""
        SELECT {near}_node, {near}_device, {far}_node, {far}_device, op_type, kind FROM edges e
        LEFT JOIN nodes n ON n.graph_id = e.graph_id AND n.device = {far}_device AND n.node_name = {far}_node
        WHERE e.graph_id = $graph_id AND ($control OR kind <> 'control')
        ORDER BY kind = 'control', {"dst_index," * upstream} {far}_node, {far}_device
        """,
        {"graph_id": graph_id, "control": control},
    )
    steps: Steps = defaultdict(list)
    for node, device, neighbour, neighbour_device, op_type, kind in edges.fetchall():
        steps[node, device].append(((neighbour, neighbour_device), op_type, kind))
    return steps


def _breadth_first(steps: Steps, roots: Sequence[Node]) -> dict[Place, _Visit]:
    visits = {(root.node_name, root.device): _Visit(root.op_type, 0) for root in roots}
    waiting = deque(visits)
    while waiting:
        place = waiting.popleft()
        for neighbour, op_type, kind in steps.get(place, ()):
            if neighbour not in visits:
                visits[neighbour] = _Visit(op_type, visits[place].depth + 1, place, kind)
                waiting.append(neighbour)
    return visits


def _parents_first(visits: dict[Place, _Visit]) -> Iterator[Place]:
    children = defaultdict(list)
    for place, visit in reversed(visits.items()):
        children[visit.parent].append(place)
    stack = children[None]
    while stack:
        yield (place := stack.pop())
        stack += children.get(place, ())


def _among(nodes: Sequence[Node], visits: dict[Place, _Visit]) -> list[Place]:
    return [place for node in nodes if (place := (node.node_name, node.device)) in visits]


def _rows(places: Sequence[Place], visits: dict[Place, _Visit], root: Node) -> Answer[Row]:
    def values(place: Place) -> tuple[Any, ...]:
        op_type, depth, parent, kind = visits[place]
        return *place, op_type, depth, *(parent or (None, None)), kind, root.dump, root.run

    return rows_of(_COLUMNS, map(values, places))
