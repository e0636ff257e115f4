"""Each kind of harm, what is kept of it, and what the recorder says where it cannot see."""

import threading
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from tests.trainings import fault_line, in_child
from tests.with_tensorflow import loops
from tests.with_tensorflow.recorded import data, network, plain, recorded


def logarithm(x):
    return ops.log(x)  # FAULT


def spoiled(value=-1.0):
    x, y = data()
    x[43] = value
    return x, y


def fit_spoiled(**options):
    model, history = loops.fit(lambda: network(layers.Lambda(logarithm, name="log")), *spoiled(), **options)
    return str(history), [variable.numpy().tobytes() for variable in model.variables]


def test_the_verdict_names_epoch_batch_sample_input_line_and_weight(tmp_path):
    def standardise(image):
        return image / tf.reduce_max(image, axis=1, keepdims=True)  # FAULT

    def program():
        x, y = data()
        model = network(layers.Lambda(standardise, name="standardise"))
        model.compile("adam", "mse")
        model.fit(x, y, batch_size=8, epochs=3, verbose=0)
        x[47] = 0
        model.fit(x, y, batch_size=8, initial_epoch=3, epochs=4, shuffle=False, verbose=0)

    said = recorded(program, tmp_path).said
    assert (
        "Epoch 3, batch 5 (step 29; all count from 0): sample 7 of input `features` is all zeros; RealDiv of 0 by 0"
        in said
    )
    assert f"test_recorder_verdicts.py:{fault_line(standardise)}; it spoils `net/hidden/kernel`." in said


@pytest.mark.slow
def test_two_steps_are_kept_with_the_failing_batch_under_its_name(tmp_path):
    outcome = recorded(fit_spoiled, tmp_path)
    assert outcome.rows("SELECT step FROM runs ORDER BY run") == [(4,), (5,)]
    assert outcome.rows("SELECT DISTINCT phase FROM _core_node_contexts ORDER BY 1") == [
        ("backward",),
        ("forward",),
        ("input",),
        ("update",),
    ]
    np.testing.assert_array_equal(in_child(tensor_of, tmp_path, "features"), spoiled()[0][40:48])


def tensor_of(directory, node):
    import dumpdb

    return dumpdb.ingest(directory).get_tensors(node, run=1)[0]


@pytest.mark.slow
def test_a_small_budget_keeps_the_batch_and_the_origin_first(tmp_path):
    outcome = recorded(partial(fit_spoiled), tmp_path, values_mb=0.001)
    assert outcome.verdict["op_type"] == "Log"
    assert sum(path.stat().st_size for path in tmp_path.glob("*.values-*")) < 20_000
    assert np.isnan(in_child(tensor_of, tmp_path, outcome.verdict["node_name"])[3]).all()
    assert (in_child(tensor_of, tmp_path, "features")[3] == -1).all()


def test_the_last_good_weights_are_those_before_the_failing_step(tmp_path):
    def weights(path=None):
        model, (x, y) = network(layers.Lambda(logarithm, name="log")), data()
        model.compile("adam", "mse")
        if path:
            model.optimizer.build(model.trainable_weights)
            model.load_weights(path)
        else:
            model.fit(x[:40], y[:40], batch_size=8, shuffle=False, verbose=0)
        return [weight.numpy().tobytes() for weight in model.weights], int(model.optimizer.iterations)

    path = tmp_path / "last_good.weights.h5"
    assert f"dumpdb.restore('{tmp_path}', model)" in recorded(fit_spoiled, tmp_path).said
    assert plain(partial(weights, path)).result == plain(weights).result


@pytest.mark.slow
def test_the_last_good_weights_of_a_custom_loop_are_saved_by_name(tmp_path):
    recorded(lambda: loops.function(lambda: network(layers.Lambda(logarithm)), *spoiled())[1], tmp_path)
    saved = np.load(tmp_path / "last_good.npz")
    assert saved["net/hidden/kernel"].shape == (6, 8)
    assert all(np.isfinite(array).all() for array in saved.values())


def test_a_job_that_keeps_going_ends_as_it_would_unwatched(tmp_path):
    outcome = recorded(fit_spoiled, tmp_path, keep_going=True)
    assert outcome.result == plain(fit_spoiled).result
    assert outcome.is_harmed and outcome.verdict["step"] == 5
    assert outcome.rows("SELECT count(*) FROM vitals WHERE measure = 'loss'") == [(16,)]


