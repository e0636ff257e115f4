"""Replaces tensorflow.core.debug.debug_service_pb2, with the messages that a stream handler names."""

from dumpdb.formats.protos import message_class

EventReply = message_class("EventReply")
CallTraceback = message_class("CallTraceback")
