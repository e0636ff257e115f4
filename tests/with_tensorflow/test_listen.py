"""`dumpdb.listen`, with TensorFlow's own wrappers and hooks as its clients."""

import inspect
import queue
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.core.debug import debug_service_pb2
from tensorflow.python import debug as tf_debug
from tensorflow.python.debug.lib import debug_data, grpc_debug_server

import dumpdb
from dumpdb.compat import grpc_debug_server as our_server
from dumpdb.listening import activity
from tests import support

GOOD, BAD = [1.0, 2.0], [-1.0, 2.0]


@pytest.fixture(autouse=True)
def graph(monkeypatch):
    monkeypatch.setattr(activity, "MIN_QUIET_SECONDS", 0.1)
    monkeypatch.setattr(activity, "_MAX_QUIET_SECONDS", 0.1)
    handler = signal.getsignal(signal.SIGINT)  # TensorBoard's wrapper and hook replace it.
    with tf.Graph().as_default():
        yield
    signal.signal(signal.SIGINT, handler)


def build_model():
    x = tf.placeholder(tf.float32, [2], name="x")
    logarithm = tf.log(x * tf.Variable([1.0, 2.0], name="w"), name="log")
    loss = tf.reduce_sum(logarithm, name="loss")
    return x, [loss, tf.train.GradientDescentOptimizer(0.001).minimize(loss * loss)]


def initialized_session(**options):
    session = tf.Session(**options)
    session.run(tf.global_variables_initializer())
    return session


