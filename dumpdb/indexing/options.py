"""The options of an ingest."""

import os
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dumpdb.errors import InputError
from dumpdb.indexing.summary import OnProgress

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class Options:
    """The options of an ingest. `dumpdb.ingest` documents them."""

    name: str | None = None
    graphs: str | os.PathLike[str] | Sequence[bytes] | None = None  # A RunMetadata file, or serialized graphs.
    stats: bool = True
    jobs: int | None = None
    executor: "Executor | Client | None" = None
    on_progress: OnProgress | None = None
    scheduler: str | None = None  # The address of a Dask scheduler.

    def checked(self, roots: Sequence[str]) -> "Options":
        """Returns these options, or raises InputError if they do not suit the roots."""
        if self.name is not None and (len(roots) > 1 or not self.name):
            raise InputError("A name is for one root, and cannot be empty. Ingest each root on its own.")
        return self
