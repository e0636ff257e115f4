"""A graph is recognised in any order of its nodes and attributes, and is never taken for another."""

import random
import threading

import numpy as np
import pytest

from dumpdb.formats.protos import message_class, parse
from dumpdb.formats.tfdbg import fingerprint, graphs, outlines

Graph = message_class("Graph")


@pytest.fixture(autouse=True, params=["C", "Python"])
def with_and_without_c_module(request, monkeypatch):
    monkeypatch.setattr(graphs, "_partitions", graphs._OnceCache())
    if request.param == "Python":
        monkeypatch.setattr(outlines, "kernel", None)


def partitions_of(root):
    return [parse("Event", path.read_bytes()).graph_def for path in sorted(root.rglob("_tfdbg_graph*"))]


def shuffled(serialized, seed):
    graph, order = parse("ShallowGraph", serialized), random.Random(seed)
    for node in graph.node:
        node.attr[:] = order.sample(list(node.attr), len(node.attr))
    return type(graph)(node=order.sample(list(graph.node), len(graph.node))).SerializeToString()


def read(*nodes):
    return graphs.read_partition(Graph(node=nodes).SerializeToString())


def test_steps_share_one_parse_in_any_order_of_nodes_and_attributes(dumps):
    steps = [shuffled(graph, seed) for seed, graph in enumerate(partitions_of(dumps / "wrapper_train"))]
    assert len(set(steps)) == 5
    assert len(set(map(graphs.read_partition, steps))) == 1


def test_the_id_does_not_depend_on_which_order_came_first(dumps):
    partitions = partitions_of(dumps / "two_devices")
    assert len(partitions) > 1
    found = [
        graphs._combine([graphs.parse_partition(shuffled(graph, seed), "") for graph in order], frozenset())
        for seed, order in enumerate([partitions, partitions[::-1]])
    ]
    assert found[0] == found[1]


def test_any_other_change_makes_another_graph(dumps):
    graph = partitions_of(dumps / "wrapper_train")[0]
    changes = [(b"Log", b"Exp"), (np.float32(0.1).tobytes(), np.float32(0.2).tobytes()), (b"gated_grpc", b"gated_grpx")]
    assert len({fingerprint.fingerprint(graph.replace(*change)) for change in [(b"", b""), *changes]}) == 4
    assert read({"name": "c", "input": ["a", "b"]}) is not read({"name": "c", "input": ["b", "a"]})
    assert read({"name": "a"}, {"name": "b", "op": "X"}) is not read({"name": "a", "op": "X"}, {"name": "b"})
    assert read({"name": "a"}) is not read({"name": "a"}, {"name": "a"})
    assert read({"name": "a", "attr": {"debug_urls": {"s": b"x"}}}) is not read({"name": "a"})


def test_order_counts_where_it_decides_what_is_kept():
    log, exp = {"name": "a", "op": "Log"}, {"name": "a", "op": "Exp"}
    assert [list(read(*nodes).nodes["op_type"]) for nodes in ([log, exp], [exp, log])] == [["Log"], ["Exp"]]
    cpu, gpu = {"name": "a", "device": "cpu"}, {"name": "b", "device": "gpu"}
    assert [read(*nodes).device for nodes in ([cpu, gpu], [gpu, cpu])] == ["cpu", "gpu"]


def test_a_parse_does_not_hold_up_another_graph(monkeypatch):
    parse_partition, others = graphs.parse_partition, []

    def parse_another_meanwhile(serialized, device):
        monkeypatch.setattr(graphs, "parse_partition", parse_partition)
        thread = threading.Thread(target=lambda: others.append(read({"name": "b"})), daemon=True)
        thread.start()
        thread.join(30)
        assert others
        return parse_partition(serialized, device)

    monkeypatch.setattr(graphs, "parse_partition", parse_another_meanwhile)
    assert read({"name": "a"}).node_names() == {"a"}
