"""The methods with which a user switches gated watches and sets breakpoints. They have the names of tfdbg's server."""

from dumpdb.errors import InputError
from dumpdb.formats.tfdbg.summaries import DEFAULT_DEBUG_OP
from dumpdb.listening.events import DebugWatch
from dumpdb.listening.watches import State, Watches, reply_with


class WatchControls:
    """The base of a server that users hold. A request counts for all clients, from their next run on."""

    def __init__(self, watches: Watches) -> None:
        self._watches = watches

    def gated_grpc_debug_watches(self) -> list[DebugWatch]:
        """Returns the gated watches of all graphs that have arrived, whether they are on or off."""
        return self._watches.gated()

    def request_watch(
        self, node_name: str, output_slot: int = 0, debug_op: str = DEFAULT_DEBUG_OP, breakpoint: bool = False
    ) -> None:
        """Switches a gated watch on. With `breakpoint`, a client waits after it has sent that tensor.

        Without it, any breakpoint on the watch is removed, and a client that waits there goes on.
        """
        self._request(node_name, output_slot, debug_op, State.BREAKPOINT if breakpoint else State.ON)

    def request_unwatch(self, node_name: str, output_slot: int = 0, debug_op: str = DEFAULT_DEBUG_OP) -> None:
        """Switches a gated watch off, and removes any breakpoint on it."""
        self._request(node_name, output_slot, debug_op, State.OFF)

    @property
    def breakpoints(self) -> set[DebugWatch]:
        """The watches that have a breakpoint."""
        return set(self._watches.states().breakpoints)

    def wait_for_breakpoint(self, timeout: float | None = None) -> DebugWatch | None:
        """Waits until a client waits at a breakpoint, and returns that watch. Returns None after `timeout` seconds."""
        return self._watches.wait_for_pause(timeout)

    def resume(self) -> None:
        """Lets the clients that wait at breakpoints go on. The breakpoints stay."""
        self._watches.resume()

    def _request(self, node_name: str, output_slot: int, debug_op: str, state: State) -> None:
        watch = DebugWatch(node_name, output_slot, debug_op)
        try:
            reply_with({watch: state})
        except (TypeError, ValueError) as error:  # Later, this would fail a client's run.
            raise InputError(f"{tuple(watch)} names no watch. Give a node's name, a slot and a debug op.") from error
        self._watches.request(watch, state)
