"""Ingests one dump, once its parts are found and the database is open."""

import time
from collections.abc import Sequence
from functools import partial
from typing import cast

import duckdb

from dumpdb.errors import warn
from dumpdb.formats import format_named
from dumpdb.formats.arrow_tables import SCHEMAS
from dumpdb.formats.interface import DumpPart, PlanContext, RowBatch, UserGraph
from dumpdb.formats.problems import Problem, vanished
from dumpdb.indexing.dump_names import dump_name
from dumpdb.indexing.executors import Workers
from dumpdb.indexing.options import Options
from dumpdb.indexing.part_search import Discovery
from dumpdb.indexing.replacement import DumpComparison, retire_replaced
from dumpdb.indexing.scheduler import Job, Scheduler
from dumpdb.indexing.summary import FileCounter, IngestSummary
from dumpdb.sources import shown
from dumpdb.sources.base import FileStamp, join
from dumpdb.store.writer import Writer

_TOTALS = """
    FROM (SELECT count(*) AS runs FROM stored_runs WHERE dump = $1),
    (
        SELECT
            count(*) AS tensors,
            coalesce(sum(dump_size_bytes), 0) AS size_bytes,
            count(*) FILTER (has_inf_or_nan) AS bad_tensors
        FROM stored_tensors WHERE run_id IN (SELECT run_id FROM stored_runs WHERE dump = $1)
    ),
    (
        SELECT count(*) FILTER (severity = 'note') AS notes, count(*) FILTER (severity = 'loss') AS losses
        FROM stored_problems WHERE dump = $1
    ),
    (SELECT count(*) AS steps_with_vitals FROM stored_vitals JOIN stored_parts USING (part_id) WHERE dump = $1)
"""


def index_dump(
    connection: duckdb.DuckDBPyConnection,
    root: str,
    discovery: Discovery,
    pool: Workers,
    options: Options,
    graph: UserGraph | None,
    only: Sequence[DumpPart] | None = None,
) -> IngestSummary:
    """Ingests one dump: reads what is new in the parts that were found, or just in those that `only` lists."""
    began = time.perf_counter()
    location = discovery.source.location
    name = dump_name(connection, shown(root), location, options.name)
    replaced = retire_replaced(connection, name, discovery)
    for earlier in replaced:
        warn(
            f"{shown(root)} holds a new training: none of the files that were indexed is left. "
            f"The earlier one is kept as '{earlier}', and is left out of answers unless you name it."
        )
    comparison = DumpComparison(connection, name, discovery)
    parts = comparison.parts_to_read(discovery.parts if only is None else only)
    gone = comparison.gone
    writer = Writer(connection, name, location, SCHEMAS)
    progress = FileCounter(len(parts), options.on_progress)
    tensors_before = 0 if writer.is_new else _totals(connection, name)["tensors"]
    problems = discovery.problems
    if graph:
        writer.give_graph(graph.graph_id, graph.tables)
        problems = problems + graph.problems

    def job(part: DumpPart) -> Job:
        known = writer.part(part.format, part.directory, part.name)

        def on_rows(rows: RowBatch) -> None:
            writer.add(known.part_id, rows.tables)
            progress.read(rows.files_read)

        context = PlanContext(
            source=discovery.source.within(part.directory),
            links=discovery.links,
            statistics=options.stats,
            state=known.state,
            revisit=known.has_problems or graph is not None,
            indexed=lambda: cast(dict[str, FileStamp | None], writer.indexed_files(known.part_id, options.stats)),
            on_gone=lambda path: gone.append(join(part.directory, path)),
        )
        on_done = partial(writer.finish_part, known.part_id, part.format, part.directory, part.name)
        return Job(
            format_named(part.format).plan(part, context), partial(progress.planned, known.part_id), on_rows, on_done
        )

    Scheduler(pool).run(map(job, parts))
    if gone:
        problems = [*problems, vanished(gone)]
    writer.finish(map(_storable, problems))
    totals = _totals(connection, name)
    return IngestSummary(
        dump=name,
        root=location,
        new_tensors=totals["tensors"] - tensors_before,
        seconds=time.perf_counter() - began,
        replaced=replaced,
        **totals,
    )


def _storable(problem: Problem) -> list[str]:
    """Returns a problem's path, severity, kind and message, escaping the bytes of file names that are not UTF-8."""
    texts = problem.path, problem.severity, problem.kind, problem.message
    return [text.encode(errors="backslashreplace").decode() for text in texts]


def _totals(connection: duckdb.DuckDBPyConnection, dump: str) -> dict[str, int]:
    """Counts a dump's stored runs, tensors, bytes, problems and steps. The keys are fields of IngestSummary."""
    result = connection.execute(_TOTALS, [dump])
    names = [name for name, *_ in result.description]
    return dict(zip(names, result.fetchall()[0], strict=True))
