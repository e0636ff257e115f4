"""Removes the debugger's nodes from graphs."""

from collections.abc import Iterable

from dumpdb.compat.element_names import is_copy_node, is_debug_node
from dumpdb.formats.protos import Message


def reconstruct_non_debug_graph_def(debug_graph_def: Message) -> Message:
    """Returns a copy of a partition graph without the debugger's nodes, wired as it was before they were added."""
    return without_debugger([debug_graph_def])


def without_debugger(graphs: Iterable[Message]) -> Message:
    """Merges graphs of one device, without the debugger's nodes. For a repeated node name, the last graph wins."""
    graphs = list(graphs)
    nodes = {node.name: node for graph in graphs for node in graph.node}
    originals = {name: node.input[0] for name, node in nodes.items() if is_copy_node(name) and node.input}
    plain = type(graphs[0])()
    plain.node.extend(node for name, node in nodes.items() if not is_copy_node(name) and not is_debug_node(name))
    for node in plain.node:
        node.input[:] = [originals.get(name, name) for name in node.input if not is_debug_node(name.removeprefix("^"))]
    return plain
