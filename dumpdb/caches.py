"""A bounded cache and a reusable buffer, which readers keep from one file to the next."""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class BoundedCache(dict[Key, Value]):
    """A dict that empties itself when full.

    Use it in place of `lru_cache` where computing a value needs arguments that are not part of the key.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self) >= self._capacity:
            self.clear()
        super().__setitem__(key, value)

    def add_all(self, keys: Sequence[Key], values: Sequence[Value]) -> None:
        """Stores a value for each key."""
        if len(self) + len(keys) > self._capacity:
            self.clear()
        self.update(zip(keys, values, strict=True))


class ThreadBuffer(threading.local):
    """A reusable buffer for each thread.

    Fresh memory costs a page fault per page, which takes about as long as reading a file into it.
    """

    def __init__(self, size: int) -> None:
        self._size = size

    @cached_property
    def memory(self) -> bytearray:
        """The calling thread's buffer, allocated on first use."""
        return bytearray(self._size)
