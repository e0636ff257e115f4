"""Commands that write the database."""

from typing import TYPE_CHECKING

import click

from dumpdb import api
from dumpdb.cli import options
from dumpdb.cli.app import cli, say
from dumpdb.cli.progress import progress_bar
from dumpdb.text import counted, readable_size

if TYPE_CHECKING:
    from dumpdb.indexing.progress import IngestSummary


@cli.command()
@click.argument("roots", nargs=-1, required=True, metavar="ROOT...")
@options.database_path
@click.option("--name", metavar="NAME", help="The dump's name.  [default: ROOT's base name]")
@click.option("--graphs", metavar="FILE", help="A serialized RunMetadata, for runs that hold no graphs.")
@click.option("--no-stats", is_flag=True, help="Read no values now; compute statistics when a command needs them.")
@click.option("--strict", is_flag=True, help="Exit with 1 if anything is lost.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="How many workers read.  [default: every core]")
def ingest(
    roots: tuple[str, ...],
    database: str,
    name: str | None,
    graphs: str | None,
    no_stats: bool,
    strict: bool,
    jobs: int | None,
) -> None:
    """Index dumps. Run again, it adds only what is new.

    ROOT is one run, a directory of runs, or a tree of those.
    """
    with progress_bar() as on_progress:
        db = api.ingest(
            roots,
            database=database,
            name=name,
            graphs=graphs,
            stats=not no_stats,
            strict=strict,
            jobs=jobs,
            on_progress=on_progress,
        )
    for summary in db.ingested:
        say(_describe(summary, database, with_statistics=not no_stats))


def _describe(summary: "IngestSummary", database: str, with_statistics: bool) -> str:
    facts = [
        counted(summary.runs, "run"),
        counted(summary.tensors, "tensor")
        + (f" ({summary.new_tensors:,} new)" * (summary.new_tensors != summary.tensors)),
        readable_size(summary.size_bytes),
    ]
    if with_statistics and summary.bad_tensors:
        facts.append(f"{summary.bad_tensors:,} with NaN or infinity")
    if summary.losses:
        facts.append(counted(summary.losses, "loss", "losses"))
    return f"Indexed '{summary.dump}' in {database} in {summary.seconds:.1f} s: {', '.join(facts)}."
