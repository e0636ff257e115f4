"""Wraps _canonical.c, which outlines names, tensor files and graphs in bulk.

An outline is a row of hashes and positions; the C headers explain its fields. Items with the same `kind` differ only
in the pieces whose positions are given, so Python parses one of each kind. `kernel` is None if the module is not built.
Nothing then has an outline, and Python parses every item.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpdb.compiled import compiled
from dumpdb.sources.base import Block

kernel = compiled("formats.tfdbg._canonical")

Outlines = NDArray[Any]  # A structured array.
OWN_NODE, COPY_NODE, DEBUG_NODE = range(3)  # The roles of a node.
_TYPICAL_NODE_BYTES = 128


def _row_type(names: str) -> np.dtype[Any]:
    return np.dtype([(name, np.int64) for name in names.split()])


_NAME = _row_type("timestamp collision stem_hash device_hash")
_TENSOR = _row_type("key kind name_start name_end offset length")
_NODE = _row_type("role node_start node_end kind name_start name_end slot name_hash")
_INPUT = _row_type("node name_start name_end slot name_hash")


def of_names(paths: list[str]) -> Outlines:
    """Returns the outline of each path. Its timestamp is 0 unless it is named like the file of a watched tensor."""
    found = np.zeros(len(paths), _NAME)
    if kernel:
        kernel.names(paths, found)
    return found


def of_tensors(block: Block, names: Outlines) -> Outlines:
    """Returns the outline of each file in a block, given those of their names. A file that has none gets zeros."""
    found = np.zeros(len(block.paths), _TENSOR)
    if kernel:
        kernel.tensors(block.buffer, np.array([block.starts, block.sizes], np.int64).T.copy(), names, found)
    return found


def of_graph(serialized: bytes) -> tuple[Outlines, Outlines] | None:
    """Returns the outlines of a graph's nodes and of their inputs, or None if it has none."""
    node_room = input_room = len(serialized) // _TYPICAL_NODE_BYTES
    while kernel:
        nodes, inputs = np.empty(node_room, _NODE), np.empty(input_room, _INPUT)
        if not (counts := kernel.graph(serialized, nodes, inputs)):
            break
        if counts[0] <= node_room and counts[1] <= input_room:
            return nodes[: counts[0]], inputs[: counts[1]]
        node_room, input_room = counts
    return None


def node_names(buffer: bytes | bytearray, found: Outlines) -> list[str]:
    """Returns the name of the node that each outline points to in `buffer`."""
    if not kernel:
        return [""] * len(found)
    return list(kernel.texts(buffer, np.column_stack([found["name_start"], found["name_end"]])))


def kinds(found: Outlines) -> tuple[list[int], NDArray[np.intp]]:
    """Returns the position of the first outline of each kind, and the number of each outline's kind among those."""
    _, firsts, numbers = np.unique(found["kind"], return_index=True, return_inverse=True)
    return firsts.tolist(), numbers
