"""Stages are read from the SQL library, and run once each, only if they are needed and can have rows."""

import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

import dumpdb
from dumpdb.query import stage_runner
from dumpdb.query.session import Session
from dumpdb.query.stage_runner import running_stages
from dumpdb.query.stages import Stage, names_in, renamed, stages_of
from dumpdb.store import empty, library
from tests.support import ingest, unpacked

FAILING = "SELECT error('It ran.') AS n"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("stages") / "empty.duckdb")
    empty.write(path)
    return path


@pytest.fixture(params=[1, 4], ids=["alone", "with_helpers"])
def session(request, path):
    with duckdb.connect(path, read_only=True) as connection:
        connection.execute(f"SET threads = {request.param}")
        yield Session(connection)


def state_of(session):
    settings = session.rows("SELECT current_setting('threads') AS a, current_setting('disabled_optimizers') AS b")
    return settings, session.column("SELECT database_name FROM duckdb_databases() ORDER BY 1"), threading.active_count()


def test_every_cte_of_a_macro_is_a_stage():
    stages = {stage.name: stage for stage in stages_of("why/why", "_why_verdicts", None, ["mine"])}
    (macro,) = (found for found in library.definitions(library.text()) if found.name == "_why_verdicts")
    assert list(stages) == [line.split()[0] for line in macro.body.splitlines() if line.startswith("why_")]
    assert stages["why_candidates"] == Stage("why_candidates", "FROM _why_candidate_runs('mine')")
    assert not stages["why_rows"].is_stored
    assert stages["why_spoiled"].is_stored and stages["why_spoiled"].condition == "FROM stored_vitals"


def test_a_name_counts_as_a_word_or_a_whole_literal():
    query = "FROM a, m('b', 'not c', 'it''s') -- d's\nJOIN ab"
    assert {"a", "b", "c", "d"} & set(names_in(query)) == {"a", "b"}
    assert renamed(query, dict.fromkeys("abcd", "x.y")) == "FROM x.y, m('x.y', 'not c', 'it''s') -- d's\nJOIN ab"


def test_a_stored_stage_runs_once_and_only_if_it_is_read(session):
    with running_stages(session) as runner:
        runner.define(
            [
                Stage("drawn", "SELECT uuid() AS n"),
                Stage("unread", FAILING),
                Stage("left_side", "FROM query_table('drawn')"),
                Stage("right_side", "FROM drawn", is_stored=False),
            ]
        )
        assert len(runner.rows("FROM left_side JOIN right_side USING (n)")) == 1


def test_discarding_a_task_drops_only_the_tables_behind_it(session):
    with running_stages(session) as runner:
        runner.define([Stage(name, "SELECT 1") for name in ("first", "tested", "other")])
        runner.define([Stage("second", "FROM first", condition="FROM tested LIMIT 1")])
        task = runner.query("FROM second")
        assert runner.finish(task) and runner.has_rows("other")
        runner.discard(task)
        tables = "SELECT database_name || '.' || table_name FROM duckdb_tables() WHERE database_name LIKE 'dumpdb_%'"
        assert session.column(tables) == [runner.stage("other").table]


def test_a_stage_whose_condition_fails_is_empty_and_its_inputs_do_not_run(session):
    with running_stages(session) as runner:
        runner.define([Stage("numbers", "SELECT 0 AS n"), Stage("nothing", "FROM range(0)"), Stage("input", FAILING)])
        for condition in ("FROM numbers WHERE n > 0", "FROM nothing"):
            runner.define([Stage("skipped", "FROM input", condition=condition, columns="n DATE")])
            assert not runner.has_rows("skipped")
            assert runner.rows("SELECT typeof(min(n)) AS type FROM skipped")[0].type == "DATE"
        for condition in ("FROM numbers WHERE n = 0", "FROM numbers"):
            runner.define([Stage("kept", "FROM numbers", condition=condition, columns="n INTEGER")])
            assert runner.has_rows("kept")


@pytest.mark.parametrize("reader", [Stage("s", "FROM broken"), Stage("s", "SELECT 1", condition="FROM broken")])
def test_an_error_is_raised_where_its_stage_is_needed_and_leaves_nothing_behind(session, reader):
    before = state_of(session)
    with pytest.raises(duckdb.Error, match="It ran"), running_stages(session) as runner:
        runner.define([Stage("broken", FAILING), reader])
        runner.has_rows("s")
    assert state_of(session) == before


@pytest.mark.parametrize("statement", ["ATTACH", "SET disabled_optimizers", "SET threads = 1"])
def test_an_interruption_just_after_a_setting_leaves_nothing_behind(path, statement):
    class Interrupted:
        def __getattr__(self, name):
            return getattr(connection, name)

        def execute(self, query):
            result = connection.execute(query)
            if query.startswith(statement):
                raise KeyboardInterrupt
            return result

    with duckdb.connect(path, read_only=True) as connection:
        connection.execute("SET threads = 4")
        before = state_of(Session(connection))
        with pytest.raises(KeyboardInterrupt), running_stages(Session(Interrupted())):
            pass
        assert state_of(Session(connection)) == before


def test_an_error_of_one_task_does_not_fail_another(session):
    with running_stages(session) as runner:
        failing = runner.start(runner.query(FAILING))
        assert runner.rows("SELECT $n AS n", n=7)[0].n == 7
        with pytest.raises(duckdb.Error, match="It ran"):
            runner.finish(failing)
        assert runner.rows("SELECT 8 AS n")[0].n == 8


def test_an_interruption_is_raised_even_in_a_task_that_is_not_needed(path, monkeypatch):
    helper_is_busy, was_interrupted = threading.Event(), threading.Event()

    def run(session, task):
        if task is unneeded:
            was_interrupted.set()
            raise KeyboardInterrupt
        helper_is_busy.set()
        was_interrupted.wait(60)
        return session.rows("SELECT 1")

    monkeypatch.setattr(stage_runner, "_run", run)
    with duckdb.connect(path, read_only=True) as connection:
        connection.execute("SET threads = 2")
        with running_stages(Session(connection)) as runner:
            needed, unneeded = runner.query("SELECT 1"), runner.query("SELECT 2")
            runner.start(needed)
            helper_is_busy.wait(60)
            runner.start(unneeded, is_urgent=False)
            with pytest.raises(KeyboardInterrupt):
                runner.finish(needed)


@pytest.mark.slow
def test_a_library_that_is_laid_over_the_stored_one_serves_every_stage(tmp_path):
    database = tmp_path / "other.duckdb"
    with ingest(unpacked("causes") / "divergence", database=database) as db:
        expected = db.why().story
    with duckdb.connect(database) as connection:
        connection.execute("UPDATE dumpdb_info SET library = 'other'; DROP MACRO TABLE _core_data_edges")
    assert dumpdb.open(database).why().story == expected


def test_threads_may_ask_at_once_about_a_dump_that_is_named_like_a_stage():
    with dumpdb.ingest(unpacked("causes") / "divergence", name="why_runs") as db, ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda _: db.why(dump="why_runs"), range(3)))
    assert {(found[0].dump, found[0].kind, len(found.warnings)) for found in answers} == {("why_runs", "divergence", 3)}
