"""Follows the arrays that a Keras `fit` or `evaluate` was given, and finds the rows of a batch in them.

This module imports neither Keras nor a back end.
"""

import math
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpdb.formats.ownership import USER, ownerships_of
from dumpdb.recording.adapters.frame_locals import locals_of
from dumpdb.recording.hooks.patching import Patches

_BLOCK_ELEMENTS = 1 << 22  # Of an array, that are compared at once.
_MOST_SEARCHED_ELEMENTS = 1 << 30
_VALIDATION_SPLIT = 6  # Its position among the arguments of `fit`.


class Arrays(NamedTuple):
    """The features and targets of one `fit` or `evaluate`. The arrays themselves are not kept alive."""

    name: str  # The program's name for the features.
    references: Sequence["weakref.ref[Any]"]
    rows: range  # Those that are used. `validation_split` gives one part to training, and the other to validation.

    @property
    def size(self) -> int | None:
        """The number of rows of the arrays, including those that are not used."""
        return next((len(array) for reference in self.references if (array := reference()) is not None), None)

    def sources_of(self, batch: Sequence[NDArray[Any]]) -> list[NDArray[Any] | None]:
        """Returns for each tensor of a batch the array that it is some rows of, or None."""
        arrays = [np.asarray(array) for reference in self.references if (array := reference()) is not None]
        sources: list[NDArray[Any] | None] = []
        for part in batch:  # In order, since two arrays of ids may hold the same values.
            fitting = [index for index, array in enumerate(arrays) if _may_hold(array, part)]
            is_clear = len(fitting) == 1 and len(arrays) == len(batch) - len(sources)
            index = next((index for index in fitting if is_clear or _search(arrays[index], part)), None)
            sources.append(None if index is None else arrays.pop(index))
        return sources

    def find(self, batch: Sequence[NDArray[Any]], guesses: Iterable[NDArray[Any]]) -> list[int | None]:
        """Returns the row of the arrays that each row of a batch's tensors equals, or None where several do.

        Each guess is a list of rows, counted from the start of `rows`. The first that fits the batch saves the search,
        and tells equal rows apart.
        """
        size = len(batch[0])
        arrays = [array for reference in self.references if (array := reference()) is not None]
        arrays = [np.asarray(array)[self.rows.start : self.rows.stop] for array in arrays]
        options = [[array for array in arrays if _may_hold(array, part)] for part in batch]
        if not any(options) or len(arrays) < len(self.references):
            return [None] * size
        for rows in guesses:
            if len(rows) == size and all(
                not fitting or any(_equal(array[rows], part).all() for array in fitting)
                for part, fitting in zip(batch, options, strict=True)
            ):
                return [self.rows[row] for row in rows.tolist()]
        candidates: list[set[int]] | None = None
        for part, fitting in zip(batch, options, strict=True):
            if found := next(filter(None, (_search(array, part) for array in fitting)), None):
                candidates = found if candidates is None else list(map(set.intersection, candidates, found))
        return [self.rows[min(rows)] if len(rows) == 1 else None for rows in candidates or [set()] * size]


