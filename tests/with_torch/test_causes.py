"""The verdict names what the user has to change: the function, the library's line, the state or the refused value."""

import copy
import importlib
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.trainings import fault_line
from tests.with_torch.recorded import recorded

NAN = float("nan")
BAD_STEP = 3


def fit(model, loss_at, optimizer=None, steps=6):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        loss = loss_at(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def facts(outcome, *names):
    return tuple(outcome.verdict[name] for name in names)


def test_labels_that_are_all_ignored_are_blamed_and_not_the_division(tmp_path):
    def program():
        model, labels = nn.Linear(4, 5), torch.randint(5, (6, 8))
        labels[BAD_STEP] = -100

        def loss_at(step):
            total = functional.cross_entropy(model(torch.randn(8, 4)), labels[step], reduction="sum")
            return total / (labels[step] != -100).sum()

        fit(model, loss_at)

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "fault", "public_function", "step") == ("ignored_labels", "cross_entropy", BAD_STEP)
    assert "every label of the batch is the ignore index -100" in outcome.said
    assert "epsilon" not in outcome.said


@pytest.mark.slow
def test_a_label_on_a_masked_logit_is_the_fault_of_the_loss(tmp_path):
    def program():
        model, labels = nn.Linear(4, 6), torch.randint(4, (6, 8))
        labels[BAD_STEP, 5] = 5

        def loss_at(step):
            logits = model(torch.randn(8, 4)).masked_fill(torch.arange(6) >= 4, -torch.inf)
            return functional.cross_entropy(logits, labels[step])  # FAULT

        fit(model, loss_at)

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "fault", "source_line", "by_design") == ("masked_label", fault_line(program), False)
    assert "for the label 5" in outcome.verdict["cause"]


@pytest.mark.slow
def test_a_boolean_padding_mask_gets_no_advice_on_mask_constants(tmp_path):
    def program():
        model = nn.MultiheadAttention(8, 2, batch_first=True)

        def loss_at(step):
            x, padding = torch.randn(4, 5, 8), torch.zeros(4, 5, dtype=torch.bool)
            padding[2] = step == BAD_STEP
            return model(x, x, x, key_padding_mask=padding)[0].square().mean()

        fit(model, loss_at)

    outcome = recorded(program, tmp_path)
    assert outcome.verdict["fault"] == "boolean_mask"
    assert "finite number" not in outcome.verdict["cure"]


def test_an_op_in_a_library_gets_that_line_too_and_the_update_that_led_to_it(tmp_path):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "kernels.py").write_text(
        "import torch\ndef score(x, raw):\n    return (x / torch.nn.functional.softplus(raw)).cos().mean()\n"
    )

    def program():
        sys.path.insert(0, str(folder))
        kernels = importlib.import_module("kernels")
        model = nn.ParameterDict({"raw": torch.zeros(1)})
        optimizer = torch.optim.Adam(model.parameters(), 1000)
        fit(model, lambda _: kernels.score(torch.linspace(0.1, 1, 8), model["raw"]), optimizer)  # FAULT

    outcome = recorded(program, tmp_path / "recording")
    assert facts(outcome, "source_line", "library_line", "fault") == (fault_line(program), 3, "large_update")
    assert outcome.verdict["library_text"].startswith("return (x / ")
    assert "at a learning rate of 1000" in outcome.verdict["cause"]
    assert "kernels.py:3" in outcome.said
    assert "Its divisor is computed from the variable `raw` alone (-1000)." in outcome.verdict["evidence"]


@pytest.mark.slow
def test_the_zeros_of_a_divisor_are_followed_back_to_a_variable(tmp_path):
    def program():
        model = nn.Linear(4, 3)
        model.weight.data[1] = 0

        def loss_at(_):
            lengths = (model.weight * torch.rand(4)).norm(dim=1)
            return (model(torch.randn(8, 4)) / lengths).mean()

        fit(model, loss_at)

    evidence = recorded(program, tmp_path).verdict["evidence"]
    assert evidence == "The zeros in its divisor go back to the variable `weight` (0 in 4 of 12 elements)."


@pytest.mark.slow
def test_a_module_that_is_given_a_closure_over_the_graph_is_replayed(tmp_path):
    class Average(nn.Module):
        def forward(self, function):
            return sum(function(point) for point in (1.0, 2.0)).mean()

    def program():
        model, average = nn.Linear(4, 1), Average()

        def loss_at(step):
            guess = model(torch.randn(8, 4)).exp() * (step != BAD_STEP)
            return average(lambda point: (guess * point).log())  # FAULT

        fit(model, loss_at)

    assert facts(recorded(program, tmp_path), "op_type", "source_line") == ("log", fault_line(program))


