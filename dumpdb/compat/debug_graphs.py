"""Replaces tensorflow.python.debug.lib.debug_graphs."""

from dumpdb.compat.element_names import (
    get_node_name,
    get_output_slot,
    get_tensor_name,
    get_tensor_watch_key,
    is_copy_node,
    is_debug_node,
    parse_debug_node_name,
    parse_node_or_tensor_name,
)
from dumpdb.compat.plain_graphs import reconstruct_non_debug_graph_def

__all__ = [
    "get_node_name",
    "get_output_slot",
    "get_tensor_name",
    "get_tensor_watch_key",
    "is_copy_node",
    "is_debug_node",
    "parse_debug_node_name",
    "parse_node_or_tensor_name",
    "reconstruct_non_debug_graph_def",
]
