"""`health`: finds what is going wrong in a training before any NaN. The rules are SQL, in sql/library/health/."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dumpdb.analysis.health.findings import Findings
from dumpdb.analysis.health.rule_stages import findings_task
from dumpdb.analysis.health.user_rules import findings_of_file
from dumpdb.errors import InputError
from dumpdb.query.session import Scope, Session
from dumpdb.query.stage_runner import running_stages

__all__ = ["Findings", "health"]


def health(
    session: Session,
    dump: str | None,
    thresholds: Mapping[str, float] | None = None,
    rule_files: Sequence[str | os.PathLike[str]] = (),
) -> Findings:
    """Returns the findings of the built-in rules, and of the user's `rule_files`, for one dump or for all.

    `thresholds` overrides the defaults in the table `health_rules`.
    """
    session.check(Scope(dump))
    user_findings = [row for path in rule_files for row in findings_of_file(session, path, dump)]
    overrides = {name: _parse_threshold(name, value) for name, value in (thresholds or {}).items()}
    with running_stages(session) as runner:
        rows = [*runner.finish(findings_task(runner, dump, overrides, counts_units=True)), *user_findings]
    rows.sort(key=lambda row: (row.severity == "note", row.step is None, row.step or 0))
    return Findings(rows, Scope(dump))


def _parse_threshold(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError):
        if not math.isnan(float(value)):
            return float(value)
    raise InputError(f"The threshold of {name} is {value!r}, and not a number. Write it as in dead_units=0.5.")
