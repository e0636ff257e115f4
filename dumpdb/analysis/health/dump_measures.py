"""Builds the SQL that gives `health` its measures, such as gradient norms, for dumps that have no recorded vitals.

SQL computes all of these measures from the tensors' statistics, except the counts of dead and saturated units. Those
counts need the tensors' values, which are loaded here.
"""

from collections.abc import Iterator
from contextlib import suppress

from dumpdb.errors import DumpdbError
from dumpdb.query.datum import Datum, query_data
from dumpdb.query.session import Session
from dumpdb.store.scripts import literal

MEASURE_CTE_NAMES = "'asked', 'dumped'"  # The CTEs that `measure_ctes` defines, written as a macro's arguments.
_NO_MEASURES = """
    SELECT NULL::VARCHAR AS dump, NULL::INTEGER AS worker, NULL::INTEGER AS step, NULL::VARCHAR AS subject,
        NULL::VARCHAR AS measure, NULL::DOUBLE AS value, NULL::VARCHAR AS layer
    WHERE false
"""


def measure_ctes(session: Session, dump: str | None, counts_units: bool) -> str:
    """Returns the SQL of two CTEs: `asked` lists the dumps, and `dumped` has the measures of those without vitals.

    With `counts_units`, it first loads activations and counts their dead and saturated units. If every dump has vitals,
    `dumped` is simply empty, since DuckDB takes longer to plan the real CTE than to run the rest of the query.
    """
    asked = _asked_cte(dump)
    if not session.value(f"WITH {asked} SELECT count(*) FROM _health_steps_without_vitals('asked')"):
        return f"{asked}, dumped AS ({_NO_MEASURES})"
    units = counted_units_query(session, dump, counts_units)
    return f"{asked}, dumped AS MATERIALIZED (FROM _health_dumped_measures('asked') UNION ALL ({units}))"


def counted_units_query(session: Session, dump: str | None, counts_units: bool) -> str:
    """Counts dead and saturated units if asked to, and returns a query that gives the counts as rows of measures."""
    query = f"WITH {_asked_cte(dump)} FROM _health_countable_activations('asked')"
    activations = query_data(session, query) if counts_units else []
    rows = [f"({', '.join(map(literal, row))})" for activation in activations for row in _idle_unit_rows(activation)]
    if not rows:
        return _NO_MEASURES
    return f"""
        SELECT * REPLACE (worker::INTEGER AS worker, value::DOUBLE AS value, layer::VARCHAR AS layer)
        FROM (VALUES {", ".join(rows)}) counts(dump, worker, step, subject, measure, value, layer)
    """


def _asked_cte(dump: str | None) -> str:
    return f"asked AS MATERIALIZED (FROM _health_selected_dumps({literal(dump)}::VARCHAR))"


def _idle_unit_rows(activation: Datum) -> Iterator[tuple[str | int | None, ...]]:
    """Yields two rows of measures: the number of dead or saturated units of an activation, and their share.

    It yields none if the values cannot be loaded, as when the dump has moved. The rules then say that they cannot tell.
    """
    from dumpdb.formats.units import FEWEST_SAMPLES, IDLE_KINDS, NUMPY_REDUCTIONS, count_idle_units

    unit_count = activation.shape[-1]
    if activation.element_count < FEWEST_SAMPLES * unit_count:
        return
    kind = IDLE_KINDS[activation.curve]
    with suppress(DumpdbError):
        samples = activation.get_tensor().reshape(-1, unit_count).astype("float32")
        idle_count = int(count_idle_units(samples, activation.curve, NUMPY_REDUCTIONS))
        where = activation.dump, activation.worker, activation.step, activation.subject
        yield *where, f"{kind}_units", str(idle_count), activation.layer
        yield *where, f"{kind}_share", str(idle_count / unit_count), activation.layer  # `literal` takes no float.
