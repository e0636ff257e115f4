"""`dumpdb health`, which reports signs of trouble that come before a NaN."""

from typing import Any

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli, say
from dumpdb.cli.ingest_progress import open_or_ingest
from dumpdb.cli.output import print_answer, print_lines


@cli.command()
@click.option(
    "--check", is_flag=True, help="Exit with 1 if there is a warning, or if no rule can be applied to the data."
)
@options.health_rules
@options.rows_of_any_dump
def health(
    check: bool, thresholds: dict[str, str], rules: tuple[str, ...], output_format: str, **location: Any
) -> None:
    """Warn of trouble in a training that has given no NaN so far.

    There is one row for each finding, the most severe first, and then the earliest. The table health_rules lists the
    rules.
    """
    db, dump = open_or_ingest(**location)
    found = db.health(dump=dump, thresholds=thresholds, rules=rules)  # type: ignore[arg-type]
    if output_format != "table":
        print_answer(found, output_format)
    elif found:
        print_answer(found, "table")
        print_lines(found.paragraphs)
    say(found.headline)
    options.exit_if_failed(found, check)
