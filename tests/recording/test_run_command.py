"""The part of `dumpdb run` that needs no framework: the program's process, its directory and the database."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import dumpdb
from dumpdb.recording.metrics.nan_errors import is_about_a_bad_value
from dumpdb.recording.session import analysis_client
from dumpdb.recording.session.peers import Peers
from dumpdb.recording.trace.journal_writer import JournalWriter
from tests import support

RUN = "-m", "dumpdb", "run"


def run(tmp_path, *command, **environment):
    done = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(support.PROJECT)} | environment,
        input="typed",
    )
    return done.returncode, done.stdout, done.stderr


LOOKS_AROUND = """
import os, signal, sys
print(sys.argv, __name__, __file__, __spec__ and __spec__.name, sys.path, sorted(os.environ.items()), input())
print([signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE)], os.getcwd())
print("numpy" in sys.modules, "duckdb" in sys.modules, getattr(sys, "customized", None))
sys.exit(7)
"""


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"]])
def test_the_program_sees_a_plain_python(program, tmp_path):
    (tmp_path / "train.py").write_text(LOOKS_AROUND)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys; sys.customized = True")
    arguments, path = (
        [*program, "--db", "its own", "-h"],
        os.pathsep.join([str(support.PROJECT), str(tmp_path / "site")]),
    )
    status, out, err = run(tmp_path, *RUN, *arguments, PYTHONPATH=path)
    assert (status, out) == run(tmp_path, *arguments, PYTHONPATH=path)[:2]
    assert status == 7 and "saw no training" in err
    assert run(tmp_path, "-m", "dumpdb", "why", "--check", PYTHONPATH=path)[0] == 1
    assert [(row.dump, row.runs) for row in dumpdb.open(tmp_path / "dump.duckdb").info()] == [("train", 0)]


@pytest.mark.sampled
@pytest.mark.parametrize(("version", "is_too_old"), [("0.4.1", True), ("2.10.0+cpu", False)])
def test_a_framework_that_the_adapter_does_not_fit_is_named_and_is_a_gap(version, is_too_old, tmp_path):
    (tmp_path / "torch.py").write_text(f"__version__ = '{version}'")
    (tmp_path / "train.py").write_text("import torch; print('trained')")
    status, out, err = run(tmp_path, *RUN, "train.py")
    assert (status, out) == (0, "trained\n")
    assert f"Warning: torch {version} is not watched" in err
    assert ("needs 2.7 or later. Upgrade it." in err) == is_too_old
    assert ("a fault in the recorder" in err) != is_too_old
    status, _, err = run(tmp_path, "-m", "dumpdb", "why", "--check")
    assert status == 1 and f"torch {version}" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "missing.py does not exist"),
        (["--record", "3-1", "train.py"], "names no steps"),
        (["--out", "train.py/out", "train.py"], "cannot hold a recording"),
        (["--db", "train.py", "train.py"], "train.py"),
        (["--no-such", "train.py"], "No such option"),
    ],
)
def test_what_dumpdb_cannot_do_is_refused_before_the_program_starts(arguments, words, tmp_path):
    (tmp_path / "train.py").write_text("print('started')")
    status, out, err = run(tmp_path, *RUN, *arguments)
    assert (status, out) == (2, "") and words in err


def test_a_directory_with_files_is_left_alone(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train" / "mine").write_text("kept")
    with dumpdb.record(tmp_path / "train") as recording:
        pass
    assert recording.directory == tmp_path / "train-2"
    assert os.listdir(tmp_path / "train") == ["mine"]
    with pytest.warns(dumpdb.DumpdbWarning, match="saw no training"):
        assert not recording.database.why().passes_check


@pytest.mark.parametrize(
    ("error", "is_guard"),
    [
        (FloatingPointError(), True),
        (ValueError("Loss is NaN."), True),
        (AssertionError("gradient is not finite"), True),
        (RuntimeError("Tensor had Inf values"), True),
        (FileNotFoundError("results/inf/out.txt"), False),
        (RuntimeError("cannot write results/inf.txt"), False),
        (ValueError("in __inference_step_12: no information on nanoseconds"), False),
        (KeyError("nan"), False),
    ],
)
def test_only_an_error_about_a_bad_value_is_a_guard(error, is_guard):
    assert is_about_a_bad_value(error) == is_guard


def dumps_in(tmp_path):
    with dumpdb.open(tmp_path / "dump.duckdb") as db:
        return dict(support.rows(db, "SELECT dump, replaced FROM dumps"))


@pytest.mark.slow
@pytest.mark.parametrize("count", [4, 20])
def test_jobs_that_run_together_each_get_a_recording_in_one_database(count, tmp_path):
    waits_for_all = f"open(str(os.getpid()) + '.on', 'w')\nwhile len(glob.glob('*.on')) < {count}: time.sleep(0.1)"
    (tmp_path / "train.py").write_text(f"import glob, os, time\n{waits_for_all}")
    with ThreadPoolExecutor(count) as pool:
        ends = list(pool.map(lambda _: run(tmp_path, *RUN, "train.py"), range(count)))
    assert [(status, "Warning" in err) for status, _, err in ends] == [(0, False)] * count
    assert dumps_in(tmp_path) == dict.fromkeys(["train", *(f"train-{at}" for at in range(2, count + 1))], False)
    assert [len(list(each.glob("*.journal.*"))) for each in (tmp_path / "dumps").iterdir()] == [1] * count


def launch_ranks(tmp_path, count, rank="RANK", size="WORLD_SIZE"):
    waits_for_all = f"open(os.environ['{rank}'] + '.{count}', 'w')\nwhile len(glob.glob('*.{count}')) < {count}: "
    (tmp_path / "train.py").write_text(f"import glob, os, time\n{waits_for_all}time.sleep(0.05)")
    with ThreadPoolExecutor(count) as pool:
        places = [{rank: str(number), size: str(count)} for number in range(count)]
        return list(pool.map(lambda place: run(tmp_path, *RUN, "train.py", **place), places))


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [("RANK", "WORLD_SIZE"), pytest.param(("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), marks=pytest.mark.slow)],
)
def test_four_workers_after_two_have_one_recording_and_one_of_them_gives_the_verdict(variables, tmp_path):
    for count in (2, 4):
        ends = launch_ranks(tmp_path, count, *variables)
        assert sorted((status, "saw no training" in err) for status, _, err in ends)[-2:] == [(0, False), (0, True)]
    assert dumps_in(tmp_path) == {"train": True, "train-2": False}
    assert [len(list(each.glob("*.journal.*"))) for each in sorted((tmp_path / "dumps").iterdir())] == [2, 4]


def test_one_worker_at_a_time_asks_health(tmp_path):
    (tmp_path / "job.json").touch()
    journals = [JournalWriter.begin(tmp_path, worker) for worker in range(3)]
    workers = [Peers([journal]) for journal in journals]
    assert [worker.may_ask_health() for worker in workers * 2] == [True, False, False] * 2
    workers[0].stop_asking_health()
    assert [worker.may_ask_health() for worker in reversed(workers)] == [True, False, False]
    for worker, journal in zip(workers, journals, strict=True):
        worker.stop_asking_health()
        journal.close()


LIKE_WINDOWS = """
import os, signal, subprocess, sys
sys.modules.update(fcntl=None, resource=None, _posixsubprocess=None)
for name in ("fork", "register_at_fork", "waitid", "posix_spawn", "killpg", "O_PATH"): delattr(os, name)
for name in ("SIGCHLD", "pthread_sigmask"): delattr(signal, name)
import dumpdb
import dumpdb.recording.recorder
with dumpdb.record("train"): pass
"""


def test_a_block_is_recorded_without_the_names_that_windows_lacks(tmp_path):
    status, _, err = run(tmp_path, "-c", LIKE_WINDOWS)
    assert status == 0 and "saw no training" in err and "has no end" not in err


@pytest.mark.slow
def test_a_recording_replaces_only_those_that_were_asked_for_under_its_name(tmp_path):
    (tmp_path / "train.py").touch()
    for name in ("model", "model-2", "model"):
        run(tmp_path, *RUN, "--out", f"dumps/{name}", "train.py")
    assert dumps_in(tmp_path) == {"model": True, "model-2": False, "model-3": False}


def test_a_run_that_is_killed_at_once_has_taken_the_place_of_the_one_before(tmp_path):
    (tmp_path / "train.py").write_text("import os, sys\nif sys.argv[1:]: os.kill(os.getpid(), 9)")
    assert [run(tmp_path, *RUN, "train.py", *more)[0] for more in ([], ["die"])] == [0, -signal.SIGKILL]
    assert dumps_in(tmp_path) == {"train": True, "train-2": False}
    status, _, err = run(tmp_path, "-m", "dumpdb", "why", "--check")
    assert status == 1 and "has no end" in err


def test_a_program_that_skips_the_teardown_has_an_ended_recording(tmp_path):
    (tmp_path / "train.py").write_text("import atexit, os\natexit.register(print, 'never')\nos._exit(0)")
    status, out, err = run(tmp_path, *RUN, "train.py")
    assert (status, out) == (0, "")
    assert "saw no training" in err and "has no end" not in err


@pytest.mark.sampled
@pytest.mark.parametrize(("ending", "has_died"), [("sys.exit(1)", True), ("sys.exit(0)", False)])
def test_an_error_that_is_caught_only_to_exit_is_a_death(ending, has_died, tmp_path):
    (tmp_path / "train.py").write_text(f"import sys\ntry: {{}}['key']\nexcept KeyError: {ending}")
    assert run(tmp_path, *RUN, "train.py")[0] == has_died
    assert ("KeyError" in run(tmp_path, "-m", "dumpdb", "why")[2]) == has_died


def test_a_program_that_dies_keeps_its_traceback_and_its_status(tmp_path):
    (tmp_path / "train.py").write_text("import atexit, os\natexit.register(print, 'last')\n{}['key']")
    alone, (status, out, err) = run(tmp_path, "train.py"), run(tmp_path, *RUN, "train.py")
    assert (status, out, err.partition("dumpdb: ")[0]) == alone
    assert "ended by KeyError: 'key'" in run(tmp_path, "-m", "dumpdb", "why")[2]


def test_the_analysis_has_a_time_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(analysis_client, "TIME_LIMIT_SECONDS", 0.001)
    with pytest.raises(analysis_client.AnalysisError, match="took more than"):
        analysis_client.analyze_in_subprocess(analysis_client.AnalysisRequest(str(tmp_path), is_urgent=True))


def run_both(tmp_path, program):
    """Returns the status, the output and the program's own errors, under `python` and under `dumpdb run`."""
    (tmp_path / "train.py").write_text(program)
    alone, (status, out, err) = run(tmp_path, "train.py"), run(tmp_path, *RUN, "train.py")
    return alone, (status, out, err.partition("dumpdb: ")[0])


