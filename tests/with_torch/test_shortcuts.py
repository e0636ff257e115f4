"""The work that the recorder saves: ops inside distributions, untouched rows, and state that has not changed."""

import random

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn.functional import mse_loss

from dumpdb.recording.adapters.torch.metrics.known_norms import KnownNorms
from dumpdb.recording.adapters.torch.segments import distribution_calls, host_rngs
from dumpdb.recording.adapters.torch.tensors.pytree import leaves
from tests.trainings import fault_line, in_child
from tests.with_torch.recorded import batches, data, everything_of, plain, recorded

TABLE_ROWS = 40_000  # Of 64 floats, which is too large to be copied whole.


def policy_gradient(steps=8, mask_at=None):
    actor = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.Adam(actor.parameters(), 0.05)
    for step in range(steps):
        observations = torch.randn(6, 4)
        with torch.no_grad():
            old = distributions.Categorical(logits=actor(observations))
            action = old.sample()
            old_likelihood = old.log_prob(action)
        new = distributions.Categorical(logits=actor(observations))
        noise = distributions.Independent(distributions.Normal(new.logits, 1), 1).rsample()
        scale = new.probs[:, 0] * (step != mask_at)
        spread = distributions.Normal(0, scale, validate_args=False).entropy()  # FAULT
        loss = (new.log_prob(action) - old_likelihood).exp() + new.entropy() + spread + noise.sum(1)
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()
    return everything_of(actor)


@pytest.mark.slow
def test_distributions_compute_the_same(tmp_path):
    watched = recorded(policy_gradient, tmp_path, steps="6")
    assert (watched.result, watched.said) == (plain(policy_gradient).result, "")
    (replayed,) = watched.rows("SELECT count(*) FROM nodes WHERE op_type = 'multinomial'")
    assert replayed == (1,)


def test_a_fault_inside_a_distribution_is_named_by_its_method_and_line(tmp_path):
    verdict = recorded(lambda: policy_gradient(mask_at=5), tmp_path).verdict
    facts = [verdict[name] for name in ("op_type", "source_line", "step", "caveat")]
    assert facts == ["log", fault_line(policy_gradient), 5, None]
    assert "entropy" in verdict["public_function"]


