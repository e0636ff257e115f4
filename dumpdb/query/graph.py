"""Looks up graph nodes by name, and finds all the nodes upstream or downstream of one."""

from collections.abc import Sequence

from dumpdb.errors import NotFoundError
from dumpdb.query.find import devices_named
from dumpdb.query.rows import Answer, Row
from dumpdb.query.session import Scope, Session

_COLUMNS = ("node_name", "device", "op_type", "dump", "run", "graph_id")


class Node(str):
    """A node of the graph. It is a string, the node's name, with attributes that say where the node is.

    Attributes:
        node_name: The name as a plain string.
        device: The device that the node is on.
        op_type: The node's op, or None if the dump does not say.
        dump, run: Where the node was found.
        graph_id: The key of its graph in the tables `nodes` and `edges`.
    """

    node_name: str
    device: str
    op_type: str | None
    dump: str
    run: int
    graph_id: int

    @classmethod
    def of(cls, row: Row) -> "Node":
        """Makes a Node from a row that has a column for each attribute."""
        node = cls(row.node_name)
        vars(node).update({column: row[column] for column in _COLUMNS})
        return node


def latest_node(session: Session, name: str, scope: Scope) -> list[Node]:
    """Finds a node by name in the latest run that has it. Returns one Node per device, or raises NotFoundError."""
    session.check(scope)
    graphless = session.rows(
        f"""
        SELECT _core_join_path(any_value(root), '') AS root FROM stored_runs JOIN stored_dumps USING (dump)
        WHERE {Scope.CONDITION} GROUP BY dump HAVING count(graph_id) = 0
        """,
        **scope.parameters,
    )
    has_graphs = session.value(f"SELECT count(graph_id) FROM stored_runs WHERE {Scope.CONDITION}", **scope.parameters)
    query = "FROM _core_latest_node($name, $dump, $run) ORDER BY device"
    if has_graphs and (found := session.rows(query, name=name, **scope.parameters)):
        return [Node.of(row) for row in found]
    if graphless:
        raise NotFoundError(
            f"{graphless[0].root} holds no partition graphs, so the place of '{name}' in the graph is unknown. "
            "Pass the step's RunMetadata with `dumpdb ingest --graphs FILE`."
        )
    raise NotFoundError(f"There is no node '{name}' in {scope}. {suggestion(session, name, 'nodes')}")


def locate_nodes(session: Session, names: Sequence[str], scope: Scope, device: str | None = None) -> list[list[Node]]:
    """Finds several nodes in the latest run that has them all, on `device` if it is given.

    Returns a list for each name, with one Node per device.
    """
    found = [latest_node(session, name, scope) for name in names]
    if device is None and len({(nodes[0].dump, nodes[0].run) for nodes in found}) == 1:
        return found
    devices = session.column("SELECT DISTINCT device FROM nodes")
    if device is not None:
        devices = devices_named(device, devices)
    latest = session.rows(
        f"""
        SELECT dump, run FROM stored_runs WHERE {Scope.CONDITION} AND graph_id IN (
            SELECT graph_id FROM nodes WHERE list_contains($names, node_name) AND list_contains($devices, device)
            GROUP BY graph_id HAVING count(DISTINCT node_name) = len($names)
        )
        ORDER BY coalesce(started, t0) DESC, dump, run DESC LIMIT 1
        """,
        names=list({nodes[0].node_name for nodes in found}),
        devices=devices,
        **scope.parameters,
    )
    if not latest:
        wanted = " and ".join(f"'{name}'" for name in names) + (f" on {device}" if device else "")
        raise NotFoundError(f"No run of {scope} has {wanted}. `dumpdb ni` tells where a node is.")
    shared = Scope(**latest[0])
    return [[node for node in latest_node(session, name, shared) if node.device in devices] for name in names]


def suggestion(session: Session, name: str, table: str) -> str:
    """Returns a "Did you mean" sentence for a name that was not found, from the column node_name of `table`."""
    candidates = session.column(
        f"""
        SELECT node_name FROM (SELECT DISTINCT node_name FROM {table})
        ORDER BY contains(node_name, $name) DESC, jaro_winkler_similarity(node_name, $name) DESC, node_name LIMIT 50
        """,
        name=name,
    )
    import difflib

    containing = [candidate for candidate in candidates if name in candidate]
    close = containing[:3] or difflib.get_close_matches(name, candidates)
    close = [candidate for candidate in close if candidate != name]
    return f"Did you mean {', '.join(close)}?" if close else "`dumpdb lt` lists the tensors."


def transitive(session: Session, macro: str, name: str, include_control: bool, scope: Scope) -> Answer[Node]:
    """Returns the nodes that the SQL macro `transitive_inputs` or `transitive_recipients` gives for a node."""
    start = latest_node(session, name, scope)[0]
    rows = session.rows(
        f"FROM {macro}($name, include_control := $control, dump := $dump, run := $run) ORDER BY node_name, device",
        name=name,
        control=include_control,
        dump=start.dump,
        run=start.run,
    )
    return Answer(map(Node.of, rows), _COLUMNS)
