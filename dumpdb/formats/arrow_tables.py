"""The Arrow tables that formats yield to the indexer: their schemas, and named tuples for their rows.

sql/schema.sql says what each column means.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any, NamedTuple

import pyarrow as pa
import xxhash

from dumpdb.formats.columns import table_of_rows

_TEXT, _INT, _LONG, _DOUBLE, _FLAG = pa.string(), pa.int32(), pa.int64(), pa.float64(), pa.bool_()
_TEXTS = pa.list_(_TEXT)


class TensorLayout(NamedTuple):
    """A row of `layouts`: the names, path, dtype and shape of a tensor, which are the same in every step.

    Storing this once leaves only numbers in each row of `tensors`.
    """

    device: str
    node_name: str
    output_slot: int
    debug_op: str
    path_stem: str  # The path of the tensor's file, without the timestamp if `stamped`.
    stamped: bool  # Whether the file's name ends in the tensor's timestamp.
    dtype: str | None
    shape: tuple[int, ...] | None
    has_values: bool  # False if the dump holds only statistics of the tensor.

    def identity(self) -> int:
        """Returns the layout's id: a 63-bit hash of its fields, which is the same in every process."""
        return xxhash.xxh3_64_intdigest(json.dumps(self).encode()) >> 1

    def id_by_name(self) -> Callable[[str, str], int]:
        """Returns a quick function that gives the id of this layout with another node name and path stem."""
        before, between, after = (json.dumps(fields)[1:-1] for fields in (self[:1], self[2:4], self[5:]))
        return lambda node_name, path_stem: (
            xxhash.xxh3_64_intdigest(
                f"[{before}, {_quoted(node_name)}, {between}, {_quoted(path_stem)}, {after}]".encode()
            )
            >> 1
        )


class Run(NamedTuple):
    """A row of `runs`: one call of Session.run, or one step of training."""

    started: int | None
    graph_id: int | None = None
    graph_expected: bool = True
    global_step: int | None = None
    feeds: Sequence[str] | None = None
    fetches: Sequence[str] | None = None
    targets: Sequence[str] | None = None
    run_key: str | None = None
    session_run_index: int | None = None
    executor_step_index: int | None = None
    fetches_info: str | None = None
    feed_keys_info: str | None = None
    graph_files: Sequence[str] = ()
    is_told: bool = False  # Whether the reader supplies the four `told_` fields. If not, SQL infers them.
    told_step: int | None = None
    told_epoch: int | None = None
    told_batch: int | None = None
    told_worker: int | None = None


class NodeContext(NamedTuple):
    """Where a node sits in the model, as far as a reader knows. If `phase` is None, SQL infers all three fields."""

    layer: str | None = None
    phase: str | None = None
    forward_op: str | None = None


class NodeRow(NamedTuple):
    """A row of `nodes`, without the graph's id and framework. Its last three fields are a `NodeContext`."""

    device: str
    node_name: str
    op_type: str | None
    attributes: str
    role: str | None = None
    layer: str | None = None
    phase: str | None = None
    forward_op: str | None = None


class Edge(NamedTuple):
    """A row of `edges`, without the graph's id: one input of a node, and the node that supplies it."""

    src_device: str
    src_node: str
    src_slot: int | None
    dst_device: str
    dst_node: str
    dst_index: int | None
    kind: str
    carried: str | None = None
    dst_slot: int | None = None
    is_inferred: bool = False  # Whether the reader guessed the edge, so that it may be wrong.

    def identity(self) -> tuple[object, ...]:
        """Returns the fields to hash into a graph's id. A false `is_inferred` is left out, to keep old ids valid."""
        return self if self.is_inferred else self[:-1]


class Watch(NamedTuple):
    """A row of `watches`, without the graph's id: an output that the debugger was asked to dump."""

    device: str
    node_name: str
    output_slot: int
    debug_op: str
    watch_key: str
    gated_grpc: bool = False
    mute_if_healthy: bool = False
    lower_bound: float | None = None
    upper_bound: float | None = None


def _schema(names: Iterable[str], *types: pa.DataType) -> pa.Schema:
    return pa.schema(list(zip(names, types, strict=True)))


