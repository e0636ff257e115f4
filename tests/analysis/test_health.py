"""`health` and `trend`, on what the recorder kept of real trainings, and on real dumps."""

import csv
import io
import re
import shutil
import tarfile
from xml.etree import ElementTree

import duckdb
import numpy as np
import pytest

import dumpdb
from benchmarks.health.score import LEAD, warnings_until
from dumpdb.formats.units import NUMPY_REDUCTIONS, count_idle_units
from dumpdb.recording.adapter import NORMS, MetricKey, Segment, StepMetrics
from dumpdb.recording.metrics.growth import SURGE_FACTOR
from dumpdb.recording.metrics.vitals import Vitals
from dumpdb.recording.session.analysis_client import HealthFinding
from dumpdb.recording.session.health_monitor import HealthMonitor
from dumpdb.recording.trace.journal_writer import JournalWriter
from dumpdb.recording.trace.recording_writer import RecordingWriter
from tests import support

ROOTS = sorted(support.unpacked("health").iterdir())
HEALTHY, DIVERGING = ([root.name for root in ROOTS if root.name.startswith(kind)] for kind in ("ok_", "diverges_"))
pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return support.ingest(ROOTS, database=tmp_path_factory.mktemp("health") / "health.duckdb")


@pytest.fixture(scope="module")
def findings(db):
    rows = db.health()
    return {root.name: {row.rule: row for row in rows if row.dump == root.name} for root in ROOTS}


@pytest.fixture
def rising_rate(cli, tmp_path):
    with tarfile.open(support.PROJECT / "examples" / "rising_rate.tar.gz") as packed:
        packed.extractall(tmp_path, filter="data")
    assert "the vitals of 183 steps." in cli("ingest", "rising_rate").stderr
    return dumpdb.open("dump.duckdb")


@pytest.mark.slow
def test_a_healthy_job_has_no_warning_at_any_time_and_a_diverging_one_is_warned_early(db, tmp_path):
    assert len(HEALTHY) >= 12 and len(DIVERGING) >= 6
    ends = dict(support.rows(db, "SELECT dump, max(step) FROM vitals GROUP BY dump"))
    cutoffs = {5, 12, 25, 70, 150, 400, 3000, *(ends[name] - LEAD for name in DIVERGING)}
    with duckdb.connect(shutil.copy(db.path, tmp_path)) as cut:
        warned = {step: set(dict(warnings_until(cut, step))) for step in sorted(cutoffs, reverse=True)}
    assert set().union(*warned.values()).isdisjoint(HEALTHY)
    assert [name for name in DIVERGING if name not in warned[ends[name] - LEAD]] == []


@pytest.mark.parametrize("name", DIVERGING)
def test_a_divergence_is_one_row_among_a_handful(findings, name):
    (row,) = [row for rule, row in findings[name].items() if rule.endswith("divergence")]
    assert row.severity == "warning" and row.layer and "overflows in about" in row.message
    assert len(findings[name]) <= 7


@pytest.mark.parametrize(
    ("name", "severity", "step", "subject", "said"),
    [
        ("loss_spike", "warning", 200, "loss", "in epoch 0, batch 200"),
        ("exploding_gradient", "warning", 2, "sequential/simple_rnn/simple_rnn_cell/kernel", "norm of 1.47e+08"),
        ("vanishing_gradient", "warning", 19, "dense", "5 more layers have the same problem."),
        ("large_update", "warning", 3, "batch_normalization_1/gamma", "by 120% of its norm"),
        ("small_update", "warning", 19, "sequential/dense_3/kernel", "Raise the learning rate."),
        ("no_gradient", "warning", 9, "sequential/dense/bias", "One more variable has the same problem."),
        ("unchanged_variable", "warning", 19, "sequential/dense/bias", "has never changed"),
        ("left_out_variable", "note", 4, "sequential/dense/bias", "never asked for"),
        ("dead_units", "warning", 1, "dense_1", "64 of the 64 units"),
        ("saturated_units", "note", 0, "dense", "64 of the 64 units"),
        ("headroom", "warning", 0, "dense", "overflows above 65,504"),
        ("gradient_underflow", "note", 2, "dense_1", "loss scaling"),
        ("falling_loss_scale", "warning", 171, "update", "from 32768 to 128"),
        ("skipped_updates", "warning", 51, "update", "15 of the last 50"),
    ],
)
def test_each_rule_finds_the_problem_of_its_recording(findings, name, severity, step, subject, said):
    row = findings[name][name]
    assert (row.severity, row.step, row.subject) == (severity, step, subject)
    assert said in row.message


