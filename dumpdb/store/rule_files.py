"""Joins the files of sql/library/health/rules/ into the library, so that a new rule of `health` is one new file.

DuckDB cannot call a macro whose name comes from a table, so the two macros that call every rule are filled in here.
sql/library/health/all_rules.sql is their template, and says what a rule's file holds.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from string import Template
from typing import NamedTuple

from dumpdb.store.scripts import script, script_names


class Family(NamedTuple):
    """The rules of one file. A macro's signature serves as its call, since the caller has the same names."""

    name: str
    evaluate: str  # The call of `_health_evaluate_NAME`.
    describe: str  # The call of `_health_describe_NAME`.
    header: str  # The comment above the first.


def health_rules_sql() -> str:
    """Returns the text of all rule files, followed by the macros that call them."""
    return "\n".join(_rule_scripts()) + Template("\n" + script("library/health/all_rules")).substitute(
        union_of_evaluate_macros=union_of({family.name: family.evaluate for family in families()}),
        cases_of_describe_macros=observation_of(families()),
    )


@cache
def families() -> list[Family]:
    """Returns the families of rules, in the order of their files."""
    found = []
    for sql in _rule_scripts():
        (evaluate, name), (describe, _) = (
            re.findall(rf"\nCREATE OR REPLACE MACRO (_health_{verb}_(\w+)\([^)]*\))", sql)[0]
            for verb in ("evaluate", "describe")
        )
        found.append(Family(name, evaluate, describe, sql[: sql.index(evaluate)].rpartition("\n\n")[2]))
    return found


def union_of(sources: Mapping[str, str]) -> str:
    """Returns a query for the rows of `_health_rule_values`, given where to select the rows of each family from."""
    selects = [f"SELECT '{family}' AS family, * FROM {source}" for family, source in sources.items()]
    return "\nUNION ALL BY NAME\n".join(["FROM _health_no_rule_values()", *selects])


def observation_of(described: Sequence[Family]) -> str:
    """Returns the expression of `_health_observation`, for the findings of some families."""
    cases = "".join(f"WHEN '{family.name}' THEN {family.describe}\n" for family in described)
    return f"CASE family\n{cases}END" if cases else "NULL::VARCHAR"


@cache
def _rule_scripts() -> list[str]:
    return [script(name) for name in script_names("library/health/rules")]
