"""Files and graphs give the same rows from their outlines as from being parsed one by one."""

import json
import random

import numpy as np
import pytest

from dumpdb.formats.arrow_tables import TensorLayout
from dumpdb.formats.protos import message_class, parse
from dumpdb.formats.tfdbg import graph_columns, object_columns, outlines, templates, tensor_names, tensors
from tests.fuzz.reading import MemorySource, plain

needs_kernel = pytest.mark.skipif(not outlines.kernel, reason="the C modules are not built")


def both_ways(monkeypatch, function, *arguments):
    results = []
    for kernel in (outlines.kernel, None):
        with monkeypatch.context() as patch:
            patch.setattr(outlines, "kernel", kernel)
            tensors._layout_tables.clear()
            results.append(function(*arguments))
    return results


def text_of(rng, pieces, most):
    return "".join(rng.choices(pieces, k=rng.randint(0, most)))


def tensor_file(watch_key, values):
    event = message_class("Event")(wall_time=1)
    tensor = event.summary.value.add(tag=watch_key[:3], node_name=watch_key).tensor
    tensor.dtype, tensor.tensor_content = 1, np.float32(values).tobytes()
    tensor.tensor_shape.dim.add(size=len(values))
    return event.SerializeToString()


def read(files):
    return plain(tensors.read_tensors(MemorySource(files), list(files), True, False))


@needs_kernel
def test_names(monkeypatch):
    rng = random.Random(0)
    stems = ["a_0_DebugIdentity", "_0_DebugX", "a__DebugX", "a_0_Debug", "a_0_Debug!", "a_out_1", "é\udcff_1_DebugX"]
    paths = [rng.choice(stems) + "_" + text_of(rng, ["0", "7", "123456789", "-", "-1", "_"], 4) for _ in range(2000)]
    fast, slow = both_ways(monkeypatch, tensor_names.parse_tensor_files, paths)
    assert len(fast.paths) > 100 and outlines.of_names(paths)["collision"].any()
    assert (fast.paths, fast.strays) == (slow.paths, slow.strays)
    assert fast.names[["timestamp", "collision"]].tolist() == slow.names[["timestamp", "collision"]].tolist()


@needs_kernel
def test_tensors_that_differ_in_one_thing(monkeypatch):
    rng = random.Random(0)
    files = {}
    for time in range(1, 400):
        directory = rng.choice(["", "_tfdbg_device_,cpu_0/", "_tfdbg_device_,cpu_1/"])
        name = text_of(rng, ["a", "b/", ":1", '"', "\n", "é", "x" * 130], 3)
        content = tensor_file(f"{name}:{rng.choice('01x')}:DebugIdentity", rng.choices([0, 1, np.nan], k=time % 3))
        files[f"{directory}{rng.choice('ab')}_0_DebugIdentity_{time}"] = content[: rng.choice([-1, *[None] * 9])]
    fast, slow = both_ways(monkeypatch, read, files)
    assert len(fast["layouts"]) > 100 and fast["problems"]
    assert fast == slow


@needs_kernel
def test_one_file_of_a_kind_is_parsed(monkeypatch):
    parsed = []
    of_content = templates.of_content
    monkeypatch.setattr(templates, "of_content", lambda *file: parsed.append(file) or of_content(*file))
    templates._kinds.clear()
    names = ["a" * length for length in range(1, 200)]
    found = read({f"{name}_0_DebugIdentity_5": tensor_file(f"{name}:0:DebugIdentity", [1]) for name in names})
    assert len(parsed) == 1
    assert sorted(layout["node_name"] for layout in found["layouts"]) == names


@needs_kernel
def test_graphs_of_the_corpus(dumps, monkeypatch):
    paths = sorted(dumps.rglob("_tfdbg_graph*"))[::4]
    graphs = [parse("Event", path.read_bytes()).graph_def for path in paths]
    assert sum(outlines.of_graph(graph) is not None for graph in graphs) > 5
    for graph in graphs:
        fast, slow = both_ways(monkeypatch, graph_columns.decode, graph)
        assert fast == slow


@needs_kernel
def test_graphs_with_odd_names(monkeypatch):
    rng = random.Random(0)
    value = message_class("AttrValue")
    starts = ["a", "^", "__copy_", "__copy_", "^__copy_", "__dbg_", "__dbg_a:1_0_", "^__dbg_"]

    def name():
        return rng.choice(starts) + text_of(rng, ["a", ":1", ":", "_0", "_", ":1234567890"], 3)

    for _ in range(200):
        nodes = [
            {
                "name": name(),
                "op": rng.choice(["", "A", "B"]),
                "input": [name() for _ in range(rng.randint(0, 3))],
                "device": rng.choice(["", "cpu", "gpu"]),
                "attr": {rng.choice(["T", "tensor_name", "debug_urls"]): value(i=rng.randint(0, 1))},
            }
            for _ in range(rng.randint(0, 20))
        ]
        graph = message_class("Graph")(node=nodes).SerializeToString()
        assert outlines.of_graph(graph) is not None
        fast, slow = both_ways(monkeypatch, graph_columns.decode, graph)
        assert fast == slow


@needs_kernel
@pytest.mark.parametrize("span", [(-1, 1), (2, 1), (0, 5), (2**62, 2**62)])
def test_spans_outside_the_buffer_are_refused(span):
    with pytest.raises(ValueError, match="do not fit"):
        outlines.kernel.texts(b"text", np.array(span, np.int64))


def test_the_quick_id_of_a_layout():
    layout = TensorLayout('c"pu', "a", 1, "DebugIdentity", "a_1", True, None, (2, 3), False)
    other = layout._replace(node_name="é\n", path_stem="\udcff")
    assert layout.id_by_name()(other.node_name, other.path_stem) == other.identity() != layout.identity()


@pytest.mark.parametrize("count", [0, 1, 5])
def test_columns_give_the_json_of_their_rows(monkeypatch, count):
    monkeypatch.setattr(object_columns, "_PIECE_ROWS", 2)
    rows = [("a", 0.0, 1, True), ("a", -0.0, 1, False), (None, None, None, True), ('é, "', 1.5, 2**63, True)] * 2
    values = {name: [row[number] for row in rows[:count]] for number, name in enumerate("abcd")}
    assert "".join(object_columns.json_pieces(object_columns.columns_of(count, **values))) == json.dumps(rows[:count])
