"""Whose file it is, who may use it when, and how an older one is upgraded."""

import lzma
import os
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import duckdb
import pytest

import dumpdb
from dumpdb.indexing.ingest import index
from dumpdb.indexing.options import Options
from dumpdb.store import versions
from dumpdb.store.file import FileStore
from dumpdb.store.scripts import script
from tests.support import PROJECT, contents, ingest, rows

HOLDER = """
import duckdb, sys
connection = duckdb.connect(sys.argv[1], read_only=sys.argv[2] == "reader")
print(flush=True)
sys.stdin.read()
"""


def committed(version, directory):
    path = directory / f"format-{version}.duckdb"
    path.write_bytes(lzma.decompress((PROJECT / "tests" / "databases" / f"{path.name}.xz").read_bytes()))
    return path


@pytest.fixture
def path(tmp_path):
    return committed(versions.FORMAT_VERSION, tmp_path)


def snapshot(directory):
    return {entry: entry.is_file() and entry.read_bytes() for entry in directory.rglob("*")}


def execute(path, sql):
    with duckdb.connect(path) as connection:
        connection.execute(sql)


def sqlite(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE t (x)")


OTHER_FILES = {
    "notes.txt": (lambda path: path.write_text("Some notes of mine.\n"), "not a dumpdb database"),
    "empty": (lambda path: path.touch(), "not a dumpdb database"),
    "folder": (lambda path: path.mkdir(), "not a file"),
    "a.sqlite": (sqlite, "not a dumpdb database"),
    "a.csv": (lambda path: duckdb.sql("FROM range(9)").write_csv(str(path)), "not a dumpdb database"),
    "a.parquet": (lambda path: duckdb.sql("FROM range(9)").write_parquet(str(path)), "not a dumpdb database"),
    "a.duckdb": (lambda path: execute(path, "CREATE TABLE data (x INT)"), "not dumpdb's"),
    "logged.duckdb": (
        lambda path: execute(path, "PRAGMA disable_checkpoint_on_shutdown; CREATE TABLE t AS FROM range(9)"),
        "not dumpdb's",
    ),
    "alike.duckdb": (
        lambda path: execute(path, "CREATE TABLE dumpdb_info AS SELECT 'x' AS format_version, 1 AS written_by"),
        "not dumpdb's",
    ),
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_another_file_is_left_alone(cli, dumps, tmp_path, name):
    make, message = OTHER_FILES[name]
    make(tmp_path / name)
    before = snapshot(tmp_path)
    assert (tmp_path / "logged.duckdb.wal" in before) == (name == "logged.duckdb")
    for command in (["ingest", dumps / "two_runs"], ["find"]):
        result = cli(*command, "--db", name)
        assert result.exit_code == 2
        assert result.stderr.startswith(f"Error: {name} is") and message in result.stderr
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("length", [12, 12288, 300_000, -1_000_000, -262_144, -1])
def test_a_cut_database_is_left_alone(dumps, path, length):
    path.write_bytes(path.read_bytes()[:length])
    before = snapshot(path.parent)
    with pytest.raises(dumpdb.StoreError, match=r"is damaged|cannot be opened"):
        ingest(dumps / "two_runs", database=path)
    assert snapshot(path.parent) == before


def test_the_log_of_a_deleted_database_is_not_replayed(dumps, path):
    execute(path, "PRAGMA disable_checkpoint_on_shutdown; INSERT INTO stored_dumps (dump, root) VALUES ('old', '/')")
    path.unlink()
    assert rows(ingest(dumps / "two_runs", database=path), "SELECT dump FROM dumps") == [("two_runs",)]


@pytest.mark.parametrize("holder", ["reader", "writer"])
def test_a_busy_database_is_named_or_waited_for(dumps, path, monkeypatch, holder):
    command = [sys.executable, "-c", HOLDER, path, holder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        monkeypatch.setenv("DUMPDB_WAIT", "0")
        with pytest.raises(dumpdb.BusyError, match="is in use"):
            ingest(dumps / "two_runs", database=path)
        if holder == "writer":
            with pytest.raises(dumpdb.BusyError, match="is in use"):
                dumpdb.open(path)
        else:
            assert len(dumpdb.open(path).info()) == 2
        monkeypatch.setenv("DUMPDB_WAIT", "60")
        monkeypatch.setattr("dumpdb.store.file.time.sleep", lambda _: process.stdin.close())
        assert len(ingest(dumps / "two_runs", database=path).info()) == 3


def test_a_wait_that_is_no_number(path, monkeypatch):
    monkeypatch.setenv("DUMPDB_WAIT", "soon")
    with pytest.raises(dumpdb.StoreError, match="DUMPDB_WAIT is 'soon'"):
        dumpdb.open(path)


def test_threads_take_turns_to_write(dumps, tmp_path):
    roots = [dumps / "two_runs", dumps / "wrapper_train", dumps / "while_loop"]

    def add(root):
        index(FileStore(tmp_path / "db"), [str(root)], Options())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, roots))
    assert contents(dumpdb.open(tmp_path / "db")) == contents(ingest(roots))


def test_a_newer_database_is_refused_by_name(cli, dumps, path):
    execute(path, "UPDATE dumpdb_info SET format_version = 99, written_by = '7.1'")
    before = snapshot(path.parent)
    for command in (["ingest", dumps / "two_runs"], ["find"]):
        result = cli(*command, "--db", path)
        assert result.exit_code == 2
        assert "written by dumpdb 7.1 in format 99" in result.stderr
    assert snapshot(path.parent) == before


@pytest.mark.parametrize("version", range(1, versions.FORMAT_VERSION + 1))
def test_a_database_of_every_format_answers(tmp_path, version):
    db = dumpdb.open(committed(version, tmp_path))
    assert rows(db, "SELECT dump, root FROM dumps ORDER BY dump") == [
        ("loop", "/dumps/loop"),
        ("train", "/dumps/train"),
    ]
    assert [(bad.run, bad.tensor_name) for bad in db.find(first_n=1, dump="train")] == [(3, "model/log:0")]
    assert db.why(dump="train")[0].cause == "Log of an input whose minimum is -0.929"
    assert (db.why(dump="loop")[0].node_name, db.why(dump="loop")[0].source_line) == ("while/score", 14)
    inputs = {node.node_name for node in db.transitive_inputs("model/log", dump="train")}
    assert inputs == {"_arg_x_0_0", "model/scaled", "model/w", "model/w/read"}


def test_stored_tables_change_only_with_the_format(path):
    query = """
        SELECT table_name, column_name, data_type, is_nullable
        FROM duckdb_columns() SEMI JOIN duckdb_tables() USING (table_oid)
        WHERE contains(?, 'CREATE TABLE ' || table_name || ' ')
        ORDER BY table_name, column_index
    """
    FileStore(fresh := path.with_name("fresh")).connect(write=True).close()
    today = rows(dumpdb.open(fresh), query, script("schema"))
    assert today
    for kept in (path, committed(1, path.parent)):
        assert today == rows(dumpdb.open(kept), query, script("schema")), (
            "Raise FORMAT_VERSION, add a step, and run tests.databases.make."
        )


@pytest.fixture
def add_step(monkeypatch):
    def add(sql):
        monkeypatch.setitem(versions.STEPS, versions.FORMAT_VERSION, lambda connection: connection.execute(sql))
        monkeypatch.setattr(versions, "FORMAT_VERSION", versions.FORMAT_VERSION + 1)

    return add


@pytest.mark.parametrize("first_use", ["find", "ingest"])
@pytest.mark.sampled
def test_an_older_database_is_upgraded(cli, dumps, path, add_step, first_use):
    before = contents(dumpdb.open(path))
    add_step("CREATE TABLE steps AS SELECT 'first' AS step; DROP VIEW data")
    add_step("INSERT INTO steps VALUES ('second')")
    assert cli(first_use, *[dumps / "two_runs"] * (first_use == "ingest"), "--db", path).exit_code == 0
    db = dumpdb.open(path)
    assert rows(db, "FROM steps") == [("first",), ("second",)]
    assert rows(db, "SELECT format_version FROM dumpdb_info") == [(versions.FORMAT_VERSION,)]
    assert all(set(before[table]) <= set(after) for table, after in contents(db).items())


def test_a_failed_step_changes_nothing(path, add_step):
    before = snapshot(path.parent)
    add_step("DELETE FROM stored_tensors; CREATE TABLE steps (step TEXT)")
    add_step("SELECT error('no luck')")
    with pytest.raises(dumpdb.StoreError, match=r"cannot be upgraded to format .*no luck"):
        dumpdb.open(path)
    assert snapshot(path.parent) == before


@pytest.mark.parametrize("later_formats", [0, 1])
@pytest.mark.parametrize("read_only", ["file", "directory"])
@pytest.mark.sampled
def test_a_format_1_file_that_is_read_only_answers_unchanged(cli, tmp_path, add_step, later_formats, read_only):
    (directory := tmp_path / "kept").mkdir()
    path = committed(1, directory)
    for _ in range(later_formats):
        add_step("CREATE TABLE steps (step TEXT)")
    before = snapshot(directory)
    (path if read_only == "file" else directory).chmod(0o555)
    db = dumpdb.open(path)
    assert db.why(dump="train")[0].node_name == "model/log"
    assert rows(db, "SELECT DISTINCT layer, phase FROM data WHERE node_name = 'model/log'") == [("model", "forward")]
    assert cli("find", "--check", "--db", path).exit_code == 1
    assert snapshot(directory) == before
    directory.chmod(0o755)


def test_an_upgrade_gives_what_an_ingest_would(dumps, tmp_path):
    upgraded = dumpdb.open(committed(1, tmp_path))
    fresh = ingest(dumps / "wrapper_train", name="train")
    for table in ("data", "gradients"):
        query = f"FROM {table} WHERE dump = 'train' ORDER BY ALL"
        assert rows(upgraded, query) == rows(fresh, query) != []


@pytest.mark.parametrize(("name", "framework"), [("blank_image", "tensorflow"), ("empty_history", "torch")])
def test_a_recording_in_format_2_is_upgraded_to_what_an_ingest_would_give(name, framework, tmp_path):
    upgraded, fresh = dumpdb.open(committed("2-recordings", tmp_path)), ingest(PROJECT / "examples" / f"{name}.tar.gz")
    for table in ("vitals", "runs", "data"):
        query = f"FROM {table} WHERE dump = '{name}' ORDER BY ALL"
        assert str(rows(upgraded, query)) == str(rows(fresh, query)) != "[]"  # As text, NaN equals NaN.
    assert upgraded.why(dump=name).story == fresh.why().story
    frameworks = f"SELECT DISTINCT framework FROM stored_nodes JOIN runs USING (graph_id) WHERE dump = '{name}'"
    assert rows(upgraded, frameworks) == rows(fresh, frameworks) == [(framework,)]


STALE_LIBRARY = """
    UPDATE dumpdb_info SET library = 'another';
    CREATE OR REPLACE MACRO passes(wanted_filter, tensor_row) AS false;
    DROP VIEW gradients;
    DELETE FROM op_kinds;
    CREATE MACRO needless() AS 1;
    COMMENT ON MACRO needless IS 'Internal: of another library.';
    CREATE VIEW mine AS SELECT count(*) FROM data;
"""


@pytest.mark.slow
def test_a_reader_lays_its_library_over_the_file(path):
    execute(path, STALE_LIBRARY)
    before, db = snapshot(path.parent), dumpdb.open(path)
    assert db.find("has_nan") and rows(db, "FROM find('has_nan')") and db.gradients(dump="train")
    assert db.why(dump="train")[0].cause == "Log of an input whose minimum is -0.929"
    assert snapshot(path.parent) == before


def test_a_writer_replaces_another_library(dumps, path):
    execute(path, STALE_LIBRARY)
    ingest(dumps / "two_runs", database=path)
    with duckdb.connect(path, read_only=True) as stock:
        assert all(
            stock.sql(f"FROM {name}").fetchall() for name in ("find('has_nan')", "gradients", "op_kinds", "mine")
        )
        assert not stock.sql("FROM duckdb_functions() WHERE function_name = 'needless'").fetchall()


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.slow
def test_a_database_is_the_same_with_and_without_a_cache(in_memory, dumps, tmp_path, monkeypatch):
    described = """
        SELECT table_name || column_name, comment FROM duckdb_columns() WHERE NOT internal
        UNION ALL SELECT function_name, comment FROM duckdb_functions() WHERE NOT internal
        UNION ALL SELECT node_name, cause FROM why() ORDER BY ALL
    """
    (tmp_path / "unwritable").touch()
    found = []
    for number, cache in enumerate(["unwritable", "cache", "cache"]):
        monkeypatch.setenv("DUMPDB_CACHE", str(tmp_path / cache))
        db = dumpdb.ingest(dumps / "nan_chain", database=None if in_memory else tmp_path / f"{number}.duckdb")
        found.append(db.sql(described).fetchall())
    assert found[0] == found[1] == found[2] and len(found[0]) > 300
    assert len(list((tmp_path / "cache" / "empty").iterdir())) == 1


def test_the_database_of_a_tiny_dump_is_small_and_others_have_blocks_that_pack_numbers(tmp_path):
    shutil.unpack_archive(PROJECT / "examples" / "train.tar.gz", tmp_path, filter="data")
    assert os.path.getsize(ingest(tmp_path / "train", database=tmp_path / "tiny.duckdb").path) < 2_000_000
    (tmp_path / "train" / "ballast").write_bytes(bytes(2 << 20))
    larger = ingest(tmp_path / "train", database=tmp_path / "larger.duckdb")
    assert rows(larger, "SELECT block_size FROM pragma_database_size()") == [(64 << 10,)]
