"""The rows for a run that differs: origins first, and then their consequences."""

from collections import Counter
from typing import NamedTuple

from dumpdb.query.datum import Datum
from dumpdb.query.diff.measures import Comparison
from dumpdb.query.diff.origins import Upstream
from dumpdb.query.rows import Answer, Row, rows_of
from dumpdb.query.session import Session

COLUMNS = (
    *("run", "node_name", "op_type", "role", "changes", "max_abs_error", "max_rel_error", "cosine_similarity"),
    *("tensor_name", "output_slot", "debug_op", "occurrence", "differing_occurrences", "differing_input", "compared"),
    *("run_b", "op_type_b", "dtype_a", "dtype_b", "shape_a", "shape_b", "device_a", "device_b"),
    *("nan_count_a", "nan_count_b"),
)


class Difference(NamedTuple):
    a: Datum
    b: Datum
    comparison: Comparison


def findings(session: Session, step: int, differences: list[Difference]) -> Answer[Row]:
    """One row for each watched tensor, at the first occurrence that differs."""
    upstream_a = Upstream(session, "a", step, [found.a for found in differences])
    upstream_b = Upstream(session, "b", step, [found.b for found in differences])
    counts = Counter((found.a.device, found.a.watch_key) for found in differences)
    firsts: dict[tuple[str, str], Difference] = {}
    for found in differences:
        firsts.setdefault((found.a.device, found.a.watch_key), found)
    rows = []
    for key, (a, b, comparison) in firsts.items():
        culprit = upstream_a.differing_input(a) or upstream_b.differing_input(b)
        role = "consequence" if culprit else "origin" if upstream_a.knows(a) or upstream_b.knows(b) else "unknown"
        retyped = ["dtype"] if a.dtype and b.dtype and a.dtype != b.dtype else []
        rows.append(
            (
                *(a.run, a.node_name, a.op_type or b.op_type, role, ", ".join([*comparison.changes, *retyped])),
                *(comparison.max_abs_error, comparison.max_rel_error, comparison.cosine_similarity),
                *(a.tensor_name, a.output_slot, a.debug_op, a.occurrence, counts[key], culprit, comparison.compared),
                *(b.run, b.op_type, a.dtype, b.dtype, a.shape, b.shape, a.device, b.device, a.nan_count, b.nan_count),
            )
        )
    answer = rows_of(COLUMNS, rows)
    answer.sort(key=lambda row: row.role == "consequence")
    return answer