@pytest.mark.sampled
@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_a_nan_in_validation_only_counts(call, tmp_path):
    def program():
        model = network(layers.Lambda(logarithm))
        model.compile("adam", "mse")
        if call == "fit":
            model.fit(*data(), validation_data=spoiled(), batch_size=8, verbose=0)
        else:
            model.evaluate(*spoiled(), batch_size=8, verbose=0)

    outcome = recorded(program, tmp_path)
    assert (outcome.verdict["op_type"], outcome.verdict["source_line"]) == ("Log", fault_line(logarithm))
    assert "alidation batch 5 (outside any training step" in outcome.said


def test_a_healthy_evaluation_passes(tmp_path):
    def program():
        model = network()
        model.compile("adam", "mse")
        model.evaluate(*data(), verbose=0)

    assert recorded(program, tmp_path).verdict["passes"]


@pytest.mark.slow
def test_a_nan_in_the_validation_of_an_eager_loop_counts(tmp_path):
    def program():
        model, _ = loops.eager(lambda: network(layers.Lambda(logarithm)), *data())
        return bool(tf.reduce_mean(model(spoiled()[0])) < 1)

    assert recorded(program, tmp_path).verdict["op_type"] == "Log"


@pytest.mark.slow
def test_a_label_out_of_range_under_xla_is_told_with_its_error(tmp_path):
    def loss(labels, logits):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(labels[:, 0], tf.int32), logits)  # FAULT

    def program():
        labels = np.zeros((64, 1))
        labels[43] = 3
        model = keras.Sequential([keras.Input((6,)), layers.Dense(3)])
        model.compile("adam", loss, jit_compile=True)
        model.fit(data()[0], labels, batch_size=8, shuffle=False, verbose=0)

    outcome = recorded(program, tmp_path)
    assert outcome.verdict["source_line"] == fault_line(loss)
    assert "label value of 3 which is outside the valid range of [0, 3)" in outcome.said


GUARDS = {
    "check_numerics": lambda x: tf.debugging.check_numerics(x, "after the log"),
    "assert": lambda x: (tf.debugging.Assert(tf.reduce_all(tf.math.is_finite(x)), ["not finite"]), x)[1],
}


@pytest.mark.sampled
@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("loop", [loops.fit, loops.eager, loops.function], ids=lambda loop: loop.__name__)
def test_a_guard_raises_as_it_would_and_is_explained(loop, guard, tmp_path):
    if loop is loops.fit and loops.KERAS_READS_IN_ITS_STEP:
        pytest.skip("The batch is lost with the step that raises.")

    def program():
        loop(lambda: network(layers.Lambda(logarithm), layers.Lambda(GUARDS[guard], output_shape=(6,))), *spoiled())

    outcome = recorded(program, tmp_path)
    assert "InvalidArgumentError" in outcome.error
    assert "dumpdb/recording" not in outcome.error and "_watched" not in outcome.error
    assert (outcome.verdict["op_type"], outcome.verdict["harm_kind"]) == ("Log", "guard")


@pytest.mark.slow
def test_a_guard_that_the_program_catches_is_no_harm(tmp_path):
    def program():
        model = network(layers.Lambda(logarithm), layers.Lambda(GUARDS["check_numerics"], output_shape=(6,)))
        model.compile("adam", "mse")
        skipped = 0
        for x, y in zip(*(np.split(array, 8) for array in spoiled()), strict=True):
            try:
                model.train_on_batch(x, y)
            except tf.errors.InvalidArgumentError:
                skipped += 1
        return skipped

    outcome = recorded(program, tmp_path)
    assert (outcome.result, outcome.is_harmed, outcome.verdict["passes"]) == (1, False, True)


@pytest.mark.slow
def test_a_fault_in_an_early_stage_of_a_pipeline_is_found(tmp_path):
    def unit(row, target):
        return row / tf.norm(row), target  # FAULT

    def program():
        batches = tf.data.Dataset.from_tensor_slices(spoiled(0)).shuffle(64).map(unit, num_parallel_calls=2)
        batches = batches.batch(8).map(lambda rows, targets: (rows * 2, targets)).prefetch(2)
        model = network()
        model.compile("adam", "mse")
        model.fit(batches, verbose=0, shuffle=False)

    verdict = recorded(program, tmp_path).verdict
    assert (verdict["kind"], verdict["phase"], verdict["source_line"]) == ("op", "input", fault_line(unit))


