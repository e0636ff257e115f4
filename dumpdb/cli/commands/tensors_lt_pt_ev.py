"""The commands that show tensors: `lt` (list tensors), `pt` (print tensor) and `ev` (evaluate).

Modules that need NumPy are imported inside `pt` and `ev`, so that the other commands start faster.
"""

from typing import Any

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli, say
from dumpdb.cli.output import print_notes, print_rows
from dumpdb.cli.tensor_list_output import print_tensor_list
from dumpdb.database import Database
from dumpdb.errors import TensorUnavailableError
from dumpdb.query.find import SORT_KEYS, listing
from dumpdb.query.lookup import SeveralDumpsError
from dumpdb.query.matches import LISTED_COLUMNS, data_columns
from dumpdb.query.session import Scope

_print_all = click.option("-a", "--all", "print_all", is_flag=True, help="Print every element, without abbreviating.")
_write_path = click.option("-w", "--write_path", metavar="FILE", help="Also write the values to a .npy file.")


@cli.command()
@options.tensor_selection
@click.option(
    "-s", "--sort_by", type=click.Choice(list(SORT_KEYS)), default="timestamp", show_default=True, help="Sort key."
)
@click.option("-r", "--reverse", is_flag=True, help="Sort in descending order.")
@options.rows_in_scope
def lt(db: Database, output_format: str, **selection: Any) -> None:
    """List the dumped tensors. Alias: list_tensors.

    A REGEX matches from the start of a name, as Python's re.match does.
    """
    with db.streaming(listing(**selection)) as found:
        print_tensor_list(found, output_format, *LISTED_COLUMNS)


@cli.command()
@click.argument("tensor")
@click.option(
    "-n",
    "--number",
    type=int,
    metavar="N",
    help="Which one to print, from 0, if the run dumped the tensor several times.",
)
@click.option(
    "-r",
    "--ranges",
    metavar="RANGES",
    help="Mark the elements in these ranges, as in 0,1e-8 or '[[-inf, -1], [1, inf]]'.",
)
@_print_all
@click.option("-s", "--numeric_summary", is_flag=True, help="Also show counts, min, max, mean and std.")
@_write_path
@options.device_name
@options.rows_in_scope
def pt(
    tensor: str,
    print_all: bool,
    numeric_summary: bool,
    write_path: str | None,
    db: Database,
    output_format: str,
    **selection: Any,
) -> None:
    """Print a tensor's values. Alias: print_tensor.

    TENSOR is a node (a), a tensor (a:0) or a watch key (a:0:DebugIdentity). It may end in a slice: 'a:0[0, :5]'.
    """
    from dumpdb.cli.value_output import print_view

    try:
        view = db.view_tensor(tensor, **selection)
    except SeveralDumpsError as error:
        columns = data_columns(error.dumps, "min", "max")
        listed = ([number, *(datum[column] for column in columns)] for number, datum in enumerate(error.dumps))
        print_rows(["number", *columns], listed, output_format)
        raise
    if write_path:
        if view.values is None:
            raise TensorUnavailableError(f"{write_path} was not written. {view.remark} Choose another tensor or run.")
        _write(write_path, view.values)
    print_view(view, output_format, print_all, numeric_summary)
    print_notes([Scope(view.datum.dump, view.datum.run).as_origin()])


@cli.command()
@click.argument("expression")
@_print_all
@_write_path
@options.device_name
@options.rows_in_scope
def ev(
    expression: str, print_all: bool, write_path: str | None, db: Database, output_format: str, **scope: Any
) -> None:
    """Evaluate a Python expression over tensors. Alias: eval.

    NumPy is np, and a tensor is named in backticks: 'np.abs(`a:0` - `b:0`).max()'. The full form of a name is
    `DEVICE:node:slot:DebugOp[N]`, where N chooses one if the run dumped the tensor several times.
    """
    from dumpdb.cli.value_output import print_evaluation

    evaluation = db.evaluate(expression, **scope)
    if write_path:
        _write(write_path, evaluation.value)
    print_evaluation(evaluation, output_format, print_all)
    print_notes(evaluation.notes)


def _write(path: str, value: Any) -> None:
    from dumpdb.query.npy import write_npy

    say(f"Wrote {write_npy(path, value)}.")
