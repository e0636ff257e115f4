"""What the format offers to the indexer."""

from dumpdb.formats.debugger_v2.file_sets import claim
from dumpdb.formats.debugger_v2.locating import locate
from dumpdb.formats.debugger_v2.planning import plan

__all__ = ["claim", "locate", "plan"]
