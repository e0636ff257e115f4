"""`dumpdb.listen` and `dumpdb listen`: the index, --until, and how they end."""

import json
import re
import signal
import socket
import subprocess
import sys
import threading

import pytest

import dumpdb
from dumpdb.listening import activity
from tests import support
from tests.listening.conftest import wait_for
from tests.listening.fake_client import TIME, Stream, core, graph, tensor


def send_step(port, step, value=1.0, states=None):
    events = [core(step), tensor("loss", [value], TIME + 1000 * step + 1)]
    Stream(port, states).send(*[graph("loss", gated=True)] * (step == 0), *events).close()


def start_command(directory, *arguments):
    """Starts `dumpdb listen`, and returns the process and its port."""
    command = [sys.executable, "-m", "dumpdb", "listen", "--port", "0", *arguments]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # In the background, it would inherit SIG_IGN.
    process = subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGINT, previous)
    return process, int(re.search(r"Listening at grpc://127\.0\.0\.1:(\d+), into ", process.stderr.readline())[1])


def test_the_dump_can_be_queried_during_the_job_and_after(tmp_path):
    path = tmp_path / "db.duckdb"
    with dumpdb.listen(tmp_path / "dump", port=0, database=path) as listener:
        send_step(listener.port, 0)
        wait_for(lambda: listener.summary)  # Without being asked.
        with pytest.warns(dumpdb.DumpdbWarning, match="The listener is still running"):
            assert not dumpdb.open(path).why().passes_check
        stream = Stream(listener.port).send(core(1), tensor("loss", [2], TIME + 1001))
        wait_for(lambda: support.rows(listener.database, "SELECT count(*) FROM data") == [(2,)])
        assert sorted(row.kind for row in listener.database.problems()) == ["still_listening", "unfinished_run"]
        stream.close()
    assert listener.wait_closed(60)
    db = dumpdb.open(path)
    assert db.why().passes_check
    assert support.contents(db) == support.contents(support.ingest(listener.directory))


@pytest.mark.slow
def test_a_later_job_gets_a_directory_of_its_own_and_replaces_the_earlier(tmp_path):
    for value in (float("nan"), None, 1.0):
        with dumpdb.listen(tmp_path / "dump", port=0, database=tmp_path / "db.duckdb") as listener:
            if value is not None:
                send_step(listener.port, 0, value)
    assert listener.directory == tmp_path / "dump-2"
    assert not listener.database.find("has_nan")
    assert listener.database.find("has_nan", dump="dump")


def test_a_job_that_outlives_the_listener_is_answered_until_it_ends(tmp_path):
    states, steps, stop = {}, [], threading.Event()

    def job():
        while not stop.wait(0.01):
            send_step(listener.port, len(steps), float("nan") if len(steps) == 3 else 1.0, states)
            steps.append(None)

    thread = threading.Thread(target=job)
    try:
        listener = dumpdb.listen(tmp_path / "dump", port=0, until="has_nan")
        thread.start()
        assert listener.wait(60).run == 3
        with pytest.warns(dumpdb.DumpdbWarning, match="A job is still sending"):
            listener.close()
        stored = len(list(listener.directory.glob("run_*")))
        wait_for(lambda: len(steps) > stored + 3 and not states)
        assert thread.is_alive() and not listener.wait_closed(0)
    finally:
        stop.set()
        thread.join()
    assert listener.wait_closed(60)
    assert len(list(listener.directory.glob("run_*"))) == listener.summary.runs == stored
    assert [row.kind for row in listener.database.problems()] == ["job_went_on"]


def test_a_job_counts_as_gone_only_after_its_longest_pause():
    calls = activity.Activity()
    assert calls.wait_until_quiet(timeout=0)
    for pause in (0.001, 20, 0.001, 0.001):
        with calls.call():
            calls.note_pause(pause)
    assert not calls.wait_until_quiet(timeout=2 * activity.MIN_QUIET_SECONDS)


