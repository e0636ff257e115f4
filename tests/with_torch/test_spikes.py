"""Loss spikes in PyTorch jobs: the rows, the kept batch, the alerts, and that the job stays as it is."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dumpdb
from tests.trainings import in_child
from tests.with_torch.recorded import everything_of, plain, recorded

BAD_ROWS = [485, 490]


def regression(loader=True, bad_rows=BAD_ROWS, accumulation=1, width=16, on_step=lambda step, optimizer: None):
    features = torch.randn(1280, 4)
    targets = features.sum(1, keepdim=True) + 0.1 * torch.randn(1280, 1) + 3
    targets[bad_rows] += 200
    rows = TensorDataset(features, targets)
    model = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.01), nn.Linear(width, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.3 / width)
    size = 16 // accumulation
    by_hand = ((features[start : start + size], targets[start : start + size]) for start in range(0, 1280, size))
    for number, (x, y) in enumerate(DataLoader(rows, size) if loader else by_hand, 1):
        nn.functional.mse_loss(model(x), y).backward()
        if number % accumulation == 0:
            on_step(number // accumulation - 1, optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
            optimizer.zero_grad()
    return everything_of(model)


def culprits(job):
    return job.rows("SELECT step, fault, list_sort([one.dataset_index FOR one IN culprits]) FROM spikes()")


def test_the_rows_are_named_the_batch_is_kept_and_the_job_is_unchanged(tmp_path):
    rows = tmp_path / "alerts.jsonl"
    job = recorded(regression, tmp_path / "job", on_alert=f"cat >> {rows}")
    assert job.result == plain(regression).result and not job.is_harmed
    assert culprits(job) == [(30, "spike_rows", BAD_ROWS)] and "rows 485, 490 of the dataset `rows`" in job.said
    assert job.rows("SELECT count(loss), min(dataset_index), max(dataset_index) FROM samples") == [(16, 480, 495)]
    assert job.rows("SELECT tensor_name, shape, max > 190 FROM data JOIN incidents USING (run) ORDER BY 1") == [
        ("batch.0:0", [16, 4], False),
        ("batch.1:0", [16, 1], True),
    ]
    incident, warning = map(json.loads, rows.read_text().splitlines())
    assert (incident["alert"], incident["step"], incident["outcome"]) == ("incident", 30, "finite")
    assert "rows 485, 490" in incident["verdict"] and (warning["alert"], warning["rule"]) == ("warning", "loss_spike")


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("program", "options"),
    [
        (partial(regression, width=4096), {"memory_mb": 0.5}),
        (partial(regression, loader=False), {}),
        (partial(regression, accumulation=2), {}),
    ],
    ids=["no whole snapshot", "rows by hand", "accumulation"],
)
def test_other_loops(program, options, tmp_path):
    job = recorded(program, tmp_path / "job", **options)
    assert culprits(job) == [(30, "spike_rows", BAD_ROWS)]
    assert ("later weights" in job.said) == bool(options)


@pytest.mark.slow
def test_two_bad_batches_in_a_row_are_one_spike(tmp_path):
    job = recorded(partial(regression, bad_rows=[485, 500]), tmp_path / "job")
    assert culprits(job) == [(30, "spike_rows", [485, 500])]
    assert job.rows("SELECT step, count(*) FROM samples GROUP BY step ORDER BY step") == [(30, 16), (31, 16)]


def language_model():
    """Its scores for one batch take 2 MB."""
    tokens = (torch.arange(32) + torch.randint(0, 8, (800, 1))) % 8
    tokens[603] = torch.randint(8, 2000, (32,))
    model = nn.Sequential(nn.Embedding(2000, 8), nn.Linear(8, 2000))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for batch in DataLoader(tokens, 8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()


def test_the_losses_of_samples_need_no_room_for_the_scores(tmp_path):
    assert culprits(recorded(language_model, tmp_path / "job", values_mb=0.5)) == [(75, "spike_rows", [603])]


def test_a_jump_of_the_rate_is_the_fault_of_the_state(tmp_path):
    def on_step(step, optimizer):
        optimizer.param_groups[0]["lr"] = 3.0 if step == 60 else 0.02

    def program():
        alerts = []
        with dumpdb.record(tmp_path / "job", on_alert=alerts.append) as recording:
            regression(bad_rows=[], on_step=on_step)
        return alerts, recording.database.why(incident=0).story

    torch.manual_seed(0)
    alerts, story = in_child(program)
    assert "The state is at fault" in story and "the update of step 60." in story and "jumped from 0.02 to 3." in story
    assert [alert["step"] for alert in alerts if alert["alert"] == "incident"] == [61]


@pytest.mark.slow
def test_a_nan_is_sent_while_the_job_runs_and_only_once(tmp_path):
    def program():
        alerts, seen = [], []

        def on_step(step, optimizer):
            seen.append(len(alerts))
            if step == 5:
                optimizer.param_groups[0]["params"][0].grad.fill_(torch.nan)

        with dumpdb.record(tmp_path / "job", on_alert=alerts.append):
            regression(on_step=on_step)
        return [(alert["alert"], alert["step"], alert["outcome"]) for alert in alerts], seen[-1]

    assert in_child(program) == ([("incident", 5, "spoiled")], 1)


def boundary_value_problem(nan_in_call=None):
    """Trains with Adam, and then with a line search that overshoots by orders of magnitude."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1)).double()
    grid = torch.linspace(0, 1, 24).double()[:, None].requires_grad_()
    losses = []

    def closure():
        model.zero_grad()
        (slope,) = torch.autograd.grad((grid * (1 - grid) * model(grid)).sum(), grid, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), grid, create_graph=True)
        loss = (curvature + 10 * torch.sin(3 * torch.pi * grid)).square().mean()
        if len(losses) == nan_in_call:
            loss = (-loss).sqrt()
        loss.backward()
        losses.append(loss.item())
        return loss

    adam = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        adam.step(closure)
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=20, line_search_fn="strong_wolfe")
    for _ in range(4):
        lbfgs.step(closure)
    return losses


def test_the_trials_of_a_line_search_are_no_spikes(tmp_path):
    job = recorded(boundary_value_problem, tmp_path / "job")
    losses = job.result
    assert losses == plain(boundary_value_problem).result and max(losses[21:]) > 10 * losses[0]
    assert job.rows("SELECT count(*) FROM vitals WHERE measure = 'trial'") == [(len(losses) - 20 - 4,)]
    assert job.rows("FROM incidents") == [] and job.rows("FROM health() WHERE severity = 'warning'") == []


@pytest.mark.slow
def test_a_nan_in_a_trial_is_an_incident(tmp_path):
    job = recorded(partial(boundary_value_problem, nan_in_call=25), tmp_path / "job")
    assert job.rows("SELECT min(step) FROM incidents") == [(25,)]
