"""The commands that show the graph: `ni` (node info), `li` (list inputs), `lo` (list outputs) and `path`."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli
from dumpdb.cli.output import print_answer, print_lines, print_notes
from dumpdb.database import Database
from dumpdb.query.graph import Node
from dumpdb.query.node_info import NEIGHBOURS
from dumpdb.query.rows import Row
from dumpdb.query.walks import DEFAULT_DEPTH, Tree

_UNKNOWN = "unknown"
_DEEPEST_INDENT = 30  # Deeper nodes get no more indentation, or a long chain would print mostly spaces.


@cli.command()
@click.argument("node")
@click.option("-a", "--attributes", is_flag=True, help="Also show the node's attributes.")
@click.option("-d", "--dumps", is_flag=True, help="Also list the node's dumped tensors.")
@click.option(
    "-t", "--traceback", is_flag=True, help="Also show the stack that created the node, with your line marked."
)
@options.device_name
@options.rows_in_scope
def ni(node: str, attributes: bool, dumps: bool, db: Database, output_format: str, **selection: Any) -> None:
    """Show a node's op, device, inputs and recipients. Alias: node_info."""
    found = db.node_info(node, **selection)
    unwanted = [column for column, wanted in (("attributes", attributes), ("dumps", dumps)) if not wanted]
    found.columns = [column for column in found.columns if column not in unwanted]
    if output_format == "table":
        print_lines(line for row in found for line in _node_lines(row, found.columns))
        print_notes(found.notes)
    else:
        print_answer(found, output_format)


def _node_lines(node: Row, columns: list[str]) -> Iterator[str]:
    """Yields the text of `ni` for a row of Database.node_info, with a section for each of `columns`."""
    sections = {}
    for column in NEIGHBOURS:
        if node[column] or not column.startswith("control"):  # An empty list of control edges is left out.
            sections[column] = [_neighbour_line(edge, column) for edge in node[column]]
    sections["attributes"] = [f"{name}: {json.dumps(value)}" for name, value in node.attributes.items()]
    sections["dumps"] = [_dumped_tensor_line(tensor) for tensor in node.dumps]

    yield f"Node {node.node_name}"
    yield f"  op: {node.op_type or _UNKNOWN}"
    yield f"  device: {node.device}"
    for column, lines in sections.items():
        if column in columns:
            yield f"  {column.replace('_', ' ')} ({len(lines)}):"
            yield from (f"    {line}" for line in lines)
    if stack := node.get("traceback"):
        yield f"  traceback ({len(stack)}), innermost last:"
        for frame in stack:
            yield from _frame_lines(frame)


def _frame_lines(frame: Row) -> Iterator[str]:
    """Yields a stack frame's location, marked with > if it is the node's source line, and its code."""
    location = frame.file_path or "unknown file"
    if frame.line:
        location += f":{frame.line}"
    if frame.function:
        location += f" in {frame.function}"
    yield f"  {'>' if frame.is_source else ' '} {location}"
    if frame.source_text:
        yield f"        {frame.source_text.strip().expandtabs()}"


def _neighbour_line(edge: Row, column: str) -> str:
    """Names the node at the other end of an edge, and the output slot unless that is 0."""
    line = f"[{edge.op_type or _UNKNOWN}] {edge.node_name}"
    if not edge.src_slot:
        return line
    return f"{line}:{edge.src_slot}" if column == "inputs" else f"{line} (takes output {edge.src_slot})"


def _dumped_tensor_line(tensor: Row) -> str:
    line = f"{tensor.tensor_name}:{tensor.debug_op} at {tensor.rel_timestamp} us"
    if tensor.dtype:
        line += f", {tensor.dtype}"
    if tensor.shape is not None:
        line += f" {tensor.shape}"
    return line


def _tree_options(command: options.Command) -> options.Command:
    """Adds the argument and the options that `li` and `lo` share."""
    decorators = [
        click.argument("node"),
        click.option("-c", "--control", is_flag=True, help="Follow control edges too."),
        click.option(
            "-r",
            "--recursive",
            is_flag=True,
            help="Follow edges recursively, and draw each node once, at its least depth.",
        ),
        click.option(
            "-d",
            "--depth",
            type=click.IntRange(min=1),
            default=DEFAULT_DEPTH,
            show_default=True,
            metavar="N",
            help="Maximum depth for -r.",
        ),
        click.option("-t", "--op_type", is_flag=True, help="Show op types."),
        options.device_name,
    ]
    command = options.rows_in_scope(command)
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


@cli.command()
@_tree_options
def li(op_type: bool, db: Database, output_format: str, **walk: Any) -> None:
    """List a node's inputs. Alias: list_inputs."""
    _print_tree(db.list_inputs(**walk), op_type, output_format)


@cli.command()
@_tree_options
def lo(op_type: bool, db: Database, output_format: str, **walk: Any) -> None:
    """List the nodes that receive a node's outputs. Alias: list_outputs."""
    _print_tree(db.list_outputs(**walk), op_type, output_format)


def _print_tree(tree: Tree, op_types: bool, output_format: str) -> None:
    if output_format == "table":
        print_lines(_tree_lines(tree, op_types))
        print_notes(tree.notes)
    else:
        print_answer(tree, output_format)


def _tree_lines(tree: Tree, op_types: bool) -> Iterator[str]:
    """Draws the tree in ASCII, once for each device that has the starting node."""

    def label(node: Row | Node, with_device: bool) -> str:
        text = str(node.node_name)
        if op_types:
            text = f"[{node.op_type or _UNKNOWN}] {text}"
        return f"{text} on {node.device}" if with_device else text

    rows_by_root_device = defaultdict(list)
    root_device = None
    for row in tree:
        if row.depth == 1:
            root_device = row.parent_device
        rows_by_root_device[root_device].append(row)
    last_child = {(row.parent, row.parent_device): row for row in tree}
    for root in tree.roots:
        yield label(root, len(tree.roots) > 1)
        indents: list[str] = []  # One for each ancestor: a vertical bar if it has siblings still to come.
        for row in rows_by_root_device[root.device]:
            is_last = last_child[row.parent, row.parent_device] is row
            del indents[row.depth - 1 :]
            branch = f"{''.join(indents[:_DEEPEST_INDENT])}{'`' if is_last else '|'}- ({row.depth}) "
            if row.kind == "control":
                branch += "(Ctrl) "
            yield branch + label(row, row.device != row.parent_device)
            indents.append("   " if is_last else "|  ")


@cli.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option("--no-control", is_flag=True, help="Do not follow control edges.")
@options.rows_in_scope
def path(source: str, destination: str, no_control: bool, db: Database, output_format: str, **scope: Any) -> None:
    """Show a shortest path from one node to another.

    The path follows the edges along which node SRC feeds node DST.
    """
    found = db.shortest_path(source, destination, not no_control, **scope)
    columns = ["depth", "node_name", "op_type", "kind"]
    if len({row.device for row in found}) > 1:
        columns.append("device")
    print_answer(found, output_format, columns)
