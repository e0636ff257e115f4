"""An ingest can be killed, interrupted or run out of room at any moment. DUMPDB_KILLS sets the moments per case."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import dumpdb
from dumpdb.store import drafts
from tests.support import PUBLIC_TABLES, contents, crossed, ingest, rows

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and limits")

KILLS = int(os.environ.get("DUMPDB_KILLS", 3))
# The command, committing after every run. It prints a line as it starts on the database.
COMMAND = """
import signal
from dumpdb.__main__ import main
from dumpdb.indexing import ingest as ingest_module
from dumpdb.store import writer
signal.signal(signal.SIGINT, signal.default_int_handler)
writer._COMMIT_ROWS = 1
writing = ingest_module.writing
ingest_module.writing = lambda store: print(flush=True) or writing(store)
main()
"""


def start(*arguments, code=COMMAND):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def tables(path):
    return contents(dumpdb.open(path), PUBLIC_TABLES, without=())


@pytest.fixture(scope="module")
def case(request, dumps, tmp_path_factory):
    """A root, a folder with the database as it is before, the tables after, and the seconds that writing takes."""
    directory = tmp_path_factory.mktemp(request.param)
    root, before = shutil.copytree(dumps / "wrapper_train", directory / "wrapper_train"), directory / "before"
    before.mkdir()
    if request.param == "existing":
        ingest(dumps / "two_runs", database=before / "db")
    if request.param == "reopened":
        for file in root.rglob("log_0_*"):
            file.unlink()
        ingest(root, database=before / "db")
        shutil.copytree(dumps / "wrapper_train", root, dirs_exist_ok=True)
    after = shutil.copytree(before, directory / "after")
    with start("ingest", root, "--db", after / "db") as process:
        process.stdout.readline()
        began = time.monotonic()
        assert process.wait() == 0
    seconds = time.monotonic() - began
    return root, before, tables(after / "db"), seconds


@pytest.mark.parametrize(
    ("case", "how"), crossed(["new", "existing", "reopened"], ["SIGKILL", "SIGINT"]), indirect=["case"], scope="module"
)
@pytest.mark.sampled
def test_stopped_at_any_moment(case, how, cli, tmp_path):
    root, before, expected, seconds = case
    earlier = tables(before / "db") if (before / "db").exists() else {table: [] for table in PUBLIC_TABLES}
    moments = random.Random(f"{how} {before.parent.name}")
    for attempt in range(KILLS):
        path = shutil.copytree(before, tmp_path / str(attempt)) / "db"
        with start("ingest", root, "--db", path) as process:
            process.stdout.readline()
            time.sleep(seconds * (attempt + moments.random()) / KILLS)
            process.send_signal(getattr(signal, how))
            errors = process.communicate(timeout=60)[1]
        assert "Traceback" not in errors
        assert process.returncode in (0, 130, -getattr(signal, how)), errors
        if path.exists():
            found = tables(path)
            assert set(earlier["data"]) <= set(found["data"])
            assert found == expected or process.returncode != 0
            if found not in (earlier, expected):
                assert ("unfinished_ingest", "loss") in rows(dumpdb.open(path), "SELECT kind, severity FROM problems")
                assert cli("find", "false", "--check", "--db", path).exit_code == 1
        ingest(root, database=path)
        assert tables(path) == expected
        assert [left.name for left in path.parent.iterdir() if left.is_file() or any(left.iterdir())] == ["db"]


@pytest.mark.parametrize("module", ["click", "duckdb", "dumpdb.indexing.ingest", "dumpdb.store.writer"])
def test_ctrl_c_during_an_import(dumps, tmp_path, module):
    code = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(name, *_):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Finder)
from dumpdb.__main__ import main
main()
"""
    with start("ingest", dumps / "two_runs", "--db", tmp_path / "db", code=code) as process:
        assert (process.communicate()[1], process.returncode) == ("Interrupted.\n", 130)
    if module == "dumpdb.store.writer":  # It is imported while the database is opened.
        assert not (tmp_path / "db").exists() or not rows(dumpdb.open(tmp_path / "db"), "FROM dumps")
    else:
        assert not (tmp_path / "db").exists()


@pytest.mark.parametrize(("existing", "limit"), [(False, 100_000), (True, 1000), (True, 1_000_000)])
@pytest.mark.sampled
def test_no_room(dumps, tmp_path, existing, limit):
    """The limits stop the draft, the log, and the checkpoint after a commit that the log could take."""
    root, path = dumps / "wrapper_train", tmp_path / "db"
    earlier = [dumps / "two_runs"] * existing
    kept = contents(ingest(earlier, database=path))["data"] if existing else []
    code = f"import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))\n{COMMAND}"
    with start("ingest", root, "--db", path, code=code) as process:
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 2
    assert line.startswith(f"Error: {path} cannot be") and "File too large" in line
    if existing:
        assert set(kept) <= set(contents(dumpdb.open(path))["data"])
    else:
        assert not list(tmp_path.iterdir())
    assert contents(ingest(root, database=path), PUBLIC_TABLES) == contents(ingest([*earlier, root]), PUBLIC_TABLES)


def test_two_processes_create_one_file(dumps, tmp_path, monkeypatch):
    monkeypatch.setenv("DUMPDB_WAIT", "60")
    roots = [dumps / "two_runs", dumps / "wrapper_train"]
    with ExitStack() as running:
        processes = [running.enter_context(start("ingest", root, "--db", tmp_path / "db")) for root in roots]
        assert [process.wait() for process in processes] == [0, 0]
    assert contents(dumpdb.open(tmp_path / "db")) == contents(ingest(roots))


def test_only_abandoned_drafts_are_cleared(dumps, tmp_path):
    with ExitStack() as scratch:
        live = os.path.dirname(drafts.write(str(tmp_path / "other"), scratch))
        abandoned = shutil.copytree(live, f"{live}-abandoned")
        ingest(dumps / "two_runs", database=tmp_path / "db")
        assert os.listdir(live) == ["draft.duckdb"]
        assert not os.path.exists(abandoned)
