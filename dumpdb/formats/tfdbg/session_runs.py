"""Reads the metadata files of a run directory into its runs (calls of Session.run) and the graph of each."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse
from typing import NamedTuple

import pyarrow as pa

from dumpdb.errors import InputError
from dumpdb.formats.arrow_tables import NO_PROBLEMS, Run, table
from dumpdb.formats.interface import RowBatch, SharedRows, UserGraph
from dumpdb.formats.problems import Damaged, Problem, lost
from dumpdb.formats.protos import parse
from dumpdb.formats.tfdbg import file_names
from dumpdb.formats.tfdbg.graphs import CombinedGraph, combine, read_partition
from dumpdb.formats.tfdbg.listener_files import ListenerFiles, read_listener_files
from dumpdb.formats.tfdbg.metadata_files import EventReader, readers
from dumpdb.formats.tfdbg.partitions import Partition
from dumpdb.sources.base import Source


@dataclass
class _GraphFile:
    """A file that holds one partition graph, with the timestamp from its name."""

    path: str
    time: int
    partition: Partition | None  # None if it cannot be read.


@dataclass
class _Executor:
    """One of TensorFlow's executors, which serves all runs with the same feeds, fetches and watches.

    TensorFlow writes graph files once for each executor, and numbers its runs with `executor_step_index`.
    """

    run_key: str | None
    files: list[_GraphFile]
    steps: int = 0  # How many runs have been matched to it so far.


class RunDirectory(NamedTuple):
    """What the listing of a run directory tells about its runs."""

    source: Source
    paths: Sequence[str]  # Of its metadata files.
    directory_time: int | None  # The timestamp in a `run_*` name.
    has_device_directories: bool


def read_runs(
    source: Source, paths: Sequence[str], directory_time: int | None, has_device_directories: bool
) -> RowBatch:
    """Reads the runs and graphs of one directory."""
    return read_runs_of_parts([RunDirectory(source, paths, directory_time, has_device_directories)])[0].of_part()


def read_runs_of_parts(parts: Sequence[RunDirectory]) -> list[SharedRows]:
    """Reads the runs and graphs of several directories, building one `runs` table for all."""
    runs: list[Run] = []
    results = []
    for part in parts:
        part_runs, tables = _read_part(*part)
        results.append(
            SharedRows(RowBatch(tables, len(part.paths)), "runs", slice(len(runs), len(runs) + len(part_runs)))
        )
        runs += part_runs
    all_runs = table("runs", runs)
    for result in results:
        result.rows.tables["runs"] = all_runs
    return results


def _read_part(
    source: Source, paths: Sequence[str], directory_time: int | None, has_device_directories: bool
) -> tuple[list[Run], dict[str, pa.Table]]:
    """Returns the runs of one directory, and its tables of problems, graphs and source code."""
    problems: list[Problem] = []
    runs, graph_files, infos = [], [], {}
    from_listener = read_listener_files(source, list(filter(file_names.is_listener_file, paths)), problems)
    for path, read in readers(source, list(filterfalse(file_names.is_listener_file, paths))):
        name = file_names.base_name(path)
        if match := file_names.CORE_FILE.fullmatch(name):
            runs.append(_core_run(path, match, read, problems))
        elif match := file_names.GRAPH_FILE.fullmatch(name):
            graph_files.append(_graph_file(path, int(match["time"]), read, problems))
        elif path in (file_names.FETCHES_FILE, file_names.FEED_KEYS_FILE):
            infos[path] = _info(path, read, problems)
    runs.sort(key=lambda run: (run.started, run.session_run_index or 0))
    graph_files.sort(key=lambda file: (file.time, file.path))
    if not runs:
        runs = [Run(directory_time, graph_expected=bool(paths) or has_device_directories)]
    runs = [
        run._replace(
            fetches_info=infos.get(file_names.FETCHES_FILE), feed_keys_info=infos.get(file_names.FEED_KEYS_FILE)
        )
        for run in runs
    ]
    tables = {"problems": table("problems", problems) if problems else NO_PROBLEMS}
    return runs, tables | _attach_graphs(runs, graph_files, from_listener)


def _attach_graphs(
    runs: list[Run], graph_files: Sequence[_GraphFile], from_listener: ListenerFiles
) -> dict[str, pa.Table]:
    """Gives each run in the list its graph, and returns the tables of those graphs and of their source code."""
    graphs: dict[int, CombinedGraph] = {}
    for index, files in enumerate(_files_by_run(runs, graph_files)):
        partitions = [file.partition for file in files if file.partition]
        if partitions:
            graph = combine(partitions, from_listener.disabled_watches)
            graphs[graph.graph_id] = graph
            paths = [file.path for file in files if file.partition]
            runs[index] = runs[index]._replace(graph_id=graph.graph_id, graph_files=paths)
    if not graphs:
        return {}
    tables = from_listener.code_tables({graph.graph_id: graph.tables["nodes"] for graph in graphs.values()})
    for name in ("nodes", "edges", "watches"):
        pieces = [graph.tables[name] for graph in graphs.values()]
        tables[name] = pa.concat_tables(pieces) if len(pieces) > 1 else pieces[0]
    return tables


def given_graph(given: bytes | Sequence[bytes], origin: str) -> UserGraph:
    """Parses the graph that the user supplies, as a serialized RunMetadata or as serialized partition graphs.

    `origin` names it in errors.
    """
    partition_graphs = _partitions_of_run_metadata(given, origin) if isinstance(given, bytes) else given
    try:
        partitions = [partition for graph in partition_graphs if (partition := read_partition(graph)).node_names()]
    except Damaged as error:
        raise InputError(f"{origin} {error}. Give a serialized RunMetadata.") from error
    if not partitions:
        raise InputError(
            f"{origin} holds no partition graphs. "
            "Give the serialized RunMetadata of a run with RunOptions(output_partition_graphs=True)."
        )
    graph = combine(partitions)
    problems = [problem for partition in partitions for problem in _duplicates("", partition)]
    return UserGraph(graph.graph_id, graph.tables, problems)


def _partitions_of_run_metadata(serialized: bytes, origin: str) -> list[bytes]:
    try:
        return list(parse("RunMetadata", serialized).partition_graphs)
    except Damaged as error:
        raise InputError(f"{origin} is no RunMetadata. Write it with run_metadata.SerializeToString().") from error


def has_nan_last(source: Source, graph_paths: Sequence[str]) -> bool:
    """Guesses whether TensorFlow 1.0 wrote a dump. That release puts the NaN count last among a summary's counts.

    It is for directories without core metadata. The sign is that no graph has `mute_if_healthy`, which came with 1.1.
    """
    try:
        return not any(b"mute_if_healthy" in read().graph for _, read in readers(source, graph_paths))
    except (Damaged, OSError):
        return True


def _files_by_run(runs: Sequence[Run], files: Sequence[_GraphFile]) -> list[list[_GraphFile]]:
    """Returns the graph files that each run used. Runs and files must be in time order.

    Graph files are written just before the core metadata of the first run that uses them; in a cluster, just after.
    """
    executors: list[_Executor] = []
    chosen = []
    position = 0
    # A cluster's master gives one count as both indices, and its workers write their graphs once the run has begun.
    indices_agree = [
        run.session_run_index == run.executor_step_index for run in runs if run.session_run_index is not None
    ]
    starts = [run.started or 0 for run in runs]
    limits = [*starts[1:], 2**63] if len(runs) == 1 or (indices_agree and all(indices_agree)) else starts
    for run, limit in zip(runs, limits, strict=True):
        first = position
        while position < len(files) and files[position].time <= limit:
            position += 1
        if position > first:
            executors.append(_Executor(run.run_key, list(files[first:position])))
        executor = executors[-1] if position > first else _earlier_executor(run, executors)
        if executor:
            executor.steps += 1
        chosen.append(executor.files if executor else [])
    return chosen


def _earlier_executor(run: Run, executors: Sequence[_Executor]) -> _Executor | None:
    """Returns the executor that a run without graph files of its own reused.

    The candidates have the run's feeds and fetches. It picks the latest whose run count equals the run's
    `executor_step_index`, or else just the latest. Returns None if there is no candidate.
    """
    alike = [executor for executor in executors if _same_request(executor.run_key, run.run_key)]
    in_step = [executor for executor in alike if executor.steps == run.executor_step_index]
    return (in_step or alike)[-1] if alike else None


def _same_request(one: str | None, other: str | None) -> bool:
    """Returns whether two run keys name the same feeds and fetches, so that their runs could share an executor.

    TensorFlow ignores the order of feeds and fetches. None, the key of a run with damaged metadata, matches any key.
    """
    if one is None or other is None or one == other:
        return True
    return [sorted(names) for names in json.loads(one)] == [sorted(names) for names in json.loads(other)]


def _core_run(path: str, match: re.Match[str], read: EventReader, problems: list[Problem]) -> Run:
    """Reads a core metadata file. If it is damaged, adds a problem and builds the run from the file's name."""
    run = Run(int(match["time"]), session_run_index=int(match["index"] or 0))
    try:
        return _with_core_metadata(run, read().text)
    except (Damaged, OSError) as error:
        problems.append(lost(path, error, run.started))
        return run


