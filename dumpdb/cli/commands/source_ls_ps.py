"""The commands that show the program's source code: `ls` (list source) and `ps` (print source)."""

from collections.abc import Iterator
from typing import Any

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli
from dumpdb.cli.output import print_answer, print_lines, print_notes
from dumpdb.database import Database
from dumpdb.query.rows import Answer, Row
from dumpdb.query.source_code import DEFAULT_MOST_PER_LINE


@cli.command()
@click.option("-p", "--path_filter", metavar="REGEX", help="Only files whose path matches.")
@click.option("-n", "--node_name_filter", "node_names", metavar="REGEX", help="Count only nodes whose name matches.")
@options.rows_in_scope
def ls(db: Database, output_format: str, **selection: Any) -> None:
    """List the program's source files, your own first. Alias: list_source.

    Recordings, Debugger V2 dumps and some dumps of `listen` hold source files. A REGEX matches from the start of a path
    or a name, as Python's re.match does.
    """
    found = db.list_source(**selection)
    columns = ["is_user_code", "nodes", "tensors", "first_line", "file_path"]
    if len({row.dump for row in found}) > 1:
        columns.insert(0, "dump")
    print_answer(found, output_format, columns)


@cli.command()
@click.argument("file")
@click.option(
    "-b",
    "--line_begin",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="First line to print, counted from 1.",
)
@click.option(
    "-m",
    "--max_elements_per_line",
    type=click.IntRange(min=0),
    default=DEFAULT_MOST_PER_LINE,
    show_default=True,
    metavar="N",
    help="Maximum number of ops or tensors to list under one line.",
)
@click.option("-t", "--tensors", is_flag=True, help="List dumped tensors instead of ops.")
@options.rows_in_scope
def ps(file: str, db: Database, output_format: str, **selection: Any) -> None:
    """Print a source file with the ops that each line created. Alias: print_source.

    FILE is a path that `ls` lists, or the end of exactly one such path, such as train.py.
    """
    found = db.print_source(file, **selection)
    if output_format == "table":
        print_lines(_annotated(found))
        print_notes(found.notes)
    else:
        print_answer(found, output_format)


def _annotated(lines: Answer[Row]) -> Iterator[str]:
    """Yields each numbered source line, followed by the names of the ops or tensors that it created."""
    width = len(str(lines[-1].line)) if lines else 0
    for number, text, count, names in lines.values(lines.columns):
        yield f"{number:>{width}}  {(text or '').expandtabs()}".rstrip(" ")
        arrow = " " * width + "    -> "
        yield from (arrow + name for name in names)
        if count > len(names):
            yield f"{arrow}... and {count - len(names):,} more"
