"""Plans the reading of one run directory: lists it, and reads the files that are new or have changed."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import xxhash

from dumpdb.formats.arrow_tables import table
from dumpdb.formats.interface import (
    FEW_FILES,
    AwaitedTask,
    BatchedTask,
    DumpPart,
    Plan,
    PlanContext,
    ReadTask,
    RowBatch,
    SharedRows,
)
from dumpdb.formats.problems import Problem, unlisted, vanished
from dumpdb.formats.tfdbg import file_names
from dumpdb.formats.tfdbg.session_runs import RunDirectory, has_nan_last, read_runs, read_runs_of_parts
from dumpdb.formats.tfdbg.tensors import read_tensors, read_tensors_of_parts
from dumpdb.sources.base import FileStamp, Listing, Source, without_shadows

BATCH_FILES = 4096
_WALK_FILES = 4 * BATCH_FILES


class _FirstListing(NamedTuple):
    """The result of the first listing of a run directory. For a small directory, the listing is complete."""

    listing: Listing
    metadata: list[str]  # Taken out of the listing.
    has_device_directories: bool
    nan_last: bool  # Whether TensorFlow 1.0 wrote the dump; see summaries.py.
    state: str | None  # The state for the plan to return, or None if more is to be listed.


def plan(part: DumpPart, context: PlanContext) -> Plan:
    """Yields the tasks that read a run directory's new or changed files, and returns a hash of its metadata files.

    Tensor files are read in batches while the listing goes on. Runs are read once all metadata files are known.
    """
    source = context.source
    listing, metadata, has_device_directories, nan_last, state = yield BatchedTask(_first_listings, (source, part))
    not_yet_listed = dict(context.indexed())
    problems: list[Problem] = []
    to_read: list[str] = []
    changed = context.revisit

    def tensor_tasks(paths: list[str]) -> Iterator[ReadTask]:
        for start in range(0, len(paths), BATCH_FILES):
            batch = paths[start : start + BATCH_FILES]
            yield ReadTask(partial(read_tensors, source, batch, context.statistics, nan_last), len(batch))

    while True:
        problems += [unlisted(*failure) for failure in listing.failures]
        pending = context.links.directories(source, listing)
        to_read += yield from _new_or_changed(listing.files, not_yet_listed, context)
        changed = changed or bool(to_read)
        if not pending:
            break
        whole_batches = len(to_read) - len(to_read) % BATCH_FILES
        yield from tensor_tasks(to_read[:whole_batches])
        del to_read[:whole_batches]
        listing, more = yield AwaitedTask(partial(_walk, source, pending))
        metadata = sorted(metadata + more)

    if state is None:
        state = yield AwaitedTask(partial(_state, source, metadata))
    if not_yet_listed:
        problems.append(vanished(not_yet_listed))
    if not (changed or problems or state != context.state):
        return str(state)
    named = file_names.RUN_DIRECTORY.fullmatch(file_names.base_name(source.full_path("")))
    listed = RunDirectory(source, metadata, int(named["time"]) if named else None, has_device_directories)
    if len(to_read) > FEW_FILES:
        # A new graph is the longest task, so it goes first.
        yield ReadTask(partial(read_runs, *listed), len(metadata))
        yield from tensor_tasks(to_read)
    else:
        if to_read:
            settings = context.statistics, nan_last
            tensors: SharedRows = yield BatchedTask(read_tensors_of_parts, (source, to_read), settings, len(to_read))
            yield tensors.of_part()
        runs: SharedRows = yield BatchedTask(read_runs_of_parts, listed, files=len(metadata))
        yield runs.of_part()
    if problems:
        yield RowBatch({"problems": table("problems", problems)})
    return str(state)


def _first_listings(parts: Sequence[tuple[Source, DumpPart]]) -> list[_FirstListing]:
    return [_first_listing(source, part) for source, part in parts]


def _first_listing(source: Source, part: DumpPart) -> _FirstListing:
    listing = part.without_foreign(source.scan(""))
    entries = listing.directories + [path for path, _ in listing.links]
    has_device_directories = any(path.startswith(file_names.DEVICE_PREFIX) for path in entries)
    nan_last = (
        not has_device_directories
        and not any(map(file_names.CORE_FILE.fullmatch, listing.files))
        and has_nan_last(source, list(filter(file_names.GRAPH_FILE.fullmatch, listing.files)))
    )
    if listing.directories and not listing.links:  # The LinkGuard must see links, nearest first.
        directories, listing.directories = without_shadows(listing.directories), []
        listing.extend(source.walk(directories, FEW_FILES))
    metadata = _take_metadata(listing)
    state = None if listing.directories or listing.links else _state(source, metadata)
    return _FirstListing(listing, metadata, has_device_directories, nan_last, state)


def _walk(source: Source, directories: list[str]) -> tuple[Listing, list[str]]:
    """Lists the next batch of files below `directories`. Returns the listing and, separately, the metadata files."""
    listing = source.walk(directories, _WALK_FILES)
    return listing, _take_metadata(listing)


def _take_metadata(listing: Listing) -> list[str]:
    """Removes the metadata files from a listing, and returns them in order."""
    listing.files, metadata = file_names.split_metadata(listing.files)
    return sorted(metadata)


def _state(source: Source, metadata: list[str]) -> str:
    """Returns a hash that changes whenever a metadata file is added, removed or modified."""
    return xxhash.xxh3_64_hexdigest(ascii([metadata, source.stamps(metadata)]).encode())


def _new_or_changed(
    paths: list[str], not_yet_listed: dict[str, FileStamp | None], context: PlanContext
) -> Generator[AwaitedTask | RowBatch, Any, list[str]]:
    """Returns the paths that are new or have changed, and yields a request to delete changed files' rows.

    Also removes `paths` from `not_yet_listed`, which in the end holds only the indexed files that were deleted.
    """
    if not not_yet_listed:
        return paths
    indexed = {path: not_yet_listed.pop(path) for path in paths if path in not_yet_listed}
    stamps = yield AwaitedTask(partial(context.source.stamps, list(indexed)))
    stale = [path for path, now in zip(indexed, stamps, strict=True) if now and now != indexed[path]]
    if stale:
        yield RowBatch({"withdrawn": table("withdrawn", ((path, 0) for path in stale))})
    return stale + [path for path in paths if path not in indexed]
