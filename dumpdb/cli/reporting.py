"""The command that writes a web page."""

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli, say
from dumpdb.database import Database


@cli.command()
@click.argument("file", metavar="FILE.html")
@options.database
@options.dump
@options.run
def report(file: str, db: Database, dump: str | None, run: int | None) -> None:
    """Write one page that shows where a NaN came from, and works offline.

    It holds the verdict of why, the path from origin to harm, plots, a heat map, the tensors and the problems.
    """
    db.report(file, dump=dump, run=run)
    say(f"Wrote {file}.")
