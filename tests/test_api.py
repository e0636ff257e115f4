"""The Python API as a user calls it."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

import dumpdb
from tests.support import ingest, rows


@pytest.fixture(scope="module")
def db(dumps, tmp_path_factory):
    path = tmp_path_factory.mktemp("api") / "all.duckdb"
    names = ("nan_chain", "two_devices", "control_deps", "while_loop", "wrapper_train", "uninitialized")
    ingest([dumps / name for name in names], database=path)
    return dumpdb.open(path)


def names(found):
    return [datum.node_name for datum in found]


def test_a_name_sql_and_a_callable_find_the_same_in_time_order(db):
    def bad(datum, tensor):
        return tensor.dtype.kind == "f" and not np.isfinite(tensor).all()

    found = db.find()
    assert {datum.dump for datum in found} >= {"nan_chain", "wrapper_train"}
    assert [datum.timestamp for datum in found] == sorted(datum.timestamp for datum in found)
    for same in ("has_inf_or_nan", "nan_count + pos_inf_count + neg_inf_count > 0", bad):
        assert db.find(same) == found
        assert db.find(same, first_n=2) == found[:2]


def test_first_n_stops_a_callable_early(db):
    asked = []
    assert db.find(lambda datum, tensor: asked.append(datum) or True, first_n=3) == asked
    assert len(asked) == 3


def test_a_named_callable(db):
    own = dumpdb.open(db.path)
    own.add_tensor_filter("scalar", lambda datum, tensor: tensor.ndim == 0)
    assert own.find("scalar", dump="while_loop") == db.find("len(shape) = 0", dump="while_loop") != []


@pytest.mark.parametrize("everything", ["true", lambda datum, tensor: True], ids=["sql", "callable"])
def test_device_name_and_exclude_node_names(db, everything):
    device = "/job:localhost/replica:0/task:0/device:CPU:1"
    second = db.find(everything, device_name=device)
    assert {datum.device_name for datum in second} == {device}
    assert db.find(everything, device_name="cpu:1") == second

    def kept(pattern):
        return set(names(db.find(everything, exclude_node_names=pattern, dump="control_deps")))

    assert kept("side") == {"a", "b", "c"}
    assert kept("square") == {"a", "b", "c", "side", "side_square"}  # re.match starts at the beginning.
    assert kept("(?!side)") == {"side", "side_square"}


def test_exclusion_comes_before_first_n(db):
    first, second = db.find(dump="nan_chain")[:2]
    assert db.find(first_n=1, exclude_node_names=f"{first.node_name}$", dump="nan_chain") == [second]


def test_a_condition_on_what_the_dump_lacks_is_a_gap(corpus):
    graphless = ingest(corpus / "dumps" / "0.12.1" / "simple_matmul")
    with pytest.warns(dumpdb.DumpdbWarning, match="does not tell"):
        assert not graphless.find("op_type = 'MatMul'").passes_check


def test_transitive_inputs_and_recipients(db):
    scope = {"dump": "control_deps"}
    assert db.transitive_inputs("c", **scope) == ["a", "b", "barrier", "side", "side_square"]
    assert db.transitive_inputs("c", include_control=False, **scope) == ["a"]
    assert db.transitive_recipients("side", **scope)[-3:] == ["barrier", "c", "side_square"]
    assert {node.op_type for node in db.transitive_inputs("barrier") if node == "side_square"} == {"Square"}
    with pytest.raises(dumpdb.NotFoundError, match="Did you mean side_square"):
        db.transitive_inputs("side_sqare")


def test_graph_questions_say_what_an_old_dump_lacks(corpus):
    root = corpus / "dumps" / "0.12.1" / "control_deps"
    with pytest.warns(dumpdb.DumpdbWarning, match="--graphs"):
        graphless = dumpdb.ingest(root)
    assert len(graphless.find("true")) == 5
    with pytest.raises(dumpdb.NotFoundError, match=r"holds no partition graphs.*--graphs FILE"):
        graphless.transitive_inputs("c")
    assert "side" in dumpdb.ingest(root, graphs=f"{root}.run_metadata.pb").transitive_inputs("c")


def test_relative_timestamps_count_from_the_first_tensor_of_the_run(db, dumps):
    def times(pattern):
        return sorted(int(path.name.rpartition("_")[2]) for path in (dumps / "while_loop").rglob(pattern))

    expected = [time - times("*_DebugIdentity_*")[0] for time in times("square_0_DebugIdentity_*")]
    assert len(expected) > 1
    for name in ("loop/square", "loop/square:0", "loop/square:0:DebugIdentity"):
        assert db.rel_timestamps(name) == expected


def test_tensors_are_read_on_demand(copy_of):
    root = copy_of("cond_dead_branch")
    [datum] = dumpdb.ingest(root).tensor_dumps("result:0")
    assert datum.get_tensor().tobytes() == np.float32([1, 4]).tobytes()
    os.remove(datum.file_path)
    with pytest.raises(dumpdb.TensorUnavailableError, match="is not there"):
        datum.get_tensor()


def test_an_uninitialized_tensor_has_no_values(db):
    with pytest.raises(dumpdb.TensorUnavailableError, match="uninitialized"):
        db.find("uninitialized")[0].get_tensor()


def test_sql_returns_a_relation(db):
    query = "FROM data WHERE dump = 'wrapper_train'"
    assert pa.table(db.sql(query).arrow()).num_rows == len(db.sql(query).df()) == len(db.sql(query).pl()) == 85
    assert db.sql(query).filter("has_inf_or_nan").count("*").fetchall() == [(20,)]
    assert rows(db, "SELECT count(*) FROM runs WHERE dump = ?", "wrapper_train") == [(5,)]


def test_the_file_is_free_for_another_process_between_calls(dumps, tmp_path):
    path = tmp_path / "dump.duckdb"
    own = dumpdb.ingest(dumps / "nan_chain", database=path)

    def ingest_elsewhere():
        command = [sys.executable, "-m", "dumpdb", "ingest", dumps / "two_devices", "--db", path]
        return subprocess.run(command, env=os.environ | {"DUMPDB_WAIT": "0"}, capture_output=True, text=True)

    relation = own.sql("FROM data")
    refused = ingest_elsewhere()
    assert refused.returncode == 2 and "in use" in refused.stderr
    del relation
    kept = [own.find(), own.sql("FROM data").df(), own.sql("FROM data").pl(), pa.table(own.sql("FROM data").arrow())]
    with pytest.raises(dumpdb.QueryError) as kept_traceback:
        own.sql("FROM nowhere")
    assert ingest_elsewhere().returncode == 0
    assert all(map(len, kept)) and "nowhere" in str(kept_traceback.value)
    assert [row.dump for row in own.info()] == ["nan_chain", "two_devices"]


def test_bad_input_raises(copy_of, tmp_path):
    with pytest.raises(dumpdb.StoreError, match="does not exist"):
        dumpdb.open(tmp_path / "none.duckdb")
    with pytest.raises(dumpdb.InputError, match="is empty"):
        dumpdb.ingest(tmp_path)
    root = copy_of("simple_matmul")
    damaged, *whole = root.rglob("*_DebugIdentity_*")
    damaged.write_bytes(b"")
    with pytest.raises(dumpdb.IncompleteDumpError):
        ingest(root, database=tmp_path / "dump.duckdb", strict=True)
    assert dumpdb.open(tmp_path / "dump.duckdb").info()[0].tensors == len(whole)


STOCK_DUCKDB = """
import json, sys
sys.modules["dumpdb"] = None
import duckdb
connection = duckdb.connect(sys.argv[1], read_only=True)
print(json.dumps([[row[0] for row in connection.sql(query).fetchall()] for query in sys.argv[2:]]))
"""


def test_the_macros_work_without_dumpdb(db):
    expected = {
        "SELECT node_name FROM find()": names(db.find()),
        "SELECT node_name FROM transitive_inputs('barrier') ORDER BY 1": ["side", "side_square"],
        "SELECT node_name FROM transitive_recipients('side') ORDER BY 1": db.transitive_recipients("side"),
        "SELECT rel_timestamp FROM rel_timestamps('loop/square:0')": db.rel_timestamps("loop/square:0"),
    }
    printed = subprocess.check_output([sys.executable, "-c", STOCK_DUCKDB, db.path, *expected])
    assert json.loads(printed) == list(expected.values())
