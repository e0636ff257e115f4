"""Message classes for protos/, kept in a private pool so that they can share a process with TensorFlow's."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from dumpdb.formats.problems import Damaged
from dumpdb.resources import data_dir

Message = Any  # The classes are made at run time, so a type checker cannot see their fields.

_POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString((data_dir("protos") / "dumpdb.binpb").read_bytes()).file:
    _POOL.AddSerializedFile(_file.SerializeToString())


@cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"dumpdb.wire.{name}"))


def parse(name: str, serialized: bytes) -> Message:
    try:
        return message_class(name).FromString(serialized)
    except (DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Damaged(f"is cut short or overwritten: it holds no valid {name} message") from error
