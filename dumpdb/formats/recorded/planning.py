"""Plans the reading of what is new in a recording. Its journal and vitals only grow, and a run's files never change."""

import json
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa

from dumpdb.formats.arrow_tables import SCHEMAS, Run, table
from dumpdb.formats.interface import AwaitedTask, DumpPart, Plan, PlanContext, RowBatch
from dumpdb.formats.problems import Damaged, Problem, lost
from dumpdb.formats.recorded import layout, schemas
from dumpdb.formats.recorded.journal import JournalContents, read_journal
from dumpdb.formats.recorded.recorded_runs import Frame, RecordedRun, read_run
from dumpdb.formats.recorded.streams import batches
from dumpdb.sources.base import Source

_VITALS_AT_ONCE = 5000
_UNFINISHED = (
    "The recording has no end: the job is still running or was killed, or the recorder failed. "
    "Nothing is known of the steps after the last one in the table vitals. If it has gone on, ingest it again."
)


@dataclass
class _RecordingState:
    """What one ingest remembers for the next. It is stored as JSON, so the field names must stay."""

    sizes: list[int | None] = field(default_factory=list)  # Of the journal and the vitals file.
    steps: int = 0  # How many rows of vitals are stored.
    runs: dict[str, list[Any]] = field(default_factory=dict)  # The fields of each stored `Run`, by its number.
    frames: list[list[Any]] = field(default_factory=list)  # The stack frames; a frame's index is its id.


def plan(part: DumpPart, context: PlanContext) -> Plan:
    """Reads the journal again, and then the steps and the runs that are not stored yet."""
    source = context.source
    state = _RecordingState(**json.loads(context.state or "{}"))
    journal_path, vitals_path = (f"{part.name}.{suffix}" for suffix in (layout.JOURNAL, layout.VITALS))
    sizes = [stamp and stamp.size for stamp in source.stamps([journal_path, vitals_path])]
    if context.state and sizes == state.sizes and not context.revisit:
        return context.state
    state.sizes = sizes
    journal: JournalContents = yield AwaitedTask(partial(read_journal, source, journal_path))
    yield from _new_vitals(source, vitals_path, state, journal)
    yield from _new_runs(source, part.name, state, journal)
    if journal.steps is None and not any(problem.severity == "loss" for problem in journal.problems):
        journal.problems.append(Problem(journal_path, "loss", "unfinished_recording", _UNFINISHED))
    runs = [Run(*fields)._replace(told_worker=journal.worker) for fields in state.runs.values()]
    yield RowBatch(
        {
            "runs": table("runs", runs),
            "gauges": table("gauges", ((*gauge, journal.worker) for gauge in journal.gauges)),
            "problems": table("problems", journal.problems),
            "source_files": table("source_files", ((path, *about) for path, about in journal.sources.items())),
            "frames": table("frames", ((number, *frame) for number, frame in enumerate(state.frames))),
            **journal.tables,
        }
    )
    return json.dumps(asdict(state))


def _new_vitals(source: Source, path: str, state: _RecordingState, journal: JournalContents) -> Iterator[RowBatch]:
    """Yields the steps that are not stored yet, and updates `state.steps`.

    While the recording goes on, the file may be missing or end inside a batch, so that is not reported as damage.
    """
    known = state.steps
    count = 0
    waiting: list[pa.RecordBatch] = []

    def take_waiting() -> RowBatch:
        vitals = pa.Table.from_batches(waiting, schemas.VITALS_SCHEMA).combine_chunks()
        waiting.clear()
        return RowBatch({"vitals": pa.Table.from_arrays(vitals.columns, schema=SCHEMAS["vitals"])})

    try:
        for batch in batches(source, path, schemas.VITALS_SCHEMA):
            if count + len(batch) > known:
                waiting.append(batch[max(0, known - count) :])
            count += len(batch)
            if sum(map(len, waiting)) >= _VITALS_AT_ONCE:
                yield take_waiting()
        if count < (journal.steps or 0):
            raise Damaged("is cut short", "torn_file")
    except (Damaged, OSError) as error:
        is_yet_to_come = isinstance(error, Damaged | FileNotFoundError) and journal.steps is None
        if not is_yet_to_come:
            journal.problems.append(lost(path, error))
    state.steps = max(known, count)
    yield take_waiting()


def _new_runs(
    source: Source, name: str, state: _RecordingState, journal: JournalContents
) -> Generator[AwaitedTask | RowBatch, Any, None]:
    """Yields the rows of new runs, and requests to delete stored runs that the journal no longer lists."""
    if journal.steps is not None or not journal.problems:  # A damaged journal may omit runs that still exist.
        for number in [int(key) for key in state.runs if int(key) not in journal.runs]:
            del state.runs[str(number)]
            files = layout.ops_file(name, number), layout.values_file(name, number)
            yield RowBatch({"withdrawn": table("withdrawn", [(path, 0) for path in files])})
    graphs = {Run(*fields).graph_id for fields in state.runs.values()}
    # A row without a node keeps the stacks that are stored for its graph.
    yield RowBatch({"stacks": table("stacks", [(graph_id, None, None) for graph_id in graphs])})
    frames: dict[Frame, int] = {tuple(frame): number for number, frame in enumerate(state.frames)}
    for number in journal.runs:
        if str(number) in state.runs:
            continue
        found: RecordedRun | Problem = yield AwaitedTask(partial(_run_or_problem, source, name, number))
        if isinstance(found, Problem):
            journal.problems.append(found)
            continue
        state.runs[str(number)] = list(found.run)
        if (graph_id := found.run.graph_id) not in graphs:
            graphs.add(graph_id)
            stacks = [
                (graph_id, node, [frames.setdefault(frame, len(frames)) for frame in stack])
                for node, stack in found.stacks.items()
            ]
            found.tables["stacks"] = table("stacks", stacks)
        yield RowBatch(found.tables, files_read=1)
    state.frames = list(map(list, frames))


def _run_or_problem(source: Source, name: str, number: int) -> RecordedRun | Problem:
    try:
        return read_run(source, layout.ops_file(name, number), layout.values_file(name, number))
    except (Damaged, OSError) as error:
        return lost(layout.ops_file(name, number), error)
