"""The object that `dumpdb.open` and `dumpdb.ingest` return. Each method hands over to a module of `query`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb

from dumpdb.errors import DumpdbError, warn
from dumpdb.query import find, graph, info, tensors
from dumpdb.query.datum import Datum
from dumpdb.query.find import Predicate, Selection
from dumpdb.query.graph import Node
from dumpdb.query.rows import Answer, Row
from dumpdb.query.session import Scope, Session, query_errors, session_of
from dumpdb.store.file import Store

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dumpdb.indexing.progress import IngestSummary


AnswerType = TypeVar("AnswerType", bound=Answer[Any])


class Database:
    """Indexed dumps. A file is held only while a call runs, or while a relation from `sql` is alive.

    Wherever a method takes `dump` and `run`, None means all of them for a listing, and the latest run that has the
    tensor or node for a question about one.
    """

    def __init__(self, store: Store, ingested: Sequence["IngestSummary"] = ()) -> None:
        self._store = store
        self._filters: dict[str, Predicate] = {}
        self.ingested = list(ingested)  # What the ingest that returned this object did, one entry per root.

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<dumpdb.Database {self.path or 'in memory'}>"

    @property
    def path(self) -> str | None:
        return self._store.path

    def close(self) -> None:
        """Frees a database in memory. A file needs no closing."""
        self._store.close()

    def sql(self, query: str, params: Sequence[Any] | Mapping[str, Any] | None = None) -> duckdb.DuckDBPyRelation:
        """Runs any SQL and returns a DuckDB relation, or None for a statement. A file is opened read-only."""
        with ExitStack() as on_failure, query_errors():
            # A kept traceback, as in a notebook, would otherwise keep the file locked.
            connection = on_failure.enter_context(self._store.connect())
            _warn_of_missing_statistics(Session(connection), Scope())
            relation = connection.sql(query, params=params)
            on_failure.pop_all()
            return relation

    def info(self, *, dump: str | None = None, run: int | None = None) -> Answer[Row]:
        """One row per dump, with its counts of runs, tensors, bytes, bad tensors and problems."""
        with self._session() as session:
            _warn_of_missing_statistics(session, Scope(dump, run))
            return info.dumps(session, Scope(dump, run))

    def problems(self, *, dump: str | None = None, run: int | None = None) -> Answer[Row]:
        """The rows of `problems`, losses first."""
        with self._session() as session:
            return info.problems(session, Scope(dump, run))

    def add_tensor_filter(self, name: str, predicate: Predicate) -> None:
        """Names a callable of datum and tensor, for `find` and `list_tensors` on this object."""
        if not callable(predicate):
            raise TypeError(f"The filter '{name}' is not callable. Give a function of datum and tensor.")
        self._filters[name] = predicate

    def find(
        self,
        filter: str | Predicate = "has_inf_or_nan",
        first_n: int = 0,
        device_name: str | None = None,
        exclude_node_names: str | None = None,
        *,
        where: str | None = None,
        dump: str | None = None,
        run: int | None = None,
    ) -> Answer[Datum]:
        """The tensors that pass, in time order.

        `filter` is a filter's name, a SQL condition on `data`, or a callable of datum and tensor. A callable is not
        asked about tensors that have no NumPy form. `where` is SQL that narrows the search first.
        """
        scope = Scope(dump, run)
        return self._select(
            Selection(scope, filter, where, device_name, exclude_node_names=exclude_node_names, first_n=first_n or 0)
        )

    def tensor_dumps(
        self, name: str, *, device_name: str | None = None, dump: str | None = None, run: int | None = None
    ) -> Answer[Datum]:
        """The dumps within one run of a node's first output, a tensor or a watch key, in time order."""
        with self._session() as session:
            return tensors.tensor_dumps(session, name, Scope(dump, run), device_name)

    def get_tensors(
        self, name: str, *, device_name: str | None = None, dump: str | None = None, run: int | None = None
    ) -> list["NDArray[Any]"]:
        """The values of `tensor_dumps`."""
        return [datum.get_tensor() for datum in self.tensor_dumps(name, device_name=device_name, dump=dump, run=run)]

    def rel_timestamps(
        self, name: str, *, device_name: str | None = None, dump: str | None = None, run: int | None = None
    ) -> list[int]:
        """The times of `tensor_dumps`, in microseconds since the run's first tensor."""
        return [datum.rel_timestamp for datum in self.tensor_dumps(name, device_name=device_name, dump=dump, run=run)]

    def transitive_inputs(
        self, node: str, include_control: bool = True, *, dump: str | None = None, run: int | None = None
    ) -> Answer[Node]:
        """Every node that feeds `node`, at any distance, through loops, Merge nodes and devices."""
        with self._session() as session:
            return graph.transitive(session, "transitive_inputs", node, include_control, Scope(dump, run))

    def transitive_recipients(
        self, node: str, include_control: bool = True, *, dump: str | None = None, run: int | None = None
    ) -> Answer[Node]:
        """Every node that `node` feeds, at any distance."""
        with self._session() as session:
            return graph.transitive(session, "transitive_recipients", node, include_control, Scope(dump, run))

    def export(
        self, directory: str | os.PathLike[str], *, dump: str | None = None, run: int | None = None
    ) -> Answer[Row]:
        """Writes each table as `directory/<table>.parquet`, and returns a row for each."""
        from dumpdb.query.export import export_parquet

        with self._measured_session(Scope(dump, run)) as session:
            return export_parquet(session, directory, Scope(dump, run))

    def _select(self, selection: Selection) -> Answer[Datum]:
        if isinstance(selection.filter, str) and selection.filter in self._filters:
            selection = replace(selection, filter=self._filters[selection.filter])
        needs_statistics = isinstance(selection.filter, str) or selection.where
        with self._measured_session(selection.scope) if needs_statistics else self._session() as session:
            found = find.select(session, selection)
            several_dumps = selection.scope.dump is None and session.value("SELECT count(*) FROM stored_dumps") > 1
        if callable(selection.filter):
            found = find.passing(found, selection.filter, selection.first_n)
        if several_dumps and len({datum.dump for datum in found}) == 1:
            found.notes.append(f"Every row is from dump '{found[0].dump}'.")
        return _with_warnings(found)

    def _session(self) -> AbstractContextManager[Session]:
        return session_of(self._store)

    @contextmanager
    def _measured_session(self, scope: Scope) -> Iterator[Session]:
        """First computes the statistics that `--no-stats` left out."""
        with self._session() as session:
            if not (unmeasured := session.unmeasured_dumps(scope)):
                yield session
                return
        from dumpdb.indexing.pipeline import Options, index

        for row in unmeasured:
            try:
                index(self._store, [row.root], Options(name=row.dump))
            except DumpdbError as error:
                raise type(error)(
                    f"The statistics of dump '{row.dump}' are missing, and cannot be computed: {error}"
                ) from error
        with self._session() as session:
            yield session


def _warn_of_missing_statistics(session: Session, scope: Scope) -> None:
    for row in session.unmeasured_dumps(scope):
        warn(f"Dump '{row.dump}' was ingested with --no-stats, so statistics are missing. Ingest it again to add them.")


def _with_warnings(answer: AnswerType) -> AnswerType:
    for gap in answer.gaps:
        warn(gap)
    return answer
