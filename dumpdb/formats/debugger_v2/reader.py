"""The entry points of the Debugger V2 format.

Every ingest calls `claim`, whatever the dump's format, so the rest of the package is imported only on first use.
"""

from typing import TYPE_CHECKING

from dumpdb.formats.debugger_v2.file_sets import claim, holds_rows
from dumpdb.formats.interface import DumpPart, Format, Plan, PlanContext
from dumpdb.sources.base import Source

if TYPE_CHECKING:
    from dumpdb.formats.stored_tensor import StoredTensor


def _plan(part: DumpPart, context: PlanContext) -> Plan:
    from dumpdb.formats.debugger_v2.incremental.planning import plan

    return plan(part, context)


def _locate(source: Source, path: str, file_offset: int, entry: int) -> "StoredTensor":
    from dumpdb.formats.debugger_v2.decode.tensor_lookup import locate

    return locate(source, path, file_offset, entry)


FORMAT = Format("Debugger V2 dumps (enable_dump_debug_info)", claim, _plan, _locate, holds_rows, records_source=True)