def warnings_for(directory, losses, change=lambda step: 0.01, optimizer=lambda step: 0):
    """Records one variable with losses that no short program would give, and returns the rules that warn."""
    vitals = Vitals(writer := RecordingWriter(JournalWriter.begin(directory, None)))
    for step, loss in enumerate(losses):
        rate = MetricKey("sgd", "learning_rate", variable=f"optimizer {optimizer(step)}")
        keys = (MetricKey("loss", "loss"), rate, *(MetricKey("w", norm, variable="w") for norm in NORMS))
        vitals.add(Segment(trains=True), StepMetrics(keys, np.array([loss, 0.1, 100, 1, change(step) ** 2])))
    writer.end(len(losses), None)
    return [row.rule for row in support.ingest(directory).health().warnings]


def test_a_loss_that_grows_back_from_far_below_its_start_is_a_warning(tmp_path):
    losses = [*64 * 0.8 ** np.arange(57), *2e-4 * 1.25 ** np.arange(65)]
    assert warnings_for(tmp_path, losses) == ["steady_divergence"]


def test_a_new_optimizer_every_few_steps_hides_nothing(tmp_path):
    assert warnings_for(tmp_path, 2.0 ** np.arange(25), optimizer=lambda step: step // 3) == ["loss_divergence"]


def test_a_new_task_starts_afresh(tmp_path):
    assert warnings_for(tmp_path, [1] * 30 + [1e6, 3e6, 9e6] + [5e6] * 30, optimizer=lambda step: step >= 30) == []


def test_updates_that_stop_are_a_warning(tmp_path):
    assert warnings_for(tmp_path, [2.3] * 100, change=lambda step: 0.01 * (step < 3)) == ["small_update"]


def test_a_mistyped_measure_is_an_error_in_sql_too(rising_rate):
    with pytest.raises((duckdb.Error, dumpdb.QueryError), match="no measure los"):
        rising_rate.sql("FROM trend('los')").fetchall()


def test_an_effect_is_folded_into_its_cause(findings):
    assert "vanishing_gradient" not in findings["dead_units"]
    assert "It explains no_gradient and vanishing_gradient." in findings["dead_units"]["dead_units"].message


def test_the_forecast_is_near_the_truth(db, tmp_path):
    """The loss of this one overflows at step 189."""
    with duckdb.connect(shutil.copy(db.path, tmp_path)) as cut:
        cut.execute("DELETE FROM stored_vitals WHERE step > 60")
        asking = "SELECT regexp_extract(message, 'about ([0-9]+) steps', 1)::INTEGER FROM health(dump := ?)"
        ((steps,),) = cut.execute(f"{asking} WHERE rule LIKE '%divergence'", ["diverges_linear_sgd"]).fetchall()
    assert 100 < steps < 170


def test_sql_python_and_the_command_agree(db, cli):
    name = "diverges_transformer_adam_float16"
    with duckdb.connect(db.path, read_only=True) as stock:
        expected = stock.execute("FROM health(dump := ?)", [name]).fetchall()
    assert [tuple(row.values()) for row in db.health(dump=name)] == expected
    result = cli("health", "--db", db.path, "--dump", name, "--format", "json")
    assert [tuple(row.values()) for row in support.json_rows(result)] == expected
    assert [(row[1] == "note", row[2]) for row in expected] == sorted((row[1] == "note", row[2]) for row in expected)


@pytest.mark.parametrize(("name", "status"), [("ok_gan", 0), ("left_out_variable", 0), ("headroom", 1)])
def test_the_check_fails_on_a_warning_alone(db, cli, name, status):
    assert cli("health", "--db", db.path, "--dump", name).exit_code == 0
    assert cli("health", "--db", db.path, "--dump", name, "--check").exit_code == status


@pytest.mark.parametrize(
    ("archive", "root", "said"),
    [
        ("verdicts", "dumps/ok_action_mask", "no magnitudes"),
        ("causes", "no_bad_values", "the rules need at least 10"),
        ("tfdbg", "dumps/2.22.0/nan_chain", "no steps of training"),
    ],
)
def test_a_dump_that_cannot_tell_does_not_pass(cli, archive, root, said):
    result = cli("health", "--check", "--format", "json", "--from", support.unpacked(archive) / root)
    (row,) = support.json_rows(result)
    assert (result.exit_code, row["rule"], row["subject"]) == (1, "cannot_tell", None)
    assert said in row["message"] and "cannot be ruled out" in result.stderr


def test_a_recording_that_is_cut_short_does_not_pass(tmp_path):
    root = shutil.copytree(support.unpacked("health") / "ok_gan", tmp_path / "cut")
    (vitals,) = root.glob("*.vitals.*")
    vitals.write_bytes(vitals.read_bytes()[:-100])
    assert not support.ingest(root).health().passes_check


def test_thresholds_can_be_changed(db):
    def found(**thresholds):
        return [(row.severity, row.threshold) for row in db.health(dump="headroom", thresholds=thresholds)]

    assert found() == [("warning", 3)]
    assert found(headroom=0.5) == [("note", 5)]
    assert found(**{"headroom": float("-inf"), "headroom.note": 0.1}) == []


def test_a_changed_threshold_is_enough_for_a_warning(db):
    """With its default threshold, the rule would also need a loss that is stuck."""
    (row,) = db.health(dump="ok_memorises", thresholds={"dead_units": 0.5})
    assert (row.rule, row.severity, row.threshold) == ("dead_units", "warning", 0.5)


@pytest.mark.parametrize(
    ("given", "said"), [("dead=1", "no rule dead"), ("dead_units", "not a number"), ("headroom=nan", "not a number")]
)
def test_a_wrong_threshold_is_refused(rising_rate, cli, given, said):
    for command, program in (("health", []), ("run", ["-m", "this"])):
        result = cli(command, "--threshold", given, *program)
        assert result.exit_code == 2 and said in result.stderr


def test_a_users_rule_is_folded_and_sorted_in(rising_rate, cli, tmp_path):
    text = "-- Mine.\r\nSELECT dump, step, subject, 'Big.' AS message FROM trend('norm') WHERE step >= 150; -- The end"
    (tmp_path / "my rule.sql").write_text(text, encoding="utf-8-sig")
    rows = support.json_rows(cli("health", "--rule", "my rule.sql", "--format", "json"))
    assert [row["rule"] for row in rows] == ["large_update", "my rule", "fast_divergence"]
    assert (rows[1]["step"], rows[1]["message"]) == (150, "Big. 2 more subjects have the same problem.")
    assert len(rising_rate.health(rules=[support.PROJECT / "examples" / "slow_head.sql"])) == 2


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "cannot be read"),
        ("", "one SELECT"),
        ("DROP TABLE edges", "one SELECT"),
        ("SELEC 1", "syntax error"),
        ("SELECT step FROM vitals", "no dump and no message"),
        ("SELECT dump, step, '' AS message, 'fatal' AS severity FROM vitals", "and not fatal"),
    ],
)
def test_a_wrong_rule_is_refused_by_name(rising_rate, cli, tmp_path, text, said):
    if text is not None:
        (tmp_path / "mine.sql").write_text(text)
    result = cli("health", "--rule", "mine.sql")
    assert result.exit_code == 2 and said in result.stderr and "mine.sql" in result.stderr