STARTS_CHILDREN = """
import os, subprocess, sys
os.environ["GONE"] = "1"
os.unsetenv("GONE")
os.putenv("PUT", "1")
os.makedirs("shadows", exist_ok=True)
open("shadows/token.py", "w").close()
open("look.py", "w").write("import os, sys; print(sorted(os.environ.items()), sys.path)")
look = [sys.executable, "look.py"]
subprocess.run(look)
os.spawnv(os.P_WAIT, sys.executable, look)
for environment in ({}, {"PYTHONPATH": ""}, {"PYTHONPATH": "shadows"}):
    subprocess.run(look, env=environment)
    subprocess.run(["/bin/sh", "-c", 'PYTHONPATH=$PYTHONPATH:src "$@"', "sh", *look], env=environment)
os.execv("no-such-python", look)
"""


def test_children_get_the_environment_that_they_would_under_python(tmp_path):
    alone, watched = run_both(tmp_path, STARTS_CHILDREN)
    assert watched == alone and len(alone[1].splitlines()) == 8


STARTS_IN_EVERY_WAY = """
import os, subprocess, sys
code = "import sys; print('dumpdb.recording.session.child_watcher' in sys.modules)"
command = [sys.executable, "-c", code]
os.makedirs("tools", exist_ok=True)
with open("tools/tool", "w") as file:
    file.write(f"#!{sys.executable}\\n{code}")
os.chmod("tools/tool", 0o755)
subprocess.run(["./tool"], cwd="tools")
subprocess.run(["tool"], env={"PATH": os.path.abspath("tools") + ":/bin"})
subprocess.run(["name", "-c", code], executable=sys.executable)
subprocess.run([sys.executable, "-c", f"import os; os.execv({sys.executable!r}, {command})"])
os.spawnve(os.P_WAIT, sys.executable, command, {})
os.waitpid(os.posix_spawnp(sys.executable, command, os.environ), 0)
"""


