"""Questions about nodes and edges."""

import difflib

from dumpdb.errors import NotFoundError
from dumpdb.query.rows import Answer, Row
from dumpdb.query.session import Scope, Session

_COLUMNS = ("node_name", "device", "op_type", "dump", "run", "graph_id")


class Node(str):
    """A node's name, which also knows `node_name`, `device`, `op_type`, `dump`, `run` and `graph_id`."""

    node_name: str
    device: str
    op_type: str | None
    dump: str
    run: int
    graph_id: int

    @classmethod
    def of(cls, row: Row) -> "Node":
        node = cls(row.node_name)
        vars(node).update({column: row[column] for column in _COLUMNS})
        return node


def latest_node(session: Session, name: str, scope: Scope) -> list[Node]:
    """The node in the latest run that has it, once for each of its devices."""
    session.check(scope)
    graphless = session.rows(
        f"""
        SELECT path_below(any_value(root), '') AS root FROM stored_runs JOIN stored_dumps USING (dump)
        WHERE {Scope.CONDITION} GROUP BY dump HAVING count(graph_id) = 0
        """,
        **scope.parameters,
    )
    has_graphs = session.value(f"SELECT count(graph_id) FROM stored_runs WHERE {Scope.CONDITION}", **scope.parameters)
    query = "FROM latest_node($name, $dump, $run) ORDER BY device"
    if has_graphs and (found := session.rows(query, name=name, **scope.parameters)):
        return [Node.of(row) for row in found]
    if graphless:
        raise NotFoundError(
            f"{graphless[0].root} holds no partition graphs, so the place of '{name}' in the graph is unknown. "
            "Pass the step's RunMetadata with `dumpdb ingest --graphs FILE`."
        )
    raise NotFoundError(f"There is no node '{name}' in {scope}. {suggestion(session, name, 'nodes')}")


def suggestion(session: Session, name: str, table: str) -> str:
    """`table` has a column node_name."""
    candidates = session.column(
        f"""
        SELECT node_name FROM (SELECT DISTINCT node_name FROM {table})
        ORDER BY contains(node_name, $name) DESC, jaro_winkler_similarity(node_name, $name) DESC, node_name LIMIT 50
        """,
        name=name,
    )
    close = [each for each in candidates if name in each][:3] or difflib.get_close_matches(name, candidates)
    close = [each for each in close if each != name]
    return f"Did you mean {', '.join(close)}?" if close else "`dumpdb lt` lists the tensors."


def transitive(session: Session, macro: str, name: str, include_control: bool, scope: Scope) -> Answer[Node]:
    start = latest_node(session, name, scope)[0]
    rows = session.rows(
        f"FROM {macro}($name, include_control := $control, dump := $dump, run := $run) ORDER BY node_name, device",
        name=name,
        control=include_control,
        dump=start.dump,
        run=start.run,
    )
    return Answer(map(Node.of, rows), _COLUMNS)