def test_why_says_that_health_has_a_warning(rising_rate, cli):
    result = cli("why", "--check")
    assert result.exit_code == 0
    assert "dumpdb health warns" in result.stderr and "Step 103, large_update" in result.stderr
    assert [row.step for row in rising_rate.why().warnings] == [103, 182]


def test_a_verdict_of_divergence_cites_the_findings():
    db = support.ingest(support.unpacked("verdicts") / "dumps" / "sgd_diverge")
    found, alone = db.why(), db.why(cites_health=False)
    assert alone.verdict_text == found.verdict_text and not alone.warnings
    assert found[0].kind == "divergence"
    assert "Step 2, fast_divergence: The loss grew from 441 at step 0" in found.story


def test_a_layers_norm_is_that_of_its_variables_together(rising_rate):
    (layer,) = [row.value for row in rising_rate.trend("norm", layer="second") if row.step == 50]
    parts = {
        row.subject: row.value for row in rising_rate.trend("norm", layer="second", per="variable") if row.step == 50
    }
    assert list(parts) == ["net/second/bias", "net/second/kernel"]
    assert layer**2 == pytest.approx(sum(value**2 for value in parts.values()))


def test_trend_prints_every_step_and_draws_each_layer(rising_rate, cli, tmp_path):
    result = cli("trend", "gradient_norm", "--format", "csv", "--plot", "a.svg")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    assert [(row["subject"], int(row["step"])) for row in rows] == [
        (layer, step) for layer in ("first", "second", "head") for step in range(183)
    ]
    texts = {text.strip() for text in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()}
    assert {"first", "second", "head", "gradient_norm", "step"} <= texts


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["gradient"], "It has: gradient_norm, headroom"),
        (["norm", "--layer", "sec"], "These do: first, second, head."),
        (["--plot", "a.doc"], "Give one that ends in .svg"),
    ],
)
def test_trend_says_what_there_is(rising_rate, cli, arguments, said):
    result = cli("trend", *arguments)
    assert result.exit_code == 2 and said in result.stderr


