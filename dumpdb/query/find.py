"""Selects rows of the table `data` for `find` and `list_tensors`.

A filter is the name of a built-in filter, a SQL condition or a Python function. Besides the rows, a search returns its
gaps: sentences on anything that could have hidden a match.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dumpdb.errors import InputError, NotFoundError
from dumpdb.query.datum import TIME_ORDER, Datum
from dumpdb.query.matches import Matches
from dumpdb.query.rows import Answer
from dumpdb.query.session import Scope, Session, matching

Predicate = Callable[[Datum, Any], Any]  # A filter in Python. It gets a Datum and its NumPy array.

DEFAULT_FILTER = "has_inf_or_nan"
# The columns that each order sorts by. Ties are in time order.
SORT_KEYS = {
    "timestamp": (),
    "dump_size": ("dump_size_bytes",),
    "op_type": ("op_type",),
    "tensor_name": ("tensor_name",),
}
_LOADABLE = "initialized IS NOT false AND coalesce(dtype NOT IN ('resource', 'variant'), true) OR NOT has_values"
# A debug op with mute_if_healthy dumps only bad tensors, so it cannot hide a match from these filters.
_NEVER_MUTED = ("has_inf_or_nan", "has_nan", "has_inf")
# A dataset handle has no statistics, but hides nothing: the batches that come out of it are dumped.
_DATASET = "coalesce(dtype = 'variant' AND regexp_matches(op_type, _core_name_pattern('dataset')), false)"
_NOTHING_STORED = "NOT has_values AND checksum IS NULL"
# The tensors for which a NULL statistic means "unknown". For others it means "there is none", like the maximum of a
# tensor that has no finite element.
_PARTLY_KNOWN = "NOT has_values OR has_inf_or_nan IS NULL OR dtype LIKE 'complex%'"
# Whether the database has such a tensor at all. DuckDB plans this much sooner than any query on `data`.
_ANY_PARTLY_KNOWN = """
    SELECT EXISTS (FROM stored_layouts WHERE NOT has_values OR dtype LIKE 'complex%')
        OR EXISTS (FROM stored_tensors WHERE has_inf_or_nan IS NULL)
"""


@dataclass(frozen=True)
class Selection:
    """Describes which rows of `data` to return, and in which order. Patterns match as by `re.match`."""

    scope: Scope = field(default_factory=Scope)
    filter: str | Predicate | None = None  # A filter's name, a SQL condition, or a callable of datum and tensor.
    where: str | None = None
    device: str | None = None
    node_names: str | None = None
    exclude_node_names: str | None = None
    op_types: str | None = None
    dtypes: str | None = None
    sort_by: str = "timestamp"
    reverse: bool = False
    first_n: int = 0  # 0 means all.


def listing(
    filter: str | Predicate | None, device_name: str | None, dump: str | None, run: int | None, **rest: Any
) -> Selection:
    """Builds the Selection for the arguments of `Database.list_tensors`."""
    if rest["exclude_node_names"] and not filter:
        raise InputError("--filter_exclude_node_names narrows a filter, and there is none. Give one with -f.")
    return Selection(Scope(dump, run), filter or None, device=device_name, **rest)


def select(session: Session, selection: Selection) -> Matches:
    """Returns the selected rows of `data`, not yet fetched, with the gaps that could have hidden a match.

    A filter that is a Python function is not applied here. The matches are then candidates, for `passing` to test.
    """
    session.check(selection.scope)
    if selection.first_n < 0:
        raise InputError(f"Cannot take the first {selection.first_n} rows. Give a number from 1, or 0 for all.")
    narrowed, parameters = _narrowing_sql(session, selection)
    keys = _sort_keys(selection)
    test = _filter_sql(session, selection)
    condition = f"{narrowed} AND {test}"
    if callable(selection.filter):
        loadable = f"{condition} AND ({_LOADABLE}) AND NOT ({_NOTHING_STORED})"
        found = Matches(session, loadable, parameters, keys, selection.reverse, 0)
        skipped = f"FROM _core_located_data() data WHERE {condition} AND {_NOTHING_STORED}"
        found.undecided += [
            f"The filter was not asked about tensors that {row.debug_op} has no values of; {row.advice}"
            for row in session.rows(f"SELECT DISTINCT debug_op, advice {skipped} ORDER BY 1", **parameters)
        ]
    else:
        found = Matches(session, condition, parameters, keys, selection.reverse, int(selection.first_n))
    if selection.where or isinstance(selection.filter, str):
        shown = selection.filter if isinstance(selection.filter, str) and not selection.where else "the condition"
        found.undecided += _undecided_gaps(session, narrowed, test, parameters, shown)
    found.gaps = session.missing_data_gaps(selection.scope) + found.undecided
    if not found:
        found.gaps += _gaps_of_empty_result(session, selection)
    return found


def _gaps_of_empty_result(session: Session, selection: Selection) -> list[str]:
    """Returns sentences on why an empty result may not prove that no tensor matches."""
    scope = selection.scope
    gaps: list[str] = []
    if selection.filter is not None or selection.where:
        gaps += session.column(
            "SELECT message FROM _core_search_gaps($dump, $run) ORDER BY dump, kind", **scope.parameters
        )
    return gaps + session.column(
        f"SELECT _core_empty_dump_message($scope) FROM stored_runs WHERE {Scope.CONDITION} "
        "HAVING bool_or(tensor_count > 0 OR $seeks_bad AND _core_mutes_healthy_tensors(graph_id)) IS NOT true",
        scope=str(scope),
        seeks_bad=isinstance(selection.filter, str) and selection.filter.lower() in _NEVER_MUTED,
        **scope.parameters,
    )


def passing(candidates: Answer[Datum], predicate: Predicate, first_n: int) -> Answer[Datum]:
    """Returns the candidates that `predicate` accepts. It loads one tensor at a time, and needs no connection."""
    found: Answer[Datum] = Answer([], candidates.columns, candidates.gaps)
    found.undecided = candidates.undecided
    for datum in candidates:
        if predicate(datum, datum.get_tensor()):
            found.append(datum)
            if len(found) == first_n:
                break
    return found


def check_test(session: Session, selection: Selection) -> None:
    """Raises if the selection's filter or `where` is not valid SQL on `data`. It reads no rows."""
    session.rows(f"FROM _core_located_data() data WHERE {_filter_sql(session, selection)} LIMIT 0")


