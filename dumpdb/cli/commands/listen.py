"""`dumpdb listen`, which receives the tensors that TensorFlow's debugger sends to a `grpc://` URL."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from dumpdb import api
from dumpdb.cli import options
from dumpdb.cli.app import INTERRUPTED, UNUSABLE, cli, say
from dumpdb.cli.follow_output import Until, print_match
from dumpdb.cli.ingest_progress import summary_line
from dumpdb.cli.user_filters import resolve_filter
from dumpdb.errors import DumpdbError, unwarned
from dumpdb.listening.defaults import DIRECTORY, HOST, MAX_GB, PORT

if TYPE_CHECKING:
    from dumpdb.indexing.summary import IngestSummary
    from dumpdb.listener import Listener


@cli.command()
@click.option("--host", default=HOST, show_default=True, help="Address to listen on. There is no authentication.")
@click.option("--port", type=click.IntRange(0, 65535), default=PORT, show_default=True, help="0 takes any free port.")
@click.option("--out", "directory", metavar="DIR", default=DIRECTORY, show_default=True, help="Directory for the dump.")
@options.database_path
@click.option(
    "--watch",
    metavar="REGEX",
    multiple=True,
    help="Of the gated watches, ask only for the nodes whose name matches. Repeatable.  [default: all]",
)
@click.option("--until", metavar="FILTER", help="Stop at the first tensor that passes FILTER, and print the verdict.")
@options.exclude_node_names
@click.option(
    "--max-gb",
    type=click.FloatRange(0, min_open=True),
    default=MAX_GB,
    show_default=True,
    help="Size limit for the dump, in GB.",
)
@options.output_format
def listen(database: str, watch: tuple[str, ...], until: str | None, output_format: str, **settings: Any) -> None:
    """Receive a session's tensors over gRPC, as a dump.

    This is the server for tfdbg's GrpcDebugWrapperSession, TensorBoardDebugWrapperSession and their hooks. Other
    commands can query the dump while the job runs. After Ctrl-C or --until nothing more is stored, but a job that is
    still sending is answered until it ends, since it would hang without a server.
    """
    from dumpdb.listener import listen

    def on_batch(summary: "IngestSummary") -> None:
        if summary.new_tensors:
            # A dump that grows always lacks its end. Its real problems are listed once it is whole.
            say(summary_line(replace(summary, losses=0), database))

    search = Until(until, resolve_filter(until), settings["exclude_node_names"]) if until else None
    tensor_filter = search.filter if search else None
    listener = listen(database=database, watch=watch or None, until=tensor_filter, on_batch=on_batch, **settings)
    with _serving_until_job_ends(listener):
        with listener, suppress(KeyboardInterrupt):
            say(f"Listening at {listener.url}, into {listener.directory}. Stop with Ctrl-C.")
            listener.wait()
        _print_result(listener, search, output_format)
    if search and not listener.found:
        raise click.exceptions.Exit(INTERRUPTED)


@contextmanager
def _serving_until_job_ends(listener: "Listener") -> Iterator[None]:
    """Waits after the block until the job has ended, also if the block fails. SIGTERM acts as Ctrl-C, without that."""
    is_terminated = False

    def terminate(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        raise KeyboardInterrupt

    def wait_for_job() -> None:
        if not (is_terminated or listener.wait_closed(timeout=0)):
            say("Waiting for the job to end. Ctrl-C stops now, which leaves a running job hanging until it fails.")
            listener.wait_closed()

    previous_handler = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
        wait_for_job()
    except DumpdbError as error:
        say(f"Error: {error}")  # Now, since the job may take hours.
        wait_for_job()
        raise click.exceptions.Exit(UNUSABLE) from None
    except Exception:
        wait_for_job()
        raise
    finally:
        listener.abort()
        signal.signal(signal.SIGTERM, previous_handler)


def _print_result(listener: "Listener", search: Until | None, output_format: str) -> None:
    """Prints the dump's problems, the tensor that --until found, and the verdict on that tensor if it is bad."""
    if not listener.summary:
        say("No run has been indexed.")
        return
    db, found = listener.database, listener.wait()
    api.report_problems(db, [listener.summary])
    if search:
        print_match(db, [listener.summary.dump], search, found, output_format)
    if found and found.has_inf_or_nan:
        with unwarned():
            verdict = db.why(found.tensor_name, dump=found.dump, run=found.run)
        for line in verdict.verdict_text.split("\n"):
            say(line)
