"""Replaces tensorflow.python.debug.lib.grpc_debug_server: a server that shows its events to a handler.

It writes no dump, and every gated watch is off until it is requested. `dumpdb.listen` takes the same handlers.
"""

import math
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dumpdb.compat import debug_service_pb2
from dumpdb.formats.protos import Message, public_message
from dumpdb.listening.controls import WatchControls
from dumpdb.listening.defaults import HOST
from dumpdb.listening.dump_writer import DumpWriter
from dumpdb.listening.events import DebugWatch
from dumpdb.listening.handlers import HandlerFactory
from dumpdb.listening.storage import Storage
from dumpdb.listening.watches import Watches

if TYPE_CHECKING:
    from dumpdb.listening.server import Server

__all__ = ["DebugWatch", "EventListenerBaseServicer", "EventListenerBaseStreamHandler"]


class EventListenerBaseStreamHandler:
    """The base of a handler. Each stream, and so each Session.run, gets an instance. The methods here do nothing.

    A method may return an EventReply, whose changes of state are then requested.
    """

    def on_core_metadata_event(self, event: Message) -> Message | None:
        """Called as a run begins. `event.log_message.message` is JSON, with the feeds, the fetches and the counters."""
        return None

    def on_graph_def(self, graph_def: Message, device_name: bytes, wall_time: int) -> Message | None:
        """Called with each partition graph, before the first run that uses it."""
        return None

    def on_value_event(self, event: Message) -> Message | None:
        """Called with each whole tensor. At a breakpoint, the client waits until this returns an EventReply."""
        return None


class EventListenerBaseServicer(WatchControls):
    """tfdbg's gRPC server. Unlike TensorFlow's, it listens only on this machine unless it is given a `host`."""

    def __init__(self, server_port: int, stream_handler_class: HandlerFactory, host: str = HOST) -> None:
        super().__init__(Watches([]))
        self._server_port = server_port
        self._host = host
        self._stream_handler_class = stream_handler_class
        self._running: Server | None = None
        self._server_lock = threading.Lock()

    def run_server(self, blocking: bool = True) -> None:
        """Starts the server, and with `blocking` returns only once it has stopped. It can be started only once."""
        from dumpdb.listening.server import Server

        with self._server_lock:
            if self._running:
                raise ValueError(f"Server has already {'stopped' if self._watches.is_closed else 'started running'}")
            directory = tempfile.mkdtemp(prefix="dumpdb-")
            writer = DumpWriter(Storage(Path(directory), math.inf))
            writer.accepts_runs = False
            server = Server(writer, self._watches, self._stream_handler_class)
            weakref.finalize(server, shutil.rmtree, directory, ignore_errors=True)
            on_traceback = partial(_call, self.SendTracebacks, "CallTraceback")
            on_source_files = partial(_call, self.SendSourceFiles, "DebuggedSourceFiles")
            server.start(self._host, self._server_port, on_traceback, on_source_files)
            self._running = server
        if blocking:
            server.stopped.wait()

    def stop_server(self, grace: float | None = 1.0) -> threading.Event:
        """Releases every breakpoint, and stops after `grace` seconds at most. The event is set once it has stopped."""
        with self._server_lock:
            if not self._running or self._watches.is_closed:
                raise ValueError(f"Server has {'already stopped' if self._running else 'not started running'}")
            self._watches.close()
        threading.Thread(target=self._running.stop, args=[grace], name="dumpdb-stop").start()
        return self._running.stopped

    def SendTracebacks(self, request: Message, context: Any) -> Message:
        """Called with a CallTraceback whenever a client's graph has grown. Override it to use that."""
        return debug_service_pb2.EventReply()

    def SendSourceFiles(self, request: Message, context: Any) -> Message:
        """Called with a DebuggedSourceFiles for each file that a traceback names. Override it to use that."""
        return debug_service_pb2.EventReply()


def _call(method: Callable[[Message, Any], Message], request_name: str, request: bytes, context: Any) -> bytes:
    return bytes(method(public_message(request_name, request), context).SerializeToString())
