"""Installs the SQL library: the views, macros and derived tables of sql/library/.

All of it can be made again from the stored tables, so it can change without a new database format. A database file
holds a copy, with the comments of the files as COMMENT ON, so that it also works from DuckDB alone.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import duckdb
import xxhash

from dumpdb.store.rule_files import health_rules_sql
from dumpdb.store.scripts import literal, quoted, script, script_names

# The files of each folder, in the order in which they run. Each uses only the catalogue and the files before it.
_FILES = {
    "core": "layers steps views vitals growth dataflow find graph source gradients dependencies gaps incidents samples",
    "spike": "vitals samples spikes",
    "why": "incidents context harmless sinks harms cross_run_edges trace origins errors faults divergence root_causes "
    "cures sentences caveats rows why",
    "diff": "pairs differing_inputs step_graph",
    "health": "measures attempts trend history rules all_rules cannot_tell advice health",
}
# The comment lines above a CREATE statement, then the statement's kind, its name, and the rest of it.
_DEFINITION = re.compile(r"((?:^--.*\n)+)CREATE (?:OR REPLACE )?(TABLE|VIEW|MACRO) ([^ (]+)((?s:.*?));$", re.MULTILINE)
# A column's name and the comment beside it, which may go on in lines that are indented by eight spaces.
_COLUMN_COMMENT = re.compile(r"^    (?:.* AS |\w+\.)?(\w+)\b.*?  -- (.*(?:\n {8}-- .*)*)$", re.MULTILINE)
_INTERNAL_OBJECTS = """
    FROM (
        SELECT DISTINCT if(function_type = 'macro', 'MACRO', 'MACRO TABLE'), function_name, comment
        FROM duckdb_functions()
        UNION ALL SELECT 'VIEW', view_name, comment FROM duckdb_views()
        UNION ALL SELECT 'TABLE', table_name, comment FROM duckdb_tables() WHERE NOT starts_with(table_name, 'stored_')
    ) WHERE starts_with(comment, 'Internal:')
"""


class Definition(NamedTuple):
    """One CREATE statement of the schema or the library."""

    kind: str  # TABLE, VIEW, MACRO or MACRO TABLE.
    name: str
    comment: str
    body: str  # All that follows the name.


def definitions(sql: str) -> Iterator[Definition]:
    """Yields the CREATE statements of a script that have a comment directly above them."""
    for header, kind, name, body in _DEFINITION.findall(sql):
        comment = "\n".join(line.removeprefix("--").removeprefix(" ") for line in header.splitlines())
        is_table_macro = kind == "MACRO" and re.search(r"\) AS TABLE\b", body)
        yield Definition("MACRO TABLE" if is_table_macro else kind, name, comment, body)


@cache
def text() -> str:
    """Returns the whole library as one script."""
    paths = ["library/core/catalogue", *script_names("library/ops")]
    for folder, names in _FILES.items():
        paths += [f"library/{folder}/{name}" for name in names.split()]
    return "\n".join(health_rules_sql() if path.endswith("/all_rules") else script(path) for path in paths)


@cache
def identity() -> str:
    """Returns a hash of the library. A database stores the hash of the library that it holds."""
    return xxhash.xxh3_64_hexdigest(text().encode())


def is_installed(connection: duckdb.DuckDBPyConnection) -> bool:
    """Whether a database holds exactly this library."""
    return connection.execute("SELECT library FROM dumpdb_info").fetchall() == [(identity(),)]


def install(connection: duckdb.DuckDBPyConnection) -> None:
    """Creates the library in a database, and stores its comments and those of the schema."""
    connection.execute(text())
    connection.execute("".join(_comments(connection, script("schema") + text())))
    connection.execute("UPDATE dumpdb_info SET library = ?", [identity()])


def replace(connection: duckdb.DuckDBPyConnection) -> None:
    """Replaces the library that a database holds with this one.

    Only internal objects are dropped. Public ones get new definitions, and what the user has added is left alone.
    """
    for kind, name, _ in connection.execute(_INTERNAL_OBJECTS).fetchall():
        connection.execute(f"DROP {kind} {quoted(name)}")
    install(connection)


def lay_over(connection: duckdb.DuckDBPyConnection) -> None:
    """Creates the library as temporary objects, which hide the stored ones from this connection and change no file."""
    connection.execute(text().replace("\nCREATE OR REPLACE ", "\nCREATE OR REPLACE TEMP "))


def _comments(connection: duckdb.DuckDBPyConnection, sql: str) -> Iterator[str]:
    """Yields a COMMENT ON statement for each definition of a script, and for each column of its tables and views.

    An uncommented column of X inherits the comment of the same column in stored_X, or else in `data`, or else in the
    first table that comments on it.
    """
    first_comments: dict[str, str] = {}
    by_table: dict[str, dict[str, str]] = {}
    for kind, name, comment, body in definitions(sql):
        # Every connection reads all comments, and every ingest writes them. So only users' objects have theirs in full.
        is_internal_macro = kind.startswith("MACRO") and comment.startswith("Internal:")
        yield f"COMMENT ON {kind} {name} IS {literal('Internal: see sql/library/.' if is_internal_macro else comment)};"
        if kind in ("TABLE", "VIEW"):
            by_table[name] = {column: re.sub(r"\n +--", "", lines) for column, lines in _COLUMN_COMMENT.findall(body)}
            first_comments = by_table[name] | first_comments
            comments = first_comments | by_table.get("data", {}) | by_table.get(f"stored_{name}", {}) | by_table[name]
            for column in connection.table(name).columns:
                yield f'COMMENT ON COLUMN {name}."{column}" IS {literal(comments[column])};'
