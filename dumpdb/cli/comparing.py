"""The command that compares two dumps."""

import click

from dumpdb.cli import options
from dumpdb.cli.app import cli, say
from dumpdb.cli.output import print_answer, print_notes
from dumpdb.database import Database

_MEASURES = ("op_type", "role", "changes", "max_abs_error", "max_rel_error", "cosine_similarity")


@cli.command()
@click.argument("a")
@click.argument("b")
@click.option("--rtol", default=1e-4, show_default=True, help="The error allowed, as a share of the largest magnitude.")
@click.option("--atol", default=1e-6, show_default=True, help="The error allowed on top of that.")
@click.option("--unpaired", is_flag=True, help="List what only one side has, in place of the differences.")
@options.check
@options.database
@options.output_format
def diff(
    a: str, b: str, rtol: float, atol: float, unpaired: bool, check: bool, db: Database, output_format: str
) -> None:
    """Show where two dumps part. A and B are dump names, or DUMP@RUN for one run.

    The first row is the verdict: in the first run that differs, the earliest tensor that differs while its inputs
    agree. There are no rows if the dumps agree.
    """
    found = db.diff(a, b, rtol=rtol, atol=atol)
    if unpaired:
        print_answer(found.unpaired, output_format)
        print_notes(found.notes)
    else:
        telling = [name for name in ("debug_op", "occurrence") if len({row[name] for row in found}) > 1]
        print_answer(found, output_format, ["run", "tensor_name", *telling, *_MEASURES])
        if found.unpaired:
            say("--unpaired lists what only one side has.")
    options.exit_if_failed(found, check)