def _with_core_metadata(run: Run, text: str) -> Run:
    """Returns the run with the fields that the JSON of its core metadata gives."""
    try:
        core = json.loads(text)
        feeds, fetches, targets = (list(map(str, core[key])) for key in ("input_names", "output_names", "target_nodes"))
        # 1.1 and 1.2 call the indexes counts.
        global_step, run_index, step_index = numbers = (
            int(core["global_step"]),
            int(core.get("session_run_index", core.get("session_run_count"))),
            int(core.get("executor_step_index", core.get("executor_step_count"))),
        )
        if max(map(abs, numbers)) >= 2**63:
            raise ValueError(numbers)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise Damaged("is cut short or overwritten: it holds no core metadata") from error
    return run._replace(
        global_step=global_step,
        feeds=feeds,
        fetches=fetches,
        targets=targets,
        run_key=json.dumps([feeds, fetches + targets]),
        session_run_index=run_index,
        executor_step_index=step_index,
    )


def _graph_file(path: str, time: int, read: EventReader, problems: list[Problem]) -> _GraphFile:
    """Reads a graph file, and adds to `problems` whatever is wrong with it."""
    directory = path.partition("/")[0]
    try:
        serialized = read().graph
        if not serialized:
            raise Damaged("is cut short or overwritten: it holds no graph", "torn_file")
        device = file_names.device_of_directory(directory) if directory.startswith(file_names.DEVICE_PREFIX) else ""
        partition = read_partition(serialized, device)
    except (Damaged, OSError) as error:
        problems.append(lost(path, error))
        return _GraphFile(path, time, None)
    problems += _duplicates(path, partition)
    return _GraphFile(path, time, partition)


def _duplicates(path: str, partition: Partition) -> list[Problem]:
    """Returns a problem for each node whose name was already taken in the partition."""
    return [
        Problem(
            path,
            "loss",
            "duplicate_node",
            f"Duplicate node name on device {partition.device}: '{name}'. Only the first was kept.",
        )
        for name in partition.duplicates
    ]


def _info(path: str, read: EventReader, problems: list[Problem]) -> str | None:
    """Returns the text in which tfdbg's session wrapper notes the fetches or the feeds, or None if it is damaged."""
    try:
        return read().text
    except (Damaged, OSError) as error:
        problems.append(lost(path, error)._replace(severity="note"))  # The core metadata has the same facts.
        return None
