"""tfdbg's DebugDumpDir, which answers from a database in memory.

As in tfdbg, a "datum" (plural "data") is a DebugTensorDatum, and a "watch key" is `node:slot:debug_op`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from itertools import groupby, islice
from typing import Any, TypeVar

from dumpdb.compat import ingestion
from dumpdb.compat.core_metadata import CoreMetadata
from dumpdb.compat.element_names import get_node_name, get_tensor_watch_key, marked_tensor
from dumpdb.compat.event_tensors import Tensor
from dumpdb.compat.merged_graph import ConnectedNode, EdgeEnd, MergedGraph
from dumpdb.compat.plain_graphs import without_debugger
from dumpdb.compat.tensor_datum import DebugTensorDatum, has_inf_or_nan
from dumpdb.formats.protos import Message

Item = TypeVar("Item")

_TENSORS = "_core_located_data() d WHERE format = 'tfdbg'"
_TIME_ORDER = "ORDER BY timestamp, collision, d.run, path"
_NO_GRAPHS = "No partition graphs have been loaded."
_NOT_LOADED = "Node {} are not loaded from partition graphs yet."


class WatchKeyDoesNotExistInDebugDumpDirError(ValueError):
    """Raised when the directory holds no dump of a watch key."""


class DebugDumpDir:
    """The tensors and graphs of all runs below `dump_root`, treated as one dump.

    `partition_graphs` supplies the graph for runs that hold no graph files. With `validate`, tensors and graphs that
    disagree raise ValueError. The attribute `database` takes SQL queries.

    A method that takes `device_name` needs it only if several devices have a node of that name.
    """

    def __init__(
        self,
        dump_root: str | os.PathLike[str],
        partition_graphs: Iterable[Message] | None = None,
        validate: bool = True,
    ) -> None:
        self._dump_root = os.fsdecode(dump_root)
        given = [graph.SerializeToString() for graph in partition_graphs or () if graph.node]
        self.database = ingestion.load(self._dump_root, given)
        if validate:
            ingestion.check(self.database)
        self._graph = MergedGraph(self.database, self._dump_root, given)
        self.set_python_graph(None)

    # Runs

    @cached_property
    def core_metadata(self) -> CoreMetadata | list[CoreMetadata]:
        """The counters, feeds and fetches of each run, in time order. A single run's is not wrapped in a list."""
        columns = "global_step, session_run_index, executor_step_index, feeds, fetches, targets"
        rows = self._rows(f"SELECT {columns} FROM runs WHERE feeds IS NOT NULL ORDER BY run")
        return _one_or_all([CoreMetadata(*row) for row in rows])

    @cached_property
    def run_fetches_info(self) -> str | list[str]:
        """The fetches, as text written by tfdbg's session wrapper. A list unless there is exactly one such text."""
        return self._wrapper_info("fetches_info")

    @cached_property
    def run_feed_keys_info(self) -> str | list[str]:
        """The feed keys, as text written by tfdbg's session wrapper. A list unless there is exactly one such text."""
        return self._wrapper_info("feed_keys_info")

    def devices(self) -> list[str]:
        """Returns the devices that have a node or a dumped tensor, in order of name."""
        return list(self._devices)

    # Tensors

    @cached_property
    def dumped_tensor_data(self) -> list[DebugTensorDatum]:
        """The datum of every dumped tensor, in time order."""
        return list(self._by_path.values())

    @property
    def t0(self) -> int | None:
        """The timestamp of the first tensor."""
        return next((datum.timestamp for datum in self._by_path.values()), None)

    @property
    def size(self) -> int:
        """The number of dumped tensors."""
        return len(self._by_path)

    def find(
        self,
        predicate: Callable[[DebugTensorDatum, Any], Any],
        first_n: int = 0,
        device_name: str | None = None,
        exclude_node_names: str | re.Pattern[str] | None = None,
    ) -> list[DebugTensorDatum]:
        """Returns the data that pass `predicate(datum, tensor)`, in time order: all of them, or the `first_n`.

        `has_inf_or_nan` is answered by SQL, without loading any tensor.
        """
        if device_name is not None and device_name not in self._devices:
            raise ValueError(f"Invalid device name: {device_name}")
        excluded = re.compile(exclude_node_names) if exclude_node_names else None
        is_sql = predicate is has_inf_or_nan
        passing = (
            datum
            for datum in (self._bad_data if is_sql else self._by_path.values())
            if device_name in (None, datum.device_name)
            and not (excluded and excluded.match(datum.node_name))
            and (is_sql or predicate(datum, datum.get_tensor()))
        )
        return list(islice(passing, first_n if first_n > 0 else None))

    def debug_watch_keys(self, node_name: str, device_name: str | None = None) -> list[str]:
        """Returns the watch keys under which the node's outputs were dumped."""
        keys = self._watch_keys_of.get(node_name, [])
        return [key for key in keys if device_name is None or device_name in self._by_watch_key[key]]

    def watch_key_to_data(self, debug_watch_key: str, device_name: str | None = None) -> list[DebugTensorDatum]:
        """Returns the data of a watch key in time order, or an empty list if it was not dumped."""
        by_device = self._by_watch_key.get(debug_watch_key, {})
        if device_name is None:
            if len(by_device) > 1:
                raise ValueError(
                    f"The debug watch key '{debug_watch_key}' exists on multiple ({len(by_device)}) devices, "
                    "but device name is not specified."
                )
            return [datum for data in by_device.values() for datum in data]
        if device_name not in self._devices:
            raise ValueError(f"There is no device named '{device_name}' consisting of debug watch keys.")
        return list(by_device.get(device_name, ()))

    def get_tensors(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[Tensor]:
        """Loads the value of each dump of a watched output, in time order."""
        return [datum.get_tensor() for datum in self._watched(node_name, output_slot, debug_op, device_name)]

    def get_tensor_file_paths(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[str]:
        """Returns the file of each dump of a watched output, in time order."""
        return [datum.file_path for datum in self._watched(node_name, output_slot, debug_op, device_name)]

    def get_rel_timestamps(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[int]:
        """Returns the time of each dump of a watched output, in microseconds since `t0`."""
        t0 = self.t0 or 0
        return [datum.timestamp - t0 for datum in self._watched(node_name, output_slot, debug_op, device_name)]

    def get_dump_sizes_bytes(
        self, node_name: str, output_slot: int, debug_op: str, device_name: str | None = None
    ) -> list[int | None]:
        """Returns the file size of each dump of a watched output, in time order."""
        return [datum.dump_size_bytes for datum in self._watched(node_name, output_slot, debug_op, device_name)]

    # Watches

    def get_gated_grpc_tensors(self, matching_debug_op: str | None = None) -> list[tuple[str, str, int, str]]:
        """Returns (node_name, op_type, output_slot, debug_op) for each watch that has `gated_grpc` set.

        Only watches of one debug op count, which is DebugIdentity by default.
        """
        query = """
            SELECT DISTINCT node_name, op_type, output_slot, debug_op
            FROM watches JOIN nodes USING (graph_id, device, node_name)
            WHERE gated_grpc AND debug_op = ? AND graph_id IN (SELECT graph_id FROM runs) ORDER BY ALL
        """
        return self._rows(query, matching_debug_op or "DebugIdentity")

    def gradient_watched_tensors(self) -> list[str]:
        """Returns the tensors that a GradientsDebugger marked.

        The dump of a marker node holds the forward value, not the gradient.
        """
        names = self._rows("SELECT node_name FROM nodes UNION SELECT node_name FROM data")
        return sorted({tensor for (name,) in names if (tensor := marked_tensor(name))})

    # The partition graphs

    def loaded_partition_graphs(self) -> bool:
        """Returns whether there are graphs. Without them, most methods about nodes raise LookupError."""
        return bool(self._graph)

    def partition_graphs(self) -> list[Message]:
        """Returns the GraphDefs as they were dumped, with the debugger's nodes, in order of device."""
        self._require_graphs(_NO_GRAPHS)
        return [graph for _, graph in self._graph.partitions]

    def reconstructed_non_debug_partition_graphs(self) -> dict[str, Message]:
        """Returns each device's GraphDef without the debugger's nodes."""
        by_device = groupby(self._graph.partitions, key=lambda pair: pair[0])
        return {device: without_debugger(graph for _, graph in pairs) for device, pairs in by_device}

    def nodes(self, device_name: str | None = None) -> Collection[str]:
        """Returns the names of the nodes of one device or of all, without the debugger's."""
        self._require_graphs(_NO_GRAPHS)
        if device_name is None:
            return [name for by_name in self._graph.nodes.values() for name in by_name]
        if device_name not in self._graph.nodes:
            raise ValueError(f"Invalid device name: {device_name}")
        return self._graph.nodes[device_name].keys()

    def node_exists(self, node_name: str, device_name: str | None = None) -> bool:
        """Returns whether the given device, or any device, has a node of this name."""
        self._require_graphs("Nodes have not been loaded from partition graphs yet.")
        if device_name is None:
            return node_name in self._graph.devices_of
        if device_name not in self._graph.nodes:
            raise ValueError(f"The specified device_name '{device_name}' cannot be found.")
        return node_name in self._graph.nodes[device_name]

    def node_device(self, node_name: str) -> str | list[str]:
        """Returns the node's device, or a list if several devices have a node of this name."""
        self._require_graphs(_NOT_LOADED.format("devices"))
        if node_name not in self._graph.devices_of:
            raise ValueError(f"Node '{node_name}' does not exist in partition graphs.")
        return _one_or_all(list(self._graph.devices_of[node_name]))

    def node_op_type(self, node_name: str, device_name: str | None = None) -> str:
        """Returns the node's op type, such as "MatMul"."""
        return self._node(node_name, device_name, _NOT_LOADED.format("op types")).op_type

    def node_attributes(self, node_name: str, device_name: str | None = None) -> Message:
        """Returns the node's attributes, as a map from name to AttrValue."""
        return self._node(node_name, device_name, _NO_GRAPHS).definition.attr

    def node_inputs(self, node_name: str, is_control: bool = False, device_name: str | None = None) -> list[str]:
        """Returns the names of the node's data inputs or, with `is_control`, of its control inputs."""
        node = self._node(node_name, device_name, _NOT_LOADED.format("inputs"))
        return [end.name for end in (node.control_inputs if is_control else node.inputs)]

    def node_recipients(self, node_name: str, is_control: bool = False, device_name: str | None = None) -> list[str]:
        """Returns the nodes that take this one as a data input or, with `is_control`, as a control input."""
        node = self._node(node_name, device_name, _NOT_LOADED.format("recipients"))
        return [end.name for end in (node.control_recipients if is_control else node.recipients)]

    def transitive_inputs(
        self,
        node_name: str,
        include_control: bool = True,
        include_reversed_ref: bool = False,
        device_name: str | None = None,
    ) -> list[str]:
        """Returns the node's direct and indirect inputs, depth first and across devices. It stops at Merge nodes."""
        self._require_graphs(_NOT_LOADED.format("inputs"))
        start = EdgeEnd(self._device_of(node_name, device_name), get_node_name(node_name), None)
        return [route[-1].name for route in self._graph.walk(start, include_control, include_reversed_ref)]

    def find_some_path(
        self,
        src_node_name: str,
        dst_node_name: str,
        include_control: bool = True,
        include_reversed_ref: bool = False,
        device_name: str | None = None,
    ) -> list[str] | None:
        """Returns the first path from source to destination that the walk of `transitive_inputs` finds, or None."""
        src_device, dst_device = (self._device_of(name, device_name) for name in (src_node_name, dst_node_name))
        if src_device != dst_device:
            raise ValueError(
                f"Source ({src_node_name}) and destination ({dst_node_name}) are not on the same device: "
                f"{src_device} vs. {dst_device}"
            )
        start = EdgeEnd(dst_device, get_node_name(dst_node_name), None)
        if start.node_name == src_node_name:
            return [dst_node_name]
        for route in self._graph.walk(start, include_control, include_reversed_ref):
            if route[-1].node == (src_device, src_node_name):
                return [end.name for end in reversed(route[1:])] + [dst_node_name]
        return None

    # The Python graph

    def set_python_graph(self, python_graph: Any) -> None:
        """Sets the tf.Graph that was run, which `node_traceback` needs."""
        self._python_graph = python_graph
        self._operations = {op.name: op for op in python_graph.get_operations()} if python_graph else {}

    @property
    def python_graph(self) -> Any:
        """The tf.Graph given to `set_python_graph`, or None."""
        return self._python_graph

    def node_traceback(self, element_name: str) -> tuple[tuple[Any, ...], ...]:
        """Returns the stack at which a node of the Python graph was created."""
        if self._python_graph is None:
            raise LookupError("Python graph is not available for traceback lookup")
        if (name := get_node_name(element_name)) not in self._operations:
            raise KeyError(f'Cannot find node "{name}" in Python graph')
        return tuple(tuple(frame) for frame in self._operations[name].traceback)

    # Each of these is fetched once, when first needed: scripts ask thousands of small questions.

    @cached_property
    def _by_path(self) -> dict[str, DebugTensorDatum]:
        """Every datum by its path below the root, in time order."""
        columns = "path, device, node_name, output_slot, debug_op, timestamp, dump_size_bytes, has_inf_or_nan"
        prefix = os.path.join(self._dump_root, "")
        rows = self._rows(f"SELECT {columns} FROM {_TENSORS} {_TIME_ORDER}")
        return {row[0]: DebugTensorDatum._from_row(prefix + row[0], row[1:]) for row in rows}

    @cached_property
    def _bad_data(self) -> list[DebugTensorDatum]:
        rows = self._rows(f"SELECT path FROM {_TENSORS} AND passes('has_inf_or_nan', d) {_TIME_ORDER}")
        return [self._by_path[path] for (path,) in rows]

    @cached_property
    def _by_watch_key(self) -> dict[str, dict[str, list[DebugTensorDatum]]]:
        """Every DebugTensorDatum, grouped by watch key (`node:slot:debug_op`) and then by device."""
        data: dict[str, dict[str, list[DebugTensorDatum]]] = {}
        for datum in self._by_path.values():
            data.setdefault(datum.watch_key, {}).setdefault(datum.device_name, []).append(datum)
        return data

    @cached_property
    def _watch_keys_of(self) -> dict[str, list[str]]:
        """The dumped watch keys by node name."""
        keys = defaultdict(list)
        for key in self._by_watch_key:
            keys[key.rsplit(":", 2)[0]].append(key)
        return dict(keys)

    @cached_property
    def _devices(self) -> list[str]:
        query = """
            SELECT device FROM nodes WHERE graph_id IN (SELECT graph_id FROM runs)
            UNION SELECT device FROM data ORDER BY device
        """
        return [device for (device,) in self._rows(query)]

    def _rows(self, query: str, *params: str) -> list[Any]:
        return self.database.sql(query, params or None).fetchall()

    def _wrapper_info(self, column: str) -> str | list[str]:
        query = f"SELECT {column} FROM runs WHERE {column} IS NOT NULL GROUP BY path, {column} ORDER BY min(run)"
        return _one_or_all([str(text) for (text,) in self._rows(query)])

    def _watched(self, node_name: str, slot: int, debug_op: str, device_name: str | None) -> list[DebugTensorDatum]:
        """Returns the data of a watched output, or raises WatchKeyDoesNotExistInDebugDumpDirError."""
        key = get_tensor_watch_key(node_name, slot, debug_op)
        by_device = self._by_watch_key.get(key, {})
        if device_name is None and len(by_device) == 1:
            (device_name,) = by_device
        if device_name is not None and device_name in by_device:
            return by_device[device_name]
        if device_name is None and by_device:
            raise WatchKeyDoesNotExistInDebugDumpDirError(_ambiguous(node_name, len(by_device)))
        message = f'Watch key "{key}" does not exist in the debug dump'
        try:
            message += f" of device {self._device_of(node_name, device_name)}"
        except (ValueError, KeyError) as reason:
            message += f" of device {device_name}" if device_name else f". {reason}"
        raise WatchKeyDoesNotExistInDebugDumpDirError(message)

    def _require_graphs(self, message: str) -> None:
        if not self._graph:
            raise LookupError(message)

    def _node(self, node_name: str, device_name: str | None, without_graphs: str) -> ConnectedNode:
        """Returns a node. `without_graphs` is the message of the LookupError if there are no graphs."""
        self._require_graphs(without_graphs)
        return self._graph.nodes[self._device_of(node_name, device_name)][node_name]

    def _device_of(self, node_name: str, device_name: str | None) -> str:
        """Returns `device_name` if it is given, or else the only device that has the node."""
        if device_name is not None:
            if device_name not in self._graph.nodes:
                raise KeyError(device_name)
            return device_name
        devices = self._graph.devices_of.get(node_name)
        if not devices:
            raise ValueError(f"None of the {len(self._devices)} device(s) has a node named '{node_name}'.")
        if len(devices) > 1:
            raise ValueError(_ambiguous(node_name, len(devices)))
        return devices[0]


def _ambiguous(node_name: str, count: int) -> str:
    return f"There are multiple ({count}) devices with nodes named '{node_name}' but device_name is not specified."


def _one_or_all(items: list[Item]) -> Item | list[Item]:
    """Returns a single item by itself, as tfdbg does, and any other number as a list."""
    return items[0] if len(items) == 1 else items
