"""Reads the files that `dumpdb listen` adds to a run directory: stacks, source files, disabled watches and problems.

docs/listening.md describes them. A dump that TensorFlow wrote has none.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from dumpdb.formats.arrow_tables import table
from dumpdb.formats.ownership import FRAMEWORK, ownerships_of
from dumpdb.formats.problems import Damaged, Problem, lost
from dumpdb.formats.protos import Message, parse
from dumpdb.formats.tfdbg import file_names
from dumpdb.sources.base import Source

MAX_MESSAGE_BYTES = 256 << 20  # The listener accepts no larger message, so none of its files is larger.
_FEED = re.compile(r"_arg_(.+)_[0-9]+_[0-9]+", re.DOTALL)  # The runtime puts it in place of the node that is fed.
_MAX_DETAIL_LENGTH = 300


class StreamProblem(NamedTuple):
    """A kind of problem that the listener records. `{}` in the message stands for the text of its file."""

    severity: str
    message: str


# These two are in the SQL library's catalogue too, so that an answer's warning gives their messages.
STILL_LISTENING, JOB_WENT_ON = "still_listening", "job_went_on"
STREAM_PROBLEMS = {
    STILL_LISTENING: StreamProblem(
        "loss",
        "The listener is still running, so the latest runs may be missing. If it was killed, ingest the dump again.",
    ),
    "unfinished_run": StreamProblem(
        "loss", "The run is still going on, or the listener was killed during it, so tensors may be missing."
    ),
    "broken_stream": StreamProblem(
        "loss",
        "The run's stream broke off, so tensors may be missing. The client died, lost its connection, or sent a "
        f"message of more than {MAX_MESSAGE_BYTES >> 20} MiB.",
    ),
    "missing_chunks": StreamProblem("loss", "Some chunks never arrived, such as those of {}. That value is missing."),
    "malformed_event": StreamProblem("loss", "The client sent an event that {}. It was skipped."),
    "over_limit": StreamProblem("loss", "The listener dropped {}. Watch fewer or smaller tensors."),
    "not_stored": StreamProblem("loss", "The listener could not store all that arrived: {}."),
    JOB_WENT_ON: StreamProblem("loss", "The job went on after the listener had ended, and its later runs are missing."),
    "malformed_source_code": StreamProblem(
        "note", "A traceback or a source file was no valid message, so some source lines may be missing."
    ),
    "graph_sent_earlier": StreamProblem(
        "note", "The job sent its graphs to an earlier listener, and sends them only once. Make a new session."
    ),
    "ambiguous_client": StreamProblem(
        "note",
        "Several clients on one host run the same step at the same time, so their runs may be taken for each other's. "
        "Give each its own path, as in grpc://HOST:PORT/worker0.",
    ),
}


@dataclass
class ListenerFiles:
    """What the listener's files in one run directory say."""

    disabled_watches: frozenset[str] = frozenset()  # The keys of the gated watches that were off during the run.
    traceback: Message | None = None
    sources: dict[str, Sequence[str]] = field(default_factory=dict)  # The lines of each source file, by its path.

    def code_tables(self, nodes: Mapping[int, pa.Table]) -> dict[str, pa.Table]:
        """Returns the tables `source_files`, `frames` and `stacks`, given the `nodes` of each graph by its id."""
        if self.traceback is None:
            return {}
        log = self.traceback.graph_traceback
        strings = dict(log.id_to_string)
        traces = {entry.name: entry.code_def.traces for entry in log.log_entries}
        frame_ids: dict[tuple[str | None, int | None, str | None], int] = {}

        def frame_id(trace: Message) -> int:
            # The string with the id 0 stands for an unknown name.
            path, function = (strings.get(key) if key else None for key in (trace.file_id, trace.function_id))
            return frame_ids.setdefault((path, trace.lineno if trace.lineno > 0 else None, function), len(frame_ids))

        stacks = [
            (graph_id, name, list(map(frame_id, stack)))
            for graph_id, graph_nodes in nodes.items()
            for name in graph_nodes["node_name"].unique().to_pylist()
            if (stack := traces.get(feed[1] if (feed := _FEED.fullmatch(name)) else name))
        ]
        ownerships = ownerships_of({path for path, _, _ in frame_ids if path} | self.sources.keys())
        files = [
            (path, ownership, list(self.sources.get(path, ())))
            for path, ownership in sorted(ownerships.items())
            if ownership != FRAMEWORK or path in self.sources
        ]
        return {
            "source_files": table("source_files", files),
            "frames": table("frames", ((number, *frame) for frame, number in frame_ids.items())),
            "stacks": table("stacks", stacks),
        }


def read_listener_files(source: Source, paths: Sequence[str], problems: list[Problem]) -> ListenerFiles:
    """Reads these files of a run directory. It adds to `problems` those that they record, and any damage."""
    found = ListenerFiles()
    for path in paths:
        name = file_names.base_name(path)
        try:
            content = _read(source, path)
            if name == file_names.TRACEBACK_FILE:
                found.traceback = parse("CallTraceback", content)
            elif name.startswith(file_names.SOURCE_FILE_PREFIX):
                files = parse("DebuggedSourceFiles", content).source_files
                found.sources |= {file.file_path: file.lines for file in files}
            elif name == file_names.DISABLED_WATCHES_FILE:
                found.disabled_watches = frozenset(content.decode(errors="replace").splitlines())
            else:
                detail = content[:_MAX_DETAIL_LENGTH].decode(errors="replace")
                problems.append(stream_problem(name.removeprefix(file_names.PROBLEM_FILE_PREFIX), detail))
        except (Damaged, OSError) as error:
            problems.append(lost(path, error))
    return found


def _read(source: Source, path: str) -> bytes:
    if (size := source.stamp(path).size) > MAX_MESSAGE_BYTES:
        raise Damaged(f"is larger than {MAX_MESSAGE_BYTES >> 20} MiB, the limit for its kind", "over_limit")
    with source.open(path) as file:
        return file.read(size)


def stream_problem(kind: str, detail: str = "") -> Problem:
    """Returns the row of `problems` for one of STREAM_PROBLEMS. A kind that a later release has added is a loss."""
    severity, message = STREAM_PROBLEMS.get(kind, STREAM_PROBLEMS["not_stored"])
    return Problem("", severity, kind, message.format(detail or kind))
