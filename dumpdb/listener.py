"""`dumpdb.listen`, which is the server for the tensors that TensorFlow's debugger sends to a `grpc://` URL."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

from dumpdb import api
from dumpdb.database import Database
from dumpdb.errors import BusyError, DumpdbError, InputError, warn
from dumpdb.following.live_index import LiveIndex
from dumpdb.following.search import IncrementalSearch
from dumpdb.indexing.summary import IngestSummary
from dumpdb.listening import activity
from dumpdb.listening.controls import WatchControls
from dumpdb.listening.defaults import DIRECTORY, HOST, MAX_GB, PORT
from dumpdb.listening.dump_writer import DumpWriter
from dumpdb.listening.handlers import HandlerFactory
from dumpdb.listening.storage import Storage, has_ended
from dumpdb.listening.watches import Watches
from dumpdb.query.datum import Datum
from dumpdb.query.find import Predicate
from dumpdb.query.session import compile_pattern
from dumpdb.store.file import FileStore

_OPEN_RUN_SECONDS = 10  # How long `close` waits for the runs that have begun.


class Listener(WatchControls):
    """The server that `dumpdb.listen` returns. It is listening already, and a `with` block closes it at its end.

    Attributes:
        url: The URL to give a client, such as `grpc://127.0.0.1:6064`.
        port: The port that it listens on.
        directory: The root of the dump. A number is added to the requested name if that directory held files.
        found: The first tensor that has passed `until`, or None.
    """

    def __init__(
        self,
        directory: Path,
        host: str,
        port: int,
        store: FileStore,
        watches: Watches,
        search: IncrementalSearch,
        handler: HandlerFactory | None,
        max_bytes: float,
        on_batch: Callable[[IngestSummary], None] | None,
    ) -> None:
        from dumpdb.listening.server import Server, address_of

        super().__init__(watches)
        self.found: Datum | None = None
        self._store = store
        self._search = search
        self._search_error: Exception | None = None
        self._on_batch = on_batch
        self._is_closed = False
        self._has_found_or_closed = threading.Event()
        self._has_warned_of_failure = False
        with ExitStack() as undo:
            storage = Storage(directory, max_bytes)
            undo.callback(storage.close)
            self.directory = storage.root
            self._writer = DumpWriter(storage)
            self._server = Server(self._writer, watches, handler)
            earlier = list(filter(has_ended, storage.passed_over))
            self._index = LiveIndex(self._writer, self._server.activity, store.path, earlier, self._after_batch)
            undo.callback(self._index.close)
            self._server.start(host, port)
            undo.pop_all()
        self._index.start()
        self.port = self._server.port
        self.url = f"grpc://{address_of(host, self.port)}"

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self.close()

    @property
    def database(self) -> Database:
        """The Database, brought up to date with all that has arrived. It can still be used after `close`."""
        self._index.catch_up()
        return Database(self._store)

    @property
    def summary(self) -> IngestSummary | None:
        """What the database holds of the dump, or None if no run has been indexed."""
        return self._index.summary

    def wait(self, timeout: float | None = None) -> Datum | None:
        """Waits for a tensor that passes `until`, and returns it. Returns None after `timeout` or `close`.

        If the filter has failed, this raises its error.
        """
        self._has_found_or_closed.wait(timeout)
        if self._search_error:
            raise self._search_error
        return self.found

    def close(self) -> None:
        """Releases every breakpoint, lets the runs that have begun end, and indexes them. Later runs are not stored.

        A job that is still sending is answered in the background until it ends, since it would hang without a server.
        """
        if self._is_closed:
            return
        self._is_closed = True
        with ExitStack() as ending:
            ending.callback(self._has_found_or_closed.set)
            ending.callback(self._index.close)
            ending.callback(self._writer.storage.close)
            ending.callback(self._close_port)
            self._writer.accepts_runs = False
            self._watches.close()
            self._writer.wait_for_open_runs(_OPEN_RUN_SECONDS)
            self._server.activity.wait_until_quiet(timeout=activity.MIN_QUIET_SECONDS)
            try:
                self._index.catch_up(is_final=True)
            except DumpdbError as error:
                warn(f"The last runs are in {self.directory}, but not yet in the database. {error}")

    def wait_closed(self, timeout: float | None = None) -> bool:
        """After `close`, waits until the clients have gone and the port is free. Returns False after `timeout`."""
        return self._server.stopped.wait(timeout)

    def abort(self) -> None:
        """After `close`, frees the port at once. A job that goes on sending hangs for 15 minutes, and then fails."""
        self._server.stop(grace=1)

    def _close_port(self) -> None:
        if self._server.activity.wait_until_quiet(timeout=0):
            self.abort()
            return
        self._server.stop_when_quiet()
        if self._server.activity.idle_seconds() < activity.MIN_QUIET_SECONDS:
            warn("A job is still sending. It would hang without a server, so it is answered until it ends, unrecorded.")

    def _after_batch(self, summary: IngestSummary) -> None:
        if self._writer.failure and not self._has_warned_of_failure:
            self._has_warned_of_failure = True
            warn(f"The listener cannot store all that arrives: {self._writer.failure}. The job goes on.")
        if self._on_batch:
            self._on_batch(summary)
        try:
            if not (self.found or self._search_error):
                self.found = self._search.first_new(summary.dump)
        except BusyError:  # The next batch searches these runs too.
            pass
        except Exception as error:
            self._search_error = error
        if self.found or self._search_error:
            self._has_found_or_closed.set()


def listen(
    directory: api.Location = DIRECTORY,
    *,
    host: str = HOST,
    port: int = PORT,
    database: api.Location | None = None,
    watch: str | Sequence[str] | None = None,
    until: str | Predicate | None = None,
    exclude_node_names: str | None = None,
    handler: HandlerFactory | None = None,
    max_gb: float = MAX_GB,
    on_batch: Callable[[IngestSummary], None] | None = None,
) -> Listener:
    """Starts a gRPC server for TensorFlow's debugger, which writes what arrives as a dump and keeps it indexed.

        with dumpdb.listen("dumps/train") as listener:
            session = tf_debug.TensorBoardDebugWrapperSession(session, listener.url)
            train(session)
        print(listener.database.why())

    Args:
        directory: Where to write the dump.
        host: The address to listen on. The protocol has no authentication, so any but a loopback address warns.
        port: The port to listen on, or 0 for any that is free.
        database: The file to index the dump in. By default it is a temporary one.
        watch: A pattern, or several, for the names of the nodes whose gated watches are on from the start. By default
            all are, and with an empty list none.
        until: A filter, as for `Database.find`. `Listener.wait` returns the first tensor that passes it.
        exclude_node_names: A pattern for the names of nodes that `until` is to skip.
        handler: A class with the methods of tfdbg's `EventListenerBaseStreamHandler`. Each stream gets an instance.
        max_gb: Size limit for the dump, in GB. What arrives after that is dropped, and the job goes on.
        on_batch: Called, in another thread, with the dump's summary each time that new data has been indexed.
    """
    from dumpdb.listening.server import is_loopback

    texts = [""] if watch is None else [watch] if isinstance(watch, str) else watch
    watches = Watches(list(map(compile_pattern, texts)))
    if not max_gb > 0:
        raise InputError(f"The dump's size limit is {max_gb} GB. Give a number above 0.")
    store = _temporary_store() if database is None else FileStore(database)
    store.connect(write=True).close()  # Other processes can open the database before the first run.
    search = IncrementalSearch(Database(store), until, exclude_node_names)
    root = Path(os.path.abspath(directory))
    listener = Listener(root, host, port, store, watches, search, handler, max_gb * 1e9, on_batch)
    if not is_loopback(host):
        warn(
            f"The protocol has no authentication and no encryption: whoever can reach {listener.url} can write into "
            "the dump. Use it only on a network that you trust."
        )
    return listener


def _temporary_store() -> FileStore:
    """Returns a database file that is deleted when nothing refers to it any more."""
    directory = tempfile.mkdtemp(prefix="dumpdb-")
    store = FileStore(os.path.join(directory, api.DEFAULT_DATABASE))
    weakref.finalize(store, shutil.rmtree, directory, ignore_errors=True)
    return store
