"""A target for each parser. Any bytes may give a problem row or a DumpdbError, and nothing else."""

import os
import re
import tempfile
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from unittest import mock

import numpy as np

from dumpdb.errors import DumpdbError
from dumpdb.formats.arrow_tables import table
from dumpdb.formats.debugger_v2 import file_sets
from dumpdb.formats.debugger_v2.decode import execution_fields, plain_fields, records
from dumpdb.formats.dtypes import STRING
from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import message_class, parse
from dumpdb.formats.stored_tensor import to_array
from dumpdb.formats.tfdbg import events, graph_columns, graphs, outlines, session_runs, templates, tensor_names, tensors
from dumpdb.formats.tfdbg import file_names as name_grammar
from dumpdb.listening.dump_writer import DumpWriter
from dumpdb.listening.storage import Storage
from dumpdb.listening.stream import Stream
from dumpdb.listening.watches import Watches
from dumpdb.query import notation
from tests.fuzz.reading import FILE_SET, MemorySource, plain, read_file_set, record

TENSOR, GRAPH, CORE = "a_0_DebugIdentity_5", "_tfdbg_graph_3", "_tfdbg_core_metadata_sessionrun1_4"
SEPARATOR = b"\xfe\xfd"  # Between records, so that a mutation may change their lengths.


def _read_tensor(content, nan_last=False):
    found = plain(tensors.read_tensors(MemorySource({TENSOR: content}), [TENSOR], True, nan_last))
    assert len(found["tensors"]) + len(found["problems"]) == 1
    return repr(found)


def _event(read, content):
    with suppress(Damaged):
        event = read(content)
        tensor = event.tensor
        elements = tensor.inline or content[tensor.offset : tensor.offset + tensor.length]
        if tensor.initialized and (tensor.dtype.numeric or tensor.dtype == STRING):
            with suppress(DumpdbError):
                assert to_array(tensor, elements).shape == tensor.shape
        return event.device, event.node_name, event.output_slot, tensor.dtype, tensor.shape, elements
    return None


def _without_outlines(function, *arguments):
    with mock.patch.object(outlines, "kernel", None):
        return function(*arguments)


def tensor_event(data):
    """Checks that a tensor file reads the same with and without templates and outlines, and in memory as streamed."""
    after_others = _read_tensor(data)
    assert _read_tensor(data) == after_others
    for cache in (templates._known, templates._layout_ids, tensors._layout_tables):
        cache.clear()
    assert _without_outlines(_read_tensor, data) == after_others
    small = _event(events.read_small_event, data)
    streamed = _event(lambda content: events.read_event(BytesIO(content), len(content)), data)
    with suppress(Damaged):
        event = parse("Event", data)
        event.DiscardUnknownFields()
        if event.SerializeToString() == data:  # Each field comes once and in order, as TensorFlow writes them.
            assert small == streamed


