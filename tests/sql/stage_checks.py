"""Compares the rows of the macros `why` and `health` with those that Python gets by running their stages one by one."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest

from dumpdb.analysis.health.rule_stages import findings_task, warnings_task
from dumpdb.analysis.why import why
from dumpdb.query import stage_runner
from dumpdb.query.session import Scope, Session


def assert_why_agrees(connection):
    session = Session(connection)
    rows = session.rows("FROM why()")
    expected = [dict(row) for row in rows if row.node_name is not None or row.incident is not None]
    for skips in (nullcontext, checked):
        with skips():
            found = why(session, None, Scope(), cites_health=False)
        assert sorted(map(dict, found), key=lambda row: row["dump"]) == expected


def assert_health_agrees(connection):
    session = Session(connection)
    expected = [pytest.approx(dict(row)) for row in session.rows("FROM health()")]
    for skips in (nullcontext, checked):
        with skips(), stage_runner.running_stages(session) as runner:
            findings = runner.finish(findings_task(runner, None, {}, counts_units=False))
        assert list(map(dict, findings)) == expected
    with stage_runner.running_stages(session) as runner:
        warnings = runner.finish(warnings_task(runner, None))
    assert list(map(dict, warnings)) == [row for row in expected if row.expected["severity"] == "warning"]


@contextmanager
def checked():
    """Runs the stages that would be skipped, and fails one whose notes in the SQL are wrong."""
    run = stage_runner._run

    def run_and_check(session, task):
        outcome = run(session, task)
        if task.condition and task.condition.is_empty:
            assert not session.rows(f"FROM {task.table}"), f"{task.stage.name} is not empty."
        if task.stage.columns:
            session.rows(f"CREATE TABLE {task.table}_noted ({task.stage.columns})")
            real, noted = (session.connection.sql(f"FROM {name}") for name in (task.table, f"{task.table}_noted"))
            assert (real.columns, real.types) == (noted.columns, noted.types), task.stage.name
        return outcome

    with patch.object(stage_runner, "_run", run_and_check), patch.object(stage_runner.Task, "is_skipped", False):
        yield