@pytest.mark.slow
def test_a_filter_that_fails_is_an_error_and_the_job_goes_on(tmp_path):
    (tmp_path / "filters.py").write_text("def failing(datum, tensor):\n    raise KeyError('in the filter')\n")
    process, port = start_command(tmp_path, "--until", "filters:failing")
    send_step(port, 0)
    stream = Stream(port).send(core(1))
    assert any("in the filter" in line for line in iter(process.stderr.readline, ""))
    assert stream.close() == 0
    send_step(port, 2)
    _, messages = process.communicate(timeout=60)
    assert process.returncode == 2 and "No tensor has passed" not in messages


@pytest.mark.slow
def test_a_forked_child_does_not_hold_up_the_end(tmp_path):
    program = (
        "import dumpdb, multiprocessing\nwith dumpdb.listen(port=0): pool = multiprocessing.Pool(1)\npool.terminate()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, timeout=50)


def test_until_prints_the_verdict(tmp_path):
    process, port = start_command(tmp_path, "--until", "has_nan", "--format", "json")
    for step in range(4):
        send_step(port, step, float("nan") if step >= 2 else 1.0)
    output, messages = process.communicate(timeout=60)
    assert process.returncode == 0
    assert [(row["run"], row["node_name"]) for row in json.loads(output)] == [(2, "loss")]
    assert re.search(r"Stopped at loss:0 in run 2\.\n.*Exp", messages)


@pytest.mark.parametrize("number", [pytest.param(number, marks=pytest.mark.slow) for number in ("SIGINT", "SIGTERM")])
def test_a_signal_lets_the_open_run_end(tmp_path, number):
    process, port = start_command(tmp_path)
    stream = Stream(port).send(graph("loss"), core())
    process.send_signal(getattr(signal, number))
    stream.send(tensor("loss")).close()
    process.communicate(timeout=60)
    assert process.returncode == 0
    assert dumpdb.open(tmp_path / "dump.duckdb").why().passes_check


def test_kill_9_loses_nothing_that_had_arrived(tmp_path):
    process, port = start_command(tmp_path, "--out", "dump")
    send_step(port, 0)
    stream = Stream(port).send(core(1), tensor("loss", [2], TIME + 1001))
    wait_for(lambda: [path.stat().st_size > 0 for path in tmp_path.glob("dump/run_*/*/loss_*")] == [True] * 2)
    process.kill()
    process.communicate(timeout=60)  # The process that indexes holds the pipe too, so it has ended as well.
    stream.die()
    db = support.ingest(tmp_path / "dump", database=tmp_path / "dump.duckdb")
    assert support.rows(db, "SELECT run, op_type, min FROM data ORDER BY run") == [(0, "Exp", 1), (1, "Exp", 2)]
    assert [(row.run, row.kind) for row in db.problems()] == [(1, "unfinished_run")]


def test_bad_options_fail_before_anything_listens(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (tmp_path / "file").touch()
        for arguments, message in {
            ("--port", port): f"Cannot listen on 127.0.0.1:{port}: Address already in use",
            ("--watch", "("): "is not a regular expression",
            ("--until", "has_nun"): "has_nun",
            ("--out", "file/dump"): "cannot hold a dump",
        }.items():
            result = cli("listen", *arguments)
            assert result.exit_code == 2 and message in result.stderr
    assert not list(tmp_path.glob("dumps/*/*"))


def test_another_host_warns(tmp_path, monkeypatch):
    monkeypatch.setattr("dumpdb.listening.server.is_loopback", lambda host: False)
    with pytest.warns(dumpdb.DumpdbWarning, match="no authentication"):
        dumpdb.listen(tmp_path / "dump", port=0).close()


def test_without_grpcio_the_error_says_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    monkeypatch.delitem(sys.modules, "dumpdb.listening.server")
    result = cli("listen")
    assert result.exit_code == 2 and "pip install 'dumpdb[grpc]'" in result.stderr
    assert list(tmp_path.iterdir()) == []
