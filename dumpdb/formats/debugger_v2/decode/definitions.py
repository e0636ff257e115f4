"""Reads the four files that describe the program: metadata, source files, stack frames and graphs.

A *peer set* is another file set with the same run id. A process that runs a graph which another process built writes
only traces, so its ops and stacks must be read from its peer sets.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dumpdb.formats.debugger_v2 import file_sets
from dumpdb.formats.debugger_v2.decode.graph_records import GraphRecords
from dumpdb.formats.debugger_v2.decode.plain_fields import plain_ops, plain_source_files
from dumpdb.formats.debugger_v2.decode.records import PlainReader, events, microseconds
from dumpdb.formats.debugger_v2.decode.stacks import CodeIndex, SourceTexts
from dumpdb.formats.problems import Problem
from dumpdb.formats.protos import Message
from dumpdb.sources.base import Source


@dataclass
class Definitions:
    """The metadata, source code, stack frames and graphs of a file set. These stop growing once the model is built."""

    started: int | None  # When dumping began, in microseconds.
    code: CodeIndex
    graph_records: GraphRecords
    problems: list[Problem]
    had_read_error: bool  # A later read may succeed though no file has changed, so the result must not be reused.


def find_peer_sets(source: Source, name: str, sizes: Mapping[str, int]) -> list[str]:
    """Returns the names of the other file sets with the same run id as the set `name`.

    `sizes` maps the path of each file in the directory to its size.
    """

    def run_id(set_name: str) -> str:
        path = f"{set_name}.{file_sets.METADATA}"
        ids = (event.debug_metadata.tfdbg_run_id for event in events(source, path, sizes.get(path, 0), []) if event)
        return next(ids, "")

    others = [other for other in file_sets.file_set_names(sizes) if other != name]
    own_id = run_id(name) if others else ""
    return [other for other in others if own_id and run_id(other) == own_id]


def read_definitions(
    source: Source, name: str, peer_sets: Sequence[str], sizes: Mapping[str, int]
) -> tuple[Definitions, SourceTexts]:
    """Reads the definitions of the file set `name` and of `peer_sets`, the other sets of the same job.

    The source texts are returned separately, since they are too large to keep in Definitions.
    """
    problems: list[Problem] = []
    peer_problems: list[Problem] = []  # Discarded: each peer set reports its own problems.

    def read(set_name: str, suffix: str, read_plain: PlainReader | None = None) -> Iterator[Message | None]:
        path = f"{set_name}.{suffix}"
        return events(source, path, sizes.get(path, 0), problems if set_name == name else peer_problems, read_plain)

    code = CodeIndex()
    graph_records = GraphRecords()
    texts: SourceTexts = {}
    for set_name in (*peer_sets, name):
        source_files = read(set_name, file_sets.SOURCE_FILES, plain_source_files)
        texts |= code.add(source_files, read(set_name, file_sets.STACK_FRAMES))
        graph_records.add(read(set_name, file_sets.GRAPHS, plain_ops), code)
    code.scan_sources(texts)
    times = [int(microseconds(event.wall_time)) for event in read(name, file_sets.METADATA) if event]
    had_read_error = any(problem.kind == "unreadable_file" for problem in problems + peer_problems)
    return Definitions(min(times, default=None), code, graph_records, problems, had_read_error), texts
