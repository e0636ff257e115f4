"""Several clients on one host. A run's stream does not tell whose it is."""

import itertools
import random

import pytest

from tests.listening.fake_client import TIME, Stream, core, graph, tensor


def run_in_lockstep(served, clients, steps=8, overlap=False):
    """Has each client send each step, in a random order. A client is its URL's path, its graph and its tensors."""
    clock = itertools.count(TIME, 10)
    rng = random.Random(0)
    for step in range(steps):
        streams = []
        for path, its_graph, values in clients if step == 0 else rng.sample(clients, len(clients)):
            stream = Stream(served.port).send(*[its_graph] * (step == 0), core(step, path=path, time=next(clock)))
            streams.append(stream.send(*(tensor(name, value, next(clock)) for name, value in values.items())))
            if not overlap:
                streams.pop().close()
        for stream in streams:
            stream.close()


def runs_by_directory(served):
    """Returns, for each client's directory, the graph and the tensors of each run, without their timestamps."""
    found = {}
    for run in sorted(served.root.rglob("run_*")):
        contents = frozenset(path.read_bytes()[9:] for path in run.glob("_tfdbg_device*/*"))
        found.setdefault(run.parent.relative_to(served.root).as_posix(), []).append(contents)
    return found


PAIRS = {
    "other nodes": [("", graph("a"), {"a": [1]}), ("", graph("b"), {"b": [1]})],
    "more nodes": [("", graph("a"), {"a": [1]}), ("", graph("a", "b"), {"a": [1], "b": [1]})],
    "other shapes": [("", graph("a"), {"a": [1]}), ("", graph("a"), {"a": [1, 2]})],
    "other constants": [("", graph("a", op="Const"), {"a": [1]}), ("", graph("a", op="Const"), {"a": [2]})],
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("clients", PAIRS.values(), ids=PAIRS)
def test_clients_are_told_apart_by_their_tensors(serve, clients, overlap):
    served = serve()
    run_in_lockstep(served, clients, overlap=overlap)
    found = runs_by_directory(served)
    assert {name: (len(runs), len(set(runs))) for name, runs in found.items()} == {".": (8, 1), "client-2": (8, 1)}
    assert served.problems() == []


def test_replicas_are_told_apart_by_their_paths(serve):
    served = serve()
    run_in_lockstep(served, [(f"/worker{n}", graph("a"), {"a": [n]}) for n in (0, 1)])
    found = runs_by_directory(served)
    assert {name: (len(runs), len(set(runs))) for name, runs in found.items()} == {"worker0": (8, 1), "worker1": (8, 1)}
    assert served.problems() == []


def test_replicas_that_cannot_be_told_apart_are_noted_once(serve):
    served = serve()
    run_in_lockstep(served, [("", graph("a"), {"a": [n]}) for n in (0, 1)])
    assert {name: len(runs) for name, runs in runs_by_directory(served).items()} == {".": 8, "client-2": 8}
    assert served.problems() == ["ambiguous_client"]


def test_one_client_with_several_graphs(serve):
    served = serve()
    requests = [("init", 0), ("train", 0), ("train", 1), ("test", 0), ("train", 2), ("test", 1)]
    for index, (name, step) in enumerate(requests, start=1):
        events = [core(step, f"{name}:0", index=index, time=TIME + index), tensor(name)]
        Stream(served.port).send(*[graph(name)] * (step == 0), *events).close()
    ((directory, runs),) = runs_by_directory(served).items()
    assert (directory, [runs.index(run) for run in runs]) == (".", [0, 1, 1, 3, 1, 3])
