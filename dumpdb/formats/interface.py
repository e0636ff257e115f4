"""The contract between a dump format and the indexer. Read this first to add a format.

A format never touches the database. It fills in a `Format`, and an ingest goes like this:

- Discovery. The indexer lists directories from the root down and shows each listing to `Format.claim`, which returns
  the parts that it recognises there. A part (`DumpPart`) is a piece of the dump that can be read by itself.
- Planning. For each part the indexer calls `Format.plan`, which returns a generator: the plan. It runs in the indexer's
  thread, in turn with the plans of other parts, so it should yield slow work as tasks.
- Running. A plan yields a `RowBatch` to have rows stored, an `AwaitedTask` or a `BatchedTask` to get a result back from
  a worker, or a `ReadTask` to have a worker produce rows while the plan goes on. A worker may be on another machine, so
  tasks must pickle and have no side effects. indexing/scheduler.py runs them.
- Finishing. The plan returns a string, its state. The next ingest passes it back as `PlanContext.state`, so that the
  plan can skip what it has already read.

recorded/ is the shortest example of a whole format.
"""

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from dumpdb.formats.problems import Problem
from dumpdb.sources.base import FileStamp, Listing, Source
from dumpdb.sources.links import LinkGuard

if TYPE_CHECKING:  # Discovery goes without Arrow, NumPy and protobuf, so that their imports need not delay it.
    import pyarrow as pa

    from dumpdb.formats.stored_tensor import StoredTensor

FEW_FILES = 256  # Up to this many files, starting a task and building its tables cost as much as the reading.


@dataclass(frozen=True)
class DumpPart:
    """A piece of a dump that can be read by itself and holds whole runs, such as one tfdbg run directory."""

    format: str  # One of FORMAT_NAMES.
    directory: str  # Relative to the root of the dump.
    name: str = ""  # Tells apart the parts that share a directory.
    foreign: frozenset[str] = frozenset()  # Entries of the directory that belong to something else.

    def without_foreign(self, listing: Listing) -> Listing:
        """Returns a listing of the part's directory without the entries that belong to something else."""
        if not self.foreign:
            return listing
        return Listing(
            files=[path for path in listing.files if path not in self.foreign],
            directories=[path for path in listing.directories if path not in self.foreign],
            links=[(path, target) for path, target in listing.links if path not in self.foreign],
            failures=listing.failures,
        )


@dataclass
class DirectoryClaim:
    """The parts that a format recognises in one directory, and the entries that belong to them.

    The indexer goes on to search the subdirectories that no format takes, and reports the other files as strays.
    """

    parts: list[DumpPart] = field(default_factory=list)
    taken: set[str] = field(default_factory=set)  # Paths as they are in the listing.


@dataclass
class RowBatch:
    """Rows for the indexer to store."""

    tables: dict[str, "pa.Table"] = field(default_factory=dict)  # By their names in `arrow_tables.SCHEMAS`.
    files_read: int = 0  # For the progress display.
    # Work that the task found too large to do alone. The scheduler hands it to other workers.
    deferred_reads: list["ReadTask"] = field(default_factory=list)


@dataclass
class PlanContext:
    """What the indexer gives a plan. Of all this, only `source` may be sent to a worker."""

    source: Source  # Rooted at the part's directory.
    links: LinkGuard  # Decides which symbolic links to directories are followed.
    statistics: bool  # Whether to read the tensors' values and compute their statistics.
    state: str | None  # What the part's last plan returned. None for a part not seen before.
    revisit: bool  # If set, the plan yields the part's runs and problems even if no file has changed.
    # Returns each ingested file's size and modification time when it was read, or None if it must be read again.
    indexed: Callable[[], Mapping[str, FileStamp | None]]
    # Reports a file that was deleted since the last ingest, for a plan that keeps the part's rows as they are.
    on_gone: Callable[[str], None]


@dataclass
class AwaitedTask:
    """A function to run on a worker while the plan waits: `result = yield AwaitedTask(work)`."""

    work: Callable[[], Any]
    # The plan's own work, to do in its thread while the task runs. The indexer stores the rows that it returns.
    meanwhile: Callable[[], RowBatch] | None = None


@dataclass
class ReadTask:
    """A function to run on a worker while the plan goes on. The indexer stores the rows that it returns."""

    work: Callable[[], RowBatch]
    files: int = 0  # How many files the task will read, for the progress display.


@dataclass
class BatchedTask:
    """Like `AwaitedTask`, for work so small that the scheduler joins the items of several parts into one call.

    The call is `work(items, *settings)`. It returns one result for each item, and each plan resumes with its own.
    """

    work: Callable[..., Sequence[Any]]
    item: Any
    settings: tuple[Hashable, ...] = ()  # Only items with equal settings go together.
    files: int = 0  # How many files the task will read, for the progress display.


class SharedRows(NamedTuple):
    """One part's result from a `BatchedTask` that built a single table for all of its parts.

    The table is sliced only once it has arrived, because every Arrow slice is pickled with the whole table's buffers.
    """

    rows: RowBatch
    table_name: str  # The table of `rows` that is shared.
    span: slice  # This part's rows in that table.

    def of_part(self) -> RowBatch:
        """Returns the batch with the shared table cut down to this part's rows."""
        tables = self.rows.tables | {self.table_name: self.rows.tables[self.table_name][self.span]}
        return RowBatch(tables, self.rows.files_read, self.rows.deferred_reads)


# A plan returns the state to remember. A plan that changes anything must yield all the part's runs and problems, not
# only the new ones.
Plan = Generator[AwaitedTask | BatchedTask | ReadTask | RowBatch, Any, str]


class UserGraph(NamedTuple):
    """A graph that the user supplies (`graphs=`) for the runs whose dump holds none."""

    graph_id: int
    tables: dict[str, "pa.Table"]
    problems: list[Problem]


@dataclass(frozen=True)
class Format:
    """Everything that the rest of dumpdb knows about one dump format."""

    title: str  # What messages call such dumps, in the plural.
    # Finds the parts in a directory, given its path and its listing.
    claim: Callable[[Source, str, Listing], DirectoryClaim]
    # Returns the plan that reads what is new in a part.
    plan: Callable[[DumpPart, PlanContext], Plan]
    # Finds one tensor again by its row's path, file_offset and collision. Raises OSError or Damaged.
    locate: Callable[[Source, str, int, int], "StoredTensor"]
    # Whether a file of this name holds tensors, or is among the graph_files of a run.
    holds_rows: Callable[[str], bool]
    records_source: bool = False  # Whether all its dumps hold stacks and source files.
    # Whether a path is named like one of the format's directories. A broken link with such a name is missing data.
    names_a_directory: Callable[[str], bool] = lambda _path: False
    # Parses the user's `graphs=`, given a file's bytes or a list of serialized graphs, and a name for them to use in
    # errors. Raises InputError.
    read_given_graph: Callable[[bytes | Sequence[bytes], str], UserGraph] | None = None
