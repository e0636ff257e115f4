"""`why` on the corpus, whole and damaged. test_why_causes.py has the programs that were written to test it."""

import json
import math

import pytest

import dumpdb
from dumpdb.query import stage_runner
from tests.support import NEWEST, causes_database, ingest, ingested, json_rows, sweep, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")

DUMPS = unpacked("tfdbg") / "dumps"
CASES = [
    (release, scenario, entry["truth"])
    for release in ("0.12.1", "1.1.0", "1.3.0", "2.22.0")
    for scenario, entry in json.loads((DUMPS / f"{release}.manifest.json").read_text()).items()
    if {"first_bad", "first_nan"} & set(entry["truth"]) and (release, scenario) != ("0.12.1", "same_name_two_devices")
]


@pytest.mark.parametrize(
    ("release", "scenario", "truth"),
    sweep(CASES, always=lambda release, scenario, _: release == NEWEST or scenario == "nan_chain"),
    ids=[f"{case[0]}-{case[1]}" for case in CASES],
)
@pytest.mark.sampled
def test_corpus(release, scenario, truth):
    root = DUMPS / release / scenario
    found = ingest(root, graphs=f"{root}.run_metadata.pb").why()
    origin = truth.get("first_bad", truth.get("first_nan"))
    if origin is None:
        assert found.passes_check
        return
    assert f"{found[0].node_name}:{found[0].output_slot}" == origin
    if release != "0.12.1":
        assert found[0].run == truth.get("first_nan_run", 0)
        assert found[0].occurrence == truth.get("first_bad_occurrence", 0)
    if truth.get("first_nan", origin) != origin:
        assert f"{found[0].nan_node}:0" == truth["first_nan"]


@pytest.mark.slow
def test_the_optimizer_changes_no_answer(monkeypatch):
    answers = []
    for rows in (0, math.inf):
        monkeypatch.setattr(stage_runner, "_FEW_ROWS", rows)
        found = dumpdb.open(causes_database()).why()
        answers.append(([dict(row) for row in found], found.story, found.notes, found.gaps))
    assert answers[0][0] and answers[0] == answers[1]


def test_a_small_question_leaves_the_optimizer_on_for_others(dumps):
    db = ingest(dumps / "placeholders")
    assert db.why()
    assert "EMPTY_RESULT" in db.sql("EXPLAIN (FORMAT json) FROM stored_tensors WHERE 1 = 2").fetchall()[0][1]


def test_a_feed(dumps):
    assert ingested(dumps / "placeholders").why()[0].cause == "x:0 was fed in already bad"


def test_a_feed_that_old_releases_do_not_dump():
    verdict = ingest(DUMPS / "1.3.0" / "placeholders").why()[0]
    assert verdict.node_name == "scaled"
    assert "x:0, which the dump does not show" in verdict.caveat


def test_a_gradient_names_its_forward_op(dumps):
    verdict = ingest(dumps / "gradients_identify").why()[0]
    assert (verdict.forward_op, verdict.cause) == ("y", "The gradient of Sqrt at 0")


def test_a_variable_leads_back_to_the_step_that_spoiled_it(dumps):
    db = ingested(dumps / "wrapper_train")
    for found in (db.why("loss:0"), db.why(run=4)):
        assert [(row.run, row.node_name) for row in found] == [(3, "model/log")]
        assert (found.path[0].run, found.path[-1].run) == (3, 4)
        assert "model/w" in [step.node_name for step in found.path]
    assert [row.min for row in found.growth] == pytest.approx([2, 2.792, 0.4102, -0.929], abs=1e-3)


def test_a_variable_that_was_bad_when_the_dump_began(dumps):
    verdict = ingest(sorted((dumps / "wrapper_train").iterdir())[4]).why()[0]
    assert (verdict.node_name, verdict.cause) == ("model/w", "The variable model/w was already bad when the dump began")


def test_a_torn_origin_is_named_as_not_seen(copy_of):
    root = copy_of("nan_chain")
    next(root.rglob("x_0_*")).write_bytes(b"")
    found = ingest(root).why()
    assert found[0].node_name == "y"
    assert "by x, which the dump does not show" in found[0].caveat
    assert "incomplete" in found.gaps[0]


def test_torn_tensors_between_origin_and_harm_are_looked_through(copy_of):
    root = copy_of("nan_chain")
    for name in "yz":
        next(root.rglob(f"{name}_0_*")).write_bytes(b"")
    verdict = ingest(root).why()[0]
    assert verdict.node_name == "x"
    assert "z was not seen" in verdict.caveat


def test_no_graphs():
    verdict = ingest(DUMPS / "0.12.1" / "nan_chain").why()[0]
    assert verdict.node_name == "x"
    assert "--graphs" in verdict.caveat


def test_a_dump_with_no_tensors_is_not_healthy(cli, copy_of):
    root = copy_of("nan_chain")
    for file in root.rglob("*_DebugIdentity_*"):
        file.unlink()
    cli("ingest", root)
    result = cli("why", "--check")
    assert result.exit_code == 1
    assert "no tensors" in result.stderr
    cli("ingest", copy_of("simple_matmul"))
    assert cli("report", "page.html").stderr.count("There are no tensors") == 1


def test_counts_of_nan_cannot_rule_out_infinity(copy_of):
    root = copy_of("several_debug_ops")
    for file in list(root.rglob("*_Debug*")):
        if "NanCount" not in file.name:
            file.unlink()
        elif file.name[0] in "yz":
            file.write_bytes(file.read_bytes().replace(b"\x22\x08\x01" + bytes(7), b"\x22\x08" + bytes(8)))
    found = ingest(root).why()
    assert found == []
    assert any("DebugNanCount" in gap for gap in found.gaps)


def test_command(cli, dumps):
    cli("ingest", dumps / "nan_chain", dumps / "hook_train")
    result = cli("why", "--check")
    assert result.exit_code == 1
    assert "RealDiv with a divisor that holds 0" in result.stdout
    assert "turned to NaN at y" in result.stdout
    assert json_rows(cli("why", "--format", "json"))[0]["node_name"] == "x"
    healthy = cli("why", "--dump", "hook_train", "--check", "--format", "json")
    assert (healthy.exit_code, json_rows(healthy)) == (0, [])
    assert cli("why", "no_such_tensor").exit_code == 2
