"""Plans the reading of one run directory."""

from collections.abc import Generator
from functools import partial
from typing import Any

import xxhash

from dumpdb.formats.interface import Ask, Context, Part, Plan, Read, Rows
from dumpdb.formats.problems import Problem, unlisted, vanished
from dumpdb.formats.tables import table
from dumpdb.formats.tfdbg import names
from dumpdb.formats.tfdbg.runs import has_nan_last, read_runs
from dumpdb.formats.tfdbg.tensors import read_tensors
from dumpdb.sources.base import Stamp

BATCH_FILES = 4096
_WALK_FILES = 4 * BATCH_FILES


def plan(part: Part, context: Context) -> Plan:
    source = context.source
    listing = part.own((yield Ask(partial(source.scan, ""))))
    entries = listing.directories + [path for path, _ in listing.links]
    device_directories = any(path.startswith(names.DEVICE_PREFIX) for path in entries)
    nan_last = not device_directories and not any(map(names.CORE_FILE.fullmatch, listing.files))
    if nan_last:
        nan_last = yield Ask(partial(has_nan_last, source, list(filter(names.GRAPH_FILE.fullmatch, listing.files))))

    unseen = dict(context.indexed())
    metadata: list[str] = []
    problems: list[Problem] = []
    changed = context.revisit
    while True:
        problems += [unlisted(*failure) for failure in listing.failures]
        pending = context.links.directories(source, listing)
        found = {
            path
            for path in listing.files
            if names.METADATA_PREFIX in path.rpartition("/")[2] and names.is_metadata(path)
        }
        metadata += found
        fresh = yield from _to_read([path for path in listing.files if path not in found], unseen, context)
        for start in range(0, len(fresh), BATCH_FILES):
            batch = fresh[start : start + BATCH_FILES]
            changed = True
            yield Read(partial(read_tensors, source, batch, context.statistics, nan_last), len(batch))
        if not pending:
            break
        listing = yield Ask(partial(source.walk, pending, _WALK_FILES))

    metadata.sort()
    stamps = yield Ask(partial(source.stamps, metadata))
    state = xxhash.xxh3_64_hexdigest(ascii([metadata, stamps]).encode())
    if unseen:
        problems.append(vanished(unseen))
    if changed or problems or state != context.state:
        named = names.RUN_DIRECTORY.fullmatch(names.base_name(source.full_path("")))
        time = int(named["time"]) if named else None
        yield Read(partial(read_runs, source, metadata, time, device_directories), len(metadata))
        yield Rows({"problems": table("problems", problems)})
    return state


def _to_read(
    paths: list[str], unseen: dict[str, Stamp | None], context: Context
) -> Generator[Ask | Rows, Any, list[str]]:
    """The files that are new or have changed. Takes the others off `unseen`, and withdraws the changed ones' rows."""
    if not unseen:
        return paths
    indexed = {path: unseen.pop(path) for path in paths if path in unseen}
    stamps = yield Ask(partial(context.source.stamps, list(indexed)))
    stale = [path for path, now in zip(indexed, stamps, strict=True) if now and now != indexed[path]]
    if stale:
        yield Rows({"withdrawn": table("withdrawn", ((path, 0) for path in stale))})
    return stale + [path for path in paths if path not in indexed]
