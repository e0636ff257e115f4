"""Recognises tfdbg run directories, as any release of TensorFlow lays them out."""

import posixpath

from dumpdb.formats.interface import DirectoryClaim, DumpPart
from dumpdb.formats.problems import Damaged
from dumpdb.formats.tfdbg import file_names
from dumpdb.sources.base import Listing, Source

FORMAT = "tfdbg"
_NODE_IO_DIRECTORY = "node-io-dump"
_FILES_TO_TRY = 8


def claim(source: Source, directory: str, listing: Listing) -> DirectoryClaim:
    """Finds tfdbg run directories: each `run_*` subdirectory, and the one that this directory's own files belong to."""
    runs = {path for path in listing.directories if file_names.RUN_DIRECTORY.fullmatch(file_names.base_name(path))}
    found = DirectoryClaim([DumpPart(FORMAT, path) for path in sorted(runs)], set(runs))
    found.taken |= {path for path in listing.directories if file_names.base_name(path) == file_names.LISTENER_DIRECTORY}
    devices = {path for path in listing.directories if file_names.base_name(path).startswith(file_names.DEVICE_PREFIX)}
    tensors = sorted(path for path in listing.files if file_names.is_tensor_file(path))
    metadata = [path for path in listing.files if file_names.is_metadata(path)]
    if devices or metadata:
        run_directory = directory
    elif (depth := _scope_depth(source, tensors)) is not None:
        segments = directory.split("/")
        run_directory = "/".join(segments[:-depth] if depth else segments)
    else:
        return found
    # From 1.3 tensors lie in device directories; before, any directory may be a name scope.
    scopes = {path for path in listing.directories if file_names.base_name(path) != _NODE_IO_DIRECTORY} - runs
    found.taken |= {*tensors, *metadata, *(devices or scopes)}
    foreign: set[str] = set()
    if run_directory == directory:
        foreign = ({*listing.files, *listing.directories} - found.taken) | runs
    found.parts.append(DumpPart(FORMAT, run_directory, foreign=frozenset(map(file_names.base_name, foreign))))
    return found


def holds_rows(path: str) -> bool:
    """Returns whether a path is named like a tensor file or a graph file."""
    return file_names.is_tensor_file(path) or bool(file_names.GRAPH_FILE.fullmatch(file_names.base_name(path)))


def names_a_directory(path: str) -> bool:
    """Returns whether a path is named like a device directory or a run directory."""
    name = file_names.base_name(path)
    return name.startswith(file_names.DEVICE_PREFIX) or bool(file_names.RUN_DIRECTORY.fullmatch(name))


def _scope_depth(source: Source, tensors: list[str]) -> int | None:
    """Returns how many of the directories above these files are name scopes, or None if none is a tensor file.

    Without metadata files, only the node name inside a tensor file can tell where the run directory is.
    """
    plain = [path for path in tensors if not file_names.is_resource_fork(path)]
    for path in plain[:_FILES_TO_TRY]:
        from dumpdb.formats.tfdbg.events import read_event

        try:
            with source.open(path) as file:
                node_name = read_event(file, source.stamp(path).size).node_name
        except (Damaged, OSError):
            continue
        is_node_io = not file_names.WATCH_STEM.fullmatch(path.rpartition("_")[0])
        return 0 if is_node_io else posixpath.normpath(node_name).count("/")
    # A stray such as `model_out_1_2` can look like the input or output of a node, but not like a watch.
    return 0 if any(file_names.WATCH_STEM.fullmatch(path.rpartition("_")[0]) for path in plain) else None
