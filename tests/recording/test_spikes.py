"""Spikes as the recorder's core finds them, on losses that are written out, and as `health` finds them again."""

import math

import numpy as np
import pytest

from dumpdb.recording.adapter import NORMS, MetricKey, Segment, StepMetrics
from dumpdb.recording.incidents import spikes
from tests import support
from tests.recording.fake_adapter import WEIGHT, Job, Step


def keys_of(optimizer):
    return (
        MetricKey("loss", "loss"),
        MetricKey(optimizer, "learning_rate", variable=optimizer),
        *(MetricKey(WEIGHT, norm, "layer", WEIGHT) for norm in NORMS),
    )


def falling(count=300, noise=0.03, seed=0):
    """Returns a loss that falls from 4 to 0.5."""
    return (0.5 + 3.5 * np.exp(-np.arange(count) / 15)) * np.random.default_rng(seed).lognormal(0, noise, count)


def changed(values, **at):
    """Returns a copy with other values from some steps on: `at_150=[9, 8]` sets steps 150 and 151."""
    values = np.array(values, float)
    for name, new in at.items():
        start = int(name.removeprefix("at_"))
        values[start : start + len(new)] = new
    return values


def job_with(directory, losses, updates=0.01, rates=0.1, gradients=None, epoch=0, optimizers=None, **options):
    """Returns a job whose steps report the given numbers. Its replays fail, so its samples have no losses."""
    job = Job(directory, **options)
    job.adapter.on_replay = lambda: 1 / 0
    columns = np.broadcast_arrays(losses, rates, 1, np.abs(losses) if gradients is None else gradients, updates)
    for step, (loss, rate, *norms) in enumerate(zip(*columns, strict=True)):
        numbers = np.array([loss, rate, *(norm**2 for norm in norms)], np.float32).astype(float)
        segment = Segment([Step(1.0)], trains=True, epoch=epoch, batch=None if epoch is None else step)
        job.recorder.on_segment(segment, StepMetrics(keys_of(optimizers[step] if optimizers else "sgd"), numbers))
    return job


def found(job):
    """Returns the steps of the spikes with their faults, and the findings of health on them."""
    findings = [(row.rule, row.severity, row.step) for row in job.db.health() if row.rule.startswith("loss_s")]
    return support.rows(job.db, "SELECT step, fault FROM spikes()"), findings


LARGE_UPDATE = changed(np.full(300, 0.01), at_149=[0.5])
DAMAGED = changed(falling(), at_150=np.linspace(3, 0.5, 40))
CASES = {
    "one bad batch": ({"losses": changed(falling(), at_150=[9])}, "spike_batch"),
    "three bad batches": ({"losses": changed(falling(), at_150=[9, 8, 9])}, "spike_batch"),
    "a small rise of a smooth loss": ({"losses": changed(falling(noise=0.01), at_150=[0.9])}, "spike_batch"),
    "a negative loss": ({"losses": changed(falling() - 2, at_150=[9]), "gradients": LARGE_UPDATE[::-1]}, "spike_batch"),
    "a loss that has fallen steeply": (
        {"losses": changed(8 * 0.85 ** (np.arange(300.0) - 50).clip(0), at_150=[0.9])},
        "spike_batch",
    ),
    "the last step": ({"losses": changed(falling(151), at_150=[9])}, "spike_batch"),
    "a jump of the rate": (
        {"losses": DAMAGED, "updates": LARGE_UPDATE, "rates": 10 * LARGE_UPDATE},
        "spike_learning_rate",
    ),
    "a large gradient": ({"losses": DAMAGED, "updates": LARGE_UPDATE, "gradients": LARGE_UPDATE}, "spike_gradient"),
}
QUIET = {
    "a falling loss": {"losses": falling()},
    "a heavy tail": {"losses": falling(2000, noise=1)},
    "a regular pattern": {"losses": falling() + 5 * (np.arange(300) % 16 == 0)},
    "the first reward": {"losses": changed(falling() / 1000, at_150=[3]), "epoch": None},
    "no threshold": {"losses": changed(falling(), at_150=[9]), "health": {"thresholds": {"loss_spike": "inf"}}},
}
SHIFTS = {
    "a change of task": {"losses": DAMAGED},
    "a task that is soon learned": {"losses": changed(falling(), at_150=0.5 + 8 * 0.7 ** np.arange(30))},
    "a new optimizer": {"losses": DAMAGED, "updates": LARGE_UPDATE, "optimizers": ["adam"] * 149 + ["sgd"] * 151},
    "a warm restart": {
        "losses": DAMAGED,
        "updates": LARGE_UPDATE,
        "rates": changed(np.linspace(0.1, -0.09, 300), at_149=[0.1] * 151),
    },
}


@pytest.mark.parametrize("name", CASES)
def test_a_spike_is_an_incident_and_a_warning(name, tmp_path):
    series, fault = CASES[name]
    job = job_with(tmp_path, **series).end()
    assert found(job) == ([(150, fault)], [("loss_spike", "warning", 150)])
    assert job.incidents("trigger, outcome") == [("spike", "finite")] and job.db.why().passes_check


@pytest.mark.parametrize("name", [*QUIET, *SHIFTS])
def test_these_are_no_spike(name, tmp_path):
    job = job_with(tmp_path, **(QUIET | SHIFTS)[name]).end()
    assert job.incidents() == []
    if name != "no threshold":
        assert found(job)[1] == [("loss_shift", "note", 150)] * (name in SHIFTS)


