"""What the listener writes, for whole streams and for damaged ones."""

import errno
import os
import random
import tarfile

import grpc
import numpy as np
import pytest

from dumpdb.listening import chunks, server
from tests import support
from tests.listening.conftest import wait_for
from tests.listening.fake_client import (
    DEVICE,
    TIME,
    Event,
    Stream,
    call,
    core,
    events_of,
    graph,
    in_chunks,
    source_file,
    tensor,
    traceback,
)

pytestmark = pytest.mark.filterwarnings("ignore:Dump 'dump' is incomplete")


def files_below(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def tensor_files(served):
    return sorted(path.name.rpartition("_0_")[0] for path in served.root.rglob("*_0_Debug*"))


@pytest.mark.parametrize(
    "scenario", ["dtypes", "dtypes_variant", "shapes", "two_devices", "while_loop", "uninitialized"]
)
def test_a_run_sent_in_chunks_gives_the_files_that_tensorflow_writes(serve, dumps, scenario):
    (core_file, *_) = sorted((dumps / scenario).rglob("_tfdbg_core*"))
    served = serve()
    assert Stream(served.port).send(*events_of(core_file.parent, chunk_bytes=7)).close() == 0
    (written,) = served.root.glob("run_*")

    def in_device_directories(run):
        return {path: content for path, content in files_below(run).items() if len(path.parts) > 1}

    assert in_device_directories(written) == in_device_directories(core_file.parent) != {}
    assert [path.read_bytes() for path in written.glob("_tfdbg_core*")] == [core_file.read_bytes()]
    assert served.problems() == []


def test_chunks_may_be_interleaved_and_out_of_order(serve):
    values = {"a": np.arange(50), "b": -np.arange(70)}
    mixed = [chunk for name in values for chunk in in_chunks(tensor(name, values[name]), 30)]
    random.Random(0).shuffle(mixed)
    served = serve()
    Stream(served.port).send(graph("a", "b"), core(), *mixed).close()
    db = support.ingest(served.root, strict=True)
    assert {name: db.get_tensors(f"{name}:0")[0].tolist() for name in values} == {
        name: list(array) for name, array in values.items()
    }


@pytest.mark.parametrize("has_links", [True, False])
def test_a_graph_serves_later_runs_also_in_an_archive(serve, tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "No hard links")

    served = serve()
    with monkeypatch.context() as patch:
        if not has_links:
            patch.setattr(os, "link", refuse)
        for step in range(3):
            events = [core(step), tensor("a", [step], TIME + 1000 * step + 1)]
            Stream(served.port).send(*[graph("a")] * (step == 0), *events).close()
    with tarfile.open(tmp_path / "dump.tar.gz", "w:gz") as archive:
        archive.add(served.root, "dump")
    db = support.ingest(tmp_path / "dump.tar.gz")
    assert support.rows(db, "SELECT run, op_type, min FROM data ORDER BY run") == [(n, "Exp", n) for n in range(3)]
    assert db.problems() == []


def test_names_from_the_wire_stay_inside_the_dump(serve, tmp_path):
    names = ["../../../../x", str(tmp_path / "abs"), "a//b", "a/./b", "..\\..\\w", "nul\0", "CON/x", "n" * 5000, "é\n"]
    served = serve()
    events = [tensor(name, device="../../..", debug_op="../up") for name in names]
    Stream(served.port).send(graph(*names, device="../../.."), core(path="/../../escape"), *events).close()
    assert [path.name for path in tmp_path.iterdir()] == ["dump"]
    assert sorted(path.name for path in served.root.iterdir()) == ["_tfdbg_listener", "escape"]
    db = support.ingest(served.root)
    assert sorted(support.rows(db, "SELECT node_name, device, op_type FROM data")) == [
        (name, "../../..", "Exp") for name in sorted(names)
    ]


def test_tensors_of_one_microsecond_are_all_kept(serve):
    served = serve()
    Stream(served.port).send(core(), tensor("a"), tensor("a"), *in_chunks(tensor("a", [1, 2]), 4)).close()
    assert sorted(path.name.rpartition("_")[2] for path in served.root.rglob("a_0_*")) == [
        f"{TIME + 1}{suffix}" for suffix in ("", "-1", "-2")
    ]


MALFORMED = {
    "rubbish": b"\xff\xfe\xfd",
    "empty": b"",
    "no name": tensor("a").replace(b"a:0:", b"a:x:"),
    "no device": tensor("a").replace(b'"device"', b'"devize"'),
    "no time": tensor("a", time=float("nan")),
    "chunk 5 of 2": tensor("a", chunk=(5, 2)),
    "two values": Event(summary={"value": [{}, {}]}).SerializeToString(),
}


@pytest.mark.parametrize("event", MALFORMED.values(), ids=MALFORMED)
def test_a_malformed_event_is_noted_and_the_stream_goes_on(serve, event):
    served = serve()
    stream = Stream(served.port).send(core(), tensor("before"))
    stream.send_only(event)
    assert stream.send(tensor("after")).close() == 0
    assert (tensor_files(served), served.problems()) == (["after", "before"], ["malformed_event"])


def test_a_damaged_graph_or_core_metadata_still_gets_its_reply(serve):
    served = serve()
    stream = Stream(served.port)
    for fields in ({"graph_def": b"no prefix"}, {"graph_def": b"1,d,2|0|1|\xff"}, {"log_message": {"message": "{"}}):
        stream.send_only(Event(wall_time=TIME, **fields).SerializeToString())
        stream.read_reply()
    assert stream.send(tensor("a")).close() == 0
    db = support.ingest(served.root)
    assert {row.kind for row in db.problems()} == {"malformed_event", "damaged_file", "missing_graph"}
    assert support.rows(db, "SELECT node_name FROM data") == [("a",)]


def test_a_client_that_dies_in_mid_tensor_loses_only_that(serve):
    served = serve()
    stream = Stream(served.port).send(graph("whole", "half"), core(), in_chunks(tensor("half", [1, 2]), 4)[0])
    stream.send(tensor("whole"))
    wait_for(lambda: tensor_files(served))
    stream.die()
    assert served.problems() == ["broken_stream", "missing_chunks"]
    db = support.ingest(served.root)
    assert support.rows(db, "SELECT node_name FROM data") == [("whole",)]
    assert "half:0:DebugIdentity" in " ".join(row.message for row in db.problems())
    assert not db.why().passes_check


def test_a_graph_without_a_run_is_kept(serve):
    served = serve()
    Stream(served.port).send(graph("a")).close()
    assert len(list(served.root.glob("run_*/*/_tfdbg_graph_*"))) == 1


def test_limits_on_chunks(serve, monkeypatch):
    monkeypatch.setattr(chunks, "MAX_UNFINISHED", 2)
    served = serve()
    Stream(served.port).send(core(), tensor("vast", chunk=(0, 10**9)), tensor("a")).close()
    Stream(served.port).send(core(1), *(tensor(name, chunk=(0, 2)) for name in "xyz"), tensor("b")).close()
    assert (tensor_files(served), served.problems()) == (["a", "b"], ["missing_chunks", "over_limit", "over_limit"])
    assert [path.name for path in (served.root / "_tfdbg_listener").iterdir()] == ["lock"]


def test_a_message_over_the_limit_ends_only_its_stream(serve, monkeypatch):
    monkeypatch.setattr(server, "MAX_MESSAGE_BYTES", 10_000)
    served = serve()
    with pytest.raises(grpc.RpcError):
        Stream(served.port).send(core(), tensor("a"), tensor("large", np.zeros(5000))).close()
    Stream(served.port).send(core(1), tensor("b")).close()
    assert (tensor_files(served), served.problems()) == (["a", "b"], ["broken_stream"])


def test_at_the_limit_on_disk_the_job_goes_on(serve):
    served = serve(max_bytes=100_000)
    for step in range(20):
        events = [core(step), *in_chunks(tensor("a", np.zeros(5000), TIME + 1000 * step + 1), 8000)]
        assert Stream(served.port).send(*[graph("a")] * (step == 0), *events).close() == 0
    assert 0 < sum(map(len, files_below(served.root).values())) < 100_000
    assert len(list(served.root.glob("run_*"))) < 5
    db = support.ingest(served.root)
    (problem,) = [row for row in db.problems() if row.kind == "not_stored"]
    assert "its limit of 100.0 kB, so nothing later was stored" in problem.message
    assert not db.why().passes_check


def test_each_client_has_its_own_source_code(serve):
    served = serve()
    for path, name in (("/one.py", "a"), ("/other.py", "b")):
        call(served.port, "SendTracebacks", traceback(path, {name: 2, "unused": 1}))
        call(served.port, "SendSourceFiles", source_file(path, "import tf", f"{name} = tf.exp(x)"))
    for name in "ab":
        Stream(served.port).send(graph(name), core(), tensor(name)).close()
    Stream(served.port).send(graph("a", op="Sin"), core(), tensor("a")).close()  # It has sent no traceback.
    assert served.problems() == []
    db = support.ingest(served.root, strict=True)
    query = (
        "SELECT node_name, op_type, source_file, source_text FROM node_sources JOIN nodes USING (graph_id, node_name)"
    )
    assert sorted(support.rows(db, query)) == [
        ("a", "Exp", "/one.py", "a = tf.exp(x)"),
        ("b", "Exp", "/other.py", "b = tf.exp(x)"),
    ]


def test_a_malformed_traceback_and_a_graph_from_before_are_noted(serve):
    served = serve()
    call(served.port, "SendTracebacks", b"\xff")
    for step in (5, 6):
        Stream(served.port).send(core(step), tensor("a")).close()
    assert served.problems() == ["graph_sent_earlier", "malformed_source_code"]


def test_a_cluster_sends_its_tensors_on_another_stream(serve):
    served = serve()
    Stream(served.port).send(core(0)).close()
    Stream(served.port).send(core(1)).close()
    device = DEVICE.replace("localhost", "worker")
    tensors = [tensor("a", [step], TIME + 1000 * step + 1, device) for step in (0, 1)]
    Stream(served.port).send(graph("a", device=device), *tensors).close()
    db = support.ingest(served.root, strict=True)
    assert support.rows(db, "SELECT run, op_type, min FROM data ORDER BY run") == [(0, "Exp", 0), (1, "Exp", 1)]
