import shutil
import tarfile

import pytest

import dumpdb
from dumpdb.errors import InputError, NotFoundError
from tests import support


def unpack(directory):
    with tarfile.open(support.PROJECT / "examples" / "train.tar.gz") as packed:
        packed.extractall(directory, filter="data")
    return directory / "train"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """The example, a copy of it with an @ in its name, and its first run alone."""
    directory = tmp_path_factory.mktemp("diff")
    train = unpack(directory)
    copy = shutil.copytree(train, directory / "copy@1")
    first = shutil.copytree(min(path for path in train.iterdir() if path.is_dir()), directory / "first")
    support.ingest(train, copy, first, database=directory / "dump.duckdb")
    shutil.rmtree(copy)  # Equal hashes need no read.
    return directory / "dump.duckdb"


@pytest.fixture(scope="module")
def db(database):
    return dumpdb.open(database)


def test_equal_dumps_agree_without_a_read(db):
    found = db.diff("train", "copy@1")
    assert found.passes_check and found.pairs_compared > 0 and not found.unpaired


def test_two_runs_part_at_feeds_and_variables(db):
    found = db.diff("train@2", "train@3")
    assert (found[0].run, found[0].run_b, found[0].role) == (2, 3, "origin")
    assert {row.node_name for row in found if row.role == "origin"} <= {"_arg_x_0_0", "model/w"}
    log = next(row for row in found if row.node_name == "model/log")
    assert (log.role, log.differing_input) == ("consequence", "model/scaled:0") and "nan_pattern" in log.changes


def test_a_dump_against_one_run(db):
    assert db.diff("train", "copy@1@2").passes_check
    found = db.diff("first", "train@3")
    assert (found[0].run, found[0].run_b) == (0, 3)


def test_runs_of_one_side_are_listed_apart(db):
    found = db.diff("first", "train")
    assert found.passes_check
    assert [(row.side, row.kind, row.run) for row in found.unpaired[:2]] == [("b", "run", 1), ("b", "run", 2)]


def test_tensors_that_cannot_be_loaded_are_a_gap(db):
    with pytest.warns(dumpdb.DumpdbWarning, match="could not be loaded"):
        found = db.diff("train@2", "copy@1@3")
    assert found.gaps and found[0].compared == "statistics"


def test_nothing_paired_fails_the_check(tmp_path):
    train = unpack(tmp_path)
    bare = shutil.copytree(train, tmp_path / "bare")
    for path in list(bare.rglob("*_DebugIdentity_*")):
        path.unlink()
    with pytest.warns(dumpdb.DumpdbWarning):
        found = support.ingest(train, bare).diff("train", "bare")
    assert not found and any("nothing was compared" in gap for gap in found.gaps)
    assert "model/log" in found.only_in_a and not found.only_in_b


@pytest.mark.parametrize(
    ("a", "b", "options", "error"),
    [
        ("train", "nope", {}, NotFoundError),
        ("train@99", "train@0", {}, NotFoundError),
        ("train@x", "train", {}, NotFoundError),
        ("train", "train@1", {}, InputError),
        ("train", "first", {"rtol": -1}, InputError),
        ("train", "first", {"atol": float("nan")}, InputError),
    ],
)
def test_bad_arguments(db, a, b, options, error):
    with pytest.raises(error):
        db.diff(a, b, **options)


def test_command(cli, database):
    def diff(*arguments):
        return cli("diff", *arguments, "--db", database, "--format", "json", "--check")

    same, different = diff("train", "first"), diff("train@2", "train@3")
    assert (same.exit_code, support.json_rows(same)) == (0, []) and "Only in A" in same.stderr
    assert different.exit_code == 1 and support.json_rows(different)[0]["role"] == "origin"
    assert diff("train@0", "train@1", "--atol", "1e9").exit_code == 0
    assert {row["kind"] for row in support.json_rows(diff("train", "first", "--unpaired"))} == {"run"}
