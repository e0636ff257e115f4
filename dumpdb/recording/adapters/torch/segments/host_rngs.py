"""Reads the state of Python's and NumPy's global generators, and shares one copy of it while nothing is drawn."""

import ctypes
import random
from typing import Any

import numpy as np

_MT19937_BYTES = 625 * 4  # Its key and its position.
_python_state: Any = None
_numpy_state: tuple[bytes | None, Any] = None, None  # With the bytes of the generator that it was read from.


def current() -> tuple[Any, Any]:
    """Returns what `random.getstate` and `np.random.get_state` would. The caller must not change them."""
    global _python_state
    if (state := random.getstate()) != _python_state:
        _python_state = state
    return _python_state, _current_numpy_state()


def _current_numpy_state() -> Any:
    """Returns NumPy's state. That takes as long as a small module, so the generator's bytes are compared first."""
    global _numpy_state
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state()
    memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    state: Any
    known_memory, state = _numpy_state
    if memory != known_memory:
        state = np.random.get_state()
        has_spare_normal = state[3]  # Drawing that leaves the bytes as they are.
        _numpy_state = None if has_spare_normal else memory, state
    return state
