"""`dumpdb why`, which names the cause of a NaN or an infinity."""

from typing import Any

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli, say
from dumpdb.cli.ingest_progress import open_or_ingest
from dumpdb.cli.output import print_answer, print_lines


@cli.command()
@click.argument("tensor", required=False)
@click.option(
    "--incident",
    type=click.IntRange(0, 2**31 - 1),
    metavar="N",
    help="Explain the incident with this number in a recording.",
)
@options.check
@options.rows_of_any_root
def why(
    tensor: str | None, incident: int | None, check: bool, output_format: str, run: int | None, **location: Any
) -> None:
    """Name the op where a NaN or an infinity began.

    The search starts from the first run in which a bad value spoils a variable, a loss or a metric, or stops or stalls
    the training. With TENSOR, it starts from the latest run in which that tensor is bad. The first row is the verdict;
    there are no rows if no harm was done. For a recording, it explains the most severe incident, and prints one line
    for each incident. With --incident, it also says whether the data or the model's state has caused a loss spike.
    """
    db, dump = open_or_ingest(**location)
    found = db.why(tensor, dump=dump, run=run, incident=incident)
    if output_format == "table" and found.has_verdict:
        print_answer(found, "table")
        print_lines(["", *found.story.split("\n")])
    else:
        if output_format != "table":
            print_answer(found, output_format)
        notes = found.notes if output_format == "table" else ()
        for line in [found.headline, *found.reasons, *found.incident_lines, *found.health_warning_lines, *notes]:
            say(line)
        if found.has_verdict:
            for line in filter(None, (found[0].cure, found[0].caveat)):
                say(line)
    options.exit_if_failed(found, check)
