"""Switches off the passes of DuckDB's query optimizer that cost dumpdb's long queries more than they save."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import duckdb

_COSTLY_PASSES = (
    "join_order",
    "build_side_probe_side",
    "statistics_propagation",
    "compressed_materialization",
    "common_subplan",
    "common_subexpressions",
    "projection_pullup",
    "projection_placement",
    "self_join_aggregate",
    "cte_filter_pusher",
)
_PASSES_FOR_FEW_ROWS = ("cte_inlining", "unused_columns", "filter_pushdown")


@contextmanager
def as_written(connection: duckdb.DuckDBPyConnection, has_few_rows: bool = False) -> Iterator[None]:
    """Runs the queries of the block with their joins as written. Each join must have its smaller side on the right.

    DuckDB takes longer to rearrange a long query than to run it, and knows nothing of the sizes of CTEs and streams.
    With `has_few_rows`, it keeps only the three passes that save more than they cost there.
    """
    passes = connection.execute("FROM duckdb_optimizers()").fetchall()  # They differ between versions of DuckDB.
    unwanted = [
        name for (name,) in passes if (name not in _PASSES_FOR_FEW_ROWS if has_few_rows else name in _COSTLY_PASSES)
    ]
    try:
        connection.execute(f"SET disabled_optimizers = '{','.join(unwanted)}'")
        yield
    finally:
        with suppress(duckdb.TransactionException, duckdb.InvalidInputException):  # In a transaction that has failed.
            connection.execute("RESET disabled_optimizers")
