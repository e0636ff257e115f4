"""`dumpdb run` is as plain Python to the program, and is safe to leave on."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest

import dumpdb
from tests.support import PROJECT

TRAINS = """
import sys, time
import tensorflow as tf

weight = tf.Variable(1.0)

@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.sqrt(tf.square(weight) * x)
    weight.assign_sub(1e-6 * tape.gradient(loss, weight))
    return loss
"""
HEALTHY = TRAINS + "for _ in range(5):\n    print(float(step(tf.constant(1.0))))\n"
FAILS = TRAINS + "for x in (1.0, 1.0, -1.0, 1.0):\n    print(float(step(tf.constant(x))))\n"
ENDLESS = (
    TRAINS
    + "for number in range(10**9):\n    step(tf.constant(1.0))\n    print(number, flush=True)\n    time.sleep(0.01)\n"
)
RUN = (sys.executable, "-m", "dumpdb", "run")


@pytest.fixture
def start(tmp_path):
    def start(text, *command, **options):
        (tmp_path / "train.py").write_text(text)
        return subprocess.Popen(
            command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
        )

    return start


def ended(process):
    out, err = process.communicate(timeout=300)
    return process.returncode, out, err


@pytest.mark.slow
def test_a_healthy_job_passes_the_check_and_takes_the_place_of_the_failed_one(start, tmp_path):
    status, out, err = ended(start(FAILS, *RUN, "--stop", "train.py"))
    assert (status, len(out.split())) == (1, 2)
    assert "dumpdb: Step 2: Sqrt of an input whose minimum is -1" in err and "Traceback" not in err
    first = {path: path.read_bytes() for path in (tmp_path / "dumps/train").iterdir()}
    assert ended(start("", *RUN[:3], "why", "--check"))[0] == 1

    status, out, err = ended(start(HEALTHY, *RUN, "train.py"))
    assert (status, out) == ended(start(HEALTHY, sys.executable, "train.py"))[:2]
    assert "No NaN or infinity did harm in the 5 steps of dump 'train-2'." in err
    assert ended(start("", *RUN[:3], "why", "--check"))[0] == 0
    assert {path: path.read_bytes() for path in (tmp_path / "dumps/train").iterdir()} == first


@pytest.mark.slow
def test_a_job_that_keeps_going_ends_with_status_1_and_its_files_whole(start, tmp_path):
    status, out, _ = ended(start(FAILS + "log = open('log', 'w')\nlog.write('unclosed')\n", *RUN, "train.py"))
    assert (status, len(out.split()), (tmp_path / "log").read_text()) == (1, 4, "unclosed")


@pytest.mark.slow
def test_a_traceback_is_as_under_plain_python(start):
    text = HEALTHY + "with tf.GradientTape() as tape:\n    tape.gradient(None, weight)\n"
    alone, watched = ended(start(text, sys.executable, "train.py")), ended(start(text, *RUN, "train.py"))
    assert watched[:2] == alone[:2]
    assert watched[2].partition("Traceback")[2].partition("\ndumpdb: ")[0] == alone[2].partition("Traceback")[2] != ""


@pytest.mark.parametrize("death", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_killed_job_leaves_all_but_its_last_seconds(death, start, tmp_path):
    process = start(ENDLESS, *RUN, "train.py")
    for _ in range(20):
        process.stdout.readline()
    deadline = time.monotonic() + 60
    while steps_in(tmp_path / "dumps/train") < 20 and time.monotonic() < deadline:
        time.sleep(0.5)
    process.send_signal(death)
    assert ended(process)[0] == -death
    assert steps_in(tmp_path / "dumps/train") >= 20
    with pytest.warns(dumpdb.DumpdbWarning, match="has no end"):
        assert not dumpdb.ingest(tmp_path / "dumps/train").why().passes_check


def steps_in(directory):
    with pytest.warns(dumpdb.DumpdbWarning):
        return dumpdb.ingest(directory).sql("SELECT count(DISTINCT step) FROM vitals").fetchall()[0][0]


@pytest.mark.slow
def test_a_full_disk_gives_one_warning_and_the_training_goes_on(start):
    filling = f"import resource\nresource.setrlimit({resource.RLIMIT_FSIZE}, (2500, 2500))\n"
    text = TRAINS + filling + "for _ in range(500):\n    time.sleep(0.01)\n    print(float(step(tf.constant(1.0))))\n"
    environment = {name: value for name, value in os.environ.items() if name != "DUMPDB_TRACEBACK"}
    status, out, err = ended(
        start(text.replace("@tf.function", "@tf.function(autograph=False)"), *RUN, "train.py", env=environment)
    )
    assert (status, len(out.split())) == (0, 500)
    assert err.count("dumpdb:") == 1 and "goes on unwatched" in err


@pytest.mark.slow
def test_variables_beyond_the_memory_budget_give_one_warning(start):
    # Only a large variable that the forward pass writes must be held.
    text = HEALTHY.replace("tf.Variable(1.0)", "tf.Variable(1.0)\nbuffer = tf.Variable(tf.ones(10**6))")
    text = text.replace("* x)", "* x * tf.reduce_mean(buffer.assign(0.5 * buffer + 0.5)))")
    status, out, err = ended(start(text, *RUN, "--memory-mb", "5", "train.py"))
    assert (status, len(out.split())) == (0, 5)
    assert err.count("dumpdb: Warning") == 1 and "Allow more with --memory-mb" in err


def test_the_readme_shows_what_its_example_says(start):
    readme = (PROJECT / "README.md").read_text()
    shown = readme[readme.index("dumpdb: Epoch") :].partition("```")[0]
    status, _, err = ended(start("", *RUN, PROJECT / "examples" / "blank_image.py"))
    assert status == 1 and " ".join(shown.split()) in err


@pytest.mark.slow
def test_a_mask_that_overflows_float16_is_blamed_on_its_line(start):
    status, _, err = ended(start("", *RUN, PROJECT / "tests/corpus/programs/verdicts/fp16_mask.py"))
    assert status == 1 and "scores - 1e30 * padding" in err
