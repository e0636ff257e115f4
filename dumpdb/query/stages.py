"""Reads the stages of an analysis from the macro of sql/library/ that joins them, so that they can run one by one.

Such a macro is a list of CTEs and a last SELECT. A CTE begins in the first column, and takes one line or is indented up
to a line with its closing bracket. Two comment lines above it can say when it has no rows, which DuckDB cannot see
before it has planned it:

    -- Empty unless: FROM why_series WHERE is_ever_bad
    -- Columns: tensor_key UBIGINT
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dumpdb.store.scripts import script

_CTE = re.compile(r"^((?:--.*\n)*)(\w+) AS (NOT )?(MATERIALIZED )?\((.+|\n(?:    .*\n)+)\),?\n", re.MULTILINE)
_NOTE = re.compile(r"^-- (Empty unless|Columns): (.*(?:\n--   .*)*)", re.MULTILINE)
# A string literal, a comment or a word. A stage's name counts as a word and as a whole literal.
_TOKEN = re.compile(r"'(?:[^']|'')*'|--.*|\w+")


class Stage(NamedTuple):
    """A named query, which may read earlier stages. It has no WITH clause of its own."""

    name: str
    query: str
    is_stored: bool = True  # If False, it is a CTE of each query that reads it.
    condition: str | None = None  # A query. If it has no rows, the stage has none.
    columns: str | None = None  # Their names and types. Without them, a stage that was skipped cannot be read.
    reads_stages: bool = True  # Must be False if the query has a user's text, which could pass for a stage's name.
    build_query: Callable[[], str] | None = None  # Builds a shorter query to run instead, once its inputs have run.


def stages_of(file: str, macro: str, result: str | None, tables: Sequence[str]) -> list[Stage]:
    """Returns the CTEs of a macro as stages.

    Args:
        file: The file of sql/library/ that defines the macro, without `.sql`.
        result: If given, the macro's last SELECT is a stage too, with this name.
        tables: The names of the stages to pass to the macro's first parameters.
    """
    definition = script(f"library/{file}").partition(f"CREATE OR REPLACE MACRO {macro}(")[2].partition(";\n")[0]
    signature, _, body = definition.partition("\nWITH\n")
    for parameter, table in zip(re.findall(r"\w+", signature), tables, strict=False):
        body = re.sub(rf"\b{parameter}\b", f"'{table}'", body)
    ctes = list(_CTE.finditer(body))
    stages = []
    for cte in ctes:
        comment, name, is_negated, is_materialized, query = cte.groups()
        notes = notes_of(comment)
        is_stored = bool(notes or (is_materialized and not is_negated))
        stages.append(Stage(name, query, is_stored, notes.get("Empty unless"), notes.get("Columns")))
    return [*stages, Stage(result, body[ctes[-1].end() :], is_stored=False)] if result else stages


def notes_of(comment: str) -> dict[str, str]:
    """Returns the text of a comment's lines `Empty unless` and `Columns`, by those titles. Indented lines go on."""
    return {title: text.replace("\n--", "") for title, text in _NOTE.findall(comment)}


def names_in(query: str) -> list[str]:
    """Returns the words and the string literals of a query, in order and once each. Some of them name its inputs."""
    return list(dict.fromkeys(token.strip("'") for token in _TOKEN.findall(query)))


def renamed(query: str, new_names: dict[str, str]) -> str:
    """Returns a query in which some stages have other names."""

    def rename(token: re.Match[str]) -> str:
        name = token[0].strip("'")
        return token[0].replace(name, new_names[name]) if name in new_names else token[0]

    return _TOKEN.sub(rename, query)
