"""Finds the dumps of one tensor by its name."""

import re

from dumpdb.errors import NotFoundError
from dumpdb.query.datum import Datum, select_data
from dumpdb.query.find import devices_named
from dumpdb.query.graph import suggestion
from dumpdb.query.rows import Answer
from dumpdb.query.session import Scope, Session

_NAME = re.compile(r"(?P<node>.+?)(?::(?P<slot>[0-9]{1,9})(?::(?P<debug_op>\w+))?)?", re.DOTALL)


def tensor_dumps(session: Session, name: str, scope: Scope, device: str | None = None) -> Answer[Datum]:
    """The dumps of a node's first output, a tensor or a watch key in the latest run that has any, in time order.

    Unless the name has a debug op, the values are preferred to summaries of them.
    """
    session.check(scope)
    parts = _NAME.fullmatch(name)
    node, slot, debug_op = parts.groups() if parts else (name, None, None)
    devices = (
        None if device is None else devices_named(device, session.column("SELECT DISTINCT device FROM stored_series"))
    )
    named = """
        node_name = $node AND ($slot IS NULL OR output_slot = $slot) AND ($debug_op IS NULL OR debug_op = $debug_op)
        AND ($devices IS NULL OR list_contains($devices::VARCHAR[], device))
    """
    parameters = {"node": node, "slot": slot and int(slot), "debug_op": debug_op, "devices": devices}
    latest = session.rows(
        f"""
        SELECT dump, run, output_slot, debug_op FROM data WHERE {named} AND {Scope.CONDITION}
        ORDER BY timestamp - rel_timestamp DESC, dump, run DESC, output_slot, has_values DESC, debug_op DESC LIMIT 1
        """,
        **parameters,
        **scope.parameters,
    )
    if not latest:
        raise NotFoundError(f"There is no dump of '{name}' in {scope}. {suggestion(session, node, 'stored_layouts')}")
    dump, run, parameters["slot"], parameters["debug_op"] = latest[0].values()
    return select_data(session, f"{named} AND {Scope.CONDITION}", parameters | Scope(dump, run).parameters)
