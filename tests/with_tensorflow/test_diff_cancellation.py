"""`diff --by layer` on Keras layers whose terms cancel: rounding is no origin, and a real change still is."""

from functools import cache, partial

import keras
import numpy as np
import pytest
from keras import layers

from tests.diff_pairs import diff_by_layer
from tests.with_tensorflow.recorded import recorded

TOKENS, WIDTH = 16, 64


def dense(x, is_changed, name):
    normalized = layers.LayerNormalization()(layers.ReLU()(x))
    return layers.Dense(WIDTH, "sigmoid" if is_changed else "relu", kernel_initializer="ones", name=name)(normalized)


def convolution(x, is_changed, name):
    bias = keras.initializers.Constant(0.001 if is_changed else 0)
    layer = layers.Conv1D(8, 3, kernel_initializer="ones", bias_initializer=bias, name=name)
    return layer(layers.LayerNormalization()(x))


def residual(x, is_changed, name):
    nearly_x = layers.Dense(WIDTH, kernel_initializer=keras.initializers.Identity(1.01))(x)
    return (layers.Add if is_changed else layers.Subtract)(name=name)([nearly_x, x])


def pooling(x, is_changed, name):
    pool = layers.GlobalMaxPooling1D if is_changed else layers.GlobalAveragePooling1D
    return pool(name=name)(layers.LayerNormalization(axis=1)(x))


def attention(x, is_changed, name):
    query = layers.Rescaling(0.1)(x)
    value = layers.LayerNormalization(axis=1)(x)
    return layers.MultiHeadAttention(2, 8, name=name)(query, value, query, use_causal_mask=is_changed)


BRANCHES = (dense, convolution, residual, pooling, attention)
NAMES = [f"cancelling_{branch.__name__}" for branch in BRANCHES]


def train(branches, steps, policy, is_changed):
    """Trains a model in which each branch ends in a layer whose terms cancel, named after the branch."""
    keras.mixed_precision.set_global_policy(policy)
    given = keras.Input((TOKENS, 8))
    ends = [branch(layers.Dense(WIDTH)(given), is_changed, f"cancelling_{branch.__name__}") for branch in branches]
    joined = keras.ops.concatenate([layers.Flatten()(end) for end in ends], -1)
    model = keras.Model(given, layers.Dense(4, dtype="float32", name="head")(joined))
    optimizer = keras.optimizers.Adam(1e-5)
    model.compile(keras.optimizers.LossScaleOptimizer(optimizer, 64.0) if "_float16" in policy else optimizer, "mse")
    x, y = np.random.randn(8 * steps, TOKENS, 8), np.random.randn(8 * steps, 4)
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)


@pytest.fixture(scope="module")
def compare(tmp_path_factory):
    """A function that compares a training under some policy, perhaps changed, with the unchanged one in float32."""

    @cache
    def record(*arguments):
        outcome = recorded(partial(train, *arguments), tmp_path_factory.mktemp("side"), steps="all")
        assert outcome.error is None
        return outcome.directory

    def compare(branches, steps, policy, is_changed=False):
        return diff_by_layer(record(branches, steps, "float32", False), record(branches, steps, policy, is_changed))

    return compare


@pytest.mark.slow
@pytest.mark.parametrize("is_changed", [False, True])
def test_a_kernel_of_ones_after_a_normalization_is_an_origin_only_if_it_is_changed(compare, is_changed):
    found = compare((dense,), 1, "mixed_float16", is_changed)
    assert found.errors["cancelling_dense"] > 0.9
    assert found.origins == ({("cancelling_dense", "forward")} if is_changed else set())
    assert found.passes == ("Terms cancel in layer `cancelling_dense`" in found.notes) != is_changed


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_terms_that_cancel_are_no_origin_over_several_steps(compare, policy):
    found = compare(BRANCHES, 2, policy)
    assert (found.origins, found.passes) == (set(), True), found.notes
    assert all(found.errors[name] > 0.01 for name in NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_change_in_a_layer_whose_terms_cancel_is_an_origin(compare, policy):
    assert compare(BRANCHES, 2, policy, is_changed=True).origins == {(name, "forward") for name in NAMES}
