"""Which bad values harm a PyTorch job and which do not, and which line the verdict blames."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from tests.trainings import fault_line
from tests.with_torch.recorded import batches, data, everything_of, network, plain, recorded, train

NAN, INF = float("nan"), float("inf")


def verdict_on(program, directory, **options):
    outcome = recorded(program, directory, **options)
    assert outcome.is_harmed, (outcome.said, outcome.error)
    return outcome.verdict | {"said": outcome.said}


def facts(verdict, *names):
    return tuple(verdict[name] for name in names)


def test_a_nan_in_the_data_is_named_by_key_epoch_batch_and_sample(tmp_path):
    def program():
        x, y = data()
        x[43, 2] = NAN
        model = network()
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader([{"pixels": row, "label": label} for row, label in zip(x, y, strict=True)], 2)
        for number, batch in enumerate(loader, 1):
            mse_loss(model(batch["pixels"].to("cpu", torch.float32)), batch["label"]).backward()
            if number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()

    verdict = verdict_on(program, tmp_path)
    assert facts(verdict, "kind", "step", "epoch", "batch", "first_bad_index") == ("input", 5, 0, 21, [1, 2])
    assert "sample 1 of input `pixels` holds NaN" in verdict["said"]


def test_an_op_that_spoils_the_data_before_training_is_the_cause(tmp_path):
    def program():
        x, y = data()
        x[43] = 0
        x = x / x.sum(1, keepdim=True)  # FAULT
        train(network(), x.float(), y)

    assert facts(verdict_on(program, tmp_path), "op_type", "source_line", "step") == ("div", fault_line(program), 5)


def test_a_fault_in_the_update_is_at_the_line_of_the_step(tmp_path):
    def program():
        model = nn.Sequential(nn.Linear(6, 1)).half()
        train(model, *(tensor.half() * 1e-3 for tensor in data()))

    verdict = verdict_on(program, tmp_path)
    assert facts(verdict, "op_type", "phase", "source_line") == ("addcdiv_", "update", fault_line(train))
    assert verdict["variable"] in ("0.weight", "0.bias")


def test_a_nan_loss_with_finite_gradients_is_harm(tmp_path):
    def loss_of(guess, target):
        return mse_loss(guess, target) + guess[target > 100].abs().mean()  # FAULT

    verdict = verdict_on(lambda: train(network(), *data(), loss_of), tmp_path)
    assert facts(verdict, "cause", "source_line", "step") == ("mean of no elements", fault_line(loss_of), 0)


def test_a_validation_loss_is_checked_and_belongs_to_no_step(tmp_path):
    def program():
        x, y = data()
        model = train(network(), x, y).eval()
        with torch.no_grad():
            total = sum(torch.log(model(features) - 100).mean() for features, _ in batches(x, y))  # FAULT
            print(f"{total:.3f}")
        train(model.train(), x, y)

    assert facts(verdict_on(program, tmp_path), "op_type", "source_line", "step") == ("log", fault_line(program), None)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "gathered", [sum, lambda losses: torch.stack(losses).cpu().numpy().mean()], ids=["sum", "numpy"]
)
def test_of_validation_losses_that_are_read_together_the_bad_batch_is_named(tmp_path, gathered):
    def program():
        x, y = data()
        model = train(network(), x, y).eval()
        x[20, 1] = NAN
        with torch.no_grad():
            losses = [mse_loss(model(rows), target) for rows, target in DataLoader(TensorDataset(x, y), 8)]
        print(float(gathered(losses)))

    outcome = recorded(program, tmp_path)
    assert "validation batch 2 (outside any training step; all count from 0): sample 4 of input `rows`" in outcome.said
    assert outcome.rows("SELECT nan_count FROM data WHERE node_name = 'rows' ORDER BY run DESC")[0] == (1,)


def _train_with_a_test(spoiled, then, epochs=1):
    (x, y), model = data(), nn.Sequential(nn.Linear(6, 1))
    x[spoiled] = NAN
    optimizer = torch.optim.Adam(model.parameters())
    for features, target in batches(x, y, 1)[:5] + batches(x[40:], y[40:], epochs):
        loss = mse_loss(model(features), target)
        if then == "break" and not torch.isfinite(loss):
            break
        if torch.isfinite(loss):
            loss.backward()
            optimizer.step()
    return "ended"


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("spoiled", "then", "epochs", "result"),
    [(43, "break", 1, "ended"), (slice(40, None), "continue", 2, "ended"), (slice(40, None), "continue", 50, None)],
)
def test_a_loss_that_fails_the_programs_test_is_harm_if_training_ends_there(tmp_path, spoiled, then, epochs, result):
    outcome = recorded(lambda: _train_with_a_test(spoiled, then, epochs), tmp_path, keep_going=False)
    assert facts(outcome.verdict, "kind", "harm_kind", "step") == ("input", "guard", 5)
    assert outcome.result == result


def test_one_batch_that_the_program_skips_is_no_harm(tmp_path):
    outcome = recorded(lambda: _train_with_a_test(43, "continue"), tmp_path)
    assert (outcome.incidents, outcome.result, outcome.verdict["passes"]) == ([(5, "loss", "skipped")], "ended", True)


def test_the_norm_of_a_skipped_gradient_may_be_logged_later(tmp_path):
    def program():
        model, norms = network(), []
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for features, target in batches(*data(), epochs=3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = mse_loss(model(features), target)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1))
            scaler.step(optimizer)
            scaler.update()
        return norms[0].item(), torch.stack(norms).mean().item()

    outcome = recorded(program, tmp_path)
    assert not np.isfinite(outcome.result).any()
    assert (outcome.said, outcome.verdict["passes"]) == ("", True)


def test_a_replay_leaves_the_programs_own_generators_as_they_were(tmp_path):
    def program():
        shared = np.random.default_rng(0)

        class Noisy(nn.Module):
            def __init__(self):
                super().__init__()
                self.own = torch.Generator().manual_seed(1)

            def forward(self, x):
                return x * shared.random() + torch.randn(x.shape, generator=self.own)

        return everything_of(train(network(noisy=Noisy()), *data()))

    assert recorded(program, tmp_path, steps="2,9").result == plain(program).result


def test_a_frozen_encoder_keeps_its_fast_path(tmp_path):
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 2).eval()

        @torch.no_grad()
        def forward(self, x):
            is_padding = torch.arange(3) > torch.arange(8)[:, None] % 3
            return self.encoder(x.view(8, 3, 2), src_key_padding_mask=is_padding).flatten(1)

    def program():
        return everything_of(train(network(frozen=Frozen()), *data()))

    assert recorded(program, tmp_path).result == plain(program).result


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="Later releases of PyTorch have no tracing.")
def test_a_traced_module_is_watched(tmp_path):
    def program():
        x, y = data()
        x[43] = NAN
        train(torch.jit.trace(nn.Sequential(nn.Linear(6, 1)), torch.ones(8, 6)), x, y)

    assert facts(verdict_on(program, tmp_path), "kind", "step") == ("input", 5)


def test_a_sweep_gets_the_memory_of_its_last_model_back(tmp_path):
    def program():
        first = weakref.ref(train(network(), *data()))
        torch.optim.Adam(network().parameters())
        gc.collect()
        return first() is None

    assert recorded(program, tmp_path).result is True


@pytest.mark.slow
def test_a_high_learning_rate_is_divergence(tmp_path):
    def program():
        model = nn.Sequential(nn.Linear(6, 1))
        train(model, *data(), optimizer=torch.optim.SGD(model.parameters(), 1.0), epochs=20)

    assert verdict_on(program, tmp_path)["kind"] == "divergence"


@pytest.mark.slow
def test_divergence_that_validation_meets_first_is_divergence(tmp_path):
    def program():
        model, (x, y) = nn.Sequential(nn.Linear(6, 1)), data(8)
        for _ in range(100):
            train(model, x, y, optimizer=torch.optim.SGD(model.parameters(), 1.0), epochs=1)
            with torch.no_grad():
                mse_loss(model(x), y).item()

    assert facts(verdict_on(program, tmp_path), "kind", "outcome") == ("divergence", "spoiled")


@pytest.mark.slow
def test_a_fault_in_a_custom_backward_is_at_its_own_line(tmp_path):
    class Length(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x.abs()

        @staticmethod
        def backward(context, gradient):
            (x,) = context.saved_tensors
            return gradient * x / x.abs()  # FAULT

    verdict = verdict_on(
        lambda: train(
            network(), *data(), lambda guess, _: Length.apply(guess.relu()).mean() + Length.apply(guess * 0).sum()
        ),
        tmp_path,
    )
    assert facts(verdict, "op_type", "phase", "source_line") == ("div", "backward", fault_line(Length))


def test_edges_follow_a_write_through_one_view_to_a_read_through_another(tmp_path):
    class Assembled(nn.Module):
        def forward(self, x):
            whole = torch.empty(6, len(x))
            whole[:3] = x.T[:3]
            whole[3:].copy_(x.T[3:]).sub_(1).log_()  # FAULT
            return whole.T

    def program():
        x, y = data()
        x[43, 4] = 0.5
        train(network(assembled=Assembled()), x, y)

    verdict = verdict_on(program, tmp_path)
    assert facts(verdict, "op_type", "source_line", "layer", "caveat") == (
        "log_",
        fault_line(Assembled),
        "assembled",
        None,
    )


@pytest.mark.slow
def test_a_generators_gradient_is_followed_into_the_step_before(tmp_path):
    class Generator(nn.Linear):
        def forward(self, noise):
            return (super().forward(noise) * noise).abs().sqrt()  # FAULT

    def program():
        generator, critic = Generator(6, 6), network()
        of_generator, of_critic = (torch.optim.Adam(model.parameters()) for model in (generator, critic))
        x, y = data()
        x[43] = 0
        for noise, real in batches(x, y):
            fake = generator(noise)
            of_critic.zero_grad()
            (critic(fake.detach()) - critic(real.expand(8, 6))).mean().backward()
            of_critic.step()
            of_generator.zero_grad()
            (-critic(fake).mean()).backward()
            of_generator.step()

    verdict = verdict_on(program, tmp_path)
    assert facts(verdict, "source_line", "layer", "variable") == (
        fault_line(Generator),
        "generator",
        "generator.weight",
    )
    assert set(torch.load(tmp_path / "last_good.pt")) == {"generator", "critic"}


@pytest.mark.slow
def test_a_term_kept_in_an_attribute_is_traced_into_its_module(tmp_path):
    class Penalised(nn.Linear):
        def forward(self, x):
            self.penalty = (self.weight.abs().sum() * x[:, 0]).log().mean()  # FAULT
            return super().forward(x)

    def program():
        x, y = data()
        x[43] = -1
        model = network(first=Penalised(6, 6))
        train(model, x, y, lambda guess, target: mse_loss(guess, target) + model.first.penalty)

    assert facts(verdict_on(program, tmp_path), "source_line", "layer", "step") == (fault_line(Penalised), "first", 5)


@pytest.mark.sampled
@pytest.mark.parametrize("by_scaler", [True, False])
def test_updates_that_are_all_skipped_are_a_stall(tmp_path, by_scaler):
    def program():
        model = network()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", enabled=by_scaler)
        for features, _ in batches(*data()):
            optimizer.zero_grad()
            scaler.scale((model(features) * 0).sqrt().mean()).backward()  # FAULT
            if by_scaler or nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                scaler.step(optimizer)
                scaler.update()

    assert facts(verdict_on(program, tmp_path), "harm_kind", "source_line") == ("stall", fault_line(program))


@pytest.mark.sampled
@pytest.mark.parametrize(
    "loss_of",
    [
        lambda guess, target: nn.BCELoss()(guess.sigmoid(), target.sigmoid()),
        lambda guess, target: -torch.distributions.Normal(guess, 1).log_prob(target).mean(),
    ],
    ids=["binary_cross_entropy", "distribution"],
)
def test_an_op_that_refuses_a_nan_is_a_guard(tmp_path, loss_of):
    def program():
        x, y = data()
        x[43] = NAN
        train(network(), x, y, loss_of)

    outcome = recorded(program, tmp_path)
    assert facts(outcome.verdict, "kind", "harm_kind", "step") == ("input", "guard", 5)
    assert "dumpdb/recording" not in outcome.error


def test_masks_unset_memory_and_masked_labels_are_no_harm(tmp_path):
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("causal", torch.full((8, 8), -INF).triu(1))

        def forward(self, x):
            torch.full((8, 6), NAN)  # Its memory is what `empty` gets next.
            result = torch.empty(8, 6)
            scores = (x @ x.T + self.causal).masked_fill(torch.eye(8).roll(-2, 1).bool(), -INF).softmax(-1)
            for row in range(8):
                result[row] = scores[row] @ x
            return result

    def program():
        x, y = data()
        y[::3] = NAN
        best = torch.tensor(INF)
        train(network(attending=Attending()), x, y, lambda guess, y: mse_loss(guess[~y.isnan()], y[~y.isnan()]))
        print(best.item())

    outcome = recorded(program, tmp_path, steps="all")
    assert (outcome.said, outcome.error, outcome.verdict["passes"]) == ("", None, True)


def test_harm_that_cannot_be_run_again_is_still_harm(tmp_path):
    calls = []

    class Moody(nn.Module):
        def forward(self, x):
            calls.append(None)
            return x * (NAN if len(calls) == 3 else 1)

    outcome = recorded(lambda: train(network(moody=Moody()), *data()).training, tmp_path)
    assert outcome.is_harmed
    assert "In step 2 the loss is NaN." in outcome.said and "Run again, it does not fail" in outcome.said


def test_a_step_that_raised_and_was_caught_leaves_the_recorder_listening(tmp_path):
    class Refusing(torch.optim.SGD):
        def step(self):
            raise ValueError("Not today.")

    def program():
        x, y = data()
        with pytest.raises(ValueError, match="Not today"):
            train(model := network(), x, y, optimizer=Refusing(model.parameters()))
        x[43] = NAN
        train(model, x, y)

    assert verdict_on(program, tmp_path)["kind"] == "input"


def test_health_sees_dead_channels_and_a_parameter_that_gets_no_gradient(tmp_path):
    def program():
        model = nn.Sequential(nn.Unflatten(1, (1, 6)), nn.Conv1d(1, 20, 3), nn.ReLU(), nn.Flatten(), nn.Linear(80, 1))
        model.unused = nn.Parameter(torch.ones(3))
        with torch.no_grad():
            model[1].bias.fill_(10)[:19] = -10
        train(model, *data(), epochs=8)

    outcome = recorded(program, tmp_path)
    assert outcome.rows("SELECT DISTINCT layer, value FROM vitals WHERE measure = 'dead_units'") == [("2", 19)]
    assert ("no_gradient", "unused") in outcome.rows("SELECT rule, subject FROM health()")
