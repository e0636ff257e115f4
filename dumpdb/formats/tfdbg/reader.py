"""The `Format` of tfdbg dumps.

Every ingest imports this module to look for tfdbg dumps, so the modules that read them are imported on first use.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dumpdb.formats.interface import DumpPart, Format, Plan, PlanContext, UserGraph
from dumpdb.formats.tfdbg.discovery import claim, holds_rows, names_a_directory
from dumpdb.sources.base import Source

if TYPE_CHECKING:
    from dumpdb.formats.stored_tensor import StoredTensor


def _plan(part: DumpPart, context: PlanContext) -> Plan:
    from dumpdb.formats.tfdbg.planning import plan

    return plan(part, context)


def _locate(source: Source, path: str, file_offset: int, entry: int) -> "StoredTensor":
    from dumpdb.formats.tfdbg.events import locate

    return locate(source, path, file_offset, entry)


def _given_graph(given: bytes | Sequence[bytes], origin: str) -> UserGraph:
    from dumpdb.formats.tfdbg.session_runs import given_graph

    return given_graph(given, origin)


FORMAT = Format(
    "tfdbg dumps", claim, _plan, _locate, holds_rows, names_a_directory=names_a_directory, read_given_graph=_given_graph
)
