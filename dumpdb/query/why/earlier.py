"""Follows an origin into earlier runs: a variable to the step that spoiled it, a carried tensor to its maker."""

from dataclasses import dataclass, field

from dumpdb.query.rows import Row
from dumpdb.query.why.causes import reads_variable
from dumpdb.query.why.explanation import Origin
from dumpdb.query.why.tracer import START_COLUMNS, Start, Tracer


@dataclass
class Lead:
    """Either earlier tensors to trace, or the last word on this origin."""

    starts: list[Start] = field(default_factory=list)
    verdict: Origin | None = None


def earlier_cause(tracer: Tracer, tensor: Row, origin: Origin) -> Lead:
    return (
        _spoiler(tracer, tensor, origin)
        if reads_variable(tensor.op_type)
        else Lead(_carried(tracer, tensor, origin.run))
    )


def _spoiler(tracer: Tracer, read: Row, origin: Origin) -> Lead:
    session = tracer.session
    history = session.rows(
        """
        WITH earlier AS (
            FROM why_reads WHERE timestamp <= $time AND holder IN (SELECT holder FROM why_reads WHERE node_name = $node)
        ),
        clean AS (
            SELECT any_value(holder) AS holder, max(run) FILTER (NOT bad) AS clean_run,
                coalesce(max(timestamp) FILTER (NOT bad AND is_whole), 0) AS whole_clean_time,
                coalesce(max(run) FILTER (NOT bad AND is_whole), 0) AS whole_clean_run
            FROM earlier
        )
        SELECT *, (SELECT min(run) FROM earlier WHERE bad AND timestamp > whole_clean_time) AS bad_run FROM clean
        """,
        time=read.timestamp,
        node=read.node_name,
    )[0]
    variable = history.holder or read.node_name
    writes = tracer.harms(
        "h.holder = $holder AND h.run >= $since AND h.timestamp < $time",
        holder=variable,
        since=history.whole_clean_run,
        time=read.timestamp,
    )
    if writes:
        return Lead(writes)
    if history.clean_run is None:
        cause = f"The variable {variable} was already bad when the dump began"
        return Lead(verdict=origin._replace(cause=cause, caveat="What spoiled it is not in the dump."))
    writers = session.rows(
        """
        SELECT r.run, w.node_name, w.op_type, w.device
        FROM (FROM handle_holders((SELECT list(DISTINCT graph_id) FROM why_runs)) WHERE writes_variable(op_type)) w
        JOIN why_runs r USING (graph_id)
        WHERE w.holder = $holder AND r.run BETWEEN $clean_run AND $bad_run
        ORDER BY r.run = $bad_run, r.run DESC, w.node_name LIMIT 1
        """,
        holder=variable,
        clean_run=min(history.clean_run, history.bad_run),
        bad_run=history.bad_run,
    )
    if not writers:
        cause = f"The variable {variable} turned bad after run {history.clean_run}"
        return Lead(verdict=origin._replace(cause=cause, caveat="No dumped run writes it, so the cause is not seen."))
    return Lead(
        verdict=origin._replace(
            **writers[0],
            cause=f"{writers[0].op_type} spoiled the variable {variable}, though no input of it was seen to be bad",
            caveat="The op dumps nothing itself; a run that was not dumped could also have spoiled the variable.",
            output_slot=None,
            occurrence=None,
        )
    )


def _carried(tracer: Tracer, tensor: Row, run: int) -> list[Start]:
    """The latest earlier value of each input that comes from an earlier run, if that is bad."""
    session = tracer.session
    condition = "f.carried = 'run' AND f.graph_id = $graph AND f.dst_node = $node"
    place = {"graph": tensor.graph_id, "node": tensor.node_name}
    if not session.value(f"SELECT count(*) FROM why_feeds f WHERE {condition}", **place):
        return []
    rows = session.rows(
        f"""
        SELECT {START_COLUMNS}
        FROM (FROM stored_tensors JOIN why_runs USING (run_id) WHERE run < $run) h JOIN why_series s USING (series_id)
        WHERE (s.node_name, s.output_slot) IN (SELECT (f.src_node, f.src_slot) FROM why_feeds f WHERE {condition})
        QUALIFY row_number() OVER (PARTITION BY s.node_name, s.output_slot ORDER BY h.timestamp DESC) = 1
            AND h.has_inf_or_nan
        ORDER BY h.timestamp
        """,
        run=run,
        **place,
    )
    return [Start(*row.values()) for row in rows if row.run == rows[0].run]
