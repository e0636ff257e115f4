"""Recognises a partition graph that an earlier step has already brought."""

import re

import xxhash

from dumpdb.compiled import compiled
from dumpdb.formats.protos import parse

kernel = compiled("formats.tfdbg._canonical")
_FILE_URL = re.compile(rb"file://[^\0]+")


def fingerprint(serialized: bytes) -> int:
    """Equal for graphs that differ only in the order of attributes and the directory that they dump into."""
    if kernel:
        output = bytearray(len(serialized))
        if (length := kernel.canonical(serialized, output)) >= 0:
            return xxhash.xxh3_128_intdigest(memoryview(output)[:length])
    graph = parse("Graph", serialized)
    canonical = graph.SerializeToString(deterministic=True)
    debug_node = next((node for node in graph.node if "debug_urls" in node.attr), None)
    for url in debug_node.attr["debug_urls"].list.s[:4] if debug_node else ():
        if _FILE_URL.fullmatch(url):
            canonical = canonical.replace(url, b"\0")
    return xxhash.xxh3_128_intdigest(canonical)