@pytest.mark.slow
def test_a_parameter_that_training_moves_out_of_range_is_named(tmp_path):
    def program():
        model = nn.ParameterDict({"sigma": torch.tensor(0.025)})
        fit(model, lambda _: (torch.randn(4) + model["sigma"].log()).mean())

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "kind", "fault") == ("op", "unconstrained_parameter")
    assert "Training moved the variable `sigma` to -0.00" in outcome.verdict["cause"]


@pytest.mark.parametrize(
    ("value", "is_loaded", "fault"),
    [(NAN, False, "initial_value"), (NAN, True, "loaded_value"), (1e30, False, "huge_initial_value")],
)
def test_a_weight_that_was_bad_before_training_is_a_bad_state(tmp_path, value, is_loaded, fault):
    def program():
        model = nn.Linear(4, 2)
        state = copy.deepcopy(model.state_dict()) if is_loaded else model.state_dict()
        state["bias"][1] = value
        if is_loaded:
            model.load_state_dict(state)  # FAULT
        fit(model, lambda _: model(torch.randn(8, 4)).square().mean())

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "kind", "fault", "variable") == ("state", fault, "bias")
    assert (outcome.verdict["source_line"] == fault_line(program)) == is_loaded
    assert (outcome.directory / "last_good.pt").exists() == (value is not NAN)


@pytest.mark.slow
def test_a_checkpoint_with_a_nan_that_is_loaded_later_is_not_taken_for_data(tmp_path):
    def program():
        model = nn.Linear(4, 2)
        fit(model, lambda _: model(torch.randn(8, 4)).square().mean())
        state = {"weight": torch.tensor([[NAN] * 4] * 2), "bias": torch.zeros(2)}
        model.load_state_dict(state)  # FAULT

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "kind", "variable", "source_line") == ("state", "weight", fault_line(program))
    assert all(tensor.isfinite().all() for tensor in torch.load(outcome.directory / "last_good.pt").values())


@pytest.mark.slow
def test_statistics_that_a_skipped_step_spoils_are_named(tmp_path):
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=16)
        for step in range(6):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(8, 4) * (1e6 if step == BAD_STEP else 1)).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        model.eval()(torch.randn(8, 4)).mean().item()

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "variable", "step") == ("1.running_mean", BAD_STEP)
    assert "does not undo what the step wrote to `1.running_mean`" in outcome.said
    assert "The state is clean" not in outcome.said


@pytest.mark.slow
def test_a_buffer_that_an_applied_update_spoils_is_not_said_to_be_skipped(tmp_path):
    class Tracked(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.register_buffer("log_scale", torch.zeros(4))

        def forward(self, x):
            self.log_scale.add_(x.detach().mean(0).log())
            return super().forward(x)

    def program():
        model = Tracked()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(6):
            optimizer.zero_grad()
            model(torch.rand(8, 4) - float(step == BAD_STEP)).square().mean().backward()
            optimizer.step()

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "variable", "step") == ("log_scale", BAD_STEP)
    assert "update was skipped" not in outcome.said


def at_bad_step(step, tensor, index, value):
    if step == BAD_STEP:
        tensor[index] = value
    return tensor


def embed(model, step):
    return model["table"](at_bad_step(step, torch.randint(50, (8, 6)), (2, 1), 50)).mean()


def classify(model, step):
    return functional.cross_entropy(model["head"](torch.randn(8, 4)), at_bad_step(step, torch.randint(3, (8,)), 5, 3))


def round_up(model, step):
    nudge = at_bad_step(step, torch.zeros(8, 3), 4, 1 + 2e-7)
    return functional.binary_cross_entropy(model["head"](torch.randn(8, 4)).sigmoid().maximum(nudge), torch.ones(8, 3))


def score(model, step):
    scale = model["head"](torch.randn(8, 4)).exp() * at_bad_step(step, torch.ones(8, 1), 6, 0)
    return -torch.distributions.Normal(0, scale).log_prob(torch.ones(8, 3)).mean()


def factor(model, step):
    z = model["head"](torch.randn(8, 4))
    return torch.linalg.cholesky(z.T @ z + (-100 if step == BAD_STEP else 1) * torch.eye(3)).sum()


