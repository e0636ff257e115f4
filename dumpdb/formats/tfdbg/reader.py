"""What the format offers to the indexer."""

from dumpdb.formats.tfdbg.discovery import claim
from dumpdb.formats.tfdbg.events import locate
from dumpdb.formats.tfdbg.planning import plan

__all__ = ["claim", "locate", "plan"]
