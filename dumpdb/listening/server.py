"""The gRPC service `tensorflow.EventListener`. This is the only module that imports grpcio."""

import ipaddress
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from dumpdb.errors import InputError
from dumpdb.formats.tfdbg.listener_files import MAX_MESSAGE_BYTES
from dumpdb.listening.activity import Activity
from dumpdb.listening.batching import FLUSH_SECONDS, BatchedStream
from dumpdb.listening.dump_writer import DumpWriter
from dumpdb.listening.handlers import HandlerFactory
from dumpdb.listening.stream import Stream
from dumpdb.listening.threads import DaemonThreads
from dumpdb.listening.watches import Watches

try:
    import grpc
except ImportError as error:
    raise InputError("Listening needs the package grpcio. Install it with: pip install 'dumpdb[grpc]'") from error

UnaryMethod = Callable[[bytes, Any], bytes]  # Takes the request and gRPC's context, and returns the reply.
MAX_STREAMS = 64  # More clients wait for their turn, since a refusal would fail their runs.
_GRACE_SECONDS = 10

# The servers of this process that have ended, and only wait for their clients to go, by port.
_lingering: dict[int, "Server"] = {}


class Server:
    """Serves tfdbg's clients at one address."""

    def __init__(self, writer: DumpWriter, watches: Watches, handler_factory: HandlerFactory | None) -> None:
        self.activity = Activity()
        self.stopped = threading.Event()
        self.port = 0
        self._writer = writer
        self._watches = watches
        self._handler_factory = handler_factory
        self._open_streams: set[BatchedStream] = set()
        self._threads = DaemonThreads()
        # By default gRPC lets two servers share a port, and each would get some of the runs.
        options = [("grpc.max_receive_message_length", MAX_MESSAGE_BYTES), ("grpc.so_reuseport", 0)]
        self._server = grpc.server(self._threads, options=options)

    def start(
        self, host: str, port: int, on_traceback: UnaryMethod | None = None, on_source_files: UnaryMethod | None = None
    ) -> None:
        """Starts to listen, on any free port if `port` is 0. Raises InputError.

        By default, tracebacks and source files go to the dump.
        """
        methods = {
            "SendEvents": grpc.stream_stream_rpc_method_handler(self._send_events),
            "SendTracebacks": grpc.unary_unary_rpc_method_handler(
                on_traceback or partial(self._store, self._writer.add_traceback)
            ),
            "SendSourceFiles": grpc.unary_unary_rpc_method_handler(
                on_source_files or partial(self._store, self._writer.add_source_files)
            ),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("tensorflow.EventListener", methods)]
        )
        if earlier := _lingering.get(port):
            earlier.stop(_GRACE_SECONDS)
        address = address_of(host, port)
        try:
            _check_address(host, port)
            self.port = self._server.add_insecure_port(address)
        except (OSError, OverflowError, RuntimeError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"Cannot listen on {address}: {cause}. Choose another --port or --host.") from None
        self._threads.start(MAX_STREAMS)
        threading.Thread(target=self._flush_streams, name="dumpdb-flush", daemon=True).start()
        self._server.start()

    def stop(self, grace: float | None) -> None:
        """Closes the port. Streams that are open get `grace` seconds to end."""
        self._watches.close()
        self._server.stop(grace).wait()
        self._threads.shutdown()
        if _lingering.get(self.port) is self:
            _lingering.pop(self.port, None)
        self.stopped.set()

    def stop_when_quiet(self) -> None:
        """Goes on answering in the background until the clients have gone, and then stops. Python's exit waits for it.

        A client that finds no server hangs for 15 minutes, and then fails.
        """

        def linger() -> None:
            while not (self.stopped.is_set() or self.activity.wait_until_quiet(timeout=1)):
                pass
            self.stop(_GRACE_SECONDS)

        _lingering[self.port] = self
        threading.Thread(target=linger, name="dumpdb-linger", daemon=False).start()

    def _send_events(self, events: Iterator[bytes], context: Any) -> Iterator[bytes]:
        pause = self.activity.idle_seconds()
        with self.activity.call():
            context.add_callback(self._watches.wake)  # A client may die while it waits at a breakpoint.
            stream = Stream(_host_of(context), self._writer, self._watches, self._handler_factory, context.is_active)
            self._open_streams.add(batched := BatchedStream(stream))
            is_whole = False
            try:
                with suppress(grpc.RpcError):
                    for event in events:
                        if (reply := batched.receive(event)) is not None:
                            yield reply
                    # A lost connection may first look like the stream's end. A second read raises for it.
                    next(events, None)
                    is_whole = context.is_active()
            finally:
                self._open_streams.discard(batched)
                batched.flush()
                stream.end(is_whole)
            if stream.repeats_a_run:  # Before a graph's first run, the pause may have been one between two jobs.
                self.activity.note_pause(pause)
            if reply := stream.last_reply():
                yield reply

    def _flush_streams(self) -> None:
        while not self.stopped.wait(FLUSH_SECONDS):
            for stream in self._open_streams.copy():
                stream.flush()

    def _store(self, add: Callable[[str, bytes], None], request: bytes, context: Any) -> bytes:
        with self.activity.call():
            add(_host_of(context), request)
        return b""


def address_of(host: str, port: int) -> str:
    """Returns `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Returns whether only this machine can reach an address."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _check_address(host: str, port: int) -> None:
    """Raises OSError if an address cannot be listened on. gRPC itself would log the cause, and raise without it."""
    family, *_, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[-1]
    socket.create_server((address[0], port), family=family).close()


def _host_of(context: Any) -> str:
    """Returns a client's address without the port, which is another for each run."""
    return str(context.peer()).rpartition(":")[0]
