"""Gated watches, breakpoints and handlers."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dumpdb
from dumpdb.compat import debug_data, debug_service_pb2, grpc_debug_server
from tests import support
from tests.listening.fake_client import BREAKPOINT, ON, TIME, Stream, call, core, graph, in_chunks, source_file, tensor

A, B = "a:0:DebugIdentity", "b:0:DebugIdentity"


def run(port, states, step):
    """Runs a graph of the gated nodes a and b, and returns the names of those that it has sent."""
    stream = Stream(port, states).send(*[graph("a", "b", gated=True)] * (step == 0), core(step))
    sent = ""
    for name in "ab":
        if f"{name}:0:DebugIdentity" in states:
            stream.send(*in_chunks(tensor(name, [step, step], TIME + 1000 * step + 1), 4))
            sent += name
    stream.close()
    return sent


def test_watches_are_switched_between_runs(serve):
    served, states = serve(watch="a"), {}
    sent = [run(served.port, states, 0)]
    assert served.gated_grpc_debug_watches() == [("a", 0, "DebugIdentity"), ("b", 0, "DebugIdentity")]
    served.request_watch("b", 0, "DebugIdentity")
    sent.append(run(served.port, states, 1))
    served.request_unwatch("a", 0, "DebugIdentity")
    sent += [run(served.port, states, step) for step in (2, 3)]
    assert sent == ["a", "ab", "b", "b"]
    assert run(served.port, {}, 0) == "b"  # A client that comes later.
    query = "SELECT string_agg(node_name, '' ORDER BY node_name) FROM runs JOIN watches USING (graph_id)"
    db = support.ingest(served.root, strict=True)
    assert [
        names for (names,) in support.rows(db, f"{query} WHERE path NOT LIKE 'client%' GROUP BY run ORDER BY run")
    ] == sent


def test_a_bad_request_fails_at_once(serve):
    with pytest.raises(dumpdb.InputError, match="names no watch"):
        serve().request_watch("a", "zero")


@pytest.mark.parametrize("release", ["resume", "request_watch", "request_unwatch", "end"])
def test_a_breakpoint_holds_the_client_until_it_is_released(serve, release):
    served, states = serve(), {}
    served.request_watch("a", breakpoint=True)
    assert served.breakpoints == {("a", 0, "DebugIdentity")}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, served.port, states, 0)
        assert served.wait_for_breakpoint(60) == ("a", 0, "DebugIdentity")
        assert [path.name[0] for path in served.root.rglob("*_0_Debug*")] == ["a"]
        assert states[A] == BREAKPOINT and not running.done()
        if release == "end":
            served.server.stop(60)
        else:
            getattr(served, release)(*["a"] * (release != "resume"))
        assert running.result(60) == "ab"
    assert states == {A: ON, B: ON}  # Between runs a client has no breakpoint, so none outlives the listener.
    assert served.wait_for_breakpoint(0) is None


def test_a_breakpoint_can_be_added_at_another(serve):
    served = serve(watch="a")
    served.request_watch("a", breakpoint=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, served.port, {}, 0)
        assert served.wait_for_breakpoint(60).node_name == "a"
        served.request_watch("b", breakpoint=True)
        served.resume()
        assert served.wait_for_breakpoint(60).node_name == "b"
        served.resume()
        assert running.result(60) == "ab"


def test_a_client_may_die_at_a_breakpoint(serve):
    served = serve()
    served.request_watch("a", breakpoint=True)
    stream = Stream(served.port).send(core())
    stream.send_only(tensor("a"))
    assert served.wait_for_breakpoint(60)
    stream.die()
    assert served.problems() == ["broken_stream"]


def test_a_handler_that_fails_or_blocks_never_holds_the_client(serve, capsys):
    entered = threading.Event()

    class Handler:
        def on_graph_def(self, *_):
            raise KeyError("in the handler")

        def on_core_metadata_event(self, event):
            return "no reply"

        def on_value_event(self, event):
            entered.set()
            threading.Event().wait(60)

    served = serve(handler=Handler)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, served.port, {}, 0)
        assert entered.wait(60)
        served.server.stop(60)
        assert running.result(60) == "ab"
    assert "KeyError: 'in the handler'" in capsys.readouterr().err
    assert len(list(served.root.rglob("*_0_Debug*"))) == 2


def test_a_tensor_that_cannot_be_stored_holds_no_client_at_a_handlers_breakpoint(serve):
    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def on_value_event(self, event):
            return debug_service_pb2.EventReply()

    served = serve(handler=Handler, max_bytes=20_000)
    served.request_watch("a", breakpoint=True)
    assert run(served.port, {}, 0) == "ab"
    assert "not_stored" in served.problems()


def test_a_server_written_for_tfdbg():
    seen = []

    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def on_graph_def(self, graph_def, device_name, wall_time):
            seen.append((len(graph_def.node), device_name[-5:], wall_time))
            server.request_watch("b", 0, "DebugIdentity", breakpoint=True)

        def on_value_event(self, event):
            seen.append(debug_data.load_tensor_from_event(event).tolist())
            reply = debug_service_pb2.EventReply()
            state = debug_service_pb2.EventReply.DebugOpStateChange.DISABLED
            reply.debug_op_state_changes.add(state=state, node_name="b", debug_op="DebugIdentity")
            return reply

    class Servicer(grpc_debug_server.EventListenerBaseServicer):
        def SendSourceFiles(self, request, context):
            seen.append(request.source_files[0].file_path)
            return super().SendSourceFiles(request, context)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server, states = Servicer(port, Handler), {}
    with pytest.raises(ValueError, match="not started"):
        server.stop_server()
    server.run_server(blocking=False)
    call(port, "SendSourceFiles", source_file("/model.py"))
    assert [run(port, states, step) for step in (0, 1)] == ["b", ""]
    assert seen == ["/model.py", (4, b"CPU:0", TIME - 1), [0, 0]]
    assert server.stop_server().wait(60)
    with pytest.raises(ValueError, match="already stopped"):
        server.run_server()
