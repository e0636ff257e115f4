"""Writes the rows of one dump into the database, with the scripts of sql/ingest/.

A part is a piece of a dump that is read as a unit, such as a run directory. Each commit adds whole parts, so the
database is consistent however an ingest ends.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from dumpdb.store.query_optimizer import as_written
from dumpdb.store.run_lookup import RUN_ID, STAGED_ID, RunLookup
from dumpdb.store.scripts import script
from dumpdb.store.staging import ArrowStream, Staging, integer_array, integers

_COMMIT_ROWS = 400_000
# The readers' name for each table of a graph, and its name in the database.
_GRAPH_TABLES = {"nodes": "stored_nodes", "edges": "edges", "watches": "watches"}
_CODE_TABLES = ("source_files", "frames", "stacks")
_VITAL_TABLES = ("gauges", "vitals")
_INCIDENT_TABLES = ("recordings", "incidents", "samples", "observations")
_PART_ID, _IS_FIRST = pa.field("part_id", pa.int32()), pa.field("is_first", pa.int8())
_UNFINISHED_KIND = "unfinished_ingest"
# The problem that marks a dump until its ingest's last commit: path, severity, kind and message.
UNFINISHED = ("", "loss", _UNFINISHED_KIND, "The ingest has not finished, so runs may be missing. Run it again.")


class KnownPart(NamedTuple):
    """What the database knows of a part."""

    part_id: int
    state: str | None  # The reader's cursor; None for a new part.
    has_problems: bool  # Whether its reader reported any.


class Writer:
    """Stages the rows of one dump, and commits its finished parts whenever enough rows have gathered."""

    def __init__(
        self, connection: duckdb.DuckDBPyConnection, dump: str, root: str, schemas: Mapping[str, pa.Schema]
    ) -> None:
        """`schemas` has the Arrow schema of each table that readers yield."""
        self._connection = connection
        self._dump = dump
        self._root = root
        self._schemas = schemas
        self._uncommitted_rows = 0
        self._layouts: set[int] = set()  # The ids of the layouts that were staged since the last commit.
        self._changed: set[int] = set()  # The parts for which a reader has yielded anything.
        self._finished: list[tuple[int, str, str, str, str, str]] = []  # Rows of stored_parts, for the next commit.
        self._given_graph_id: int | None = None
        # An ingest that was stopped may have left graphs that no run has.
        ((self._last_part_id, self._may_orphan_graphs, graphs, memory, spill_directory),) = connection.execute(
            """
            SELECT (SELECT coalesce(max(part_id), 0) FROM stored_parts),
                EXISTS (FROM stored_problems WHERE dump = ? AND kind = ?),
                (SELECT list(graph_id) FROM (SELECT graph_id FROM stored_nodes GROUP BY ALL)),
                parse_formatted_bytes(current_setting('memory_limit')), current_setting('temp_directory')
            """,
            [dump, _UNFINISHED_KIND],
        ).fetchall()
        # For each table of a graph, the graphs that it has already.
        self._graphs = {name: set(graphs or ()) for name in _GRAPH_TABLES}
        self._staging = Staging(memory // 2, os.path.dirname(os.path.abspath(spill_directory)))
        self._parts = self._known_parts() if self._last_part_id else {}
        self._first_new_part_id = self._last_part_id + 1
        self.is_new = not self._parts  # Whether the database has nothing of the dump yet.

    def part(self, format_name: str, directory: str, name: str) -> KnownPart:
        """Looks a part up, or gives it a new id. Call it once for each part."""
        if (format_name, directory, name) not in self._parts:
            self._last_part_id += 1
            return KnownPart(self._last_part_id, None, False)
        return self._parts[format_name, directory, name]

    def indexed_files(self, part_id: int, measured_only: bool) -> dict[str, tuple[int, int] | None]:
        """Returns the size and modification time of each file with a stored tensor of a part, by its path in the part.

        With `measured_only`, a file whose tensor has no statistics maps to None, so that it is read again.
        """
        if part_id >= self._first_new_part_id:
            return {}
        rows = self._connection.execute(
            """
            SELECT d.path[length(p.directory) + if(p.directory = '', 1, 2):],
                d.dump_size_bytes, d.modified_ns, d.measured
            FROM stored_parts p JOIN stored_runs r USING (part_id) JOIN _core_located_data() d USING (run_id)
            WHERE p.part_id = ?
            """,
            [part_id],
        ).fetchall()
        return {path: (size, time) if measured or not measured_only else None for path, size, time, measured in rows}

    def give_graph(self, graph_id: int, tables: Mapping[str, pa.Table]) -> None:
        """Stages the user's graph, which is used for the runs that were dumped without a graph."""
        self._given_graph_id = graph_id
        for name in _GRAPH_TABLES.keys() & tables.keys():
            self._add_graphs(name, tables[name])

    def add(self, part_id: int, tables: Mapping[str, pa.Table]) -> None:
        """Stages some rows of a part. Graphs and layouts are shared between parts, and are staged only once."""
        self._changed.add(part_id)
        for name, table in tables.items():
            if not table.num_rows:
                continue
            if name in _GRAPH_TABLES:
                self._add_graphs(name, table)
            elif name == "layouts":
                self._add_layouts(table)
            else:
                self._stage(name, table, part_id)

    def finish_part(self, part_id: int, format_name: str, directory: str, name: str, state: str) -> None:
        """Notes that a part has been read to its end, up to the cursor `state`. This may commit."""
        if part_id in self._changed:
            self._staging.finish(part_id)
            self._finished.append((part_id, self._dump, format_name, directory, name, state))
            if self._uncommitted_rows >= _COMMIT_ROWS:
                self._commit([UNFINISHED], last=False)

    def finish(self, problems: Iterable[Sequence[str]]) -> None:
        """Makes the last commit. `problems` are those outside any part, each as path, severity, kind and message."""
        self._commit(problems, last=True)

    def _known_parts(self) -> dict[tuple[str, str, str], KnownPart]:
        rows = self._connection.execute(
            """
            SELECT format, directory, part_name, part_id, state,
                part_id IN (SELECT part_id FROM stored_problems WHERE NOT from_check AND part_id IS NOT NULL)
            FROM stored_parts WHERE dump = ?
            """,
            [self._dump],
        ).fetchall()
        return {row[:3]: KnownPart(*row[3:]) for row in rows}

    def _add_graphs(self, name: str, table: pa.Table) -> None:
        for batch in table.to_batches():  # A reader never puts two graphs in one batch.
            if batch.num_rows and (graph_id := batch["graph_id"][0].as_py()) not in self._graphs[name]:
                self._graphs[name].add(graph_id)
                self._stage(name, pa.Table.from_batches([batch]))

    def _add_layouts(self, table: pa.Table) -> None:
        """Stages a table that has new layouts. `is_first` marks those, which spares SQL a costly DISTINCT."""
        layout_ids = integers(table["layout_id"]).tolist()
        if not self._layouts.issuperset(layout_ids):
            rows = dict(zip(layout_ids, range(len(layout_ids)), strict=True))
            is_first = np.zeros(len(layout_ids), np.int8)
            is_first[[row for layout_id, row in rows.items() if layout_id not in self._layouts]] = 1
            self._layouts.update(layout_ids)
            self._stage("layouts", table.append_column(_IS_FIRST, integer_array(is_first)))

    def _stage(self, name: str, table: pa.Table, part_id: int | None = None) -> None:
        self._staging.add(name, table, part_id)
        self._uncommitted_rows += table.num_rows

    def _commit(self, dump_problems: Iterable[Sequence[str]], last: bool) -> None:
        """Stores all that is ready in one transaction. The last commit also prunes graphs and numbers the steps."""
        execute = self._connection.execute
        self._connection.begin()
        self._record_dump(dump_problems)
        for name, stored in _GRAPH_TABLES.items():
            if self._staging.has(name):
                self._register(name)
                execute(f"INSERT INTO {stored} BY NAME FROM staged_{name}")
        if self._finished:
            with as_written(self._connection):
                self._store_finished_parts()
        if last and (self._may_orphan_graphs or self._given_graph_id is not None):
            execute(script("ingest/prune"))
        if last and (self._changed or self._may_orphan_graphs):
            execute("CREATE OR REPLACE TEMP TABLE changed_dumps AS SELECT ? AS dump", [self._dump])
            execute(script("ingest/steps"))
        self._connection.commit()
        self._staging.clear_ready()
        self._finished.clear()
        self._layouts.clear()
        self._uncommitted_rows = 0

    def _store_finished_parts(self) -> None:
        """Runs the scripts of sql/ingest/ on the rows of the finished parts."""
        execute = self._connection.execute
        execute(
            """
            CREATE OR REPLACE TEMP TABLE finished_parts (part_id, dump, format, directory, part_name, state) AS
            SELECT unnest(?), unnest(?), unnest(?), unnest(?), unnest(?), unnest(?)
            """,
            _columns(self._finished),
        )
        self._register("runs", "layouts")
        execute(script("ingest/1_runs"))
        if any(part_id < self._first_new_part_id for part_id, *_ in self._finished):
            self._reopen()
        runs = RunLookup(execute(script("ingest/3_run_ids")).fetchall())
        schema = pa.schema([*self._schema("tensors"), RUN_ID, STAGED_ID])
        tensors = ArrowStream(schema, lambda: runs.with_run_ids(self._staging.tables("tensors")))
        self._connection.register("tensors_with_runs", tensors)
        execute(script("ingest/4_tensors"))
        if self._staging.has("problems"):
            self._register("problems")
            execute(script("ingest/5_problems"))
        if any(map(self._staging.has, _CODE_TABLES)):
            self._register(*_CODE_TABLES)
            execute(script("ingest/source_code"))
        if any(map(self._staging.has, _VITAL_TABLES)):
            self._register(*_VITAL_TABLES)
            execute(script("ingest/vitals"))
        if self._staging.has("recordings"):
            self._register(*_INCIDENT_TABLES)
            execute(script("ingest/incidents"))
        for name in self._needed_scripts():
            execute(script(f"ingest/{name}"))
        execute(script("ingest/training_signs"))

    def _needed_scripts(self) -> list[str]:
        """Returns the names of the optional scripts that have work to do, in the order in which they must run."""
        result = self._connection.execute(script("ingest/needed_scripts"))
        names = [name for name, *_ in result.description]
        (flags,) = result.fetchall()
        return [name for name, is_needed in zip(names, flags, strict=True) if is_needed]

    def _reopen(self) -> None:
        """Moves the stored runs that have changed back to staging, with their tensors."""
        self._may_orphan_graphs = True
        self._register("tensors", "withdrawn")
        self._connection.execute(script("ingest/2_reopen"))
        schema = self._schema("tensors")
        for batch in self._connection.sql("FROM returned_tensors").to_arrow_reader(_COMMIT_ROWS // 4 + 1):
            self._staging.add("tensors", pa.table([batch[name] for name in schema.names], schema=schema))

    def _register(self, *names: str) -> None:
        """Lets SQL read the ready rows of each named table as the view `staged_NAME`."""
        for name in names:
            self._connection.register(
                f"staged_{name}", ArrowStream(self._schema(name), partial(self._staging.tables, name))
            )

    def _schema(self, name: str) -> pa.Schema:
        """Returns the schema of a staged table, which has a part_id unless parts share its rows."""
        schema = self._schemas[name]
        return schema if name in _GRAPH_TABLES else schema.append(_IS_FIRST if name == "layouts" else _PART_ID)

    def _record_dump(self, problems: Iterable[Sequence[str]]) -> None:
        """Stores the dump's own row, and replaces its problems that belong to no part."""
        execute = self._connection.execute
        execute(
            "INSERT INTO stored_dumps (dump, root) SELECT $1, $2 WHERE $1 NOT IN (SELECT dump FROM stored_dumps)",
            [self._dump, self._root],
        )
        if self._given_graph_id is not None:
            execute("UPDATE stored_dumps SET given_graph_id = ? WHERE dump = ?", [self._given_graph_id, self._dump])
        execute("DELETE FROM stored_problems WHERE dump = ? AND part_id IS NULL", [self._dump])
        if columns := _columns(problems):
            execute(
                """
                INSERT INTO stored_problems
                SELECT ?, NULL, NULL, false, _core_join_path('', path), severity, kind, message
                FROM (SELECT unnest(?) AS path, unnest(?) AS severity, unnest(?) AS kind, unnest(?) AS message)
                """,
                [self._dump, *columns],
            )


def _columns(rows: Iterable[Sequence[object]]) -> list[list[object]]:
    """Transposes rows into one list for each column."""
    return [list(column) for column in zip(*rows, strict=True)]
