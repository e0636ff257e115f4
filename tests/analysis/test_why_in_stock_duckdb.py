"""`FROM why()` on a read-only file, in a process that has DuckDB and no dumpdb, gives the rows of `Database.why`."""

import json
import shutil
import subprocess
import sys
from operator import itemgetter

import pytest

import dumpdb
from dumpdb.store.scripts import literal
from tests.support import NEWEST, causes_database, ingest, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")

TRUTHS = json.loads((unpacked("causes") / "manifest.json").read_text())
DEBUGGER_V2 = (
    *("train_full_health", "train_curt_health", "train_shape", "healthy_full_tensor", "exp_overflow_in_loop"),
    *("nan_in_input", "eager_only", "long_default_buffer", "killed_default_buffer"),
)
STOCK = """
import json, sys
sys.modules["dumpdb"] = None
import duckdb

connection = duckdb.connect(sys.argv[1], read_only=True)
connection.execute("SET enable_progress_bar = false")  # A slow query would draw it among the answers.
for query in sys.stdin:
    try:
        result = connection.execute(query)
        answer = [dict(zip([column[0] for column in result.description], row)) for row in result.fetchall()]
    except duckdb.Error as error:
        answer = str(error)
    print(json.dumps(answer), flush=True)
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = shutil.copy(causes_database(), tmp_path_factory.mktemp("stock") / "all.duckdb")
    roots = [unpacked("debugger_v2") / "dumps" / name for name in DEBUGGER_V2]
    ingest(roots, unpacked("tfdbg") / "dumps" / NEWEST / "wrapper_train", database=path).close()
    path.chmod(0o444)
    return path


@pytest.fixture(scope="module")
def db(path):
    with dumpdb.open(path) as db:
        yield db


@pytest.fixture(scope="module")
def stock(path):
    """Calls the macro, and returns its rows or its error message."""
    command = [sys.executable, "-c", STOCK, str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def why(**arguments):
            listed = ", ".join(f"{name} := {literal(value)}" for name, value in arguments.items())
            print(f"FROM why({listed})", file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield why


def assert_same(found, explanation):
    assert [list(row) for row in found] == [explanation.columns] * len(found)
    if explanation or not explanation.gaps:
        assert found == [dict(row) for row in explanation]
    else:
        assert [(row["kind"], row["node_name"], row["caveat"]) for row in found] == [
            ("unknown", None, " ".join(explanation.gaps))
        ]


def assert_same_for_each_dump(found, explanation):
    assert sorted(found, key=itemgetter("dump")) == sorted(map(dict, explanation), key=itemgetter("dump"))


@pytest.mark.slow
def test_the_dumps_come_in_the_same_order(db, stock):
    assert [row["dump"] for row in stock() if row["kind"] != "unknown"] == [row.dump for row in db.why()]


@pytest.mark.slow
def test_every_dump(db, stock):
    found, explanation = stock(), db.why()
    harmed = [row for row in found if row["kind"] != "unknown"]
    assert_same_for_each_dump(harmed, explanation)
    assert {row["dump"] for row in harmed} & set(TRUTHS) == {name for name, cause in TRUTHS.items() if cause}
    assert {"train_full_health", "exp_overflow_in_loop", "nan_in_input"} <= {row["dump"] for row in harmed}
    unknown = {row["dump"]: row["caveat"] for row in found[len(harmed) :]}
    assert "train_shape" in unknown and not {"healthy_full_tensor", *TRUTHS} & set(unknown)
    for dump, caveat in unknown.items():
        assert caveat == " ".join(db.why(dump=dump).gaps)


@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ({"dump": "log_of_zero"}, {"run": 2, "node_name": "log"}),
        ({"dump": "log_of_zero", "run": 1}, None),
        ({"dump": "log_of_zero", "tensor": "log:0:DebugIdentity", "run": 2}, {"run": 2, "node_name": "log"}),
        ({"dump": "constant_mask"}, None),
        ({"dump": "wrapper_train", "run": 4}, {"run": 3, "node_name": "model/log"}),
        ({"dump": "wrapper_train", "tensor": "loss:0"}, {"run": 3, "node_name": "model/log"}),
        ({"dump": "wrapper_train", "tensor": "loss", "run": 1}, None),
        ({"tensor": "model/log"}, {"dump": "wrapper_train", "run": 3}),
        ({"dump": "exp_overflow_in_loop"}, {"op_type": "Exp"}),
        ({"dump": "train_shape"}, {"kind": "unknown"}),
        ({"dump": "few_nodes_watched", "run": 1}, {"kind": "unknown"}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if value else "healthy",
)
@pytest.mark.sampled
def test_a_narrower_question(db, stock, arguments, verdict):
    found = stock(**arguments)
    assert_same(found, db.why(**arguments))
    assert ({column: found[0][column] for column in verdict or ()} if found else None) == verdict


def test_one_run_of_every_dump(db, stock):
    harmed = [row for row in stock(run=4) if row["kind"] != "unknown"]
    assert_same_for_each_dump(harmed, db.why(run=4))
    assert ("wrapper_train", 3) in [(row["dump"], row["run"]) for row in harmed]


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        ({"dump": "log_of_zreo"}, "dump log_of_zreo"),
        ({"run": 99999}, "run 99999"),
        ({"dump": "log_of_zero", "run": 99}, "run 99 in dump log_of_zero"),
        ({"tensor": "lgo"}, "tensor lgo"),
        ({"dump": "no_bad_values", "tensor": "model/log"}, "tensor model/log in dump no_bad_values"),
    ],
)
@pytest.mark.sampled
def test_a_mistyped_name_is_an_error(db, stock, arguments, missing):
    assert f"The database has no {missing}." in stock(**arguments)
    with pytest.raises(dumpdb.DumpdbError):
        db.why(**arguments)
