"""`diff --by layer` on Keras trainings: some pairs of benchmarks/pairs/, later steps, and two debug modes."""

from functools import partial

import keras
import pytest
import tensorflow as tf

import dumpdb
from benchmarks.pairs.variants import train
from tests.trainings import in_child
from tests.with_tensorflow.recorded import data, network, recorded


def origins(a, b, **options):
    """Returns the layers of the origins, whether --check passes, and the number of pairs compared."""
    found = dumpdb.ingest(a, b).diff(a.name, b.name, **options)
    return [row.layer for row in found if row.role == "origin"], found.passes_check, found.pairs_compared


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    return recorded(partial(train, "cnn", "float32", "none"), tmp_path_factory.mktemp("unchanged"), steps="0").directory


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("policy", "change", "expected"),
    [
        ("mixed_float16", "renamed", []),
        ("mixed_bfloat16", "pooling", ["pool"]),
        ("float32", "inserted", ["squash"]),
        ("mixed_bfloat16", "rate", ["(update)"]),
    ],
)
def test_two_recordings_are_enough(unchanged, tmp_path, policy, change, expected):
    recorded(partial(train, "cnn", policy, change), tmp_path, steps="0")
    assert in_child(partial(origins, by="layer"), unchanged, tmp_path)[:2] == (expected, not expected)


def three_steps(policy="float32", momentum=0.99, sign=1.0, jump=1.0, is_frozen=False):
    class Signed(keras.optimizers.Adam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(sign * gradient, variable, learning_rate)

    keras.mixed_precision.set_global_policy(policy)
    first = keras.layers.Dense(8, name="first", trainable=not is_frozen)
    norm = keras.layers.BatchNormalization(momentum=momentum, name="norm")
    model = keras.Sequential([keras.Input((6,)), first, norm, keras.layers.Dense(1, dtype="float32")])
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([0], [1e-3, 1e-3 * jump])
    model.compile(Signed(rate), "mse", loss_weights=0.1)
    model.fit(*data(96), shuffle=False, verbose=0)


@pytest.fixture(scope="module")
def plain_steps(tmp_path_factory):
    return recorded(three_steps, tmp_path_factory.mktemp("steps"), steps="all").directory


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"policy": "mixed_float16"}, []),
        ({"policy": "mixed_bfloat16", "jump": 100.0}, ["(update)"]),
        ({"momentum": 0.5}, ["norm"]),
        ({"sign": -1.0}, ["(update)"]),
        ({"is_frozen": True}, ["first"]),
    ],
    ids=str,
)
@pytest.mark.slow
def test_later_steps_layer_state_and_updates_are_compared(plain_steps, tmp_path, change, expected):
    recorded(partial(three_steps, **change), tmp_path, steps="all")
    assert in_child(partial(origins, by="layer"), plain_steps, tmp_path)[:2] == (expected, not expected)


@pytest.mark.slow
def test_two_debug_modes_are_compared_by_what_both_have(tmp_path):
    def dump(mode):
        keras.utils.set_random_seed(0)
        tf.debugging.experimental.enable_dump_debug_info(str(tmp_path / mode), mode, circular_buffer_size=-1)
        model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(*data(32), shuffle=False, verbose=0)
        tf.debugging.experimental.disable_dump_debug_info()

    for mode in ("FULL_TENSOR", "FULL_HEALTH"):
        in_child(dump, mode)
    for by in ("tensor", "layer"):
        found, passes, pairs = in_child(partial(origins, by=by), tmp_path / "FULL_TENSOR", tmp_path / "FULL_HEALTH")
        assert (found, passes) == ([], True) and pairs > 3


def test_every_chosen_step_keeps_what_passes_between_layers(tmp_path):
    def fit():
        model = network()
        model.compile("adam", "mse")
        model.fit(*data(128), verbose=0)

    outcome = recorded(fit, tmp_path, steps="all", values_mb=0.1)
    kept = "SELECT count(*) FILTER (has_values), count(*) FROM data WHERE phase = 'forward' AND op_type = 'Tanh'"
    assert outcome.rows(kept) == [(4, 4)]
