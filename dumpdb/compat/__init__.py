"""A drop-in replacement for the dump reader in `tensorflow.python.debug`, which needs no TensorFlow.

The four submodules imported here have TensorFlow's names, as do the functions and classes. docs/moving-from-tfdbg.md
lists where the answers differ.

- common.py, debug_data.py, debug_gradients.py, debug_graphs.py: the public modules.
- grpc_debug_server.py, debug_service_pb2.py: the gRPC server and its messages. They too have TensorFlow's names.
- dump_dir.py: `DebugDumpDir`. ingestion.py indexes its directory, and merged_graph.py holds its graph.
- tensor_datum.py: `DebugTensorDatum` and `has_inf_or_nan`. event_tensors.py loads a tensor's value.
- core_metadata.py: the counters, feeds and fetches of a Session.run.
- element_names.py: the names of nodes, tensors, watches and device directories.
- plain_graphs.py: graphs without the debugger's nodes.
"""

from dumpdb.compat import common, debug_data, debug_gradients, debug_graphs
from dumpdb.compat.common import GRPC_URL_PREFIX, RunKey, get_flattened_names, get_graph_element_name, get_run_key
from dumpdb.compat.debug_data import (
    DebugDumpDir,
    DebugTensorDatum,
    InconvertibleTensorProto,
    WatchKeyDoesNotExistInDebugDumpDirError,
    device_name_to_device_path,
    device_path_to_device_name,
    extract_core_metadata_from_event_proto,
    has_inf_or_nan,
    load_tensor_from_event,
    load_tensor_from_event_file,
)
from dumpdb.compat.debug_gradients import gradient_values_from_dump
from dumpdb.compat.debug_graphs import (
    get_node_name,
    get_output_slot,
    get_tensor_name,
    get_tensor_watch_key,
    is_copy_node,
    is_debug_node,
    parse_debug_node_name,
    parse_node_or_tensor_name,
    reconstruct_non_debug_graph_def,
)

__all__ = [
    "GRPC_URL_PREFIX",
    "DebugDumpDir",
    "DebugTensorDatum",
    "InconvertibleTensorProto",
    "RunKey",
    "WatchKeyDoesNotExistInDebugDumpDirError",
    "common",
    "debug_data",
    "debug_gradients",
    "debug_graphs",
    "device_name_to_device_path",
    "device_path_to_device_name",
    "extract_core_metadata_from_event_proto",
    "get_flattened_names",
    "get_graph_element_name",
    "get_node_name",
    "get_output_slot",
    "get_run_key",
    "get_tensor_name",
    "get_tensor_watch_key",
    "gradient_values_from_dump",
    "has_inf_or_nan",
    "is_copy_node",
    "is_debug_node",
    "load_tensor_from_event",
    "load_tensor_from_event_file",
    "parse_debug_node_name",
    "parse_node_or_tensor_name",
    "reconstruct_non_debug_graph_def",
]