def test_the_recorder_and_health_agree_on_random_trainings(tmp_path):
    random = np.random.default_rng(0)
    count = 6000
    noise = np.repeat(random.choice([0.02, 0.1, 0.5], count // 200), 200)
    losses = (0.05 + 4 * np.exp(-np.arange(count) / 10)) * random.lognormal(0, noise)
    updates = random.lognormal(-4, 0.2, count)
    for step in random.choice(count - 30, 110, replace=False):
        length = random.choice([1, 1, 2, 5, 20])
        losses[step : step + length] += random.lognormal(0, 1.5) * random.uniform(0.4, 1.6) ** np.arange(length).clip(
            0, 4
        )
        updates[step - random.integers(1, 14)] *= random.choice([1, 1, 2, 20])
    rates = np.repeat(random.choice([0.01, 0.1], count // 150), 150)
    job = job_with(tmp_path, losses, updates, rates, losses * random.lognormal(0, 1, count), values_mb=0).end()
    in_sql = """
        WITH
        recorded AS (FROM _health_training_metrics('stored_dumps')),
        dumped AS (SELECT *, 0::UBIGINT AS training_id FROM vitals LIMIT 0),
        norms AS (FROM _health_variable_norms('recorded', 'dumped')),
        metrics AS (FROM _health_other_metrics('recorded', 'dumped')),
        summaries AS MATERIALIZED (FROM _health_step_summaries('norms', 'metrics')),
        history AS MATERIALIZED (FROM _health_loss_history('summaries')),
        observations AS (FROM _health_observations('stored_dumps')),
        trainings AS (FROM _health_trainings('recorded'))
        SELECT step, update_step, rule
        FROM _health_evaluate_loss_spike('history', 'summaries', 'trainings', 'observations', 'health_rules')
        ORDER BY step
    """
    jumps = support.rows(job.db, in_sql)
    incidents = support.rows(job.db, "SELECT step, update_step, 'loss_spike' FROM stored_incidents ORDER BY step")
    assert incidents == [jump for jump in jumps if jump[2] == "loss_spike"]
    assert len(jumps) > len(incidents) > 15 and 0 < sum(update is None for _, update, _ in incidents) < len(incidents)


def test_a_running_job_waits_for_the_later_losses(tmp_path):
    job = job_with(tmp_path, DAMAGED[:151])
    job.recorder.on_checkpoint()  # It writes the vitals.
    assert found(job) == ([], [])


def test_growth_that_ends_in_a_nan_is_left_to_the_verdict_on_that(tmp_path):
    losses = changed(falling(154), at_150=[9, 900, 9e9, math.inf])
    assert job_with(tmp_path, losses).end().incidents("step, trigger") == [(153, "loss")]


def test_spikes_are_limited_in_number_and_in_the_time_for_replays(tmp_path, monkeypatch):
    monkeypatch.setattr(spikes, "MAX_INCIDENTS", 3)
    monkeypatch.setattr(spikes, "_FREE_SECONDS", -1)
    job = job_with(tmp_path, falling(700) + 9 * (np.arange(700) % 100 == 50)).end()
    assert job.incidents("step, repeats") == [(50, 0), (150, 0), (250, 4)]
    assert "used up their share of the time" in job.db.why(incident=0)[0].caveat


def test_the_verdict_says_whether_the_loss_came_back(tmp_path):
    lasting = changed(falling(), at_150=[3] * 150)
    stories = [
        job_with(tmp_path / name, losses, LARGE_UPDATE, 10 * LARGE_UPDATE).end().db.why(incident=0).story
        for name, losses in {"back": DAMAGED, "lasting": lasting}.items()
    ]
    assert "the update of step 149. That was 50 times the usual size. It moved `layer` most, by 50%" in stories[0]
    assert "`sgd` jumped from 0.1 to 5." in stories[0] and "The loss came back after 39 steps." in stories[0]
    assert "has not come back: 149 steps later it is about 3." in stories[1]
    assert "Resume from a checkpoint of step 149 or earlier." in stories[1]


def test_why_in_sql_gives_the_same_row(tmp_path):
    db = job_with(tmp_path, changed(falling(), at_150=[9])).end().db
    verdict = db.why(incident=0)
    assert db.sql("FROM why(incident := 0)").fetchall() == [tuple(verdict[0][name] for name in verdict.columns)]


def test_commands_see_the_latest_steps_of_a_running_job(tmp_path, cli):
    job = job_with(tmp_path / "job", falling(100))
    job.recorder.on_checkpoint()
    assert cli("ingest", "job").exit_code == 0
    for step, loss in enumerate(changed(falling(), at_150=[9])[100:], 100):
        segment = Segment([Step(1.0)], trains=True, epoch=0, batch=step)
        job.recorder.on_segment(segment, StepMetrics(keys_of("sgd"), np.array([loss, 0.1, 1, loss**2, 1e-4])))
    job.recorder.on_checkpoint()
    findings = support.json_rows(cli("health", "--format", "json"))
    assert [(row["rule"], row["step"]) for row in findings if row["severity"] == "warning"] == [("loss_spike", 150)]
    assert support.json_rows(cli("trend", "loss", "--format", "json"))[-1]["step"] == 299
    assert cli("report", "page.html").exit_code == 0
    assert "the loss spikes to 9" in (tmp_path / "page.html").read_text(encoding="utf-8")
