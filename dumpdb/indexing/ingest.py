"""Runs an ingest: searches each root for parts, reads what is new in them, and stores the rows."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import duckdb

from dumpdb.errors import InputError, StoreError, warn
from dumpdb.formats import all_formats, format_named
from dumpdb.formats.arrow_tables import SCHEMAS
from dumpdb.formats.interface import DumpPart, PlanContext, RowBatch, UserGraph
from dumpdb.formats.problems import Problem, vanished
from dumpdb.indexing.cluster import chosen_workers
from dumpdb.indexing.dump_names import dump_name
from dumpdb.indexing.executors import Workers
from dumpdb.indexing.part_search import Discovery, discover
from dumpdb.indexing.replacement import DumpComparison, retire_replaced
from dumpdb.indexing.scheduler import Job, Scheduler
from dumpdb.indexing.summary import FileCounter, IngestSummary, OnProgress
from dumpdb.sources import open_source, shown
from dumpdb.sources.base import FileStamp, join, reason
from dumpdb.store import empty, memory
from dumpdb.store.file import Store, write_errors
from dumpdb.store.writer import Writer

if TYPE_CHECKING:
    from distributed import Client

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


@dataclass(frozen=True)
class Options:
    """The options of an ingest. `dumpdb.ingest` documents them."""

    name: str | None = None
    graphs: str | os.PathLike[str] | Sequence[bytes] | None = None  # A RunMetadata file, or serialized graphs.
    stats: bool = True
    jobs: int | None = None
    executor: "Executor | Client | None" = None
    on_progress: OnProgress | None = None
    scheduler: str | None = None  # The address of a Dask scheduler.

    def checked(self, roots: Sequence[str]) -> "Options":
        """Returns these options, or raises InputError if they do not suit the roots."""
        if self.name is not None and (len(roots) > 1 or not self.name):
            raise InputError("A name is for one root, and cannot be empty. Ingest each root on its own.")
        return self


def index(store: Store, roots: Sequence[str], options: Options) -> list[IngestSummary]:
    """Ingests each root as a dump, and returns a summary of each."""
    graph = load_given_graph(options.checked(roots))
    with chosen_workers(options.jobs, options.executor, options.scheduler) as pool:
        # Every root is checked before the database is touched.
        found = [discover(open_source(root), pool.executor) for root in roots]
        for root, discovery in zip(roots, found, strict=True):
            discovery.require_dump(shown(root))
        if store.path and not os.path.exists(store.path) and all(discovery.is_tiny() for discovery in found):
            store.block_bytes = empty.SMALL_BLOCK_BYTES
        with writing(store) as connection:
            return [
                index_dump(connection, root, discovery, pool, options, graph)
                for root, discovery in zip(roots, found, strict=True)
            ]


@contextmanager
def writing(store: Store) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yields a connection for writing, and turns DuckDB's failures into errors that say what to do."""
    try:
        with write_errors(store), store.writing() as connection:
            yield connection
    except (RuntimeError, duckdb.InvalidInputException) as error:
        # DuckDB's forms of Ctrl-C: during a query, and while Python hands it rows.
        if str(error) == "Query interrupted" or "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from None
        raise


def load_given_graph(options: Options) -> UserGraph | None:
    """Reads the `graphs` option: the user's graph for runs that were dumped without one. Returns None if unset."""
    if options.graphs is None:
        return None
    read = next(dump_format.read_given_graph for dump_format in all_formats() if dump_format.read_given_graph)
    if not isinstance(options.graphs, str | os.PathLike):
        return read(options.graphs, "The list of graphs")
    path = os.fspath(options.graphs)
    try:
        serialized = Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {reason(error)}. Give a serialized RunMetadata.") from error
    return read(serialized, path)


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
