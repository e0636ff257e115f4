"""Saved steps without a framework: their files, their budget, and the matching of names and rows."""

import json

import ml_dtypes
import numpy as np
import pytest

import dumpdb
from dumpdb.recording.adapter import Isolation
from dumpdb.recording.saved_step import files, rows
from dumpdb.recording.saved_step.matching import merged, merged_rate, pair_model, pair_names
from dumpdb.recording.step_contents import SavedStep, loaded
from tests.recording.fake_adapter import Job, Step


def saved_steps(directory):
    return [files.read(path) for path in sorted(directory.glob("*.step-*.json"))]


def step_with(details):
    return dict.fromkeys(SavedStep.__required_keys__) | {"state": details}


def test_plain_data_comes_back_as_it_was(tmp_path):
    arrays = [
        np.arange(6, dtype=np.float32).reshape(2, 3).T,
        np.array(1.5, ml_dtypes.bfloat16),
        np.zeros((0, 2), np.complex64),
        np.array([[b"\xff\x00", b""]], object),
        np.array([True]),
    ]
    plain = {"$array": [float("-inf"), 2**64, None, "é"], "a/b": {"$$": 1}}
    files.write(tmp_path / "step.json", step_with({"arrays": arrays, "plain": plain}))
    state = loaded(files.read(tmp_path / "step.json")["state"])
    assert state["plain"] == plain
    assert [(a.dtype, a.shape, a.tolist()) for a in state["arrays"]] == [(a.dtype, a.shape, a.tolist()) for a in arrays]


def test_a_step_that_is_written_again_leaves_no_old_file(tmp_path):
    for number in (1, 2):
        files.write(tmp_path / "step.json", step_with(np.array([number])))
    assert len(list(tmp_path.iterdir())) == 2 and loaded(files.read(tmp_path / "step.json")["state"]) == 2


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_a_cut_file_is_refused(suffix, tmp_path):
    files.write(tmp_path / "step.json", step_with(np.ones(9)))
    (path,) = tmp_path.glob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(dumpdb.InputError, match=r"step\.json cannot be read .* Copy the whole recording again"):
        files.read(tmp_path / "step.json")


def test_a_newer_version_is_refused(tmp_path):
    (tmp_path / "step.json").write_text(json.dumps({"dumpdb.saved_step": files.VERSION + 1}))
    with pytest.raises(dumpdb.InputError, match="Upgrade dumpdb"):
        files.read(tmp_path / "step.json")


def test_the_saved_state_is_that_before_the_failing_step(tmp_path):
    job = Job(tmp_path).do(1, 2, 3)
    good = job.adapter.weight
    job.do(-1, 1).end()
    (saved,) = saved_steps(tmp_path)
    (step,) = saved["steps"]
    assert loaded(saved["state"]["variables"]["weight"]["values"]) == good and saved["is_good"]
    assert step["position"]["step"] == 3 and loaded(step["inputs"]["feeds"][0]["values"])[0] == -1
    assert job.db.sql("FROM problems WHERE path LIKE '%step-%'").fetchall() == []


def test_a_replay_that_must_wait_saves_the_steps_since_its_snapshot_at_once(tmp_path):
    job = Job(tmp_path, Isolation.IMPOSSIBLE).do(1, 2, -1)
    (saved,) = saved_steps(tmp_path)
    assert [step["position"]["step"] for step in saved["steps"]] == [0, 1, 2]
    assert loaded(saved["state"]["variables"]["weight"]["values"]) == 1
    job.end()
    assert [len(saved["steps"]) for saved in saved_steps(tmp_path)] == [1]


@pytest.mark.parametrize(("values_mb", "steps"), [(200, [1, 3]), (1e-4, [3]), (0, [3])])
def test_only_the_first_spoiling_step_is_saved_beyond_the_budget(values_mb, steps, tmp_path):
    Job(tmp_path, values_mb=values_mb).do(1, Step(-1, update="skip"), 1, -1).end()
    found = saved_steps(tmp_path)
    assert [saved["steps"][-1]["position"]["step"] for saved in found] == steps
    assert bool(found[-1]["steps"][-1]["inputs"]["feeds"]) == bool(values_mb)


