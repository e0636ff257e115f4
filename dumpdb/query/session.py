"""`Session`, a DuckDB connection for one call of the API, and `Scope`, the dump and run that the call is about."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import duckdb

from dumpdb.errors import InputError, NotFoundError, QueryError
from dumpdb.query.rows import Answer, Row, rows_of
from dumpdb.store import memory
from dumpdb.store.file import Store, first_line


@dataclass(frozen=True)
class Scope:
    """The dump and the run that a question is about. None means all, except dumps that a later training replaced."""

    dump: str | None = None
    run: int | None = None

    # SQL conditions to use with `parameters`. IN_DUMP needs a column dump, and CONDITION also a column run.
    IN_DUMP = "_core_is_selected_dump(dump, $dump)"
    CONDITION = f"{IN_DUMP} AND ($run IS NULL OR run = $run)"

    @property
    def parameters(self) -> dict[str, Any]:
        """The values of $dump and $run, in a new dict."""
        return {"dump": self.dump, "run": self.run}

    def __str__(self) -> str:
        dump = "the database" if self.dump is None else f"dump '{self.dump}'"
        return dump if self.run is None else f"run {self.run} of {dump}"

    def as_origin(self) -> str:
        """Returns the note that says which run an answer came from, such as "From run 3 of dump 'train'."."""
        return f"From {self}."


class Session:
    """Wraps a DuckDB connection with query helpers, whose keyword arguments are the query's $parameters."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self.connection = connection

    def rows(self, query: str, **parameters: Any) -> Answer[Row]:
        """Runs a query and returns all its rows."""
        result = self.connection.execute(query, parameters)
        return rows_of([column[0] for column in result.description], result.fetchall())

    def column(self, query: str, **parameters: Any) -> list[Any]:
        """Runs a query and returns the values of its first column."""
        return [row[0] for row in self.connection.execute(query, parameters).fetchall()]

    def value(self, query: str, **parameters: Any) -> Any:
        """Runs a query and returns the first value of its first row, or None if there are no rows."""
        return next(iter(self.column(query, **parameters)), None)

    def check(self, scope: Scope) -> None:
        """Raises NotFoundError if the dump or run does not exist, so that a typo cannot pass for an empty answer."""
        if scope == Scope():
            return
        counting = (
            "SELECT dump, count(run_id) FROM stored_dumps LEFT JOIN stored_runs USING (dump) GROUP BY 1 ORDER BY 1"
        )
        counts = dict(self.connection.execute(counting).fetchall())
        if scope.dump is not None and scope.dump not in counts:
            raise NotFoundError(f"There is no dump named '{scope.dump}'. The database holds: {', '.join(counts)}.")
        asked = self.current_dumps() if scope.dump is None else [scope.dump]
        runs = max((counts.get(dump, 0) for dump in asked), default=0)
        if scope.run is not None and not 0 <= scope.run < runs:
            held = f"Its runs are 0 to {runs - 1}." if runs else "It has no runs."
            raise NotFoundError(f"There is no run {scope.run} in {Scope(scope.dump)}. {held}")

    def current_dumps(self) -> list[str]:
        """Returns the names of the dumps that no later training has replaced."""
        return self.column("SELECT dump FROM stored_dumps WHERE NOT replaced ORDER BY dump")

    def missing_data_gaps(self, scope: Scope) -> list[str]:
        """Returns a sentence for each dump that has missing or damaged data within the scope."""
        return self.column("SELECT message FROM _core_missing_data_gaps($dump, $run) ORDER BY dump", **scope.parameters)

    def unmeasured_dumps(self, scope: Scope) -> Answer[Row]:
        """Returns the name and root of each dump that was ingested with --no-stats and still has no statistics.

        A replaced dump is omitted if a current dump has the same root, since the replaced dump's files are then gone.
        """
        return self.rows(
            f"""
            SELECT DISTINCT dump, root FROM stored_runs JOIN stored_dumps USING (dump)
            WHERE unmeasured_count > 0 AND {Scope.CONDITION}
                AND NOT (replaced AND root IN (SELECT root FROM stored_dumps WHERE NOT replaced))
            ORDER BY dump
            """,
            **scope.parameters,
        )


@contextmanager
def session_of(store: Store) -> Iterator[Session]:
    """Opens a session for the block. DuckDB's errors in it become QueryError."""
    with store.reading() as connection, query_errors():
        yield Session(connection)


@contextmanager
def query_errors() -> Iterator[None]:
    """Turns DuckDB's errors into a QueryError with a message of one line."""
    try:
        yield
    except duckdb.OutOfMemoryException as error:
        raise QueryError(f"{first_line(error)}. {memory.OUT_OF_MEMORY_ADVICE}.") from error
    except duckdb.Error as error:
        raise QueryError(" ".join(str(error).partition("\n\nLINE ")[0].split())) from error


def matching(pattern: str, names: Iterable[str | None]) -> list[str]:
    """Returns the names that `pattern` matches from their start, as in tfdbg.

    Python does the matching, because DuckDB's RE2 has no look-aheads.
    """
    compiled = compile_pattern(pattern)
    return [name for name in names if name is not None and compiled.match(name)]


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a user's regular expression. Raises InputError if it is not valid."""
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"'{pattern}' is not a regular expression: {error}. Patterns are Python's re.match."
        ) from error
