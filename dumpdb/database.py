"""`Database`, the Python API for questions. Each method opens a connection and calls `query/` or `analysis/`.

Modules that need NumPy, Arrow or matplotlib are imported inside the methods, so that quick commands start fast.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import duckdb

from dumpdb.analysis.diff_defaults import DEFAULT_ATOL, DEFAULT_RTOL
from dumpdb.errors import DumpdbError, InputError, warn
from dumpdb.query import find, gradients, graph, info, lookup, node_info, notation, source_code, walks
from dumpdb.query.datum import Datum
from dumpdb.query.find import Predicate, Selection
from dumpdb.query.graph import Node
from dumpdb.query.matches import FOUND_COLUMNS, LISTED_COLUMNS, Matches, data_columns
from dumpdb.query.rows import Answer, Row
from dumpdb.query.session import Scope, Session, query_errors, session_of
from dumpdb.query.walks import Tree
from dumpdb.store.file import Store

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from dumpdb.analysis.diff import LayerDiff, TensorDiff
    from dumpdb.analysis.health import Findings
    from dumpdb.analysis.why import Explanation
    from dumpdb.indexing.summary import IngestSummary
    from dumpdb.query.expressions import Evaluation
    from dumpdb.query.tensor_view import TensorView


AnswerType = TypeVar("AnswerType", bound=Answer[Any] | Matches)

_UNFINISHED_RECORDINGS = """
    SELECT DISTINCT dump, root FROM stored_dumps JOIN stored_problems USING (dump)
    JOIN _core_problem_kinds USING (kind) WHERE effect = 'end_missing' AND NOT replaced
