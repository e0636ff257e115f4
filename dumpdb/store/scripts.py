"""Reads the files of sql/, and quotes values and names for SQL."""

import os

from dumpdb.resources import data_dir

_FOLDER = data_dir("sql")


def script(name: str) -> str:
    """Returns the text of sql/NAME.sql."""
    with open(f"{_FOLDER}/{name}.sql", encoding="utf-8") as file:
        return file.read()


def script_names(folder: str) -> list[str]:
    """Returns the names, for `script`, of the files in a folder of sql/, in alphabetical order."""
    files = sorted(os.listdir(_FOLDER / folder))
    return [f"{folder}/{file.removesuffix('.sql')}" for file in files if file.endswith(".sql")]


def literal(value: str | int | None) -> str:
    """Returns a value as an SQL literal.

    Use it where DuckDB accepts no parameter, or where a parameter would make DuckDB plan a large query twice.
    """
    if isinstance(value, str):
        return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"
    return "NULL" if value is None else str(int(value))


def quoted(name: str) -> str:
    """Returns a name as an SQL identifier in double quotes."""
    return '"' + name.replace('"', '""') + '"'