SCHEMAS = {
    "layouts": _schema(
        ("layout_id", *TensorLayout._fields),
        _LONG,
        _TEXT,
        _TEXT,
        _INT,
        _TEXT,
        _TEXT,
        _FLAG,
        _TEXT,
        pa.list_(_LONG),
        _FLAG,
    ),
    "tensors": pa.schema(
        dict.fromkeys(("layout_id", "timestamp", "collision", "file_offset", "dump_size_bytes", "modified_ns"), _LONG)
        | {"checksum": pa.uint64()}
        | dict.fromkeys(("measured", "initialized", "has_inf_or_nan"), _FLAG)
        | dict.fromkeys(("element_count", "nan_count", "pos_inf_count", "neg_inf_count", "zero_count"), _LONG)
        | dict.fromkeys(("min", "max", "mean", "std", "l2_norm"), _DOUBLE)
    ),
    "runs": _schema(
        Run._fields,
        *(_LONG, _LONG, _FLAG, _LONG, _TEXTS, _TEXTS, _TEXTS, _TEXT, _LONG, _LONG, _TEXT, _TEXT, _TEXTS),
        *(_FLAG, _INT, _INT, _INT, _INT),
    ),
    "nodes": _schema(("graph_id", "framework", *NodeRow._fields), _LONG, _TEXT, *[_TEXT] * len(NodeRow._fields)),
    "edges": _schema(
        ("graph_id", *Edge._fields), _LONG, _TEXT, _TEXT, _INT, _TEXT, _TEXT, _INT, _TEXT, _TEXT, _INT, _FLAG
    ),
    "watches": _schema(
        ("graph_id", *Watch._fields), _LONG, _TEXT, _TEXT, _INT, _TEXT, _TEXT, _FLAG, _FLAG, _DOUBLE, _DOUBLE
    ),
    "problems": _schema(("path", "severity", "kind", "message", "timestamp"), _TEXT, _TEXT, _TEXT, _TEXT, _LONG),
    # NULL `lines` mean "keep the file's stored lines". A NULL `node_name` means "keep the graph's stored stacks".
    "source_files": _schema(("file_path", "ownership", "lines"), _TEXT, _INT, _TEXTS),
    "frames": _schema(("frame_id", "file_path", "line", "function"), _INT, _TEXT, _INT, _TEXT),
    "stacks": _schema(("graph_id", "node_name", "frame_ids"), _LONG, _TEXT, pa.list_(_INT)),
    "gauges": pa.schema(
        dict.fromkeys(("sheet_id", "training", "position"), _INT)
        | dict.fromkeys(("subject", "measure", "layer"), _TEXT)
        | {"worker": _INT}
    ),
    # A plan yields only the steps that are new since the last ingest.
    "vitals": pa.schema(
        dict.fromkeys(("step", "epoch", "batch"), _INT)
        | {"timestamp": _LONG, "sheet_id": _INT, "readings": pa.list_(pa.float32()), "global_step": _LONG}
    ),
    "recordings": pa.schema(
        {"requested": _TEXT, "started": _LONG, "command": _TEXTS, "error": _TEXT}
        | {"job": _TEXT, "rank": _INT, "rank_count": _INT}
    ),
    "incidents": pa.schema(
        dict.fromkeys(("number", "worker", "step", "epoch", "batch"), _INT)
        | dict.fromkeys(("timestamp", "global_step", "repeats"), _LONG)
        | dict.fromkeys(("trigger", "value", "variable", "variable_value", "halt", "error", "origin"), _TEXT)
        | dict.fromkeys(("ops_file", "not_replayed"), _TEXT)
        | dict.fromkeys(("is_loss", "was_updated", "is_ongoing", "is_from_peer", "may_be_resumed"), _FLAG)
        | {"keeps_bad_gradient": _FLAG, "loss": _DOUBLE, "usual_loss": _DOUBLE, "update_step": _INT}
    ),
    "samples": pa.schema(
        {"number": _INT, "sample": _INT, "dataset_index": _LONG, "loss": _DOUBLE}
        | {"batch": _INT, "dataset": _TEXT, "fields": _TEXT, "step": _INT}
    ),
    "observations": pa.schema(
        dict.fromkeys(("position", "worker", "step"), _INT)
        | {"subject": _TEXT, "measure": _TEXT, "value": _DOUBLE, "layer": _TEXT, "detail": _TEXT}
    ),
    # Files whose stored rows are out of date and must be deleted, from `file_offset` on.
    "withdrawn": _schema(("path", "file_offset"), _TEXT, _LONG),
}


def table(name: str, rows: Iterable[Sequence[Any]]) -> pa.Table:
    """Builds the table called `name` in SCHEMAS from its rows."""
    return table_of_rows(SCHEMAS[name], rows)


NO_PROBLEMS = table("problems", [])


def graph_identity(description: object) -> int:
    """Returns a graph's id: a hash of a description that can be written as JSON.

    It has 53 bits, so that it survives JSON readers that hold every number as a double.
    """
    return graph_identity_of_json([json.dumps(description, check_circular=False).encode()])


def graph_identity_of_json(pieces: Iterable[bytes]) -> int:
    """Returns what `graph_identity` does, given the description's JSON text in pieces."""
    digest = xxhash.xxh3_64()
    for piece in pieces:
        digest.update(piece)
    return digest.intdigest() >> 11


def graph_tables(graph_id: int, framework: str, **rows: Iterable[Sequence[Any]]) -> dict[str, pa.Table]:
    """Builds the tables of one graph. `framework` says whose ops its nodes are, as in the table `op_kinds`."""
    tables = {}
    for name, items in rows.items():
        key = (graph_id, framework) if name == "nodes" else (graph_id,)
        tables[name] = table(name, ((*key, *row) for row in items))
    return tables
