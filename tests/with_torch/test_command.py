"""`dumpdb run` on whole programs: under torchrun, with Keras, and with Hugging Face's Trainer."""

import subprocess
import sys
from pathlib import Path

import pytest

import dumpdb

PROGRAMS = Path(__file__).with_name("programs")
PROJECT = PROGRAMS.parents[2]
RUN = "-m", "dumpdb", "run"
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
each_model = pytest.mark.parametrize(
    "model", ["tiny", pytest.param("distilbert/distilgpt2", marks=pytest.mark.download)]
)


@pytest.fixture
def python(tmp_path):
    def run(*arguments, status=0):
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stderr
        return done

    return run


def line_with(comment, program):
    (number,) = [
        number for number, text in enumerate(program.read_text().splitlines(), 1) if text.endswith(f"# {comment}")
    ]
    return number


def why(directory):
    with dumpdb.open(directory / "dump.duckdb") as db:
        return db.why()


@pytest.mark.slow
def test_two_healthy_workers_end_with_the_same_weights_as_unwatched(python, tmp_path):
    program = PROGRAMS / "two_workers.py"
    watched = python(*TORCHRUN, *RUN, "--record", "6", program, "none")
    assert watched.stdout.replace("\n", "") == python(*TORCHRUN, program, "none").stdout.replace("\n", "")
    assert why(tmp_path).passes_check


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "status"), [("weights", 1), ("loss", 0)])
def test_the_verdict_names_the_worker_at_fault(python, tmp_path, fault, status):
    program = PROGRAMS / "two_workers.py"
    done = python(*TORCHRUN, *RUN, program, fault, status=status)
    found = why(tmp_path)
    assert (found[0].worker, found[0].step, found[0].source_line) == (1, 3, line_with(fault, program))
    assert "dumpdb: Worker 1 (step 3)" in done.stderr
    assert len(done.stdout.replace("\n", "")) == 2 * 64


@pytest.mark.slow
def test_all_workers_stop_together(python, tmp_path):
    program, fault = PROGRAMS / "two_workers.py", "weights"
    done = python(*TORCHRUN, *RUN, "--stop", program, fault, status=1)
    found = why(tmp_path)
    assert (found[0].worker, found[0].step, found[0].source_line) == (1, 3, line_with(fault, program))
    assert "dumpdb: Worker 1 (step 3)" in done.stderr
    assert "dumpdb: Worker 0" not in done.stderr
    assert "Connection" not in done.stderr
    assert not done.stdout


@pytest.mark.slow
def test_a_script_that_only_evaluates_is_explained_at_its_exit(python, tmp_path):
    (tmp_path / "score.py").write_text("import torch; print(torch.nn.Tanh()(-torch.ones(2, 3)).log().mean().item())")
    assert "log of an input whose minimum is -0.76" in python(*RUN, "score.py").stderr


@pytest.mark.slow
def test_keras_is_the_same_bit_for_bit(python, tmp_path):
    program = PROGRAMS / "keras_fit.py"
    assert python(*RUN, "--record", "9", program, "1").stdout == python(program, "1").stdout
    assert why(tmp_path).passes_check


@pytest.mark.slow
def test_keras_gets_its_own_names(python, tmp_path):
    done = python(*RUN, PROGRAMS / "keras_fit.py", "-1", status=1)
    verdict = why(tmp_path)[0]
    assert (verdict.layer, verdict.epoch, verdict.batch, verdict.step) == ("root", 0, 5, 5)
    assert (verdict.source_line, verdict.variable) == (
        line_with("FAULT", PROGRAMS / "keras_fit.py"),
        "net/hidden/kernel",
    )
    assert "dumpdb.restore(" in done.stderr


@pytest.mark.slow
def test_a_trainer_is_the_same_bit_for_bit(python, tmp_path):
    program = PROGRAMS / "trainer.py"
    assert python(*RUN, program, "tiny").stdout.split()[-1] == python(program, "tiny").stdout.split()[-1]
    assert why(tmp_path).passes_check


@each_model
def test_a_fault_in_one_batch_of_a_trainer_gives_the_module_the_line_and_the_sample(python, tmp_path, model):
    done = python(*RUN, PROGRAMS / "trainer.py", model, "fault", status=1)
    verdict = why(tmp_path)[0]
    assert (verdict.layer, verdict.batch) == ("transformer.h.1.mlp", 5)
    assert verdict.source_line == line_with("FAULT", PROGRAMS / "trainer.py")
    assert "sample 2 of input `token_weights` is all zeros" in done.stderr


@pytest.mark.slow
@each_model
def test_a_trainer_with_lora_is_replayed_in_little_memory(python, tmp_path, model):
    done = python(*RUN, "--memory-mb", "1", PROGRAMS / "trainer.py", model, "fault", "lora", status=1)
    verdict = why(tmp_path)[0]
    assert (verdict.batch, verdict.source_line) == (5, line_with("FAULT", PROGRAMS / "trainer.py"))
    assert "sample 2 of input `token_weights` is all zeros" in done.stderr and "lora_" in verdict.variable


@pytest.mark.slow
@each_model
def test_diff_finds_a_changed_layer_between_float32_and_bfloat16(python, tmp_path, model):
    for name, options in {"a": [], "b": ["bfloat16"], "c": ["bfloat16", "changed"]}.items():
        python(*RUN, "--record", "0", "--out", name, PROGRAMS / "trainer.py", model, "short", *options)
    with dumpdb.open(tmp_path / "dump.duckdb") as db:
        origins = {name: [row.layer for row in db.diff("a", name, by="layer") if row.role == "origin"] for name in "bc"}
    assert origins == {"b": [], "c": ["transformer.h.2.ln_2"]}


def test_the_manual_shows_what_its_example_says(python):
    page = (PROJECT / "docs" / "pytorch.md").read_text()
    shown = page[page.index("Epoch 0") :].partition("  ...")[0]
    assert " ".join(shown.split()) in python(*RUN, PROJECT / "examples" / "empty_history.py", status=1).stderr