@pytest.mark.slow
def test_a_failure_long_after_the_start_is_replayed_from_a_later_snapshot(tmp_path):
    def program():
        x, y = data(3000 * 8)
        x[-5] = -1
        loops.fit(lambda: network(layers.Lambda(logarithm)), x, y)

    verdict = recorded(program, tmp_path, memory_mb=1).verdict
    assert (verdict["op_type"], verdict["step"]) == ("Log", 2999)


@pytest.mark.slow
def test_a_model_that_has_trained_before_is_watched_in_full(tmp_path):
    def program():
        import dumpdb

        model, _ = loops.fit(lambda: network(layers.Lambda(logarithm)), *data())
        with dumpdb.record(tmp_path) as recording:
            model.fit(*spoiled(), batch_size=8, shuffle=False, verbose=0)
        model.fit(*data(), verbose=0)
        return recording.database.why()[0].op_type

    assert plain(program).result == "Log"


@pytest.mark.slow
def test_a_function_that_was_traced_before_is_watched(tmp_path):
    def program():
        import dumpdb

        weight = tf.Variable(1.0, name="weight")

        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.sqrt(weight * x)
            weight.assign_sub(0.01 * tape.gradient(loss, weight))
            return loss

        step(tf.constant(1.0))
        with dumpdb.record(tmp_path) as recording:
            for x in (2.0, 1.0, -1.0, 1.0):
                step(tf.constant(x))
        return recording.database.why()[0].op_type, recording.database.why()[0].step

    assert plain(program).result == ("Sqrt", 2)


def sometimes_fails():
    """Its third step draws a negative number inside a loop, where the recorder cannot keep it."""
    weight, draws = tf.Variable(1.0, name="weight"), iter([1.0] * 4 + [-1.0] * 99)

    @tf.function
    def step():
        total = 0.0
        for _ in tf.range(2):
            total += tf.reshape(tf.numpy_function(lambda: np.float32(next(draws)), [], tf.float32), [])
        with tf.GradientTape() as tape:
            loss = tf.sqrt(weight * total)  # FAULT
        weight.assign_sub(0.01 * tape.gradient(loss, weight))

    for _ in range(5):
        step()


@pytest.mark.slow
def test_a_step_that_cannot_be_run_again_says_so_and_what_to_do(tmp_path):
    outcome = recorded(sometimes_fails, tmp_path)
    assert outcome.is_harmed and not outcome.verdict["passes"]
    assert "In step 2 the loss is NaN." in outcome.said
    assert "It cannot be run again: what its op PyFunc gave is lost." in outcome.said
    assert "--record" in outcome.said


@pytest.mark.slow
def test_chosen_steps_are_measured_as_they_run_if_they_cannot_be_run_again(tmp_path):
    verdict = recorded(sometimes_fails, tmp_path, steps="1-2").verdict
    assert (verdict["op_type"], verdict["step"], verdict["source_line"]) == ("Sqrt", 2, fault_line(sometimes_fails))


@pytest.mark.parametrize("loop", [loops.fit_xla, loops.eager, loops.function], ids=lambda loop: loop.__name__)
@pytest.mark.slow
def test_chosen_steps_are_recorded_and_change_nothing(loop, tmp_path):
    def program():
        return loop(network, *data())[1]

    outcome = recorded(program, tmp_path, steps="0,7-8")
    assert outcome.result == plain(program).result
    assert outcome.rows("SELECT step FROM runs ORDER BY run") == [(0,), (7,), (8,)]
    assert outcome.verdict["passes"]


def test_the_vitals_are_the_true_numbers(tmp_path):
    def program():
        weight = keras.Variable([3.0, 4.0], name="weight")
        inner = keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.25, 1, 0.5), name="sgd")
        optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=8.0)
        optimizer.build([weight])

        def step():
            with tf.GradientTape() as tape:
                scaled = optimizer.scale_loss(ops.sum(ops.square(weight)))
            optimizer.apply(tape.gradient(scaled, [weight]), [weight])

        step()
        tf.function(step)()

    rows = recorded(program, tmp_path).rows(
        "SELECT subject, measure, list(value ORDER BY step) FROM vitals GROUP BY ALL"
    )
    assert {row[:2]: row[2] for row in rows} == {
        ("loss", "loss"): [25, 6.25],
        ("weight", "norm"): [5, 2.5],
        ("weight", "gradient_norm"): [10, 5],
        ("weight", "update_norm"): [2.5, 0.625],
        ("sgd", "learning_rate"): [0.25, 0.125],
        ("sgd", "loss_scale"): [8, 8],
        ("update", "skipped"): [0, 0],
    }