@pytest.mark.parametrize(
    ("loss_at", "fault", "words", "sample"),
    [
        (embed, "id_out_of_range", "got the id 50, which is outside 0 to 49", 2),
        (classify, "label_out_of_range", "`cross_entropy` got the label 3, which is outside 0 to 2", 5),
        (round_up, "probability_rounding", "got the probability 1.0000002", 4),
        (score, "failed_check", "fails on the value 0", 6),
        (factor, "not_positive_definite", "not positive definite", None),
    ],
)
def test_an_error_names_the_op_the_value_and_the_sample(tmp_path, loss_at, fault, words, sample):
    def program():
        model = nn.ModuleDict({"table": nn.Embedding(50, 4), "head": nn.Linear(4, 3)})
        fit(model, lambda step: loss_at(model, step))

    outcome = recorded(program, tmp_path)
    assert outcome.error
    assert facts(outcome, "kind", "fault", "step", "sample") == ("error", fault, BAD_STEP, sample)
    assert words in outcome.verdict["cause"]


@pytest.mark.slow
def test_an_error_names_the_value_even_if_no_values_are_kept(tmp_path):
    def program():
        model = nn.ModuleDict({"table": nn.Embedding(50, 4)})
        fit(model, lambda step: embed(model, step))

    outcome = recorded(program, tmp_path, values_mb=0)
    assert facts(outcome, "fault", "sample") == ("id_out_of_range", None)
    assert "the id 50" in outcome.verdict["cause"]


@pytest.mark.slow
def test_an_op_in_a_module_that_refuses_a_nan_leads_to_where_the_nan_began(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            probabilities = super().forward(x / x.sum(1, keepdim=True)).sigmoid()  # FAULT
            return functional.binary_cross_entropy(probabilities, torch.ones(8, 1))

    def program():
        model = Model(4, 1)
        fit(model, lambda step: model(at_bad_step(step, 1 + torch.rand(8, 4), 2, 0)))

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "kind", "op_type", "source_line") == ("op", "div", fault_line(Model.forward))


def test_an_error_that_no_op_led_to_blames_none(tmp_path):
    def program():
        model = nn.Linear(4, 1)
        fit(model, lambda _: model(torch.randn(8, 4)).mean())
        model(torch.randn(8, 4)).exp()
        raise ValueError("the disk is full")

    assert facts(recorded(program, tmp_path), "kind", "node_name", "caveat") == ("error", None, None)


@pytest.mark.slow
def test_equal_singular_values_get_their_own_cure(tmp_path):
    def program():
        model = nn.Linear(4, 4)

        def loss_at(step):
            left, _, _ = torch.linalg.svd(model(torch.randn(4, 4)) * (step != BAD_STEP) + torch.eye(4))
            return (left * torch.arange(16.0).view(4, 4)).sum()

        fit(model, loss_at)

    assert recorded(program, tmp_path).verdict["fault"] == "equal_eigenvalues"


@pytest.mark.slow
def test_float16_state_of_adam_is_not_called_divergence(tmp_path):
    def program():
        model = nn.Linear(4, 1).half()
        fit(model, lambda _: model(torch.randn(8, 4).half()).mean() * 1e-3)

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "kind", "fault") == ("op", "float16_optimizer_state")
    assert "learning rate" not in outcome.verdict["cure"]


@pytest.mark.slow
def test_a_value_that_where_hides_from_the_loss_alone_gets_the_cure_for_that(tmp_path):
    def program():
        model = nn.Linear(4, 4)

        def loss_at(_):
            x = model(torch.randn(8, 4))
            return torch.where(x > 0, x.sqrt(), 0).mean()

        fit(model, loss_at)

    outcome = recorded(program, tmp_path)
    assert outcome.verdict["fault"] == "hidden_from_loss"
    assert "where keeps the bad value out of the loss" in outcome.verdict["evidence"]


@pytest.mark.slow
def test_a_ctc_target_that_is_too_long_is_named(tmp_path):
    def program():
        model = nn.Linear(4, 5)

        def loss_at(step):
            scores, targets = model(torch.randn(6, 2, 4)).log_softmax(2), torch.arange(16).view(2, 8) % 4 + 1
            return functional.ctc_loss(scores, targets, [6, 6], [3, 8 if step == BAD_STEP else 3])

        fit(model, loss_at)

    assert facts(recorded(program, tmp_path), "fault", "step") == ("target_too_long", BAD_STEP)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [NAN, torch.inf, -0.4])
