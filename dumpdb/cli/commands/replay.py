"""`dumpdb replay`, which runs the failing step of a recording on today's code."""

import click

from dumpdb.cli import options
from dumpdb.cli.app import Invocation, cli, say
from dumpdb.cli.ingest_progress import open_or_ingest
from dumpdb.cli.output import print_lines


@cli.command(context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True})
@options.root
@options.database_path
@options.dump
@click.option(
    "--incident",
    type=click.IntRange(0, 2**31 - 1),
    metavar="N",
    help="Replay the incident with this number.  [default: the one that `why` explains]",
)
@click.argument("program", nargs=-1, type=click.UNPROCESSED, metavar="[(SCRIPT | -m MODULE) [ARGS]...]")
@click.pass_obj
def replay(
    invocation: Invocation | None,
    /,
    program: tuple[str, ...],
    root: str | None,
    database: str,
    dump: str | None,
    incident: int | None,
) -> None:
    """Run the failing step of a recording on today's code.

    The program's set-up runs as usual. Its first step gets the saved state and batches, and then the process ends. By
    default the program is the recorded one. The exit status is 0 if the step is clean, 1 if it still fails, and 2 if
    the replay cannot tell.
    """
    from dumpdb import replaying

    db, dump = open_or_ingest(root=root, database=database, dump=dump)
    if root is None:
        db.refresh()  # `replay` opens the database itself, so `db` gets no query that would do this.
    found = replaying.replay(
        database,
        program,
        dump=dump,
        incident=incident,
        on_start=lambda command_line: say(f"Running: {command_line}"),
        environment=invocation.original_environment if invocation else None,
    )
    print_lines(str(found).split("\n"))
    raise click.exceptions.Exit(found.status)