"""


class Database:
    """An index of recordings and dumps, as returned by `dumpdb.ingest` and `dumpdb.open`.

    A *dump* is one ingested root: a recording, or the output of a TensorFlow debugger. A *run* is one execution within
    a dump, usually a training step, and runs are numbered from 0.

    Most methods take `dump` and `run`. Without them a listing covers everything, and a question about one tensor or
    node is answered from the latest run that has it. A dump that a later training has replaced, such as `train~1`, is
    used only if it is named. Where a method takes `device_name`, that is a device's full name or a suffix such as
    "CPU:1".

    Most methods return an `Answer`: a list of rows that prints as a table and converts to a DataFrame. The database
    file is locked only while a method runs, or while a relation from `sql` is alive.

    Attributes:
        ingested: What `dumpdb.ingest` stored, as one summary per root. Empty after `dumpdb.open`.
    """

    def __init__(self, store: Store, ingested: Sequence["IngestSummary"] = (), refreshes: bool = False) -> None:
        """With `refreshes`, the first question begins with `refresh`."""
        self._is_refresh_due = refreshes
        self._store = store
        self._filters: dict[str, Predicate] = {}
        self.ingested = list(ingested)

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<dumpdb.Database {self.path or 'in memory'}>"

    @property
    def path(self) -> str | None:
        """The path of the database file, or None for a database in memory."""
        return self._store.path

    def close(self) -> None:
        """Frees a database in memory. A database file needs no closing."""
        self._store.close()

    def sql(self, query: str, params: Sequence[Any] | Mapping[str, Any] | None = None) -> duckdb.DuckDBPyRelation:
        """Runs any SQL and returns a DuckDB relation, or None for a statement that has no result.

        `params` gives the values for `?` or `$name` placeholders. A database file is opened read-only, and stays locked
        against an ingest for as long as the relation is alive.
        """
        with ExitStack() as on_failure, query_errors():
            # Closed on an error, or a traceback that a notebook keeps would keep the file locked.
            connection = on_failure.enter_context(self._store.connect())
            _warn_of_missing_statistics(Session(connection), Scope())
            relation = connection.sql(query, params=params)
            on_failure.pop_all()
            return relation

    def info(self, *, dump: str | None = None, run: int | None = None) -> Answer[Row]:
        """Returns one row per dump, with its counts of runs, tensors, bytes, bad tensors and problems."""
        with self._session() as session:
            _warn_of_missing_statistics(session, Scope(dump, run))
            return info.dumps(session, Scope(dump, run))

    def problems(self, *, dump: str | None = None, run: int | None = None) -> Answer[Row]:
        """Returns what an ingest could not read or had to skip, as rows of the table `problems`.

        Missing or damaged data, whose severity is "loss", comes before the notes.
        """
        with self._session() as session:
            return info.problems(session, Scope(dump, run))

    def add_tensor_filter(self, name: str, predicate: Predicate) -> None:
        """Registers `predicate(datum, tensor)` under a name that this object's `find` and `list_tensors` accept."""
        if not isinstance(name, str) or not name:
            raise InputError(f"{name!r} cannot name a filter. Give a string that is not empty.")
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
        """Returns the tensors that pass a filter, in time order. The default filter finds NaN and infinity.

        The answer's `gaps` list anything that could have hidden a match.

        Args:
            filter: A filter's name, a SQL condition on the table `data`, or a function of a Datum and its NumPy
                array. A function is not called for tensors that have no NumPy form.
            first_n: Return at most this many tensors. 0 means all.
            exclude_node_names: Skip the nodes whose name matches this pattern, as by `re.match`.
            where: A SQL condition that narrows the search before the filter is applied.
        """
        scope = Scope(dump, run)
        return self._select(
            Selection(scope, filter, where, device_name, exclude_node_names=exclude_node_names, first_n=first_n or 0),
            FOUND_COLUMNS,
        )

    def list_tensors(
        self,
        filter: str | Predicate | None = None,
        *,
        exclude_node_names: str | None = None,
        node_names: str | None = None,
        op_types: str | None = None,
        dtypes: str | None = None,
        where: str | None = None,
        sort_by: str = "timestamp",
        reverse: bool = False,
        device_name: str | None = None,
        dump: str | None = None,
        run: int | None = None,
    ) -> Answer[Datum]:
        """Returns the tensors that meet every condition given. Patterns match as by `re.match`.

        Args:
            filter: As for `find`.
            exclude_node_names: Skip the nodes whose name matches this pattern. It needs a `filter`.
            node_names, op_types, dtypes: Patterns that the node's name, its op type and the dtype must match.
            where: A SQL condition on the table `data`.
            sort_by: "timestamp", "dump_size", "op_type" or "tensor_name".
        """
        selection = find.listing(
            filter,
            device_name,
            dump,
            run,
            node_names=node_names,
            exclude_node_names=exclude_node_names,
            op_types=op_types,
            dtypes=dtypes,
            where=where,
            sort_by=sort_by,
            reverse=reverse,
        )
        return self._select(selection, LISTED_COLUMNS)

    @contextmanager
    def streaming(self, selection: Selection, whole: bool = False) -> Iterator[Answer[Datum] | Matches]:
        """Yields the selected tensors without fetching a long list into memory. The commands `find` and `lt` use it.

        It yields a fetched Answer if the list is short, the filter is a Python function or `whole` is set. Otherwise it
        yields Matches, which the caller fetches in batches; the file stays locked until the last batch is queried.
        """
        if isinstance(selection.filter, str) and selection.filter in self._filters:
            selection = replace(selection, filter=self._filters[selection.filter])
        needs_statistics = isinstance(selection.filter, str) or selection.where
        with ExitStack() as held:
            session = held.enter_context(
                self._session_with_statistics(selection.scope) if needs_statistics else self._session()
            )
            matches = find.select(session, selection)
            several_dumps = selection.scope.dump is None and len(session.current_dumps()) > 1
            found: Answer[Datum] | Matches = matches
            if whole or matches.are_few or callable(selection.filter):
                found = matches.fetched()
                held.close()
                if callable(selection.filter):
                    found = find.passing(found, selection.filter, selection.first_n)
            elif matches.has_pages and self._store.first_read_blocks_others:
                held.close()  # The ingest's connection would keep other readers out while the pages are printed.
                session.connection = held.enter_context(self._session()).connection
            matches.on_fetched = held.close
            if several_dumps and (same := found.shared(["dump"])):
                found.notes.append(f"Every row is from dump '{same['dump']}'.")
            yield _with_warnings(found)

    def gradients(
        self, variable: str | None = None, *, dump: str | None = None, run: int | None = None
    ) -> Answer[Datum]:
        """Returns the dumped gradients of one variable, or of all variables, in run order.

        Each Datum also has the columns `variable`, `optimizer_node` and `optimizer_op`.
        """
        with self._session_with_statistics(Scope(dump, run)) as session:
            return _with_warnings(gradients.gradients(session, variable, Scope(dump, run)))

    def view_tensor(
        self,
        name: str,
        *,
        number: int | None = None,
        ranges: str | Sequence[Any] | None = None,
        device_name: str | None = None,
        dump: str | None = None,
        run: int | None = None,
    ) -> "TensorView":
        """Loads a tensor or a slice of it, and returns its values, its statistics and the first bad indices.

        Args:
            name: A name as for `tensor_dumps`, which may end in a slice: "a:0[0, :5]".
            number: Which occurrence to load, from 0, if the run dumped the tensor several times.
            ranges: One pair of bounds, or a list of pairs. The elements within them are counted.
        """
        from dumpdb.query.tensor_view import view

        name, index = notation.split_slice(name)
        bounds = notation.parse_ranges(ranges) if ranges else []
        dumps = self.tensor_dumps(name, device_name=device_name, dump=dump, run=run)
        return view(lookup.numbered(dumps, number), index, bounds)

    def evaluate(
        self, expression: str, *, device_name: str | None = None, dump: str | None = None, run: int | None = None
    ) -> "Evaluation":
        """Evaluates a Python expression over tensors, such as "np.abs(`a:0` - `b:0`).max()".

        NumPy is `np`, and tensors are named in backticks. They come from the latest run that has them all. The result
        is in `value`, and the run in `dump` and `run`.
        """
        from dumpdb.query.expressions import resolve

        with self._session() as session:
            resolved = resolve(session, expression, Scope(dump, run), device_name)
        return resolved.evaluate()

    def tensor_dumps(
        self, name: str, *, device_name: str | None = None, dump: str | None = None, run: int | None = None
    ) -> Answer[Datum]:
        """Returns a Datum for each time that one run dumped a tensor, in time order. A tensor in a loop has several.

        `name` is a tensor ("a:0"), a node ("a") for its first dumped output, or a watch key, which adds the debug op
        ("a:0:DebugIdentity").
        """
        with self._session() as session:
            return lookup.tensor_dumps(session, name, Scope(dump, run), device_name)

    def get_tensors(
        self, name: str, *, device_name: str | None = None, dump: str | None = None, run: int | None = None
    ) -> list["NDArray[Any]"]:
        """Loads a tensor as NumPy arrays, one for each time that the run dumped it. See `tensor_dumps` for `name`."""
        return [datum.get_tensor() for datum in self.tensor_dumps(name, device_name=device_name, dump=dump, run=run)]

    def rel_timestamps(
        self, name: str, *, device_name: str | None = None, dump: str | None = None, run: int | None = None
    ) -> list[int]:
        """Returns each time at which one run dumped a tensor, in microseconds since that run's first tensor."""
        return [datum.rel_timestamp for datum in self.tensor_dumps(name, device_name=device_name, dump=dump, run=run)]

    def transitive_inputs(
        self, node: str, include_control: bool = True, *, dump: str | None = None, run: int | None = None
    ) -> Answer[Node]:
        """Returns every node that feeds `node`, at any distance, through loops, Merge nodes and devices."""
        with self._session() as session:
            return graph.transitive(session, "transitive_inputs", node, include_control, Scope(dump, run))

    def transitive_recipients(
        self, node: str, include_control: bool = True, *, dump: str | None = None, run: int | None = None
    ) -> Answer[Node]:
        """Returns every node that `node` feeds, at any distance."""
        with self._session() as session:
            return graph.transitive(session, "transitive_recipients", node, include_control, Scope(dump, run))

    def node_info(
        self,
        node: str,
        *,
        traceback: bool = False,
        device_name: str | None = None,
        dump: str | None = None,
        run: int | None = None,
    ) -> Answer[Row]:
        """Returns a node's op, inputs, recipients, attributes and dumped tensors, in one row per device that has it.

        `traceback` adds a column of that name, with the frames of the stack that created the node, outermost first.
        """
        with self._session() as session:
            return node_info.node_info(session, node, Scope(dump, run), device_name, traceback)

    def list_source(
        self,
        path_filter: str | None = None,
        node_names: str | None = None,
        *,
        dump: str | None = None,
        run: int | None = None,
    ) -> Answer[Row]:
        """Returns the source files, the user's own first, each with its counts of nodes and dumped tensors.

        A node counts for every file in the stack that created it. `path_filter` and `node_names` are patterns, which
        match as by `re.match`.
        """
        with self._session() as session:
            return source_code.list_source(session, path_filter, node_names, Scope(dump, run))

    def print_source(
        self,
        file: str,
        *,
        line_begin: int = 1,
        max_elements_per_line: int = source_code.DEFAULT_MOST_PER_LINE,
        tensors: bool = False,
        dump: str | None = None,
        run: int | None = None,
    ) -> Answer[Row]:
        """Returns a row for each line of a source file, with the nodes that the line created. It prints nothing.

        Args:
            file: A path from `list_source`, or the end of exactly one such path.
            line_begin: The first line to return, counted from 1.
            max_elements_per_line: The maximum number of names in one row.
            tensors: If True, dumped tensors are listed instead of nodes.
        """
        with self._session() as session:
            return source_code.print_source(session, file, line_begin, max_elements_per_line, tensors, Scope(dump, run))

    def list_inputs(
        self,
        node: str,
        *,
        control: bool = False,
        recursive: bool = False,
        depth: int = walks.DEFAULT_DEPTH,
        device_name: str | None = None,
        dump: str | None = None,
        run: int | None = None,
    ) -> Tree:
        """Returns a node's inputs or, if `recursive`, its ancestors up to `depth` edges away.

        Each node appears once, at its least depth. `control` makes it follow control edges too.
        """
        with self._session() as session:
            max_depth = depth if recursive else 1
            return walks.tree(session, node, Scope(dump, run), device_name, max_depth, upstream=True, control=control)

    def list_outputs(
        self,
        node: str,
        *,
        control: bool = False,
        recursive: bool = False,
        depth: int = walks.DEFAULT_DEPTH,
        device_name: str | None = None,
        dump: str | None = None,
        run: int | None = None,
    ) -> Tree:
        """Returns the nodes that `node` feeds. The arguments are those of `list_inputs`."""
        with self._session() as session:
            max_depth = depth if recursive else 1
            return walks.tree(session, node, Scope(dump, run), device_name, max_depth, upstream=False, control=control)

    def shortest_path(
        self,
        source: str,
        destination: str,
        include_control: bool = True,
        *,
        dump: str | None = None,
        run: int | None = None,
    ) -> Answer[Row]:
        """Returns the nodes on a shortest path, both ends included; no rows if `source` does not feed `destination`."""
        with self._session() as session:
            return walks.shortest_path(session, source, destination, include_control, Scope(dump, run))

    def why(
        self,
        tensor: str | None = None,
        *,
        dump: str | None = None,
        run: int | None = None,
        incident: int | None = None,
        cites_health: bool = True,
    ) -> "Explanation":
        """Finds the op where a NaN or an infinity began. Print the answer to read the explanation.

        There is one row per origin, the verdict first, and no rows if no harm was done. The search starts from the
        first run in which a bad value spoils a variable, a loss or a metric, or stops or stalls the training.

        Args:
            tensor: Start from the latest run in which this tensor is bad instead.
            incident: For a recording, the number of the incident to explain. By default it is the most severe one.
            cites_health: If False, the answer has no `warnings` of `health`, which take time to work out.
        """
        from dumpdb.analysis.why import why

        with self._session_with_statistics(Scope(dump, run)) as session:
            return _with_warnings(why(session, tensor, Scope(dump, run), incident, cites_health))

    def health(
        self,
        *,
        dump: str | None = None,
        thresholds: Mapping[str, float] | None = None,
        rules: Sequence[str | os.PathLike[str]] = (),
    ) -> "Findings":
        """Finds signs of trouble that come before a NaN, such as exploding gradients or dead units.

        There is one row per finding, the most severe first, and then the earliest.

        Args:
            thresholds: Overrides for the thresholds in the table `health_rules`, as in {"dead_units": 0.5}.
            rules: SQL files with rules of your own.
        """
        from dumpdb.analysis.health import health

        with self._session_with_statistics(Scope(dump)) as session:
            return health(session, dump, thresholds, [rules] if isinstance(rules, str | os.PathLike) else rules)

    def trend(
        self,
        measure: str = "loss",
        *,
        layer: str | None = None,
        per: str = "layer",
        dump: str | None = None,
        plot: str | os.PathLike[str] | None = None,
    ) -> Answer[Row]:
        """Returns the value of one metric at each step.

        Args:
            measure: The metric, such as "loss", "gradient_norm" or "update_ratio". `dumpdb trend --help` lists all.
            layer: Return only this layer and the layers inside it.
            per: "layer" for one series per layer, or "variable" for one per variable.
            plot: A .svg, .png or .pdf file in which to save a plot.
        """
        from dumpdb.analysis.health.trend import series_by_name, trend

        with self._session_with_statistics(Scope(dump)) as session:
            found = _with_warnings(trend(session, measure, layer, per, dump))
        if plot is not None:
            from dumpdb.report.trend_plot import draw_trend

            draw_trend(series_by_name(found), measure, plot)
        return found

    def diff(
        self,
        a: str,
        b: str,
        *,
        rtol: float = DEFAULT_RTOL,
        atol: float = DEFAULT_ATOL,
        by: str = "tensor",
        phase: str | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> "TensorDiff | LayerDiff":
        """Finds where two dumps first differ. The first row is the verdict, and there are no rows if they agree.

        Args:
            a, b: Dump names, or "DUMP@RUN" for one run.
            rtol: The relative tolerance, as a share of the largest magnitude.
            atol: The absolute tolerance, which is added to the relative one.
            by: "tensor" to compare tensor by tensor, or "layer" for one row per layer.
            phase: Compare only "input", "forward", "backward" or "update".
            rename: Patterns and their replacements, applied by `re.sub` to the names in both dumps.
        """
        from dumpdb.analysis.diff import Tolerance, diff, resolve_sides

        with self._session_with_statistics(Scope()) as session:
            return _with_warnings(diff(session, resolve_sides(session, a, b), Tolerance(rtol, atol), by, phase, rename))

    def report(self, path: str | os.PathLike[str], *, dump: str | None = None, run: int | None = None) -> None:
        """Writes a self-contained HTML page about one dump: by default the one with a verdict, or else the first."""
        from dumpdb.analysis.why import why
        from dumpdb.report import write_report

        with self._session_with_statistics(Scope(dump, run)) as session:
            explanation = _with_warnings(why(session, None, Scope(dump, run), cites_health=False))
            if dump is None:
                dumps = session.current_dumps()
                dump = explanation[0].dump if explanation.has_verdict else min(dumps, default=None)
                if len(dumps) > 1:
                    warn(f"The report is on dump '{dump}'. Choose another with --dump.")
                    # Asked again, since the first answer lists the gaps of all dumps.
                    explanation = why(session, None, Scope(dump, run), cites_health=False)
            write_report(session, explanation, path, Scope(dump, run))

    def export_npy(
        self, directory: str | os.PathLike[str], filter: str | Predicate | None = None, **selection: Any
    ) -> Answer[Row]:
        """Writes tensors as .npy files, and returns the rows of tensors.csv, which lists the tensor in each file.

        `filter` and the keyword arguments select the tensors, as for `list_tensors`.
        """
        from dumpdb.query.npy import export_npy

        return export_npy(self.list_tensors(filter, **selection), directory)

    def export(
        self,
        directory: str | os.PathLike[str],
        *,
        partition: bool = False,
        dump: str | None = None,
        run: int | None = None,
    ) -> Answer[Row]:
        """Writes each table as `directory/<table>.parquet`, and returns a row for each. `directory` may be a URL.

        With `partition`, the table `data` is written as `directory/data/dump=NAME/run=N/data.parquet`.
        """
        from dumpdb.query.parquet import export_parquet

        with self._session_with_statistics(Scope(dump, run)) as session:
            return export_parquet(session, directory, Scope(dump, run), partition)

    def export_tensorboard(self, directory: str | os.PathLike[str], *, dump: str | None = None) -> Answer[Row]:
        """Writes the measures of each step as scalars for TensorBoard, and the incidents and warnings as text.

        Each dump and worker gets one event file below `directory`, and a row of the answer.
        """
        from dumpdb.analysis.tensorboard import export_tensorboard

        with self._session_with_statistics(Scope(dump)) as session:
            return _with_warnings(export_tensorboard(session, directory, dump))

    def refresh(self) -> None:
        """Ingests what the jobs that are still running have recorded since the last ingest.

        The commands `health`, `trend`, `report`, `why` and `export` do this by themselves.
        """
        with session_of(self._store) as session:
            unfinished = session.rows(_UNFINISHED_RECORDINGS)
        for row in unfinished:
            if os.path.isdir(row.root):
                from dumpdb.indexing.ingest import index
                from dumpdb.indexing.options import Options

                try:
                    index(self._store, [row.root], Options(name=row.dump))
                except DumpdbError as error:  # As for a database that may only be read.
                    warn(f"The latest steps of dump '{row.dump}' could not be ingested. {error}")

    def relocate(self, dump: str, root: str | os.PathLike[str]) -> None:
        """Records that a dump has moved to `root`, which is a directory, an archive or a URL.

        The new location is refused unless a sample of the dump's files is found there.
        """
        from dumpdb.indexing.relocation import relocate

        with self._session() as session:
            session.check(Scope(dump))
        relocate(self._store, dump, os.fspath(root))

    def _select(self, selection: Selection, last_columns: Sequence[str]) -> Answer[Datum]:
        """Fetches all the selected tensors. `last_columns` are the rightmost columns when the answer is printed."""
        with self.streaming(selection, whole=True) as streamed:
            found = cast(Answer[Datum], streamed)
            found.shown_columns = data_columns(found, *last_columns)
            return found

    @contextmanager
    def _session(self) -> Iterator[Session]:
        """Yields a session. A refresh that is due shares it if it has nothing to do, since opening a file is slow."""
        is_refresh_due, self._is_refresh_due = self._is_refresh_due, False
        with session_of(self._store) as session:
            if not (is_refresh_due and session.rows(_UNFINISHED_RECORDINGS)):
                yield session
                return
        self.refresh()
        with session_of(self._store) as session:
            yield session

    @contextmanager
    def _session_with_statistics(self, scope: Scope) -> Iterator[Session]:
        """Yields a session. First it computes and stores any statistics in the scope that `--no-stats` skipped."""
        with self._session() as session:
            unmeasured = session.unmeasured_dumps(scope)
            if not unmeasured:
                yield session
                return
        from dumpdb.indexing.ingest import index
        from dumpdb.indexing.options import Options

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
    """Issues a warning for each gap of the answer, and returns the answer."""
    for gap in answer.gaps:
        warn(gap)
    return answer
