"""Hashes a serialized partition graph, so that it is parsed only once although every step dumps it again."""

import marshal

import xxhash

from dumpdb.formats.protos import parse
from dumpdb.formats.tfdbg import outlines

DEBUGGER_PREFIXES = COPY_PREFIX, DEBUG_PREFIX = "__copy_", "__dbg_"
URL_ATTRIBUTES = (b"\n\x0adebug_urls", b"\n\x0edebug_ops_spec")  # How each begins when serialized.
_PLAIN_MARSHAL = 2  # Later versions write an object differently if something else refers to it.


def fingerprint(serialized: bytes | memoryview) -> int:
    """Returns a hash that ignores the order of nodes and attributes, and the directory that the graph dumps into."""
    if outlines.kernel and (found := outlines.kernel.fingerprint(serialized)) is not None:
        return int(found)
    nodes = []
    for node in parse("ShallowGraph", bytes(serialized)).node:
        attributes = node.attr[:]
        if node.name.startswith(DEBUGGER_PREFIXES):
            attributes = [attribute for attribute in attributes if not attribute.startswith(URL_ATTRIBUTES)]
        nodes.append(
            marshal.dumps([node.name, node.op, node.device, node.input[:], sorted(attributes)], _PLAIN_MARSHAL)
        )
    return xxhash.xxh3_128_intdigest(b"".join(sorted(nodes)))
