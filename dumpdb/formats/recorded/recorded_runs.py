"""Converts the ops file of one recorded run into rows: its graph, its tensors' statistics and its stacks."""

import json
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import pyarrow as pa

from dumpdb.formats.arrow_tables import (
    SCHEMAS,
    Edge,
    NodeRow,
    Run,
    TensorLayout,
    Watch,
    graph_identity,
    graph_tables,
    table,
)
from dumpdb.formats.recorded import layout, schemas
from dumpdb.formats.recorded.streams import batches, checked
from dumpdb.sources.base import Source

Frame = tuple[str, int, str]  # File path, line and function.
Op = dict[str, Any]  # One row of an ops file.
_in_column_order = itemgetter(*SCHEMAS["tensors"].names)


class RecordedRun(NamedTuple):
    """One run as read from its ops file."""

    run: Run
    tables: dict[str, pa.Table]
    stacks: dict[str, tuple[Frame, ...]]  # By node name.


def read_run(source: Source, path: str, values_path: str) -> RecordedRun:
    """Reads the ops file at `path`. Raises Damaged or OSError.

    The values file is not read; the rows only record where in it each tensor's value is.
    """
    found = list(batches(source, path, schemas.OPS_SCHEMA))
    paths = [path, values_path]
    modified_ns = {name: stamp.modified_ns for name, stamp in zip(paths, source.stamps(paths), strict=True) if stamp}
    with checked():
        about = json.loads(found[0].schema.metadata[layout.RUN_KEY])
        ops = [op for batch in found for op in batch.to_pylist()]
        if len(ops) != about["op_count"]:
            raise EOFError
        nodes = [_node(op, ops) for op in ops]
        edges = list(_edges(ops))
        watches = list(_watches(ops))
        description = [nodes, [edge.identity() for edge in edges]]
        if "framework" in about:
            framework = str(about["framework"])
            graph_id = graph_identity([*description, framework])
        else:
            framework = _framework_in_format_1(nodes)
            graph_id = graph_identity(description)
        tables = graph_tables(graph_id, framework, nodes=nodes, edges=edges, watches=watches)
        tables |= _tensor_tables(ops, path, values_path, modified_ns)
        run = Run(
            started=int(ops[0]["timestamp"]),
            graph_id=graph_id,
            global_step=_optional_int(about.get("global_step")),
            graph_files=[path],
            is_told=True,
            told_step=_optional_int(about["step"]),
            told_epoch=_optional_int(about["epoch"]),
            told_batch=_optional_int(about["batch"]),
        )
        stacks = {op["name"]: tuple(tuple(frame.values()) for frame in op["stack"]) for op in ops if op["stack"]}
        return RecordedRun(run, tables, stacks)


def _optional_int(value: Any) -> int | None:
    return None if value is None else int(value)


def _tensor_tables(ops: list[Op], ops_path: str, values_path: str, modified_ns: dict[str, int]) -> dict[str, pa.Table]:
    """Builds `layouts` and `tensors`. A tensor's file is the values file if its value was kept, else the ops file."""
    layouts = {}
    tensors = []
    for op in ops:
        for output in op["outputs"]:
            has_values = output["values_offset"] is not None
            path = values_path if has_values else ops_path
            tensor_layout = TensorLayout(
                device=op["device"],
                node_name=op["name"],
                output_slot=output["slot"],
                debug_op=layout.DEBUG_OP,
                path_stem=path,
                stamped=False,
                dtype=output["dtype"],
                shape=tuple(output["shape"]),
                has_values=has_values,
            )
            layout_id = tensor_layout.identity()
            layouts[layout_id] = tensor_layout
            row = output | {
                "layout_id": layout_id,
                "timestamp": op["timestamp"],
                "collision": 0,
                "file_offset": output["values_offset"] or 0,
                "dump_size_bytes": output["values_bytes"] or 0,
                "modified_ns": modified_ns.get(path),
                "measured": True,
                "initialized": True,
                # The store derives this from the counts, but a tensor of strings has no counts.
                "has_inf_or_nan": False if output["nan_count"] is None else None,
            }
            tensors.append(_in_column_order(row))
    return {
        "layouts": table("layouts", ((layout_id, *fields) for layout_id, fields in layouts.items())),
        "tensors": table("tensors", tensors),
    }


def _framework_in_format_1(nodes: list[NodeRow]) -> str:
    """Infers "tensorflow" or "torch" for a run in recording format 1. Only TensorFlow's device names begin with /."""
    return "tensorflow" if any(node.device.startswith("/") for node in nodes) else "torch"


def _node(op: Op, ops: list[Op]) -> NodeRow:
    json.loads(op["attributes"])  # Checked here, since bad JSON would make the database refuse the whole ingest.
    forward_op = None if op["forward_op"] is None else ops[op["forward_op"]]["name"]
    described = op["op_type"], op["attributes"], op["role"], op["layer"], op["phase"]
    return NodeRow(str(op["device"]), str(op["name"]), *described, forward_op)


def _edges(ops: list[Op]) -> Iterator[Edge]:
    for op in ops:
        for given in op["inputs"]:
            producer = ops[given["op"]]
            yield Edge(
                producer["device"], producer["name"], given["slot"], op["device"], op["name"], given["index"], "data"
            )


def _watches(ops: list[Op]) -> Iterator[Watch]:
    for op in ops:
        for slot in (int(output["slot"]) for output in op["outputs"]):
            yield Watch(op["device"], op["name"], slot, layout.DEBUG_OP, f"{op['name']}:{slot}:{layout.DEBUG_OP}")
