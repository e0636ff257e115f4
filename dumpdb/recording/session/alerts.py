"""Hands each new incident and warning to the user's `--on-alert` command or `on_alert` function.

Each alert gets a hidden thread, so that a slow or failing handler never holds up the job.
"""

import json
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dumpdb.recording.errors import describe_error
from dumpdb.recording.hooks import signals, waits
from dumpdb.recording.session.analysis_client import Alert
from dumpdb.recording.threads import start_hidden
from dumpdb.recording.trace import locks

AlertHandler = str | Callable[[dict[str, Any]], object]  # A shell command, or a function.
ALERT_VARIABLE = "DUMPDB_ALERT"  # Set for the command, which is therefore not recorded as a child of the job.
_TURN_SECONDS = 2  # How long an alert waits for the one before it.
_END_SECONDS = 5  # How long the end of the recording waits for them all. A command then goes on by itself.
_MOST_OUTPUT_BYTES = 500


class AlertSender:
    """Sends each alert once, whichever process of the job learns of it first."""

    def __init__(self, handler: AlertHandler, warn: Callable[[str], None]) -> None:
        self._handler = handler
        self._warn = warn
        self._directory = os.getcwd()  # The program may change it.
        self._lock = threading.Lock()
        self._sent: set[str] = set()
        self._deliveries: list[threading.Event] = []  # Each is set once its handler has returned.

    def send(self, alerts: Sequence[Alert], log: Path) -> None:
        """Starts to deliver the alerts that are new, and returns at once. The file `log` lists the sent ones."""
        with self._lock:
            for alert in self._claim(alerts, log):
                done = threading.Event()
                start_hidden(partial(self._deliver, alert.row, self._deliveries[-1:], done))
                self._deliveries.append(done)

    def finish(self) -> None:
        """Waits a few seconds for the alerts that are under way."""
        deadline = time.monotonic() + _END_SECONDS
        with signals.interruptible():
            for done in list(self._deliveries):
                done.wait(max(deadline - time.monotonic(), 0))

    def _claim(self, alerts: Sequence[Alert], log: Path) -> list[Alert]:
        """Returns the alerts that no process has sent, and adds them to the log. Without a log, all new ones go out."""
        new = {alert.key: alert for alert in reversed(alerts) if alert.key not in self._sent}
        self._sent.update(new)
        if new:
            with suppress(OSError, ValueError), log.open("a+", encoding="utf-8") as file:
                with suppress(OSError):
                    locks.lock(file.fileno())
                file.seek(0)
                for line in file:
                    new.pop(json.loads(line)["key"], None)
                file.writelines(json.dumps(alert._asdict()) + "\n" for alert in reversed(new.values()))
        return list(reversed(new.values()))

    def _deliver(self, row: Mapping[str, Any], earlier: Sequence[threading.Event], done: threading.Event) -> None:
        try:
            for other in earlier:
                other.wait(_TURN_SECONDS)
            if callable(self._handler):
                self._handler(dict(row))
            else:
                self._run_command(self._handler, row)
        except BaseException as error:  # It is the user's code, and its failure must not reach the job.
            self._warn(f"An alert could not be delivered. {describe_error(error)}")
        finally:
            done.set()

    def _run_command(self, command: str, row: Mapping[str, Any]) -> None:
        """Runs the command with files as its input and output, so that it can outlast the job."""
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output:
            given.write(json.dumps(row).encode() + b"\n")
            given.seek(0)
            process = subprocess.Popen(
                command,
                shell=True,
                cwd=self._directory,
                env=os.environ | {ALERT_VARIABLE: "1"},
                stdin=given,
                stdout=output,
                stderr=output,
                start_new_session=True,  # A signal to the job's process group is not meant for it.
            )
            waits.hide_process(process.pid)
            signals.hide_child(process.pid)
            status = process.wait()
            waits.note_end(process.pid)
            if status:
                output.seek(max(output.tell() - _MOST_OUTPUT_BYTES, 0))
                last_line = "".join(output.read().decode(errors="replace").strip().splitlines()[-1:])
                self._warn(f"The command of --on-alert ended with status {status}. {last_line}".rstrip())