def test_a_repeat_is_not_saved_again(tmp_path):
    Job(tmp_path).do(*[1, Step(-1, update="skip")] * 4).end()
    assert len(saved_steps(tmp_path)) == 1 and len(list(tmp_path.glob("*.safetensors"))) == 1


def test_a_recording_without_a_saved_step_says_so(tmp_path, cli):
    Job(tmp_path / "job").do(1, 1).end()
    with pytest.raises(dumpdb.InputError, match="holds no saved step"):
        dumpdb.restore(tmp_path / "job", object())
    result = cli("replay", "--from", "job")
    assert result.exit_code == 2 and "has no incident to replay" in result.output


def test_a_recorded_command_is_not_run_once_the_recording_has_moved(tmp_path, cli):
    Job(tmp_path / "job").do(1, -1).end()
    (tmp_path / "job").rename(tmp_path / "moved")
    result = cli("replay", "--from", "moved")
    assert result.exit_code == 2 and "dumpdb replay SCRIPT" in result.output and "Running" not in result.output


def test_renumbered_layers_are_paired_in_order():
    saved = {"dense_2/kernel": (4, 4), "dense_3/kernel": (4, 4)}
    today = {"dense_3/kernel": (4, 4), "dense_4/kernel": (4, 4), "norm/scale": (4,)}
    assert pair_names(today, saved) == {"dense_3/kernel": "dense_2/kernel", "dense_4/kernel": "dense_3/kernel"}


def test_a_model_is_told_from_its_copy_by_its_name():
    saved = {f"{name}.{path}": (2,) for name in ("online", "target") for path in ("a.bias", "b.bias")}
    today = {"net.a.bias": (2,), "net.b.bias": (2,)}
    assert list(pair_model(today, saved, "target").values()) == ["target.a.bias", "target.b.bias"]
    assert list(pair_model(today, saved, None).values()) == ["online.a.bias", "online.b.bias"]


def test_a_setting_is_todays_and_state_is_saved():
    assert (merged(1e-8, 1e-8, 1e-4), merged(0, 70, 0), merged((1, 2), [1, 3], (1, 2))) == (1e-4, 70, (1, 3))
    assert (merged_rate(0.1, 0.1, 0.3), merged_rate(0.1, 0.05, 0.1), merged_rate(0.5, 0.25, 0.1)) == (0.3, 0.05, 0.05)


@pytest.mark.parametrize("seed", range(20))
def test_cleaned_rows_are_the_same_rows_and_other_rows_are_not(seed):
    saved, other = np.random.default_rng(seed).lognormal(size=(2, 8, 12))
    clean = saved.copy()
    saved[3, 4] = np.nan
    assert rows.are_same_rows([saved], [clean]) and rows.are_same_rows([saved], [np.log(clean) * 3])
    assert not rows.are_same_rows([saved, np.arange(8)], [other, np.arange(8)])


def test_rows_are_found_again_in_a_filtered_dataset():
    table = np.random.default_rng(0).random((50, 3))
    keys, filtered = [40, 7, 22, 31], np.delete(table, [2, 22, 35], 0)
    assert rows.surviving_keys([table[keys]], keys, 3, 47, lambda key: [filtered[key : key + 1]]) == [37, 6, 29]
    assert rows.surviving_keys([table[keys]], keys, 3, 47, lambda key: [filtered[::-1][key : key + 1]]) is None
    stream = [rows.row_of([filtered], position) for position in range(47)]
    assert rows.unfiltered_rows([table[20:24]], stream) == [0, 1, 3]
    assert rows.unfiltered_rows([table[20:24]], stream[::-1]) is None
