"""Reading what the recorder wrote, and the part of `dumpdb run` that needs no framework."""

import os
import shutil
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dumpdb
from dumpdb.recording.metrics.nan_errors import is_about_a_bad_value
from tests import support


@pytest.fixture
def recording(tmp_path):
    """Written in format 1, and never to be made again."""
    with tarfile.open(support.PROJECT / "examples" / "blank_image.tar.gz") as packed:
        packed.extractall(tmp_path, filter="data")
    return tmp_path / "blank_image"


def test_format_1_opens_whole(recording):
    db = dumpdb.ingest(recording)
    verdict = db.why()[0]
    assert (verdict.op_type, verdict.source_line, verdict.step, verdict.phase) == ("RealDiv", 13, 5, "input")
    assert (verdict.variable, verdict.first_bad_index) == ("net/conv2d/kernel", [0, 0, 0])
    assert not db.problems()
    assert support.rows(db, "SELECT count(*), count(DISTINCT step) FROM vitals") == [(90, 6)]
    assert support.rows(db, "SELECT run, step, epoch, batch FROM runs ORDER BY run") == [(0, 4, 0, 4), (1, 5, 0, 5)]
    assert np.isnan(db.get_tensors("x", run=1)[0]).any(axis=(1, 2, 3)).tolist() == [at == 3 for at in range(8)]


def test_the_statistics_are_those_of_the_values(recording):
    db = dumpdb.ingest(recording)
    rows = support.rows(
        db, "SELECT node_name, min, max, mean FROM data WHERE run = 0 AND op_type IN ('Conv2D', 'Tanh', 'MatMul')"
    )
    assert len(rows) > 3
    for node, *stated in rows:
        (values,) = db.get_tensors(node, run=0)
        assert stated == pytest.approx([values.min(), values.max(), values.mean(dtype=np.float64)], abs=1e-9)


def test_moved_packed_or_beside_stray_files_it_is_the_same(recording, tmp_path):
    tables = ("nodes", "edges", "vitals")
    expected = support.contents(dumpdb.ingest(recording), tables)
    moved = shutil.copytree(recording, tmp_path / "elsewhere" / "copy")
    (moved / ".DS_Store").write_bytes(b"\0")
    (moved / "notes.txt").write_text("The run of Tuesday.")
    for root in (moved, shutil.make_archive(tmp_path / "packed", "zip", moved)):
        assert support.contents(support.ingest(root), tables) == expected


@pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")
@pytest.mark.parametrize("pattern", ["*.journal.*", "*.vitals.*", "*.ops-000002.*"])
@pytest.mark.parametrize("kept", [0, 0.3, 0.9, None])
def test_a_file_that_is_cut_or_gone_is_a_loss(recording, pattern, kept):
    (path,) = recording.glob(pattern)
    if kept is None:
        path.unlink()
    else:
        os.truncate(path, int(path.stat().st_size * kept))
    db = support.ingest(recording)
    assert any(problem.severity == "loss" for problem in db.problems())
    assert not db.why().passes_check


def test_a_newer_format_is_refused_with_the_next_step(recording):
    (path,) = recording.glob("*.journal.*")
    journal = pa.ipc.open_stream(path.read_bytes()).read_all().replace_schema_metadata({"dumpdb.recording": "99"})
    with pa.ipc.new_stream(path, journal.schema) as stream:
        stream.write_table(journal)
    assert any("needs a later dumpdb" in problem.message for problem in support.ingest(recording).problems())


def test_ingested_again_it_adds_nothing(recording, tmp_path):
    first = support.contents(dumpdb.ingest(recording, database=tmp_path / "db"), ("data", "vitals"))
    assert support.contents(dumpdb.ingest(recording, database=tmp_path / "db"), ("data", "vitals")) == first


def test_the_report_and_the_export_hold_it(recording, cli, tmp_path):
    assert cli("report", "page.html", "--from", recording).exit_code == 0
    assert "standardise" in (tmp_path / "page.html").read_text()
    assert cli("export", "out").exit_code == 0
    assert pq.read_table(tmp_path / "out" / "vitals.parquet").num_rows == 90


def run(tmp_path, *command, **environment):
    done = subprocess.run(
        [sys.executable, *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env=os.environ | environment,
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
    status, out, err = run(tmp_path, "-m", "dumpdb", "run", *arguments, PYTHONPATH=path)
    assert (status, out) == run(tmp_path, *arguments, PYTHONPATH=path)[:2]
    assert status == 7 and "saw no training" in err
    assert run(tmp_path, "-m", "dumpdb", "why", "--check", PYTHONPATH=path)[0] == 1
    assert [(row.dump, row.runs) for row in dumpdb.open(tmp_path / "dump.duckdb").info()] == [("train", 0)]


def test_a_framework_that_the_adapter_does_not_fit_is_named_and_is_a_gap(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '0.4.1'")
    (tmp_path / "train.py").write_text("import torch; print('trained')")
    status, out, err = run(tmp_path, "-m", "dumpdb", "run", "train.py", PYTHONPATH=str(support.PROJECT))
    assert (status, out) == (0, "trained\n")
    assert "Warning: torch 0.4.1 is not watched" in err
    status, _, err = run(tmp_path, "-m", "dumpdb", "why", "--check", PYTHONPATH=str(support.PROJECT))
    assert status == 1 and "torch 0.4.1" in err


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
    status, out, err = run(tmp_path, "-m", "dumpdb", "run", *arguments, PYTHONPATH=str(support.PROJECT))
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
