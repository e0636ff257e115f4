"""Protobuf field numbers, for the code that reads or writes a large Event without holding it in memory."""

GRAPH, LOG_MESSAGE = 4, 6  # In an Event.
SUMMARY, VALUE, TENSOR = 5, 1, 8  # These lead from an Event to its tensor.
SHAPE, CONTENT, STRINGS = 2, 4, 8  # In a tensor.
