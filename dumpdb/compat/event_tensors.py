"""Loads a dumped tensor's value in the forms that tfdbg returns: a NumPy array or an InconvertibleTensorProto."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dumpdb.errors import TensorUnavailableError
from dumpdb.formats.dtypes import STRING, dtype_of
from dumpdb.formats.problems import Damaged
from dumpdb.formats.protos import Message, parse, public_message
from dumpdb.formats.stored_tensor import describe, to_array


class InconvertibleTensorProto:
    """A placeholder for a tensor that has no NumPy form: an uninitialized one, a resource handle or a variant."""

    def __init__(self, tensor_proto: Message, initialized: bool = True) -> None:
        self._tensor_proto = tensor_proto
        self.initialized = initialized

    def __str__(self) -> str:
        return str(self._tensor_proto) if self.initialized else f"Uninitialized tensor:\n{self._tensor_proto}"


Tensor = NDArray[Any] | InconvertibleTensorProto


def load_tensor_from_event_file(event_file_path: str | os.PathLike[str]) -> Tensor:
    """Returns the value in a tensor file. Raises TensorUnavailableError if the file is damaged."""
    try:
        return _value(parse("Event", Path(event_file_path).read_bytes()))
    except Damaged as error:
        raise TensorUnavailableError(f"{event_file_path} {error}. Put a whole copy in its place.") from error


def load_tensor_from_event(event: Message) -> Tensor:
    """Returns the value in an Event, which may be of TensorFlow's class or of dumpdb's."""
    try:
        return _value(parse("Event", event.SerializeToString()))
    except Damaged as error:
        raise TensorUnavailableError(f"The event {error}. Give the event of a tensor file.") from error


def _value(event: Message) -> Tensor:
    if not event.summary.value:
        raise Damaged("holds no tensor")
    proto = event.summary.value[0].tensor
    try:
        dtype = dtype_of(proto.dtype)
    except Damaged:
        return _inconvertible(proto, initialized=bool(proto.tensor_content))
    stored = describe(proto)
    if not stored.initialized or not (dtype.numeric or dtype == STRING):
        return _inconvertible(proto, stored.initialized)
    array = to_array(stored, bytearray(stored.inline))
    # TensorFlow marks a quantized type by a structured dtype of one field.
    return array.view([(dtype.name, array.dtype)]) if dtype.name.startswith("q") else array


def _inconvertible(proto: Message, initialized: bool) -> InconvertibleTensorProto:
    return InconvertibleTensorProto(public_message("Tensor", proto.SerializeToString()), initialized)