def test_a_child_is_watched_however_it_is_started(tmp_path):
    (tmp_path / "train.py").write_text(STARTS_IN_EVERY_WAY)
    assert run(tmp_path, *RUN, "train.py")[1].split() == ["True"] * 6


@pytest.mark.sampled
@pytest.mark.parametrize("can_load_dumpdb", [True, False])
def test_a_child_with_a_framework_that_cannot_be_watched_is_a_gap(can_load_dumpdb, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "torch.py").touch()
    if not can_load_dumpdb:
        (tmp_path / "other" / "token.py").touch()
    child = "[sys.executable, '-c', 'import torch'], env={'PYTHONPATH': 'other'}"
    (tmp_path / "train.py").write_text(f"import subprocess, sys\nsubprocess.run({child}, check=True)")
    status, _, err = run(tmp_path, *RUN, "train.py")
    assert status == 0 and "the recorder could not start there" in err and "Error" not in err


@pytest.mark.slow
def test_the_verdict_comes_after_a_child_that_python_joins_at_its_exit(tmp_path):
    child = "lambda: (time.sleep(2), print('trained', file=sys.stderr))"
    program = f"import multiprocessing, sys, time\nmultiprocessing.get_context('fork').Process(target={child}).start()"
    (tmp_path / "train.py").write_text(program)
    assert run(tmp_path, *RUN, "train.py")[2].startswith("trained\ndumpdb: ")