def numeric_summary(data):
    for debug_op, dtype in (("DebugNumericSummary", 2), ("DebugNanCount", 9)):
        event = message_class("Event")(wall_time=1)
        tensor = event.summary.value.add(node_name=f"a:0:{debug_op}").tensor
        tensor.dtype, tensor.tensor_content = dtype, data[: len(data) // 8 * 8]
        tensor.tensor_shape.dim.add(size=len(data) // 8)
        for nan_last in (False, True):
            _read_tensor(event.SerializeToString(), nan_last)


def file_names(data):
    paths = os.fsdecode(data).split("\n")
    found = tensor_names.parse_tensor_files(paths)
    numbers = found.names[["timestamp", "collision"]].tolist()
    assert (
        _without_outlines(tensor_names.parse_tensor_files, paths).names[["timestamp", "collision"]].tolist() == numbers
    )
    assert list(found.paths) == list(filter(name_grammar.is_tensor_file, paths))
    assert len(found.paths) + len(found.strays) == len(paths)
    assert all(min(pair) >= 0 for pair in numbers)
    table("withdrawn", [(name_grammar.device_of_directory(path), 0) for path in paths]).validate(full=True)
    file_sets.file_set_names(paths)
    metadata = sorted(set(filter(name_grammar.is_metadata, paths)))
    plain(session_runs.read_runs(MemorySource(dict.fromkeys(metadata, b"")), metadata, None, False))


def _graph_columns(serialized):
    try:
        return graph_columns.decode(serialized)
    except Damaged as error:
        return str(error)


def graph_file(data):
    """Checks that a graph decodes the same with and without an outline, and that it gives rows or a problem."""
    assert _graph_columns(data) == _without_outlines(_graph_columns, data)
    graphs._partitions = graphs._OnceCache()
    for content in (message_class("Event")(graph_def=data).SerializeToString(), data):
        found = plain(session_runs.read_runs(MemorySource({GRAPH: content}), [GRAPH], None, True))
        assert found["problems"] or found["runs"][0]["graph_id"] is not None
    with suppress(DumpdbError):
        session_runs.given_graph(data, "given")


def core_metadata(data):
    wrapped = message_class("Event")(log_message={"message": data.decode(errors="replace")}).SerializeToString()
    for content in (data, wrapped):
        found = plain(session_runs.read_runs(MemorySource({CORE: content}), [CORE], None, True))
        assert bool(found["problems"]) == (found["runs"][0]["run_key"] is None)


def v2_records(data):
    """Checks that the C and the Python scanners agree, and that no record is dropped without a problem."""
    for content in (data, b"".join(map(record, data.split(SEPARATOR)))):
        rows, used = records._scan(content)
        python_rows = np.empty((len(content) // 16, rows.shape[1]), np.int64)
        assert records._scan_in_python(content, python_rows) == (len(rows), used)
        assert rows[:, : records.TEMPLATE].tolist() == python_rows[: len(rows), : records.TEMPLATE].tolist()
        parts = execution_fields.split(content, rows)
        with mock.patch.object(records, "kernel", None):
            python_parts = execution_fields.split(content, rows)
        assert [column.tolist() for column in parts[1:]] == [column.tolist() for column in python_parts[1:]]
        problems = []
        found = list(records.events(MemorySource({"file": content}), "file", len(content), problems))
        assert problems or (len(found), used) == (len(rows), len(content))
        check_plain_records(records.Chunk(content, 0, rows, [], None))


def check_plain_records(chunk):
    """Checks that protobuf agrees with C on each record that C reads as plain. Returns how many there are."""
    ops = plain_fields.plain_ops(chunk)
    traces = plain_fields.plain_fields(chunk.buffer, chunk.rows, plain_fields.TRACE)
    count = 0
    for row, op, trace, source in zip(chunk.rows, ops, traces, plain_fields.plain_source_files(chunk), strict=True):
        count += bool(op or trace or source)
        if op:
            made = parse("DebugEvent", chunk.payload(row)).graph_op_creation
            assert op[:6] == (made.op_type, made.op_name, None, made.graph_id, None, made.input_names[:])
            assert op[6:8] == (made.num_outputs, made.code_location)
        if source:
            file = parse("DebugEvent", chunk.payload(row)).source_file
            assert (source[0], source[1].to_pylist()) == (file.file_path, file.lines[:])
        if trace:
            with suppress(Damaged):  # C only hashes the tensor, and protobuf parses one with each hash.
                seen = parse("DebugEvent", chunk.payload(row)).graph_execution_trace
                assert trace[:4] == (seen.tfdbg_context_id, seen.op_name, seen.output_slot, seen.tensor_debug_mode)
                assert trace[5] == seen.device_name
    return count


def v2_file_set(data):
    """Reads a whole file set. The first byte of each piece chooses its file, and it is framed with valid checksums."""
    paths = [f"{FILE_SET}.{suffix}" for suffix in file_sets.SUFFIXES]
    files = dict.fromkeys(paths, b"")
    for piece in filter(None, data.split(SEPARATOR)):
        files[paths[piece[0] % len(paths)]] += record(piece[1:])
    for rows in read_file_set(MemorySource(files)):
        for arrow_table in rows.tables.values():
            arrow_table.validate(full=True)


def grpc_stream(data):
    """Sends events, a traceback and a source file to a listener. It writes only below its root, and that is a dump."""
    with tempfile.TemporaryDirectory() as scratch:
        writer = DumpWriter(Storage(Path(scratch, "dump"), 50e6))
        stream = Stream("host", writer, Watches([re.compile("a")]), None, lambda: True)
        for piece in data.split(SEPARATOR):
            writer.add_traceback("host", piece)
            writer.add_source_files("host", piece)
            parse("EventReply", stream.receive(piece) or b"")
        stream.end(is_whole=True)
        writer.storage.close()
        assert os.listdir(scratch) == ["dump"] and writer.failure is None
        for run in writer.take_changed(0):
            directory = writer.storage.root / run.directory
            files = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*") if path.is_file()}
            source = MemorySource({name: path.read_bytes() for name, path in files.items()})
            tensor_files, metadata = name_grammar.split_metadata(sorted(files))
            assert all(map(name_grammar.is_tensor_file, tensor_files))
            plain(session_runs.read_runs(source, metadata, None, True))
            plain(tensors.read_tensors(source, tensor_files, True, False))


def slices_and_ranges(data):
    text = os.fsdecode(data)
    with suppress(DumpdbError):
        _, index = notation.split_slice(text)
        assert index is ... or all(item is ... or isinstance(item, int | slice) for item in index)
    with suppress(DumpdbError):
        assert all(low <= high for low, high in notation.parse_ranges(text))


TARGETS = {
    "tensor_event": tensor_event,
    "numeric_summary": numeric_summary,
    "file_names": file_names,
    "graph_file": graph_file,
    "core_metadata": core_metadata,
    "v2_records": v2_records,
    "v2_traces": v2_file_set,
    "v2_executions": v2_file_set,
    "v2_graphs": v2_file_set,
    "grpc_stream": grpc_stream,
    "slices_and_ranges": slices_and_ranges,
}
