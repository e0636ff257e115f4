"""`dumpdb.follow`: index a job as it writes, and stop at the first tensor that passes a filter."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from dumpdb.api import Location, list_of_roots
from dumpdb.database import Database
from dumpdb.following.search import IncrementalSearch
from dumpdb.following.watcher import Watcher
from dumpdb.indexing.cluster import chosen_workers
from dumpdb.indexing.ingest import writing
from dumpdb.indexing.options import Options
from dumpdb.indexing.summary import IngestSummary
from dumpdb.query.datum import Datum
from dumpdb.query.find import Predicate
from dumpdb.store.file import FileStore

_PAUSE_SECONDS = 0.25


def follow(
    root: Location | Iterable[Location],
    *more_roots: Location,
    database: Location,
    until: str | Predicate | None = None,
    exclude_node_names: str | None = None,
    idle_seconds: float | None = None,
    name: str | None = None,
    graphs: Location | Sequence[bytes] | None = None,
    stats: bool = True,
    jobs: int | None = None,
    scheduler: str | None = None,
    on_batch: Callable[[IngestSummary], None] | None = None,
) -> Datum | None:
    """Keeps a database file up to date while a job writes its dump, and can stop at the first matching tensor.

    The roots need not exist yet, and other processes can query the database meanwhile. Returns the first tensor that
    passes `until`, or None once `idle_seconds` have gone by without a change. With neither it runs until interrupted.
    It warns as soon as the dump has a tensor without the statistics or values that `until` needs.

    Args:
        until: A filter, as for `Database.find`.
        exclude_node_names: A pattern for the names of nodes that `until` is to skip.
        on_batch: Called with the dump's summary each time that new data has been stored.

    The other arguments are those of `dumpdb.ingest`.
    """
    roots = list_of_roots(root, more_roots)
    store = FileStore(database)
    options = Options(name, graphs, stats, jobs).checked(roots)
    with writing(store):
        pass  # Creates the file, so that other processes can open it before the dump appears.
    search = IncrementalSearch(Database(store), until, exclude_node_names)
    with chosen_workers(jobs, None, scheduler) as pool:
        watcher = Watcher(store, roots, options, pool)

        def poll(thorough: bool) -> Iterator[IngestSummary]:
            for summary in watcher.poll(thorough):
                if on_batch:
                    on_batch(summary)
                yield summary

        last_change = time.monotonic()
        while True:
            is_idle = idle_seconds is not None and time.monotonic() - last_change >= idle_seconds
            for summary in poll(thorough=is_idle):  # Before giving up, check every part once more.
                last_change = time.monotonic()
                is_idle = False
                if found := search.first_new(summary.dump):
                    # An earlier tensor may have been half written, or in a directory that had already been listed.
                    if next(poll(thorough=False), None):
                        return search.first_new(summary.dump) or found
                    return found
            if is_idle:
                return None
            time.sleep(_PAUSE_SECONDS)