def in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        session.run(tf.sqrt(-1.0))


def with_its_losses_in_a_loop():
    weight = tf.Variable(1.0)

    @tf.function
    def epoch():
        for _ in tf.range(3):
            with tf.GradientTape() as tape:
                loss = tf.square(weight)
            weight.assign_sub(0.1 * tape.gradient(loss, weight))

    epoch()


def in_a_thread():
    loops.eager(network, *data())
    thread = threading.Thread(target=loops.eager, args=(network, *data()))
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (in_a_session, "DumpingDebugWrapperSession"),
        (in_a_thread, "second thread"),
        (with_its_losses_in_a_loop, "Let it return its loss"),
        (data, "saw no training"),
    ],
)
def test_what_cannot_be_watched_is_never_healthy(program, words, tmp_path):
    outcome = recorded(program, tmp_path)
    assert words in outcome.said
    assert not outcome.verdict["passes"]


def test_a_watched_model_can_be_exported_and_the_hooks_are_gone_afterwards(tmp_path):
    def hooks():
        return tf.GradientTape.gradient, keras.callbacks.CallbackList.on_epoch_begin, keras.optimizers.Adam.apply

    def program():
        import dumpdb

        before = hooks()
        with dumpdb.record(tmp_path / "recording"):
            model, _ = loops.fit(network, *data())
            model.export(tmp_path / "exported")
            model.save(tmp_path / "model.keras")
            loaded = tf.saved_model.load(str(tmp_path / "exported"))
            served = loaded.serve(data()[0])
        return hooks() == before, np.allclose(served, model(data()[0]), atol=1e-5)

    outcome = plain(program)
    assert (outcome.error, outcome.result) == (None, (True, True))
    assert "dumpdb" not in outcome.said


def descend(weight, loss_of):
    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = loss_of(weight)
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        return loss, tf.reduce_min(weight + tf.constant([0, -np.inf]))

    return [float(step()[0]) for _ in range(3)]


def a_result_that_is_a_mask():
    return descend(tf.Variable([1.0, 2.0]), tf.nn.l2_loss)


def a_weight_that_is_infinite_by_design():
    return descend(tf.Variable([1.0, -np.inf]), tf.reduce_logsumexp)


def python_in_the_loss():
    return descend(tf.Variable([1.0, 2.0]), lambda weight: tf.py_function(tf.nn.l2_loss, [weight + 0], tf.float32))


def a_train_function_of_its_own():
    model, calls = network(), []
    model.compile("adam", "mse")
    model.make_train_function()
    of_keras = model.train_function
    model.train_function = lambda iterator: (calls.append(1), of_keras(iterator))[1]
    model.fit(*data(), batch_size=8, verbose=0)
    return len(calls)


@pytest.mark.sampled
@pytest.mark.parametrize(
    "program",
    [a_result_that_is_a_mask, a_weight_that_is_infinite_by_design, python_in_the_loss, a_train_function_of_its_own],
)
def test_an_odd_but_healthy_job_is_left_alone(program, tmp_path):
    outcome = recorded(program, tmp_path)
    assert (outcome.error, outcome.said, outcome.result) == (None, "", plain(program).result)
    assert outcome.verdict["passes"]


@pytest.mark.slow
def test_a_nan_that_python_assigns_is_not_blamed_on_the_data(tmp_path):
    def spoil(model):
        model.get_layer("head").bias.assign([np.nan])  # FAULT

    def program():
        model = network()
        model.compile("adam", "mse")
        spoiling = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: spoil(model))
        model.fit(*data(), epochs=2, verbose=0, callbacks=[spoiling])

    verdict = recorded(program, tmp_path).verdict
    assert (verdict["kind"], verdict["source_line"]) == ("state", fault_line(spoil))


@pytest.mark.slow
def test_a_fit_that_ends_stalled_counts_though_another_model_trains_after_it(tmp_path):
    def program():
        for first in (
            [layers.Dense(6, use_bias=False), layers.Lambda(lambda x: ops.sqrt(x - ops.stop_gradient(x)))],
            [],
        ):
            model = network(*first)
            model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()), "mse")
            model.fit(*data(), batch_size=8, verbose=0)

    assert recorded(program, tmp_path).verdict["harm_kind"] == "stall"
