"""Plans one ingest of one file set: reads what is new, runs the passes of infer/, and yields the rows."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dumpdb.formats.arrow_tables import Run, table
from dumpdb.formats.debugger_v2 import file_sets
from dumpdb.formats.debugger_v2.decode.definitions import Definitions, find_peer_sets, read_definitions
from dumpdb.formats.debugger_v2.decode.execution_log import ExecutionLog, LogUpdate, read_log
from dumpdb.formats.debugger_v2.decode.stacks import SourceTexts
from dumpdb.formats.debugger_v2.decode.traces import TraceChunk, TraceTemplate, read_traces
from dumpdb.formats.debugger_v2.incremental.cursor import Cursor, FileSetState, fingerprint, has_only_grown, state_text
from dumpdb.formats.debugger_v2.incremental.tensor_rows import ExecutionRows, SealedTraces, TraceRows
from dumpdb.formats.debugger_v2.infer.coverage import find_coverage_gaps
from dumpdb.formats.debugger_v2.infer.missing_data import find_missing_data
from dumpdb.formats.debugger_v2.infer.program import Program, infer_program
from dumpdb.formats.debugger_v2.infer.step_graphs import BuiltGraph, BuiltGraphs, step_graphs
from dumpdb.formats.interface import AwaitedTask, DumpPart, Plan, PlanContext, RowBatch
from dumpdb.formats.problems import Problem
from dumpdb.sources.base import FileStamp, Source

_MAX_PROBLEMS = 1000


@dataclass
class _FileSet:
    """A file set as it was when this ingest began. What is appended later is left to the next ingest."""

    source: Source
    name: str
    stamps: dict[str, FileStamp]  # By path, for each file that the set's rows depend on.
    peer_sets: list[str]  # The other sets that some of those files belong to.

    @property
    def executions_path(self) -> str:
        return f"{self.name}.{file_sets.EXECUTIONS}"

    @property
    def traces_path(self) -> str:
        return f"{self.name}.{file_sets.TRACES}"

    @property
    def sizes(self) -> dict[str, int]:
        return {path: stamp.size for path, stamp in self.stamps.items()}

    def size(self, path: str) -> int:
        """Returns the size of a file, or 0 if it is missing."""
        return self.sizes.get(path, 0)


@dataclass
class _LoadedProgram:
    """The program as the files now describe it, and what can be reused from the last ingest."""

    program: Program
    update: LogUpdate
    definitions: Definitions
    texts: SourceTexts | None  # None if the source files were not read again.
    fingerprints: dict[str, int]
    # From the cursor, if it is still valid:
    log_start: int = 0  # The offset after the sealed executions.
    sealed_value_count: int = 0
    log_layouts_hash: int | None = None
    sealed_traces: SealedTraces | None = None
    built_graphs: BuiltGraphs = field(default_factory=dict)


def plan(part: DumpPart, context: PlanContext) -> Plan:
    """Yields the work and the rows of one file set, and returns the state to store for the next ingest."""
    files: _FileSet = yield AwaitedTask(partial(_list_files, context.source, part.name))
    previous = None if context.state is None else FileSetState.parse(context.state)
    if context.state is not None and previous and files.stamps.items() <= previous.stamps.items():
        # No file is new or changed. Reading the set again would drop the rows of any that were deleted.
        for path in previous.stamps.keys() - files.stamps:
            context.on_gone(path)
        return context.state

    loaded: _LoadedProgram = yield AwaitedTask(partial(_load_program, files, previous))
    program = loaded.program
    traces = TraceRows(program, files.traces_path)
    traces_start = traces.resume(loaded.sealed_traces) if loaded.sealed_traces else 0
    sealed_traces = yield from _trace_rows(files, traces, traces_start, program.problems)
    program.facts.traced = traces.counts.facts()

    executions = ExecutionRows(program, traces.placement, files.executions_path)
    log_start = yield from _execution_rows(files, loaded, executions)
    if previous:
        reread = [(files.executions_path, log_start), (files.traces_path, traces_start)]
        yield RowBatch({"withdrawn": table("withdrawn", reread)})

    built_graphs: BuiltGraphs = {}
    yield from _step_rows(program, traces, loaded.built_graphs, built_graphs)
    cursor = _next_cursor(loaded, executions, sealed_traces, built_graphs)

    def last_rows() -> RowBatch:
        problems = table("problems", _all_problems(files, program, traces))
        return RowBatch(program.code.tables(loaded.texts) | {"problems": problems})

    state: str = yield AwaitedTask(partial(state_text, files.stamps, cursor), last_rows)
    return state


def _list_files(source: Source, name: str) -> _FileSet:
    paths = [path for path in source.scan("").files if file_sets.file_set_names([path])]
    stamps = {str(path): stamp for path, stamp in zip(paths, source.stamps(paths), strict=True) if stamp}
    peer_sets = find_peer_sets(source, name, {path: stamp.size for path, stamp in stamps.items()})
    needed = [f"{name}.{suffix}" for suffix in file_sets.SUFFIXES]
    for suffix in (file_sets.GRAPHS, file_sets.SOURCE_FILES, file_sets.STACK_FRAMES):
        needed += [f"{peer}.{suffix}" for peer in peer_sets]
    return _FileSet(source, name, {path: stamps[path] for path in needed if path in stamps}, peer_sets)


def _load_program(files: _FileSet, previous: FileSetState | None) -> _LoadedProgram:
    """Reads the definitions and the executions, or only the new executions if the cursor has the rest."""
    source = files.source
    growing = files.executions_path, files.traces_path
    fingerprints = {path: fingerprint(source, path, files.size(path)) for path in growing}
    old_stamps = previous.stamps if previous else {}
    cursor = previous.cursor() if previous else None
    if cursor and not all(
        has_only_grown(source, path, old_stamps.get(path), files.stamps.get(path), cursor.fingerprints[path])
        for path in growing
    ):
        cursor = None

    def load(definitions: Definitions, texts: SourceTexts | None, log: ExecutionLog, offset: int) -> _LoadedProgram:
        path = files.executions_path
        update = read_log(source, path, offset, files.size(path), definitions.code, log)
        return _LoadedProgram(infer_program(definitions, update, path), update, definitions, texts, fingerprints)

    changed = {path for path, _ in old_stamps.items() ^ files.stamps.items()}
    if cursor and changed.issubset(growing) and not cursor.definitions.had_read_error:
        loaded = load(cursor.definitions, None, cursor.log, cursor.log_end)
        loaded.log_start = cursor.log_end
        loaded.sealed_value_count = len(cursor.log.sizes)
        loaded.log_layouts_hash = cursor.log_layouts_hash
        loaded.built_graphs = cursor.built_graphs
    else:
        # The stacks of executions are numbered after those of graphs, so new definitions need a new log.
        definitions, texts = read_definitions(source, files.name, files.peer_sets, files.sizes)
        loaded = load(definitions, texts, ExecutionLog(), 0)
    if cursor:
        loaded.sealed_traces = cursor.traces
    return loaded


def _trace_rows(
    files: _FileSet, traces: TraceRows, start: int, problems: list[Problem]
) -> Generator[AwaitedTask | RowBatch, Any, SealedTraces]:
    """Yields the tasks and rows that read the traces from the offset `start` on.

    Adds any damage to `problems`. Returns the state that lets the next ingest skip the traces of finished steps.
    """
    templates: dict[int, TraceTemplate] = {}
    size = files.size(files.traces_path)
    offset = start if start < size else None

    def add(chunk: TraceChunk, chunk_offset: int) -> RowBatch:
        if chunk.problems:  # Seal before the damage, so that the next ingest checks whether it is still there.
            traces.seal(chunk_offset)
        problems.extend(chunk.problems)
        return traces.add(chunk)

    add_previous = None  # Each chunk is turned into rows while the next is read.
    while offset is not None:
        read = partial(read_traces, files.source, files.traces_path, offset, size, templates)
        chunk: TraceChunk = yield AwaitedTask(read, add_previous)
        add_previous = partial(add, chunk, offset)
        templates |= chunk.new_templates
        offset = chunk.next_offset
    if add_previous:
        yield add_previous()
    return traces.seal(size)


def _execution_rows(
    files: _FileSet, loaded: _LoadedProgram, executions: ExecutionRows
) -> Generator[AwaitedTask | RowBatch, Any, int]:
    """Yields the rows of the new executions, or of all if stored rows are stale. Returns their starting file offset."""
    sealed_count = loaded.sealed_value_count
    if not sealed_count or executions.layouts_hash(sealed_count) == loaded.log_layouts_hash:
        yield from executions.rows(loaded.update.values, sealed_count)
        return loaded.log_start
    # Later records have changed the layouts of sealed rows, as by renaming an op. All rows must be replaced.
    path = files.executions_path
    code = loaded.program.code
    update: LogUpdate = yield AwaitedTask(
        partial(read_log, files.source, path, 0, files.size(path), code, ExecutionLog())
    )
    yield from executions.rows(update.values, 0)
    return 0


def _step_rows(
    program: Program, traces: TraceRows, stored: Mapping[str, BuiltGraph], built: BuiltGraphs
) -> Iterator[RowBatch]:
    """Yields the tables of each distinct graph, and then one row of `runs` for each step."""
    timeline = traces.timeline
    boundaries = timeline.boundaries()
    steps = np.searchsorted(np.array(boundaries, np.int64), program.log.times, "right")
    first_times = program.log.times[:1].tolist()
    if timeline.state.first_time is not None:
        first_times.append(timeline.state.first_time)
    if first_times and boundaries:  # The first step must begin before the second.
        first_times.append(boundaries[0] - 1)
    start_times = [min(first_times, default=program.started), *boundaries]

    function_runs = timeline.function_runs_by_step(boundaries)
    graphs = step_graphs(program, traces.placement, traces.counts, steps, function_runs, stored, built)
    runs = []
    for started, (graph_id, tables) in zip(start_times, graphs, strict=True):
        runs.append(Run(started, graph_id))
        if tables:
            yield RowBatch(tables)
    yield RowBatch({"runs": table("runs", runs)})


def _all_problems(files: _FileSet, program: Program, traces: TraceRows) -> list[Problem]:
    problems = _capped([*program.problems, *find_missing_data(files.name, files.sizes, program, traces.timeline)])
    if all(problem.severity != "loss" for problem in problems):  # Missing data would be mistaken for a gap in coverage.
        records_calls = bool(program.executions) or not files.peer_sets
        problems += find_coverage_gaps(files.name, program, traces.timeline, traces.counts.counts(), records_calls)
    return problems


def _capped(problems: list[Problem]) -> list[Problem]:
    """Removes duplicates and keeps `_MAX_PROBLEMS` problems, plus one that counts the rest.

    Problems without a time concern the whole file set, and come first.
    """
    distinct = sorted(dict.fromkeys(problems), key=lambda problem: problem.timestamp is not None)
    if len(distinct) <= _MAX_PROBLEMS:
        return distinct
    message = f"{len(distinct) - _MAX_PROBLEMS:,} more problems of this file set are not listed."
    return [*distinct[:_MAX_PROBLEMS], Problem("", "loss", "more_problems", message)]


def _next_cursor(
    loaded: _LoadedProgram, executions: ExecutionRows, sealed_traces: SealedTraces, built_graphs: BuiltGraphs
) -> Cursor:
    program = loaded.program
    # The last execution is never sealed, since its offset is known and its end is not.
    count = min(program.finished_count, max(loaded.update.undamaged_count - 1, 0))
    log = program.log.head(count)
    log_end = int(program.log.offsets[count]) if count else 0
    layouts_hash = executions.layouts_hash(len(log.sizes))
    return Cursor(loaded.fingerprints, loaded.definitions, log, log_end, layouts_hash, sealed_traces, built_graphs)
