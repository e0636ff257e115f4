"""Watches the default process group of torch.distributed, and lets the ranks' recorders talk through its store."""

import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import distributed

from dumpdb.recording import ranks
from dumpdb.recording.hooks.patching import Patches

_CONNECT_SECONDS = 5
_connections: "weakref.WeakKeyDictionary[Any, socket.socket | bool]" = weakref.WeakKeyDictionary()
is_alone = False  # Set under `dumpdb replay`, which runs one rank without the others.


def has_peers() -> bool:
    """Returns whether this process is in a process group with other ranks."""
    is_in_group = distributed.is_available() and distributed.is_initialized()
    return bool(is_in_group and distributed.get_world_size() > 1 and not is_alone)


def on_joining(patches: Patches, callback: Callable[[ranks.ProcessGroup], None]) -> None:
    """Calls `callback` with each new default group of several ranks.

    It hooks a function inside `init_process_group`, so it does not matter how the program imported that.
    """

    def notice(*_: Any) -> None:
        if group := current_group():
            callback(group)

    if distributed.is_available():
        patches.wrap(distributed.distributed_c10d, "_update_default_pg", after=notice, in_any_thread=True)


def current_group() -> ranks.ProcessGroup | None:
    """Returns the default process group, or None unless it has several ranks."""
    if not has_peers():
        return None
    size = None if distributed.get_backend() == "fake" else distributed.get_world_size()
    return ranks.ProcessGroup(distributed.get_rank(), size, _agree, is_store_reachable)


def is_store_reachable() -> bool:
    """Returns whether the default group's store still exists. It ends with the rank that serves it.

    Using the store after that makes PyTorch print a network error. So this keeps an idle connection to the server, and
    looks whether that has been closed.
    """
    if (group := distributed.group.WORLD) is None:
        return False
    if group not in _connections:
        _connections[group] = _connect(group)
    connection = _connections[group]
    if isinstance(connection, bool):
        return connection
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def _connect(group: Any) -> socket.socket | bool:
    """Connects to the default group's TCP store. If there is no connection, returns whether the store is usable."""
    store = distributed.distributed_c10d._get_default_store()
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, distributed.TCPStore):
        return True
    try:
        connection = socket.create_connection((store.host, store.port), _CONNECT_SECONDS)
    except OSError as error:
        return not isinstance(error, ConnectionRefusedError)
    connection.setblocking(False)
    weakref.finalize(group, connection.close).atexit = False
    return connection


def _agree(key: str, value: str) -> str:
    """Proposes a value for a key, and returns the first value that any rank has proposed."""
    with suppress(RuntimeError):
        store = distributed.distributed_c10d._get_default_store()
        value = store.compare_set(f"dumpdb/{ranks.attempt()}/session/{key}", "", value).decode()
    return value


class ProcessGroupStore:
    """Implements `SharedStore` on the default process group's store.

    Errors are ignored, because the store goes away with rank 0, which may end first.
    """

    def __init__(self) -> None:
        self.rank_count: int = distributed.get_world_size()
        self._store: Any = distributed.distributed_c10d._get_default_store()

    def get(self, key: str) -> bytes | None:
        with suppress(RuntimeError):
            return bytes(self._store.get(key)) if self._store.check([key]) else None
        return None

    def set_if_missing(self, key: str, value: bytes) -> bytes:
        with suppress(RuntimeError):
            value = self._store.compare_set(key, b"", value)
        return value

    def append(self, key: str, value: bytes) -> int:
        with suppress(RuntimeError):
            self._store.append(key, value)
            return int(self._store.add(f"{key}/count", 1))
        return 0

    def delete(self, key: str) -> None:
        with suppress(RuntimeError):
            self._store.delete_key(key)
            self._store.delete_key(f"{key}/count")
