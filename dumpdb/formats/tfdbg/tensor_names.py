"""Parses the names of a batch of tensor files."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dumpdb.formats.tfdbg import file_names, outlines


class TensorFiles(NamedTuple):
    """The paths of tensor files with their parsed names, and the paths that are not tensor files."""

    paths: list[str]
    names: outlines.Outlines  # With the `timestamp` and the `collision` of each.
    strays: list[str]


def parse_tensor_files(paths: Sequence[str]) -> TensorFiles:
    """Splits each path `<stem>_<timestamp>[-<collision>]` into its fields. Other paths are returned as `strays`.

    The collision number tells apart the files of one microsecond, and is 0 if the name has none.
    """
    paths = list(paths)
    names = outlines.of_names(paths)
    timestamps, collisions = names["timestamp"], names["collision"]
    strays = {}
    for row in np.flatnonzero(timestamps == 0).tolist():
        stem, _, suffix = paths[row].rpartition("_")
        if (match := file_names.TIME_SUFFIX.fullmatch(suffix)) and file_names.is_tensor_stem(stem):
            timestamps[row], collisions[row] = int(match["time"]), int(match["collision"] or 0)
        else:
            strays[row] = paths[row]
    if strays:
        paths = [path for row, path in enumerate(paths) if row not in strays]
        names = np.delete(names, list(strays))
    return TensorFiles(paths, names, list(strays.values()))


def stem_of(path: str) -> str:
    """Returns the path of a tensor file without its timestamp."""
    return path.rpartition("_")[0]
