"""Runs an ingest with a progress bar and a summary line, for `ingest` and for the commands that take --from."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import click

from dumpdb import api
from dumpdb.cli.app import say
from dumpdb.database import Database
from dumpdb.store.file import FileStore
from dumpdb.text import counted, readable_size

if TYPE_CHECKING:
    from dumpdb.indexing.summary import IngestSummary, OnProgress


def ingest_with_progress(roots: Sequence[str], store: FileStore, database: str, **ingest_options: Any) -> Database:
    """Ingests as `dumpdb.ingest` does, and prints a summary line for each dump. `database` is the path to show."""
    from dumpdb.indexing.options import Options

    with _progress_bar() as on_progress:
        db = api.ingest_into(store, api.list_of_roots(roots, ()), Options(on_progress=on_progress, **ingest_options))
    for summary in db.ingested:
        say(summary_line(summary, database))
    return db


def open_or_ingest(
    database: str,
    root: str | None,
    dump: str | None,
    before_ingest: Callable[[], None] = lambda: None,
    store_type: type[FileStore] = FileStore,
) -> tuple[Database, str | None]:
    """Returns the database and the dump name that --db, --from and --dump select.

    With --from (`root`), it first calls `before_ingest` and then ingests that root into a `store_type`. Otherwise the
    database brings the recordings of running jobs up to date at its first query.
    """
    if root is None:
        return Database(FileStore(database), refreshes=True), dump
    if dump is not None:
        raise click.UsageError("--from already chooses the dump. Leave out --dump, or --from.")
    before_ingest()
    store = click.get_current_context().with_resource(closing(store_type(database)))
    db = ingest_with_progress([root], store, database)
    return db, db.ingested[0].dump


def summary_line(summary: "IngestSummary", database: str) -> str:
    """Returns the sentence that says what an ingest stored for one dump."""
    facts = []
    if summary.steps_with_vitals:
        facts.append(f"the vitals of {counted(summary.steps_with_vitals, 'step')}")
    if summary.runs or not summary.steps_with_vitals:  # The recording of a healthy job may hold only vitals.
        tensors = counted(summary.tensors, "tensor")
        if summary.new_tensors != summary.tensors:
            tensors += f" ({summary.new_tensors:,} new)"
        facts += [counted(summary.runs, "run"), tensors, readable_size(summary.size_bytes)]
    if summary.bad_tensors:
        facts.append(f"{summary.bad_tensors:,} with NaN or infinity")
    if summary.losses:
        facts.append(f"missing or damaged data in {counted(summary.losses, 'place')}")
    return f"Indexed '{summary.dump}' in {database} in {summary.seconds:.1f} s: {', '.join(facts)}."


@contextmanager
def _progress_bar() -> Iterator["OnProgress | None"]:
    """Shows a progress bar on standard error and yields its update callback. Without a terminal it yields None."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = ("Reading", BarColumn(), MofNCompleteColumn(), "files", TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
