"""TensorFlow's own tests of its reader, imported from its wheel and run against dumpdb.compat."""

import os
import shutil
import tempfile

import pytest
import tensorflow as tf

import dumpdb.compat

tf.compat.v1.disable_v2_behavior()  # The tests skip themselves under TensorFlow 2's behaviour.

from tensorflow.python.debug.lib import session_debug_testlib as testlib  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")


@pytest.fixture(autouse=True)
def swap(monkeypatch):
    def refuse(*arguments, **options):
        pytest.fail("TensorFlow's own reader was used.")

    monkeypatch.setattr(testlib.debug_data.DebugDumpDir, "__init__", refuse)
    monkeypatch.setattr(testlib, "debug_data", dumpdb.compat.debug_data)
    monkeypatch.setattr(testlib, "debug_graphs", dumpdb.compat.debug_graphs)


class NeverSkipped:
    test_session = None  # A helper of TensorFlow's base class, which would be taken for a test.

    def skipTest(self, reason):
        pytest.fail(f"The test would be skipped: {reason}")


class TestFileDumps(NeverSkipped, testlib.SessionDebugTestBase):
    def _debug_dump_dir(self, run_number=None):
        return self._dump_root if run_number is None else os.path.join(self._dump_root, f"run_{run_number}")

    def _debug_urls(self, run_number=None):
        return [f"file://{self._debug_dump_dir(run_number)}"]


class TestConcurrentRuns(NeverSkipped, testlib.DebugConcurrentRunCallsTest):
    _num_concurrent_runs = 3

    def setUp(self):
        super().setUp()
        self._dump_roots = [tempfile.mkdtemp() for _ in range(self._num_concurrent_runs)]
        for root in self._dump_roots:
            self.addCleanup(shutil.rmtree, root)
        self.addCleanup(tf.compat.v1.reset_default_graph)

    def _get_concurrent_debug_urls(self):
        return [f"file://{root}" for root in self._dump_roots]


def test_the_swap_is_in_force():
    assert testlib.debug_data.DebugDumpDir is dumpdb.compat.DebugDumpDir
    assert testlib.debug_graphs.is_copy_node is dumpdb.compat.is_copy_node


def test_all_34_tests_are_run():
    cases = (TestFileDumps, TestConcurrentRuns)
    assert sum(name.startswith("test") and callable(getattr(case, name)) for case in cases for name in dir(case)) == 34
