import math
import re
import time

import pytest

from dumpdb.listening import activity
from dumpdb.listening.controls import WatchControls
from dumpdb.listening.dump_writer import DumpWriter
from dumpdb.listening.server import Server
from dumpdb.listening.storage import Storage
from dumpdb.listening.watches import Watches


class Served(WatchControls):
    """The listener without its index, which is what most tests need."""

    def __init__(self, directory, watch="", max_bytes=math.inf, handler=None):
        super().__init__(Watches([re.compile(watch)]))
        self.writer = DumpWriter(Storage(directory, max_bytes))
        self.root = self.writer.storage.root
        self.server = Server(self.writer, self._watches, handler)
        self.server.start("127.0.0.1", 0)
        self.port = self.server.port

    def wait_until_idle(self):
        wait_for(lambda: self.server.activity.idle_seconds() > 0)

    def problems(self):
        """Returns the kinds of the problems that the listener has noted."""
        self.wait_until_idle()
        return sorted(path.name.removeprefix("_tfdbg_problem_") for path in self.root.rglob("_tfdbg_problem_*"))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(**options):
        started.append(Served(tmp_path / "dump", **options))
        return started[-1]

    yield start
    for served in started:
        served.server.stop(None)


@pytest.fixture(autouse=True)
def short_quiet_time(monkeypatch):
    monkeypatch.setattr(activity, "MIN_QUIET_SECONDS", 0.2)