FORKS_DURING_AN_IMPORT = """
import os, signal, threading
begun, forked = threading.Event(), threading.Event()
threading.Thread(target=__import__, args=["torch"]).start()
begun.wait()
if not (child := os.fork()):
    os._exit(3)
timer = threading.Timer(20, os.kill, [child, signal.SIGKILL])
timer.start()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
timer.cancel()
forked.set()
"""


def test_a_fork_does_not_wait_for_a_framework_that_another_thread_was_importing(tmp_path):
    (tmp_path / "torch.py").write_text("import __main__\n__main__.begun.set()\n__main__.forked.wait()")
    (tmp_path / "train.py").write_text(FORKS_DURING_AN_IMPORT)
    assert run(tmp_path, *RUN, "train.py")[1] == "3\n"


WAITS_DURING_AN_ANALYSIS = """
import contextlib, os, threading
from dumpdb.recording.session.analysis_client import AnalysisRequest, analyze_in_subprocess
asking = threading.Thread(target=lambda: print(analyze_in_subprocess(AnalysisRequest(os.path.abspath("dumps/train")))))
asking.start()
while asking.is_alive():
    with contextlib.suppress(ChildProcessError):
        print("reaped", os.wait())
    asking.join(0.01)
"""


def test_a_program_that_waits_for_any_child_does_not_get_the_analysis(tmp_path):
    (tmp_path / "train.py").write_text(WAITS_DURING_AN_ANALYSIS)
    out = run(tmp_path, *RUN, "train.py")[1]
    assert out.startswith("Analysis(") and "reaped" not in out