class KerasArrays:
    """Knows the arrays of the `fit` or the `evaluate` that is running."""

    def __init__(self) -> None:
        self.current: Arrays | None = None  # None if the data is no arrays, but a dataset or a generator.
        self._training: Arrays | None = None
        self._held_out: Arrays | None = None  # The rows of `validation_split`.

    def attach(self, patches: Patches, model_type: type) -> None:
        """Hooks the methods of `keras.Model`."""
        for name, before, after in (
            ("fit", self._before_fit, self._after_fit),
            ("evaluate", self._before_evaluate, self._after_evaluate),
            ("predict", self._before_predict, self._after_evaluate),
        ):
            patches.wrap(next(base for base in model_type.__mro__ if name in vars(base)), name, before, after)

    def _before_fit(self, model: Any, /, *args: Any, **kwargs: Any) -> None:
        arrays = self._arrays_of(args, kwargs, "x")
        options = dict(zip(("validation_split", "validation_data"), args[_VALIDATION_SPLIT:], strict=False)) | kwargs
        share = options.get("validation_split")
        self._held_out = None
        if arrays and isinstance(share, float) and 0 < share < 1 and options.get("validation_data") is None:
            split = math.floor(len(arrays.rows) * (1.0 - share))
            self._held_out = arrays._replace(rows=arrays.rows[split:])
            arrays = arrays._replace(rows=arrays.rows[:split])
        self.current = self._training = arrays

    def _after_fit(self, *_: Any, **__: Any) -> None:
        self.current = self._training = self._held_out = None

    def _before_evaluate(self, model: Any, /, *args: Any, **kwargs: Any) -> None:
        is_for_fit = kwargs.get("_use_cached_eval_dataset")
        held_out = self._held_out if is_for_fit else None
        self.current = held_out or self._arrays_of(args, kwargs, "validation_data" if is_for_fit else "x")

    def _before_predict(self, *_: Any, **__: Any) -> None:
        self.current = None

    def _after_evaluate(self, *_: Any, **__: Any) -> None:
        self.current = self._training

    def _arrays_of(self, args: Sequence[Any], kwargs: Mapping[str, Any], argument: str) -> Arrays | None:
        """Returns the arrays among the arguments. If the program has no name for them, they get that of `argument`."""
        features, targets = (args[index] if index < len(args) else kwargs.get(key) for index, key in enumerate("xy"))
        inputs = _flattened(features)
        if not inputs or not all(map(_is_array, inputs)):
            return None
        arrays = [*inputs, *filter(_is_array, _flattened(targets))]
        name = _name_of(inputs[0]) or _name_of(features) or argument
        return Arrays(name, [weakref.ref(array) for array in arrays], range(inputs[0].shape[0]))


def _name_of(value: Any) -> str | None:
    """Returns the name of a variable that holds a value in the user's code, from the outermost frame that has one."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if ownerships_of([path])[path] == USER:
            variables = [*locals_of(frame).items(), *frame.f_globals.items()]
            found = next((name for name, other in variables if other is value and name[:1] != "_"), found)
        frame = frame.f_back
    return found


def _flattened(value: Any) -> list[Any]:
    """Returns the arrays within a value, in the order of a flattened batch: that of a dictionary's sorted keys."""
    parts = [value[key] for key in sorted(value, key=str)] if isinstance(value, dict) else value
    return [array for part in parts for array in _flattened(part)] if isinstance(parts, list | tuple) else [value]


def _is_array(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__array__") and bool(kind.__weakrefoffset__) and len(getattr(value, "shape", ())) > 0


def _may_hold(array: NDArray[Any], part: NDArray[Any]) -> bool:
    """Whether an array's rows are numbers of the size of a tensor's rows. Keras may add an axis of length 1."""
    is_numeric = array.dtype.kind not in "SU" and part.dtype.kind not in "OSU"
    return is_numeric and part.size > 0 and math.prod(array.shape[1:]) == math.prod(part.shape[1:])


def _bytes_of(rows: NDArray[Any], dtype: Any) -> NDArray[np.uint8]:
    """Returns rows as Keras passes them on, in the type of the batch, with the bytes of each as a row of a matrix."""
    with np.errstate(all="ignore"):
        return np.ascontiguousarray(rows, dtype).reshape(len(rows), -1).view(np.uint8)


def _equal(rows: NDArray[Any], part: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(_bytes_of(rows, part.dtype) == _bytes_of(part, part.dtype))


def _search(array: NDArray[Any], part: NDArray[Any]) -> list[set[int]] | None:
    """Returns the rows of an array that equal each row of a tensor, or None if a row is not in the array."""
    if array.size > _MOST_SEARCHED_ELEMENTS:
        return None
    wanted = _bytes_of(part, part.dtype)
    found: dict[bytes, set[int]] = {row.tobytes(): set() for row in wanted}
    sums = wanted.sum(1)
    step = max(1, _BLOCK_ELEMENTS // part[0].size)
    for start in range(0, len(array), step):
        block = _bytes_of(array[start : start + step], part.dtype)
        for row in np.flatnonzero(np.isin(block.sum(1), sums)).tolist():
            if (rows := found.get(block[row].tobytes())) is not None:
                rows.add(start + row)
    return [found[row.tobytes()] for row in wanted] if all(found.values()) else None
