"""Searches a root directory for the parts of every format. A file that belongs to no part is a *stray*."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

from dumpdb.errors import InputError
from dumpdb.formats import all_formats
from dumpdb.formats.interface import DirectoryClaim, DumpPart
from dumpdb.formats.problems import Problem, stray, unlisted
from dumpdb.sources.base import Listing, Source
from dumpdb.sources.links import LinkGuard
from dumpdb.sources.local import LocalSource

MOST_STRAYS_LISTED = 1000
_TINY_FILES, _TINY_BYTES = 500, 1 << 20


@dataclass
class Discovery:
    """What a search of one root has found."""

    source: Source
    links: LinkGuard
    parts: list[DumpPart]
    problems: list[Problem]
    is_empty: bool  # Whether no directory that was searched has a file.

    def is_tiny(self) -> bool:
        """Returns whether the root is a local directory of a few small files."""
        if not isinstance(self.source, LocalSource):  # Elsewhere, finding out would take too long.
            return False
        return self.source.holds_at_most(_TINY_FILES, _TINY_BYTES)

    def require_dump(self, shown: str) -> None:
        """Raises InputError if no part was found. `shown` is what the message calls the root."""
        if self.parts:
            return
        if unreadable := [problem for problem in self.problems if problem.severity == "loss"]:
            first = unreadable[0]
            raise InputError(f"{self.source.full_path(first.path) if first.path else shown}: {first.message}")
        if self.is_empty:
            raise InputError(f"{shown} is empty. Check that the job ran, and that it dumped here and not elsewhere.")
        raise InputError(
            f"{shown} is not a TensorFlow debugger dump: it holds no run directories, tensor files, tfdbg_events "
            "files or recording. Give the directory that the debugger dumped into."
        )


def discover(source: Source, executor: Executor) -> Discovery:
    """Searches a root, breadth first, for the parts of a dump, such as run directories and recordings.

    Each format is asked what it recognises in each directory. A directory that a format claims is not entered.
    """
    links = LinkGuard(source.full_path(""))
    parts: dict[tuple[str, str, str], DumpPart] = {}
    problems = [Problem("", "loss", *loss) for loss in source.problems()]
    strays: list[str] = []
    level = [""]
    is_empty = True
    while level:
        listings = list(executor.map(source.scan, level))
        for listing in listings:
            problems += [unlisted(*failure) for failure in listing.failures]
            listing.directories = links.directories(source, listing)
        claims = executor.map(partial(_claim, source), level, listings)
        level = []
        for listing, claim in zip(listings, claims, strict=True):
            for part in claim.parts:
                parts.setdefault((part.format, part.directory, part.name), part)
            strays += [path for path in listing.files if path not in claim.taken]
            level += sorted(path for path in listing.directories if path not in claim.taken)
            is_empty = is_empty and not listing.files
    outermost = _outermost(parts)
    strays = sorted(path for path in strays if not _owner(path, outermost))
    broken = _broken_links(source, strays)
    problems += [unlisted(path, "it is a link that leads nowhere") for path in sorted(broken)]
    strays = [path for path in strays if path not in broken]
    return Discovery(source, links, list(outermost.values()), problems + _stray_notes(strays), is_empty)


def _claim(source: Source, directory: str, listing: Listing) -> DirectoryClaim:
    """Combines what all formats recognise in one directory."""
    found = DirectoryClaim()
    for dump_format in all_formats():
        claim = dump_format.claim(source, directory, listing)
        found.parts += claim.parts
        found.taken |= claim.taken
    return found


def _broken_links(source: Source, strays: list[str]) -> set[str]:
    """Returns the unclaimed paths that are broken links to a run or device directory. Such a link is missing data."""
    formats = all_formats()
    suspects = [path for path in strays if any(dump_format.names_a_directory(path) for dump_format in formats)]
    return {path for path, stamp in zip(suspects, source.stamps(suspects), strict=True) if stamp is None}


def _outermost(parts: dict[tuple[str, str, str], DumpPart]) -> dict[tuple[str, str], DumpPart]:
    """Returns the parts by directory and name, without nested parts, whose files the enclosing part reads.

    A part that was recognised by something deep inside it can turn out to enclose others.
    """
    by_path = {(part.directory, part.name): part for _, part in sorted(parts.items())}
    return {key: part for key, part in by_path.items() if part.name or not _owner(part.directory, by_path)}


def _owner(path: str, parts: dict[tuple[str, str], DumpPart]) -> DumpPart | None:
    """Returns the enclosing part whose reader will visit `path`, or None."""
    while path:
        path, _, entry = path.rpartition("/")
        if part := parts.get((path, "")):
            return None if entry in part.foreign else part
    return None


def _stray_notes(paths: list[str]) -> list[Problem]:
    notes = [stray(path) for path in paths[:MOST_STRAYS_LISTED]]
    if more := paths[MOST_STRAYS_LISTED:]:
        notes.append(stray("")._replace(message=f"{len(more):,} more files are no part of a dump and were skipped."))
    return notes