def _filter_sql(session: Session, selection: Selection) -> str:
    """Returns the SQL condition for the selection's `where` and filter. A Python function as filter is left out."""
    # The line break ends any -- comment in the user's SQL.
    tests = [f"({selection.where}\n)"] if selection.where else []
    if isinstance(selection.filter, str):
        tests.append(_condition_sql(session, selection.filter))
    return f"({' AND '.join(tests) or 'true'})"


def _condition_sql(session: Session, text: str) -> str:
    """Returns the SQL for a filter given as text. A single word must be a filter's name, a column or a boolean."""
    if not text.isidentifier():
        return f"({text}\n)"
    names = session.column("SELECT filter_name FROM filters")
    if text.lower() in names:
        return f"(_core_passes_{text.lower()}(data))"
    if text.lower() in ("true", "false", *session.connection.table("data").columns):
        return f"({text})"
    import difflib

    close = difflib.get_close_matches(text.lower(), names, 1)
    hint = f"Did you mean {close[0]}? " if close else ""
    raise NotFoundError(f"There is no filter named '{text}'. {hint}The filters are {', '.join(names)}.")


def _narrowing_sql(session: Session, selection: Selection) -> tuple[str, dict[str, Any]]:
    """Returns a condition for the selection's scope, device and patterns, and the parameters that it needs."""
    conditions = [Scope.CONDITION]
    parameters = selection.scope.parameters

    def among(column: str, name: str, values: list[str], negated: bool = False) -> None:
        """Adds the condition that `column` is one of `values`, which become the parameter `name`."""
        operator = "NOT IN" if negated else "IN"
        conditions.append(f"{column} {operator} (SELECT unnest(${name}::VARCHAR[]))")
        parameters[name] = values

    def distinct(column: str, table: str) -> list[Any]:
        return session.column(f"SELECT DISTINCT {column} FROM {table}")

    if selection.device is not None:
        known_devices = distinct("device", "(FROM stored_series UNION ALL BY NAME FROM stored_nodes)")
        among("device", "devices", devices_named(selection.device, known_devices))
    if selection.node_names:
        among("node_name", "included", matching(selection.node_names, distinct("node_name", "stored_layouts")))
    if selection.exclude_node_names:
        excluded = matching(selection.exclude_node_names, distinct("node_name", "stored_layouts"))
        among("node_name", "excluded", excluded, negated=True)
    if selection.op_types:
        among("op_type", "op_types", matching(selection.op_types, distinct("op_type", "stored_series")))
    if selection.dtypes:
        # tfdbg calls NumPy's object type string.
        dtypes = matching(selection.dtypes, [*distinct("dtype", "stored_layouts"), "string"])
        among("dtype", "dtypes", ["object" if name == "string" else name for name in dtypes])
    return " AND ".join(conditions), parameters


def devices_named(wanted: str, devices: list[str]) -> list[str]:
    """Returns the devices that `wanted` names: by their full name, or by a suffix such as `cpu:1` in any case."""
    short = {device: device.replace("device:", "") for device in (wanted, *devices)}  # TensorFlow has both spellings.
    ending = re.compile(rf"(^|[/:]){re.escape(short[wanted].lstrip('/'))}$", re.IGNORECASE)
    found = [wanted] if wanted in devices else [device for device in devices if ending.search(short[device])]
    if not found:
        known = ", ".join(sorted(filter(None, devices))) or "none by name"
        raise NotFoundError(f"There is no device '{wanted}'. The devices are: {known}.")
    return found


def _sort_keys(selection: Selection) -> list[str]:
    if selection.sort_by not in SORT_KEYS:
        raise InputError(f"Cannot sort by '{selection.sort_by}'. Choose one of {', '.join(SORT_KEYS)}.")
    return [*SORT_KEYS[selection.sort_by], *TIME_ORDER.split(", ")]


def _undecided_gaps(session: Session, narrowed: str, test: str, parameters: dict[str, Any], shown: str) -> list[str]:
    """Returns sentences that count the tensors for which `test` is NULL because a statistic is unknown.

    A tensor does not count if another debug op dumped it too, and `test` has an answer for that row.
    """
    partly_known = _PARTLY_KNOWN
    if "op_type" in test.lower():
        partly_known += " OR op_type IS NULL"
    elif not session.value(_ANY_PARTLY_KNOWN):
        return []
    undecided = (
        f"FROM _core_located_data() data WHERE {narrowed} AND {test} IS NULL AND ({partly_known}) AND NOT {_DATASET}"
    )
    if not session.value(f"SELECT 1 {undecided} LIMIT 1", **parameters):
        return []
    return session.column(
        f"""
        SELECT _core_undecided_message(count(*), kind, $question, bool_and(measured), any_value(advice))
        FROM (SELECT *, if(has_values AND measured, dtype, debug_op) AS kind {undecided}) unknown
        ANTI JOIN (FROM _core_located_data() data WHERE {test} IS NOT NULL) known
            USING (dump, run, device, node_name, output_slot, occurrence)
        GROUP BY kind ORDER BY kind
        """,
        question=f"would pass {shown}",
        **parameters,
    )