def test_every_rule_has_a_plain_text_case(db):
    cases = (support.PROJECT / "tests" / "sql" / "health_rules.test").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^== (.+)", cases) == [rule for (rule,) in support.rows(db, "SELECT rule FROM health_rules")]


@pytest.mark.parametrize(
    ("curve", "idle_unit", "active_unit"),
    [
        ("rectified", [0, 0, 0, 0, 0], [0, 0, 0, 0, 0.1]),
        ("tanh", [-1, 0.99, 1, -0.99, 0], [1, 1, 1, 0.97, 0]),
        ("sigmoid", [0, 1, 0.005, 0.995, 0.5], [0, 0, 1, 0.985, 0.5]),
    ],
)
def test_idle_units_are_told_from_active_ones(curve, idle_unit, active_unit):
    samples = np.array([idle_unit, idle_unit, active_unit]).T
    assert count_idle_units(samples, curve, NUMPY_REDUCTIONS) == 2


def test_the_monitor_and_sql_agree_on_when_a_level_is_raised(db):
    assert support.rows(db, "SELECT (_core_growth_factors()).raised") == [(SURGE_FACTOR,)]


def test_the_monitor_asks_seldom_unless_a_level_surges_and_tells_once(monkeypatch, capsys):
    clock, asked = [0.0], []
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr("_thread.start_new_thread", lambda work, arguments: work(*arguments))

    def ask():
        asked.append(clock[0])
        clock[0] += 1
        return [
            HealthFinding("warning", "divergence", 7, "It grows."),
            HealthFinding("note", "dead_units", 3, "Some died."),
        ]

    monitor = HealthMonitor(ask)
    for tick in range(1, 1000):
        clock[0] += 2
        monitor.update(10 * tick, {"loss": 1 if clock[0] < 1000 else 10})
    assert len(asked) < 20 and any(1000 <= time <= 1003 for time in asked)
    assert capsys.readouterr().err.split() == ["dumpdb:", "Warning:", "It", "grows."]
