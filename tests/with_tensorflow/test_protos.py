"""Our messages and data type codes against TensorFlow's."""

import pytest
import tensorflow as tf
from tensorflow.core.debug import debug_service_pb2
from tensorflow.core.framework import graph_pb2, types_pb2
from tensorflow.core.protobuf import debug_pb2
from tensorflow.core.util import event_pb2

from dumpdb.formats.dtypes import dtype_of
from dumpdb.formats.protos import message_class


def compare(ours, theirs, seen):
    if ours.full_name in seen:
        return
    seen.add(ours.full_name)
    for field in ours.fields:
        twin = theirs.fields_by_number[field.number]
        assert (field.name, field.is_repeated) == (twin.name, twin.is_repeated)
        stands_in = {(field.TYPE_INT32, twin.TYPE_ENUM), (field.TYPE_BYTES, twin.TYPE_MESSAGE)}
        assert field.type == twin.type or (field.type, twin.type) in stands_in
        if field.enum_type:
            assert {value.name: value.number for value in field.enum_type.values} == {
                value.name: value.number for value in twin.enum_type.values
            }
        if field.message_type:
            compare(field.message_type, twin.message_type, seen)


@pytest.mark.parametrize(("name", "theirs"), [("Event", event_pb2.Event), ("Graph", graph_pb2.GraphDef)])
def test_fields(name, theirs):
    seen = set()
    compare(message_class(name).DESCRIPTOR, theirs.DESCRIPTOR, seen)
    assert "dumpdb.wire.Tensor" in seen


@pytest.mark.parametrize(
    "theirs", [debug_service_pb2.EventReply, debug_service_pb2.CallTraceback, debug_pb2.DebuggedSourceFiles]
)
def test_fields_of_the_debug_service(theirs):
    seen = set()
    compare(message_class(theirs.DESCRIPTOR.name).DESCRIPTOR, theirs.DESCRIPTOR, seen)
    assert len(seen) > 1


def test_every_data_type_is_known():
    for code in (code for code in types_pb2.DataType.values() if 0 < code < 100):
        ours, theirs = dtype_of(code), tf.as_dtype(code)
        assert ours.name == {"string": "object"}.get(theirs.name, theirs.name)
