"""Options that many commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from dumpdb.cli.app import CHECK_FAILED
from dumpdb.cli.output import FORMATS
from dumpdb.database import Database
from dumpdb.query.rows import Answer
from dumpdb.store.file import FileStore

Command = TypeVar("Command", bound=Callable[..., Any])


def _database_option(name: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(
        "--db",
        name,
        default="dump.duckdb",
        envvar="DUMPDB_DB",
        metavar="FILE",
        show_default=True,
        show_envvar=True,
        help="The database.",
        **settings,
    )


database_path = _database_option("database")
# Not dumpdb.open: the command's own call opens the file, and opening it twice would double the cost of a quick query.
database = _database_option("db", callback=lambda _context, _parameter, path: Database(FileStore(path)))
output_format = click.option(
    "--format",
    "output_format",
    type=click.Choice(FORMATS),
    default="table",
    show_default=True,
    help="How to print rows.",
)
dump = click.option("--dump", metavar="NAME", help="Only this dump.")
run = click.option("--run", type=int, metavar="N", help="Only this run.")
device = click.option("--device", metavar="DEVICE", help="Only this device: its full name, or an end such as CPU:1.")
check = click.option("--check", is_flag=True, help="Exit with 1 if there is a finding, or if one could be hidden.")
exclude_node_names = click.option(
    "-fenn", "--filter_exclude_node_names", "exclude_node_names", metavar="REGEX", help="The filter skips these nodes."
)


def rows_in_scope(command: Command) -> Command:
    """--db, --format, --dump and --run."""
    return database(output_format(dump(run(command))))


def exit_if_failed(answer: Answer[Any], wanted: bool) -> None:
    if wanted and not answer.passes_check:
        raise click.exceptions.Exit(CHECK_FAILED)
