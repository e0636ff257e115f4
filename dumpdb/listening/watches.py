"""Which gated watches are on, and which watches have breakpoints. It also holds a client at a breakpoint.

A client remembers the states that it was sent, from run to run. A stream does not tell which client it is from, so each
is sent the states of its new graphs' watches, and all that the user has requested.
"""

import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from dumpdb.formats.protos import message_class
from dumpdb.listening.events import DebugWatch


class State(IntEnum):
    """The state of a watch, with its number on the wire."""

    OFF = 1
    ON = 2
    BREAKPOINT = 3


class States:
    """The states that the watches were to have at one moment."""

    def __init__(self, patterns: Sequence[re.Pattern[str]], requested: Mapping[DebugWatch, State]) -> None:
        self._patterns = patterns
        self.requested = requested
        self.breakpoints = frozenset(watch for watch, state in requested.items() if state == State.BREAKPOINT)

    def of(self, watch: DebugWatch) -> State:
        """Returns the state of a gated watch."""
        is_selected = any(pattern.match(watch.node_name) for pattern in self._patterns)
        return self.requested.get(watch, State.ON if is_selected else State.OFF)

    @cached_property
    def reply(self) -> bytes:
        """The reply that sends the requested states."""
        return reply_with(self.requested)


@dataclass(eq=False)
class _Pause:
    """A client that waits at a breakpoint."""

    watch: DebugWatch
    is_released: bool = False


class Watches:
    """The states of the watches, which all clients share. Any thread may call its methods."""

    def __init__(self, patterns: Sequence[re.Pattern[str]]) -> None:
        """A gated watch is on from the start if one of `patterns` matches the name of its node."""
        self._patterns = patterns
        self._changed = threading.Condition()
        self._gated: dict[DebugWatch, None] = {}  # In the order of their arrival.
        self._requested: dict[DebugWatch, State] = {}
        self._pauses: list[_Pause] = []
        self.is_closed = False
        self._states: States | None = None  # Made anew after each change.

    def add_gated(self, watches: Iterable[DebugWatch]) -> None:
        """Notes the gated watches of a graph that has arrived."""
        with self._changed:
            self._gated |= dict.fromkeys(watches)

    def gated(self) -> list[DebugWatch]:
        """Returns the gated watches of all graphs so far."""
        with self._changed:
            return list(self._gated)

    def request(self, watch: DebugWatch, state: State) -> None:
        """Sets the state of a watch. If that removes a breakpoint, the clients that wait there go on."""
        with self._changed:
            self._requested[watch] = state
            self._states = None
            self._changed.notify_all()

    def states(self) -> States:
        """Returns the current states. It is the same object until one of them changes."""
        with self._changed:
            if self._states is None and self.is_closed:
                self._states = States([], dict.fromkeys([*self._gated, *self._requested], State.OFF))
            self._states = self._states or States(self._patterns, dict(self._requested))
            return self._states

    def pause(self, watch: DebugWatch, is_connected: Callable[[], bool]) -> None:
        """Waits until a client may go on from a breakpoint, or has gone."""
        pause = _Pause(watch)
        with self._changed:
            self._pauses.append(pause)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._holds(pause) or not is_connected())
            self._pauses.remove(pause)

    def wait_for_pause(self, timeout: float | None) -> DebugWatch | None:
        """Waits until a client is at a breakpoint, and returns its watch. Returns None after `timeout` or `close`."""

        def paused_at() -> DebugWatch | None:
            return next((pause.watch for pause in self._pauses if self._holds(pause)), None)

        with self._changed:
            self._changed.wait_for(lambda: paused_at() or self.is_closed, timeout)
            return paused_at()

    def resume(self) -> None:
        """Lets the clients that wait at breakpoints go on. The breakpoints stay."""
        with self._changed:
            for pause in self._pauses:
                pause.is_released = True
            self._changed.notify_all()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits until `condition` holds, or until `close`. Whoever makes it hold calls `wake`."""
        with self._changed:
            self._changed.wait_for(lambda: condition() or self.is_closed)

    def wake(self) -> None:
        """Has the waiting streams check their conditions again."""
        with self._changed:
            self._changed.notify_all()

    def close(self) -> None:
        """Releases all breakpoints, and switches all watches off for later runs."""
        with self._changed:
            self.is_closed = True
            self._states = None
            self._changed.notify_all()

    def _holds(self, pause: _Pause) -> bool:
        return not (pause.is_released or self.is_closed) and self._requested.get(pause.watch) == State.BREAKPOINT


def reply_with(states: Mapping[DebugWatch, State]) -> bytes:
    """Returns the serialized EventReply that gives a client's watches these states."""
    reply = message_class("EventReply")()
    for watch, state in states.items():
        # A client logs an error when it is told to switch off a watch that is off, so that is switched on first.
        for sent in (State.ON, State.OFF) if state == State.OFF else (state,):
            reply.debug_op_state_changes.add(
                state=sent, node_name=watch.node_name, output_slot=watch.output_slot, debug_op=watch.debug_op
            )
    return bytes(reply.SerializeToString())