CLIENTS = {
    "wrapper": lambda url: tf_debug.GrpcDebugWrapperSession(initialized_session(), url),
    "gated wrapper": lambda url: tf_debug.TensorBoardDebugWrapperSession(initialized_session(), url),
    "hook": lambda url: tf.train.MonitoredSession(
        hooks=[tf_debug.GrpcDebugHook(url, watch_fn=lambda *_: tf_debug.WatchOptions())]
    ),
    "gated hook": lambda url: tf.train.MonitoredSession(hooks=[tf_debug.TensorBoardDebugHook(url)]),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_each_client_leads_to_the_cause(tmp_path, client):
    x, step = build_model()
    with dumpdb.listen(tmp_path / "dump", port=0) as listener:
        session = CLIENTS[client](listener.url)
        for fed in (GOOD, GOOD, BAD):
            session.run(step, {x: fed})
    db = listener.database
    verdict = db.why()[0]
    assert (verdict.step, verdict.node_name, verdict.harm_kind, db.problems()) == (2, "log", "fetch", [])
    if "gated" in client:
        assert verdict.source_file == __file__ and verdict.source_text.startswith("logarithm = tf.log(")
        assert db.list_source()[0].file_path == __file__
        lines = {row.line: row.nodes for row in db.print_source("test_listen.py")}
        assert "log" in lines[verdict.source_line] and "_arg_x_0_0" in lines[verdict.source_line - 1]


def test_a_stream_and_a_file_dump_give_the_same_tables(tmp_path):
    """The graph and some tensors are large enough to come in chunks. The runs have two devices and a loop."""
    x = tf.placeholder(tf.float32, [], name="x")
    with tf.device("/cpu:1"):
        scaled = tf.multiply(tf.constant(np.arange(1_200_000, dtype="float32"), name="table"), x, name="scaled")
    words = tf.fill([3], tf.strings.reduce_join(tf.fill([250_000], tf.as_string(x))), name="words")
    _, total = tf.while_loop(lambda i, _: i < 3, lambda i, total: (i + 1, total + x), (0, tf.reduce_sum(scaled)))
    session = tf.Session(config=tf.ConfigProto(device_count={"CPU": 2}))
    with dumpdb.listen(tmp_path / "stream", port=0) as listener:
        options = tf.RunOptions()
        tf_debug.watch_graph(options, session.graph, debug_urls=[listener.url, f"file://{tmp_path}/files"])
        for fed in (1.0, np.nan):
            session.run([total, words], {x: fed}, options=options)
    streamed, dumped = listener.database, support.ingest(tmp_path / "files")
    located = ("dump", "path", "started", "graph_files", "modified_ns")
    assert support.contents(streamed, without=located) == support.contents(dumped, without=located)
    assert streamed.problems() == dumped.problems() == []
    assert support.rows(streamed, "SELECT count(DISTINCT device), max(dump_size_bytes) > 5e6 FROM data") == [(2, True)]
    np.testing.assert_array_equal(streamed.get_tensors("words:0", run=0), dumped.get_tensors("words:0", run=0))
    first_run = min(listener.directory.glob("run_*"))
    assert debug_data.DebugDumpDir(str(first_run)).get_tensors("scaled", 0, "DebugIdentity")[0][-1] == 1_199_999


def test_a_tensor_of_100_mb(tmp_path):
    count = tf.placeholder(tf.int32, [])
    large = tf.range(count, name="large")
    with dumpdb.listen(tmp_path / "dump", port=0) as listener:
        value = tf_debug.GrpcDebugWrapperSession(tf.Session(), listener.url).run(large, {count: 25_000_000})
    assert np.array_equal(listener.database.get_tensors("large:0")[0], value)


def test_gated_watches_and_a_breakpoint(tmp_path):
    x, step = build_model()
    with ThreadPoolExecutor() as pool, dumpdb.listen(tmp_path / "dump", port=0, watch="log") as listener:
        session = CLIENTS["gated wrapper"](listener.url)
        session.run(step, {x: GOOD})
        assert {("log", 0, "DebugIdentity"), ("loss", 0, "DebugIdentity")} < set(listener.gated_grpc_debug_watches())
        db = listener.database
        assert ("unwatched",) in support.rows(db, "SELECT kind FROM gaps")
        listener.request_unwatch("log", 0, "DebugIdentity")
        listener.request_watch("loss", 0, "DebugIdentity", breakpoint=True)
        running = pool.submit(session.run, step, {x: BAD})
        assert listener.wait_for_breakpoint(60).node_name == "loss"
        assert np.isnan(listener.database.get_tensors("loss:0", run=1)[0]) and not running.done()
    assert np.isnan(running.result(60)[0])  # The listener's end has released it.
    assert support.rows(db, "SELECT run, node_name FROM data ORDER BY run") == [(0, "log"), (1, "loss")]
    assert db.problems() == []


def test_one_handler_sees_the_same_in_both_servers():
    x, step = build_model()

    def events_seen_by(module):
        seen = queue.SimpleQueue()

        class Handler(module.EventListenerBaseStreamHandler):
            def on_core_metadata_event(self, event):
                seen.put(type(event))

            def on_graph_def(self, graph_def, device_name, wall_time):
                seen.put((type(graph_def), device_name, type(wall_time)))
                server.request_watch("log", 0, "DebugIdentity", breakpoint=True)

            def on_value_event(self, event):
                seen.put((event.summary.value[0].node_name, debug_data.load_tensor_from_event(event).tolist()))
                return debug_service_pb2.EventReply()

        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        server = module.EventListenerBaseServicer(port, Handler)
        server.run_server(blocking=False)
        wrapped = tf_debug.TensorBoardDebugWrapperSession(initialized_session(), f"127.0.0.1:{port}")
        for _ in range(2):
            wrapped.run(step[0], {x: GOOD})
        watches = sorted(server.gated_grpc_debug_watches())
        breakpoints = set(server.breakpoints)
        server.stop_server().wait()
        return [seen.get() for _ in range(seen.qsize())], watches, breakpoints

    assert events_seen_by(our_server) == events_seen_by(grpc_debug_server)


def test_the_server_has_the_methods_of_tfdbgs():
    for name in ("EventListenerBaseServicer", "EventListenerBaseStreamHandler"):
        for method, theirs in inspect.getmembers(getattr(grpc_debug_server, name), inspect.isfunction):
            if method != "SendEvents" and not method.startswith("_"):
                ours = getattr(getattr(our_server, name), method)
                assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


CLIENT = """
import sys
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

tf.disable_eager_execution()
x = tf.placeholder(tf.float32, [], name="x")
loss = tf.add(tf.constant(7.0, name="offset"), x, name="loss")
session = tf_debug.TensorBoardDebugWrapperSession(tf.Session(), sys.argv[1])
print("ready", flush=True)
for step in range(30):
    session.run(loss, {x: step})
"""


def test_two_clients_at_once(tmp_path):
    """Both fetch `loss` from `x`, so only their tensors tell whose run is whose."""
    x = tf.placeholder(tf.float32, [], name="x")
    loss = tf.multiply(tf.constant(-1.0, name="factor"), x, name="loss")
    with dumpdb.listen(tmp_path / "dump", port=0) as listener:
        session = tf_debug.GrpcDebugWrapperSession(tf.Session(), listener.url)
        with subprocess.Popen([sys.executable, "-c", CLIENT, listener.url], stdout=subprocess.PIPE) as other:
            other.stdout.readline()
            for step in range(30):
                session.run(loss, {x: step})
    assert other.returncode == 0
    query = "SELECT op_type, list(min ORDER BY run) FROM data WHERE node_name = 'loss' GROUP BY ALL ORDER BY 1"
    assert support.rows(listener.database, query) == [("AddV2", list(range(7, 37))), ("Mul", list(range(0, -30, -1)))]
    assert listener.database.problems() == []


@pytest.mark.slow
def test_a_session_of_a_cluster(tmp_path):
    x, step = build_model()
    cluster = tf.train.Server.create_local_server()
    with dumpdb.listen(tmp_path / "dump", port=0) as listener:
        session = tf_debug.TensorBoardDebugWrapperSession(initialized_session(target=cluster.target), listener.url)
        for fed in (GOOD, GOOD, BAD):
            session.run(step, {x: fed})
    verdict = listener.database.why()[0]
    assert (verdict.run, verdict.node_name, listener.database.problems()) == (2, "log", [])
