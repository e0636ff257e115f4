"""The quick ways to decode records and to encode rows give what protobuf, json and `arrow_tables` give."""

import json
import math
import string
import struct

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dumpdb.formats.arrow_tables import Edge, NodeRow, TensorLayout, Watch, graph_identity, graph_tables
from dumpdb.formats.debugger_v2 import file_sets
from dumpdb.formats.debugger_v2.decode import modes, records
from dumpdb.formats.debugger_v2.infer import row_encoding
from dumpdb.formats.protos import message_class
from dumpdb.formats.wire import field_header
from tests import support
from tests.fuzz.reading import FILE_SET, MemorySource, plain, read_file_set, record
from tests.fuzz.targets import check_plain_records

needs_kernel = pytest.mark.skipif(not records.kernel, reason="the C module is not built")
quick = settings(derandomize=True, max_examples=50, deadline=None, database=None)

printable = st.text(string.printable[:95], max_size=30)
texts = printable | st.text("a\0\n\x7fé😀", max_size=20) | st.just("a lone \udc80 surrogate")
slots = st.none() | st.integers(-(2**31), 2**31 - 1)


def chunk_of(content):
    return records.read_chunk(MemorySource({"file": content}), "file", 0, len(content))


def event(**fields):
    return message_class("DebugEvent")(wall_time=1, **fields).SerializeToString()


def nested(number, *pieces):
    body = b"".join(pieces)
    return field_header(number, len(body)) + body


@needs_kernel
def test_tensorflows_own_records_are_plain():
    root = support.unpacked("debugger_v2") / "dumps" / "keras_fit"
    for suffix, kind in (
        (file_sets.GRAPHS, "graph_op_creation"),
        (file_sets.TRACES, "graph_execution_trace"),
        (file_sets.SOURCE_FILES, "source_file"),
    ):
        (path,) = root.glob(f"*.{suffix}")
        chunk = chunk_of(path.read_bytes())
        events = [message_class("DebugEvent").FromString(chunk.payload(row)) for row in chunk.rows]
        assert check_plain_records(chunk) == sum(parsed.HasField(kind) for parsed in events) > 0


@needs_kernel
@pytest.mark.parametrize(
    "payload",
    [
        pytest.param(nested(7, nested(2, b"name"), nested(1, b"type")), id="out of order"),
        pytest.param(nested(7, nested(2, b"first"), nested(2, b"second")), id="repeated field"),
        pytest.param(nested(7, nested(2, b"first")) + nested(7, nested(1, b"type")), id="repeated message"),
        pytest.param(nested(7, nested(6, b"\xed\xa0\x80")), id="input not UTF-8"),
        pytest.param(event(graph_op_creation={"num_outputs": -1}), id="negative"),
        pytest.param(nested(7, b"\x38\x81" + b"\x80" * 8 + b"\x02"), id="number over 64 bits"),
        pytest.param(nested(7, b"\x12\x05name"), id="cut short"),
        pytest.param(nested(4, nested(3, b"\xc3"), nested(3, b"\xa9")), id="character split over lines"),
        pytest.param(nested(4, nested(3, b"line"), nested(1, b"path")), id="path last"),
    ],
)
def test_an_unusual_record_is_left_to_protobuf(payload):
    assert check_plain_records(chunk_of(record(payload))) == 0


@needs_kernel
@pytest.mark.parametrize("fields", [{"source_file": {"lines": ["é", ""]}}, {"graph_op_creation": {"op_name": "é"}}])
def test_a_record_that_fails_its_checksum_is_not_read(fields):
    sound = record(event(**fields))
    assert check_plain_records(chunk_of(sound)) == 1
    assert check_plain_records(chunk_of(sound[:-1] + bytes([sound[-1] ^ 1]))) == 0


@pytest.mark.parametrize("kernel", [records.kernel, None], ids=["C", "Python"])
def test_counts_are_clamped(kernel, monkeypatch):
    monkeypatch.setattr(records, "kernel", kernel)
    values = [math.nan, -math.inf, -1, -0.5, 0, 0.5, 7.9, 2**53 - 1, 2**60, math.inf]
    buffer = b"odd" + struct.pack("<10d", *values)
    counts = modes._counts(buffer, np.array([3, 43]), [4, 0, 1, 2, 3])
    assert counts.T.tolist() == [[0, 0, 0, 0, 0], [2**53, 0, 7, 2**53 - 1, 2**53]]


