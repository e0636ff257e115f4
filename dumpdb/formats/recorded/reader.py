"""The `Format` of recordings.

Every ingest imports this module to look for recordings, so the modules that read them are imported on first use.
"""

from typing import TYPE_CHECKING

from dumpdb.formats.interface import DirectoryClaim, DumpPart, Format, Plan, PlanContext
from dumpdb.formats.recorded import layout
from dumpdb.sources.base import Listing, Source

if TYPE_CHECKING:
    from dumpdb.formats.stored_tensor import StoredTensor


def _claim(source: Source, directory: str, listing: Listing) -> DirectoryClaim:
    """Finds one part for each recording whose files are in the directory."""
    names = {path: match[1] for path in listing.files if (match := layout.FILE.fullmatch(path))}
    others = {path for path in listing.files if layout.OTHER_FILE.fullmatch(path)} if names else set()
    return DirectoryClaim(
        [DumpPart("recorded", directory, name) for name in sorted(set(names.values()))], names.keys() | others
    )


def _plan(part: DumpPart, context: PlanContext) -> Plan:
    from dumpdb.formats.recorded.planning import plan

    return plan(part, context)


def _locate(source: Source, path: str, file_offset: int, _collision: int) -> "StoredTensor":
    from dumpdb.formats.recorded.streams import read_values

    return read_values(source, path, file_offset)


def _holds_rows(path: str) -> bool:
    return bool(layout.FILE.fullmatch(path))


FORMAT = Format("recordings (dumpdb run)", _claim, _plan, _locate, _holds_rows, records_source=True)
