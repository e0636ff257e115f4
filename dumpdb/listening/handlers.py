"""Calls the methods of a stream handler, which has the interface of tfdbg's `EventListenerBaseStreamHandler`."""

import threading
import traceback
from collections.abc import Callable
from typing import Any

from dumpdb.formats.protos import Message, public_message
from dumpdb.listening.events import DebugWatch
from dumpdb.listening.watches import State, Watches

HandlerFactory = Callable[[], Any]  # Usually a class. It is called once for each stream.


class StreamHandler:
    """The user's handler for one stream. An error in it is printed, and never reaches the client."""

    def __init__(self, factory: HandlerFactory, watches: Watches) -> None:
        self._watches = watches
        self._handler = self._call(factory)

    def on_graph(self, event: bytes, device: str, time: int) -> None:
        """Passes on the graph in a serialized event. As in tfdbg, the device's name is given as bytes."""
        graph = public_message("Event", event).graph_def
        self._notify(lambda handler: handler.on_graph_def(public_message("Graph", graph), device.encode(), time))

    def on_core_metadata(self, event: bytes) -> None:
        self._notify(lambda handler: handler.on_core_metadata_event(public_message("Event", event)))

    def on_tensor(self, event: bytes) -> bool:
        """Passes on a whole tensor. Returns whether the handler has replied or failed, which ends a pause."""
        return self._notify(lambda handler: handler.on_value_event(public_message("Event", event)))

    def _notify(self, call_method: Callable[[Any], Message | None]) -> bool:
        """Calls a method, and requests the changes of state in its reply. Returns False if it gave no reply."""
        if self._handler is _FAILED or self._watches.is_closed:
            return True

        def call() -> Message | None:
            reply = call_method(self._handler)
            for change in () if reply is None else reply.debug_op_state_changes:
                watch = DebugWatch(change.node_name, change.output_slot, change.debug_op)
                self._watches.request(watch, State(change.state))
            return reply

        return self._call(call) is not None

    def _call(self, function: Callable[[], Any]) -> Any:
        """Returns what a function of the user's returns, or _FAILED.

        It runs in a thread of its own. A handler may block, as at a breakpoint, and the listener must be able to end.
        """
        results = []

        def run() -> None:
            result = _FAILED
            try:
                result = function()
            except Exception:
                traceback.print_exc()
            finally:
                results.append(result)
                self._watches.wake()

        threading.Thread(target=run, name="dumpdb-handler", daemon=True).start()
        self._watches.wait_until(lambda: bool(results))
        return results[0] if results else _FAILED


_FAILED = object()
