"""Installs sql/ into a database, and turns the comments of those files into COMMENT ON statements."""

import re
from collections.abc import Iterator

import duckdb

from dumpdb.resources import data_dir

_LIBRARY = ("views", "macros/find", "macros/graph", "macros/gradients", "macros/source")
_DEFINITION = re.compile(r"((?:^--.*\n)+)CREATE (?:OR REPLACE )?(TABLE|VIEW|MACRO) ([^ (]+)((?s:.*?));$", re.MULTILINE)
_COLUMN_COMMENT = re.compile(r"^    (?:.* AS |\w+\.)?(\w+)\b.*?  -- (.*)$", re.MULTILINE)


def script(name: str) -> str:
    return (data_dir("sql") / f"{name}.sql").read_text(encoding="utf-8")


def literal(text: str) -> str:
    """For the few places where DuckDB takes no parameter."""
    return "'" + text.replace("'", "''") + "'"


def create_tables(connection: duckdb.DuckDBPyConnection) -> None:
    connection.execute(script("schema"))


def install_library(connection: duckdb.DuckDBPyConnection) -> None:
    """Views, macros and comments hold no data, so they can be replaced at any time."""
    library = "\n".join(map(script, _LIBRARY))
    connection.execute(library)
    connection.execute("".join(_comments(connection, script("schema") + library)))


def _comments(connection: duckdb.DuckDBPyConnection, definitions: str) -> Iterator[str]:
    inherited: dict[str, str] = {}
    for header, kind, name, body in _DEFINITION.findall(definitions):
        text = "\n".join(line.removeprefix("--").removeprefix(" ") for line in header.splitlines())
        is_table_macro = kind == "MACRO" and re.search(r"\) AS TABLE\b", body)
        yield f"COMMENT ON {'MACRO TABLE' if is_table_macro else kind} {name} IS {literal(text)};"
        if kind != "MACRO":
            own = dict(_COLUMN_COMMENT.findall(body))
            inherited = own | inherited
            for column in connection.table(name).columns:
                yield f'COMMENT ON COLUMN {name}."{column}" IS {literal(own.get(column) or inherited[column])};'