def test_a_learning_rate_that_is_not_finite_or_negative_is_named(tmp_path, rate):
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def loss_at(step):
            optimizer.param_groups[0]["lr"] = rate if step >= BAD_STEP else 0.01
            return model(torch.randn(8, 4)).square().mean()

        fit(model, loss_at, optimizer, steps=150)

    assert recorded(program, tmp_path).verdict["fault"] == "invalid_learning_rate"


@pytest.mark.slow
def test_values_that_grow_from_layer_to_layer_are_shown(tmp_path):
    def program():
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(12)))
        for layer in model:
            nn.init.constant_(layer.weight, 1000)
        fit(model, lambda _: model(torch.rand(8, 4)).mean(), steps=1)

    outcome = recorded(program, tmp_path)
    assert outcome.verdict["fault"] == "growing_activations"
    assert "Values grow from layer to layer" in outcome.verdict["evidence"]


@pytest.mark.slow
def test_missing_targets_that_are_masked_after_the_loss_are_not_to_be_filled_in(tmp_path):
    def program():
        model, targets = nn.Linear(4, 1), torch.tensor([[1.0], [NAN], [2.0]])
        fit(model, lambda _: (model(torch.randn(3, 4)) - targets).square()[~targets.isnan()].mean())

    assert facts(recorded(program, tmp_path), "kind", "fault") == ("input", "hidden_from_loss")


@pytest.mark.slow
def test_gradients_that_are_not_cleared_after_a_skip_are_named(tmp_path):
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(20):
            model(at_bad_step(step, torch.randn(8, 4), 2, NAN)).mean().backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
                optimizer.zero_grad()

    assert "Call zero_grad after a skipped update too" in recorded(program, tmp_path).verdict["cure"]


@pytest.mark.slow
def test_a_stored_variance_below_zero_is_a_bad_state(tmp_path):
    def program():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
        model[1].running_var[2] = -0.5
        fit(model, lambda _: model(torch.randn(8, 4)).mean())

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "kind", "fault", "variable") == ("state", "negative_variance", "1.running_var")


@pytest.mark.slow
def test_noise_with_an_infinite_deviation_is_not_taken_for_data(tmp_path):
    def program():
        model = nn.Linear(4, 1)

        def loss_at(step):
            guess = model(torch.randn(8, 4))
            noise = torch.normal(0, torch.inf if step == BAD_STEP else 1, (8, 1))  # FAULT
            return (guess + noise).square().mean()

        fit(model, loss_at)

    assert facts(recorded(program, tmp_path), "kind", "source_line") == ("op", fault_line(program))


@pytest.mark.slow
def test_a_stall_has_a_verdict_though_its_cause_was_seen_before(tmp_path):
    def program():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(40):
            optimizer.zero_grad()
            loss = (model(torch.randn(8, 4)).exp() * (step != BAD_STEP and step < 10)).log().mean()  # FAULT
            loss.backward()
            if loss.isfinite():
                optimizer.step()

    assert facts(recorded(program, tmp_path), "outcome", "source_line") == ("spoiled", fault_line(program))


@pytest.mark.slow
def test_complex_weights_that_turn_nan_are_spoiled(tmp_path):
    def program():
        model = nn.ParameterDict({"modes": torch.ones(4, dtype=torch.cfloat)})

        def loss_at(step):
            spectrum = model["modes"] * torch.fft.fft(torch.randn(8, 4) * (step != BAD_STEP))
            return (spectrum.real**2 + spectrum.imag**2).sqrt().mean()  # FAULT

        fit(model, loss_at)

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "outcome", "variable", "source_line") == ("spoiled", "modes", fault_line(program))


@pytest.mark.slow
def test_a_divergence_that_ends_in_a_fused_op_is_a_divergence(tmp_path):
    def program():
        model = nn.Linear(4, 1, bias=False)
        x, target = torch.full((512, 4), 0.6), torch.zeros(512, 1)
        fit(model, lambda _: functional.mse_loss(model(x), target), torch.optim.SGD(model.parameters(), 1.2), steps=60)

    outcome = recorded(program, tmp_path)
    assert facts(outcome, "kind", "fault", "op_type") == ("divergence", "divergence", "mse_loss")
    assert "No input is large in this batch" in outcome.verdict["evidence"]
