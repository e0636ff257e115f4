"""Writes and reads the files of a saved step: one JSON file, and safetensors files with its arrays.

Neither format can hold code. The JSON file is written last, so a step that has one is complete.
"""

import errno
import glob
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Importing it lets NumPy find bfloat16 by name.
import numpy as np
from numpy.typing import NDArray

from dumpdb.errors import InputError
from dumpdb.recording.step_contents import LazyArray, SavedStep, arrays_in

VERSION = 1
_VERSION_KEY = "dumpdb.saved_step"
_FILE_BYTES = 32_000_000  # A file is begun anew at this size, since its arrays are all in memory while it is written.
_ROOM = 2  # The free space needed, as a multiple of the step's size. The program's own checkpoints must still fit.
# Every release of safetensors reads these with NumPy. Any other dtype is stored as its bytes.
_NATIVE_DTYPES = {"bool", "float16", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def size_of(step: SavedStep) -> int:
    """Returns the bytes of a step's arrays."""
    return sum(array.nbytes for array in arrays_in(step))


def write(path: Path, step: SavedStep) -> None:
    """Writes a step, in place of any that was at `path`. Raises OSError if the disk has no room to spare."""
    if shutil.disk_usage(path.parent).free < _ROOM * size_of(step):
        raise OSError(errno.ENOSPC, "the disk has no room to spare")
    earlier = _array_files(path)
    arrays = _ArrayWriter(path)
    draft = path.with_suffix(".draft")
    try:
        content = {_VERSION_KEY: VERSION, **_encoded(step, "", arrays.add)}
        arrays.flush()
        draft.write_text(json.dumps(content, allow_nan=False))
        draft.replace(path)
    except BaseException:
        for file in {draft, *_array_files(path)} - set(earlier):
            file.unlink(missing_ok=True)
        raise
    for file in earlier:
        file.unlink()


def delete(path: Path) -> None:
    """Deletes a step's files, if it has any."""
    for file in (path, *_array_files(path)):
        file.unlink(missing_ok=True)


def bytes_on_disk(path: Path) -> int:
    """Returns the size of a step's files, which is 0 if it has none."""
    return sum(file.stat().st_size for file in (path, *_array_files(path)) if file.exists())


def read(path: Path) -> SavedStep:
    """Reads a step, whose arrays are loaded on demand. Raises InputError if it is damaged or too new."""
    from safetensors import SafetensorError

    try:
        content = json.loads(path.read_bytes())
        if content[_VERSION_KEY] > VERSION:
            raise InputError(f"{path} was written by a newer dumpdb. Upgrade dumpdb to read it.")
        step: SavedStep = _decoded(content, _ArrayReader(path.parent).find)
        if missing := SavedStep.__required_keys__ - step.keys():
            raise ValueError(f"it lacks {min(missing)}")
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise InputError(f"The saved step {path} cannot be read ({error}). Copy the whole recording again.") from None
    return step


def _array_files(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.stem)}.*.safetensors"))


class _ArrayWriter:
    """Spreads arrays over safetensors files beside a step's JSON file."""

    def __init__(self, path: Path) -> None:
        self._prefix = path.with_suffix(f".{os.urandom(3).hex()}")  # An earlier version of the step may still exist.
        self._count = 0
        self._waiting: dict[str, NDArray[Any]] = {}
        self._waiting_bytes = 0

    def add(self, key: str, array: NDArray[Any]) -> dict[str, Any]:
        """Adds an array, and returns the JSON that refers to it."""
        if array.dtype.kind in "OSU":  # Latin-1 maps each byte to a character.
            texts = [text.decode("latin-1") if isinstance(text, bytes) else str(text) for text in array.flat]
            is_binary = isinstance(next(array.flat, b""), bytes)
            return {"$bytes" if is_binary else "$texts": texts, "shape": array.shape}
        if self._waiting and self._waiting_bytes + array.nbytes > _FILE_BYTES:
            self.flush()
        while key in self._waiting:
            key += "'"
        stored = np.asarray(array, order="C")
        self._waiting[key] = stored if array.dtype.name in _NATIVE_DTYPES else stored.reshape(-1).view(np.uint8)
        self._waiting_bytes += array.nbytes
        return {"$array": key, "file": self._file.name, "dtype": array.dtype.name, "shape": array.shape}

    def flush(self) -> None:
        from safetensors.numpy import save_file

        if self._waiting:
            save_file(self._waiting, self._file)
            shutil.copymode(next(self._file.parent.glob("*.arrows"), self._file), self._file)  # It begins private.
            self._waiting, self._waiting_bytes = {}, 0
            self._count += 1

    @property
    def _file(self) -> Path:
        return self._prefix.with_name(f"{self._prefix.name}-{self._count:05}.safetensors")


class _ArrayReader:
    """Finds the arrays that a step's JSON refers to. Opening a file checks that it is whole."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._keys: dict[Path, set[str]] = {}

    def find(self, reference: dict[str, Any]) -> LazyArray:
        from safetensors import safe_open

        path = self._directory / Path(reference["file"]).name
        if path not in self._keys:
            with safe_open(path, "numpy") as file:
                self._keys[path] = set(file.keys())
        if reference["$array"] not in self._keys[path]:
            raise ValueError(f"{path.name} lacks {reference['$array']}")
        dtype, shape = np.dtype(reference["dtype"]), tuple(reference["shape"])
        return LazyArray(
            shape, math.prod(shape) * dtype.itemsize, partial(_load, path, reference["$array"], dtype, shape)
        )


def _load(path: Path, key: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        array: NDArray[Any] = file.get_tensor(key)
    return array.reshape(-1).view(dtype).reshape(shape)


def _encoded(value: Any, key: str, add_array: Callable[[str, NDArray[Any]], Any]) -> Any:
    """Returns plain data as JSON can hold it. `key` is the path to the value, under which an array is stored."""
    if isinstance(value, LazyArray | np.ndarray):
        return add_array(key, value.load() if isinstance(value, LazyArray) else value)
    if isinstance(value, dict):
        return {
            _escaped(str(name)): _encoded(part, f"{key}/{name}".lstrip("/"), add_array) for name, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [_encoded(part, f"{key}/{index}", add_array) for index, part in enumerate(value)]
    if isinstance(value, np.generic):
        value = value.item()
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _escaped(name: str) -> str:
    return f"${name}" if name.startswith("$") else name


def _decoded(value: Any, find_array: Callable[[dict[str, Any]], LazyArray]) -> Any:
    if isinstance(value, list):
        return [_decoded(part, find_array) for part in value]
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return find_array(value)
    if "$float" in value:
        return float(value["$float"])
    if "$bytes" in value or "$texts" in value:
        return LazyArray.of(np.array(list(_texts_of(value)), object).reshape(value["shape"]))
    return {name.removeprefix("$"): _decoded(part, find_array) for name, part in value.items()}


def _texts_of(value: dict[str, Any]) -> Iterator[bytes | str]:
    yield from value.get("$texts", ())
    yield from (text.encode("latin-1") for text in value.get("$bytes", ()))