@pytest.mark.slow
def test_a_compiled_function_with_a_distribution_is_one_graph(tmp_path):
    def program():
        graphs = []

        @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
        def likelihood(mean, y):
            return distributions.Normal(mean, 1.0, validate_args=False).log_prob(y).mean()

        model = nn.Linear(6, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x, y in batches(*data(), 1):
            optimizer.zero_grad()
            likelihood(model(x), y).neg().backward()
            optimizer.step()
        return graphs, everything_of(model)

    watched = recorded(program, tmp_path)
    assert (watched.error, watched.result) == (None, plain(program).result)


@pytest.mark.slow
def test_a_draw_that_begins_the_training_is_replayed_with_its_numbers(tmp_path):
    def program():
        mean = nn.Parameter(torch.full((8,), 0.5))
        optimizer = torch.optim.SGD([mean], 0.1)
        draws = distributions.Normal(mean, 1.0).rsample()
        draws.sqrt().mean().backward()  # FAULT
        optimizer.step()
        return int((draws < 0).nonzero()[0])

    outcome = recorded(program, tmp_path)
    facts = [outcome.verdict[name] for name in ("op_type", "source_line", "sample")]
    assert facts == ["sqrt", fault_line(program), outcome.result]


def each_simple_distribution():
    positive, share, matrix = torch.rand(3) + 1, torch.rand(3) * 0.8 + 0.1, torch.eye(3)
    arguments = {
        **dict.fromkeys(["Bernoulli", "Categorical", "ContinuousBernoulli", "Geometric"], (share,)),
        **dict.fromkeys(["Chi2", "Dirichlet", "Exponential", "Poisson"], (positive,)),
        **dict.fromkeys(["Cauchy", "Gamma", "Laplace", "Normal", "Uniform", "VonMises"], (share, positive)),
        "Binomial": (4, share),
        "LowRankMultivariateNormal": (share, matrix, positive),
        "MultivariateNormal": (share, matrix),
    }
    checked = set()
    for (_, name), ops in distribution_calls.ops_by_method().items():
        for kind, op in ops.items() if name in ("sample", "log_prob") else ():
            own = kind(*arguments[kind.__name__])
            given = () if name == "sample" else (kind(*arguments[kind.__name__]).sample(),)
            attributes = vars(own).copy()
            torch.manual_seed(1)
            expected = distribution_calls.outputs_of(getattr(own, name)(*given), own, attributes)
            torch.manual_seed(1)
            torch.testing.assert_close(leaves(op(attributes, *given)), leaves(expected), rtol=0, atol=0)
            assert all(vars(own)[key] is value for key, value in attributes.items())
            assert not any(isinstance(value, distributions.Distribution) for value in vars(own).values())
            checked.add(kind.__name__)
    return checked == arguments.keys()


def test_each_simple_distribution_is_a_function_of_its_attributes():
    assert in_child(each_simple_distribution)


def train_table(make_optimizer, after_step=lambda step, table: None, **options):
    """Returns the table's true norm and update in each step, and how often the recorder has read it whole."""
    reads = []
    read = KnownNorms.read
    KnownNorms.read = lambda norms, tensors: reads.extend(tensors) or read(norms, tensors)
    table = nn.Embedding(TABLE_ROWS, 64, **{"sparse": True, **options})
    optimizer = make_optimizer(table.parameters())
    truth = []
    for step in range(6):
        optimizer.zero_grad()
        mse_loss(table(torch.randint(50, (200,))), torch.full((200, 64), 30.0)).backward()
        with torch._C.DisableTorchFunction():
            before = table.weight.detach().double()
        optimizer.step()
        with torch._C.DisableTorchFunction():
            truth.append((before.norm().item(), (table.weight.detach().double() - before).norm().item()))
        after_step(step, table)
    return truth, len(reads)


def measured(outcome):
    return outcome.rows(
        "SELECT max(value) FILTER (measure = 'norm'), max(value) FILTER (measure = 'update_norm') "
        "FROM vitals GROUP BY step ORDER BY step"
    )


@pytest.mark.sampled
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda weights: torch.optim.SparseAdam(weights, 3),
        lambda weights: torch.optim.SGD(weights, 300),
        lambda weights: torch.optim.Adagrad(weights, 3),
    ],
    ids=["SparseAdam", "SGD", "Adagrad"],
)
def test_a_sparse_update_is_measured_exactly_from_its_rows(tmp_path, make_optimizer):
    outcome = recorded(lambda: train_table(make_optimizer), tmp_path)
    truth, whole_reads = outcome.result
    assert whole_reads == 1
    assert measured(outcome) == [pytest.approx(step, rel=1e-3) for step in truth]
    assert truth[-1][0] > 1.01 * truth[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize(
    "write",
    [lambda weight: weight.data.mul_(2), lambda weight: weight[1000:].mul_(2), lambda weight: weight.mul_(2)],
    ids=["data", "view", "itself"],
)
def test_the_norm_follows_a_write_between_two_updates(tmp_path, write, is_sparse):
    def after_step(step, table):
        if step == 2:
            with torch.no_grad():
                write(table.weight)

    outcome = recorded(lambda: train_table(lambda w: torch.optim.SGD(w, 1), after_step, sparse=is_sparse), tmp_path)
    assert [norm for norm, _ in measured(outcome)] == pytest.approx([norm for norm, _ in outcome.result[0]], rel=1e-3)


@pytest.mark.slow
def test_momentum_moves_other_rows_too_so_the_table_is_read(tmp_path):
    outcome = recorded(lambda: train_table(lambda weights: torch.optim.SGD(weights, 1, momentum=0.9)), tmp_path)
    assert outcome.result[1] == 1 + 6


@pytest.mark.slow
def test_a_nan_in_one_row_of_a_large_table_is_traced(tmp_path):
    def program():
        table = nn.Embedding(TABLE_ROWS, 64, sparse=True)
        table.weight.data[77] = 0
        optimizer = torch.optim.SparseAdam(table.parameters())
        for step in range(8):
            optimizer.zero_grad()
            table(torch.arange(4) + (76 if step == 5 else step)).square().sum(1).sqrt().mean().backward()  # FAULT
            optimizer.step()

    verdict = recorded(program, tmp_path).verdict
    assert [verdict[name] for name in ("step", "source_line", "phase")] == [5, fault_line(program), "backward"]
    assert "spoils" in verdict["story"]


@pytest.mark.slow
def test_a_row_that_a_module_spoils_is_found_in_the_same_step(tmp_path):
    class Table(nn.Embedding):
        def forward(self, rows):
            with torch.no_grad():
                self.weight[-1] /= rows.sum()  # FAULT
            return super().forward(rows)

    def program():
        table = Table(TABLE_ROWS, 64, sparse=True)
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        for step in range(8):
            optimizer.zero_grad()
            table(torch.tensor([int(step != 4)])).square().mean().backward()
            optimizer.step()

    outcome = recorded(program, tmp_path)
    assert outcome.incidents == [(4, "weight", "spoiled")]
    assert outcome.verdict["source_line"] == fault_line(Table)


class Tempered(nn.Module):
    temperature = 1.0

    def forward(self, x):
        return x / self.temperature  # FAULT


@pytest.mark.slow
@pytest.mark.parametrize("change", ["new attribute", "changed attribute", "new module"])
def test_a_replay_sees_a_module_change_after_many_equal_steps(tmp_path, change):
    def program():
        model = nn.Sequential(nn.Linear(6, 4), nn.Sequential(Tempered()), nn.Linear(4, 1))
        if change == "changed attribute":
            model[1][0].temperature = 2.0
        optimizer = torch.optim.Adam(model.parameters())
        for step, (x, y) in enumerate(batches(*data(), 1)):
            if step == 5:
                if change == "new module":
                    model[1][0] = Tempered()
                model[1][0].temperature = 0.0
            optimizer.zero_grad()
            mse_loss(model(x), y).backward()
            model[1][0].__dict__.update({"temperature": 1.0} if step == 5 else {})
            optimizer.step()

    verdict = recorded(program, tmp_path).verdict
    assert [verdict[name] for name in ("op_type", "source_line", "step")] == ["div", fault_line(Tempered), 5]


def states_after_draws():
    for draw in [random.random, np.random.rand, np.random.normal, np.random.normal, lambda: None, np.random.seed] * 2:
        draw()
        np.testing.assert_equal(host_rngs.current(), (random.getstate(), np.random.get_state()))
    return host_rngs.current()[1] is host_rngs.current()[1]


def test_the_shared_random_state_is_always_the_present_one():
    assert in_child(states_after_draws)