def test_a_tensor_whose_type_changes_between_chunks_gets_a_layout_for_each(monkeypatch):
    def trace(length):
        summary = struct.pack("<10d", 0, 1, 1, length, length, 0, 0, 0, 0, 0)
        tensor = {"dtype": 2, "tensor_shape": {"dim": [{"size": 10}]}, "tensor_content": summary}
        return record(event(graph_execution_trace={"op_name": "a", "tensor_debug_mode": 5, "tensor_proto": tensor}))

    lengths = [3, 3, 4, 3, 5, 4]
    monkeypatch.setattr(records, "CHUNK_BYTES", len(trace(0)))
    source = MemorySource({f"{FILE_SET}.{file_sets.TRACES}": b"".join(map(trace, lengths))})
    batches = list(map(plain, read_file_set(source)))
    shapes = {row["layout_id"]: row["shape"] for batch in batches for row in batch.get("layouts", ())}
    found = [shapes[row["layout_id"]] for batch in batches for row in batch.get("tensors", ())]
    assert found == [[length] for length in lengths]


@quick
@given(st.recursive(texts | st.none() | st.booleans() | st.integers() | st.floats(), st.lists, max_leaves=8))
@example([-(2**63), 2**63, ("", ())])
@example(json.loads("[" * 20 + "]" * 20))
def test_json_of_any_value(value):
    assert row_encoding.to_json(value) == json.dumps(value).encode()


def test_json_of_each_character_at_each_position():
    for code in range(0x100):
        for position in range(18):
            text = "x" * position + chr(code) + "x" * (17 - position)
            assert row_encoding.to_json(text) == json.dumps(text).encode()


@pytest.mark.parametrize("count", [0, 1, 256, 257, 600])
def test_identity(count):
    lists = [("a", number) for number in range(count)], [], list(range(count))
    assert row_encoding.identity(*lists) == graph_identity(lists)


@quick
@given(
    st.lists(st.tuples(printable, texts, st.none() | texts, printable), max_size=4),
    st.lists(st.tuples(printable, printable, slots, printable, texts, slots, printable), max_size=4),
    st.lists(st.tuples(printable, printable, slots, texts, texts, st.booleans()), max_size=4),
    st.dictionaries(texts, st.lists(st.integers(0, 9), max_size=3).map(tuple), max_size=4),
)
def test_graph_tables(nodes, edges, watches, stacks):
    rows = {
        "nodes": [NodeRow(*fields) for fields in nodes],
        "edges": [Edge(*fields) for fields in edges],
        "watches": [Watch(*fields) for fields in watches],
    }
    found = {name: row_encoding.graph_table(name, 7, rows[name]) for name in rows}
    found["stacks"] = row_encoding.stack_table(7, stacks)
    assert found == graph_tables(7, "tensorflow", **rows, stacks=[row for row in stacks.items() if row[1]])


def test_ids_are_those_that_other_formats_would_give():
    root = support.unpacked("debugger_v2") / "dumps" / "keras_fit"
    files = {FILE_SET + path.suffix: path.read_bytes() for path in root.glob("tfdbg_events.*")}
    batches = list(map(plain, read_file_set(MemorySource(files))))
    graphs = [batch for batch in batches if "nodes" in batch]
    layouts = [row for batch in batches for row in batch.get("layouts", ())]
    assert graphs
    assert layouts

    def rebuilt(kind, rows):
        return [kind(*map(row.get, kind._fields)) for row in rows]

    for graph in graphs:
        edges = [edge.identity() for edge in rebuilt(Edge, graph["edges"])]
        description = rebuilt(NodeRow, graph["nodes"]), edges, rebuilt(Watch, graph["watches"])
        assert graph["nodes"][0]["graph_id"] == graph_identity(description)
    assert [row["layout_id"] for row in layouts] == [layout.identity() for layout in rebuilt(TensorLayout, layouts)]
