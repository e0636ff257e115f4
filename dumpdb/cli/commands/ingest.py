"""`dumpdb ingest`, which indexes dumps and recordings, once or while a job writes them."""

from typing import TYPE_CHECKING, Any

import click

from dumpdb import api
from dumpdb.cli import options
from dumpdb.cli.app import cli, say
from dumpdb.cli.follow_output import Until, print_match
from dumpdb.cli.ingest_progress import ingest_with_progress, summary_line
from dumpdb.cli.user_filters import resolve_filter
from dumpdb.errors import InputError
from dumpdb.sources import shown
from dumpdb.store.file import FileStore

if TYPE_CHECKING:
    from dumpdb.indexing.summary import IngestSummary


@cli.command()
@click.argument("roots", nargs=-1, required=True, metavar="ROOT...")
@options.database_path
@click.option("--name", metavar="NAME", help="Name for the dump in the database.  [default: ROOT's base name]")
@click.option(
    "--graphs", metavar="FILE", help="Take the graphs from this serialized RunMetadata, for runs that hold none."
)
@click.option(
    "--no-stats", is_flag=True, help="Skip tensor values for now, and compute statistics when a command needs them."
)
@click.option("--strict", is_flag=True, help="Exit with 1 if any data is missing or damaged.")
@click.option(
    "--jobs",
    type=click.IntRange(min=1),
    metavar="N",
    help="Number of workers that read files.  [default: enough to use every core]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Read on the Dask cluster whose scheduler is at this address.")
@click.option("--follow", is_flag=True, help="Keep indexing as the job writes, until Ctrl-C. ROOT need not exist yet.")
@click.option(
    "--until", metavar="FILTER", help="With --follow: stop at the first tensor that passes FILTER, and print it."
)
@options.exclude_node_names
@click.option(
    "--idle",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="With --follow: stop once nothing has changed for this long.",
)
@options.output_format
def ingest(
    roots: tuple[str, ...],
    database: str,
    no_stats: bool,
    strict: bool,
    follow: bool,
    until: str | None,
    exclude_node_names: str | None,
    idle: float | None,
    output_format: str,
    **settings: Any,
) -> None:
    """Index TensorFlow debugger dumps or recordings.

    ROOT is one run, a directory of runs, or a tree of those. It may be a directory, a tar or zip file, or an s3://,
    gs:// or hdfs:// URL. Ingesting it again adds only what is new.
    """
    settings |= {"database": database, "stats": not no_stats}
    if follow:
        summaries = _follow(
            roots, until, output_format, exclude_node_names=exclude_node_names, idle_seconds=idle, **settings
        )
    elif until or exclude_node_names or idle is not None:
        raise click.UsageError("--until, -fenn and --idle need --follow.")
    else:
        summaries = ingest_with_progress(roots, FileStore(database), **settings).ingested
    if strict:
        api.require_complete(summaries)


def _follow(roots: tuple[str, ...], until: str | None, output_format: str, **settings: Any) -> list["IngestSummary"]:
    """Runs `ingest --follow`, and prints the tensor that --until found. Returns the last summary of each dump."""
    from dumpdb.following import follow

    latest: dict[str, IngestSummary] = {}

    def on_batch(summary: "IngestSummary") -> None:
        latest[summary.dump] = summary
        if summary.new_tensors:
            say(summary_line(summary, settings["database"]))

    locations = ", ".join(map(shown, roots))
    say(f"Following {locations}. Stop with Ctrl-C.")
    tensor_filter = resolve_filter(until) if until else None
    try:
        found = follow(roots, until=tensor_filter, on_batch=on_batch, **settings)
    except KeyboardInterrupt:
        if until:
            raise
        found = None
    if not latest:
        raise InputError(f"No dump appeared in {locations}. Check that the job dumps there.")
    db = api.open(settings["database"])
    api.report_problems(db, latest.values())
    if until and tensor_filter:
        print_match(db, latest, Until(until, tensor_filter, settings["exclude_node_names"]), found, output_format)
    return list(latest.values())
