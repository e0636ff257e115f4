"""Parses protobuf messages with dumpdb's own definitions of TensorFlow's messages, which are in protos/.

The classes live in a private descriptor pool, so that they can share a process with TensorFlow's.
"""

import sys
from collections.abc import Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from dumpdb.formats.problems import Damaged
from dumpdb.resources import data_dir

Message = Any  # The classes are made at run time, so a type checker cannot see their fields.

_TENSORFLOW_CLASSES = {
    "Graph": ("tensorflow.core.framework.graph_pb2", "GraphDef"),
    "Tensor": ("tensorflow.core.framework.tensor_pb2", "TensorProto"),
    "Event": ("tensorflow.core.util.event_pb2", "Event"),
    "CallTraceback": ("tensorflow.core.debug.debug_service_pb2", "CallTraceback"),
    "DebuggedSourceFiles": ("tensorflow.core.protobuf.debug_pb2", "DebuggedSourceFiles"),
}
_POOL = descriptor_pool.DescriptorPool()
_FILES = descriptor_pb2.FileDescriptorSet.FromString((data_dir("protos") / "dumpdb.binpb").read_bytes()).file
for _file in _FILES:
    _POOL.AddSerializedFile(_file.SerializeToString())


def _classes(descriptors: Any) -> Iterator[tuple[str, Any]]:
    """Yields the full name and the class of each message, nested messages included."""
    for descriptor in descriptors:
        yield descriptor.full_name, message_factory.GetMessageClass(descriptor)
        yield from _classes(descriptor.nested_types)


# All are made at once and kept: protobuf 4.22 lets an inner message's class be collected, and crashes on its next use.
_CLASSES = {
    name: generated_class
    for file in _FILES
    for name, generated_class in _classes(_POOL.FindFileByName(file.name).message_types_by_name.values())
}


def message_class(name: str) -> Any:
    """Returns the class of a message in protos/, such as "Event" or "SummaryValue.Metadata"."""
    return _CLASSES[f"dumpdb.wire.{name}"]


def parse(name: str, serialized: bytes) -> Message:
    """Parses bytes as the message called `name`. Raises Damaged if they are not a valid message."""
    try:
        return message_class(name).FromString(serialized)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"is cut short or overwritten: it holds no valid {name} message") from error


def public_message(name: str, serialized: bytes = b"") -> Message:
    """Parses a message that a user's code is to receive.

    The result is of TensorFlow's own class if the program has imported it, so that TensorFlow accepts the result.
    """
    module_name, class_name = _TENSORFLOW_CLASSES[name]
    module = sys.modules.get(module_name)
    return (getattr(module, class_name) if module else message_class(name)).FromString(serialized)
