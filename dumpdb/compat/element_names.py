"""Builds and parses the names of nodes, tensors, watches and device directories, as tfdbg does."""

import os
import re

from dumpdb.formats.tfdbg.file_names import device_of_directory, directory_of_device

_COPY_PREFIX, _DEBUG_PREFIX = "__copy_", "__dbg_"
_GRADIENT_MARKER = re.compile(r"(.+)_([0-9]+)/gradient_debug_[0-9a-f]{32}(?:_[0-9]+)?", re.DOTALL)


def parse_node_or_tensor_name(name: str) -> tuple[str, int | None]:
    """Splits `node:slot` into the node name and the output slot, which is None for a bare node name."""
    node_name, colon, slot = name.rpartition(":")
    return (node_name, int(slot)) if colon and slot else (name, None)


def get_node_name(element_name: str) -> str:
    """Returns the node name of `node:slot` or of a bare node name."""
    return parse_node_or_tensor_name(element_name)[0]


def get_output_slot(element_name: str) -> int:
    """Returns the slot of `node:slot`, or 0 for a bare node name."""
    return parse_node_or_tensor_name(element_name)[1] or 0


def get_tensor_name(node_name: str, output_slot: int) -> str:
    """Returns `node:slot`."""
    return f"{node_name}:{output_slot}"


def get_tensor_watch_key(node_name: str, output_slot: int, debug_op: str) -> str:
    """Returns `node:slot:debug_op`."""
    return f"{node_name}:{output_slot}:{debug_op}"


def is_copy_node(node_name: str) -> bool:
    """Returns whether the debugger inserted this node to copy a watched tensor."""
    return node_name.startswith(_COPY_PREFIX)


def is_debug_node(node_name: str) -> bool:
    """Returns whether the debugger inserted this node to run a debug op."""
    return node_name.startswith(_DEBUG_PREFIX)


def parse_debug_node_name(node_name: str) -> tuple[str, int, int, str]:
    """Returns the watched node, its output slot, the debug op's index among those of that tensor, and the debug op."""
    if not is_debug_node(node_name):
        raise ValueError(f"Invalid prefix in debug node name: '{node_name}'")
    fields = node_name.removeprefix(_DEBUG_PREFIX).rsplit("_", 2)
    if len(fields) < 3 or not fields[1].isdecimal():
        raise ValueError(f"Invalid debug node name: '{node_name}'")
    tensor_name, index, debug_op = fields
    watched, _, slot = tensor_name.partition(":")
    if not slot.isdecimal():
        raise ValueError(f"Invalid tensor name in debug node name: '{node_name}'")
    return watched, int(slot), int(index), debug_op


def marked_tensor(node_name: str) -> str | None:
    """Returns the tensor whose gradient is watched, if this node is a GradientsDebugger's marker, or else None."""
    marker = _GRADIENT_MARKER.fullmatch(node_name)
    return get_tensor_name(marker[1], int(marker[2])) if marker else None


def device_name_to_device_path(device_name: str | bytes) -> str:
    """Returns the name of the directory that holds a device's dumps."""
    return directory_of_device(os.fsdecode(device_name))


def device_path_to_device_name(device_dir: str | os.PathLike[str]) -> str:
    """Returns the device whose dumps a directory holds, going by its name."""
    return device_of_directory(os.path.basename(os.path.normpath(device_dir)))
