"""`dumpdb find`, which lists the tensors that pass a filter."""

from functools import partial

import click

from dumpdb.api import check_search
from dumpdb.cli import options
from dumpdb.cli.app import cli
from dumpdb.cli.ingest_progress import open_or_ingest
from dumpdb.cli.tensor_list_output import print_tensor_list
from dumpdb.cli.user_filters import resolve_filter
from dumpdb.query.find import DEFAULT_FILTER, Selection
from dumpdb.query.matches import FOUND_COLUMNS
from dumpdb.query.session import Scope
from dumpdb.store.handover import HandoverStore


@cli.command()
@click.argument("tensor_filter", metavar="[FILTER]", required=False)
@options.where
@click.option("--first", type=click.IntRange(min=0), default=0, metavar="N", help="List only the first N tensors.")
@options.exclude_node_names
@options.device
@options.check
@options.rows_of_any_root
def find(
    tensor_filter: str | None,
    where: str | None,
    first: int,
    exclude_node_names: str | None,
    device: str | None,
    check: bool,
    root: str | None,
    database: str,
    output_format: str,
    dump: str | None,
    run: int | None,
) -> None:
    """List the tensors with NaN or infinity, or that pass a filter.

    FILTER is a filter's name, a SQL condition or module:function. The default is has_inf_or_nan, unless --where is
    given. The tensors are listed in time order.
    """
    resolved = resolve_filter(tensor_filter or ("true" if where else DEFAULT_FILTER))
    db, dump = open_or_ingest(
        database, root, dump, partial(check_search, database, resolved, where, exclude_node_names), HandoverStore
    )
    selection = Selection(
        Scope(dump, run), resolved, where, device, exclude_node_names=exclude_node_names, first_n=first
    )
    with db.streaming(selection) as found:
        print_tensor_list(found, output_format, *FOUND_COLUMNS)
    options.exit_if_failed(found, check)
