"""The delivery of alerts to a command or a function. tests/with_torch/test_spikes.py has whole jobs."""

import json
import threading
import time

import pytest

import dumpdb
from dumpdb.recording.session import alerts
from dumpdb.recording.session.alerts import AlertSender
from dumpdb.recording.session.analysis_client import Alert

HOSTILE = {"message": "`x`; touch pwned $(touch pwned) \"'\n"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def deliver(handler, log, *batches):
    """Sends batches of keys, and returns the warnings."""
    warnings = []
    sender = AlertSender(handler, warnings.append)
    for keys in batches:
        sender.send([Alert(key, {"key": key, **HOSTILE}) for key in keys], log)
    sender.finish()
    return warnings


def test_a_command_gets_each_row_once_and_in_order_on_its_standard_input(tmp_path):
    assert deliver("cat >> rows", tmp_path / "log", "ab", "abbc") == []
    assert deliver("cat >> rows", tmp_path / "log", "cd") == []  # As another rank would.
    rows = [json.loads(line) for line in (tmp_path / "rows").read_text().splitlines()]
    assert rows == [{"key": key, **HOSTILE} for key in "abcd"] and not (tmp_path / "pwned").exists()


def test_alerts_go_out_without_a_log(tmp_path):
    rows = []
    deliver(rows.append, tmp_path / "gone" / "log", "a", "ab")
    assert [row["key"] for row in rows] == ["a", "b"]


@pytest.mark.parametrize(
    ("handler", "said"),
    [("echo no token >&2; exit 3", "status 3. no token"), ("no-such-command", "status 127"), (exit, "SystemExit")],
)
def test_a_failure_is_a_warning(handler, said, tmp_path):
    (warning,) = deliver(handler, tmp_path / "log", "a")
    assert said in warning


def test_a_handler_that_hangs_holds_up_neither_the_job_nor_later_alerts(tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "_TURN_SECONDS", 0.01)
    monkeypatch.setattr(alerts, "_END_SECONDS", 0.01)
    release, second = threading.Event(), threading.Event()
    threads = threading.active_count()
    deliver(lambda row: release.wait() if row["key"] == "a" else second.set(), tmp_path / "log", "ab")
    assert second.wait(30) and threading.active_count() == threads
    release.set()


def test_a_slow_command_outlasts_the_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(alerts, "_END_SECONDS", 0.01)
    deliver("until [ -e go ]; do sleep 0.02; done; cat > draft; mv draft row", tmp_path / "log", "a")
    (tmp_path / "go").touch()
    deadline = time.monotonic() + 30
    while not (tmp_path / "row").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert json.loads((tmp_path / "row").read_text())["key"] == "a"


def test_a_handler_of_another_type_is_refused():
    with pytest.raises(dumpdb.InputError, match="a shell command as one string"):
        dumpdb.record("recording", on_alert=["mail", "me"])
