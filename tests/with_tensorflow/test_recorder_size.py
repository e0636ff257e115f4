"""Models that are too large for a whole snapshot, frozen weights, replicas, and the scratch outputs of fused ops."""

import re
from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import dumpdb
from dumpdb.recording import settings
from dumpdb.recording.adapters.tensorflow import private_api
from dumpdb.recording.adapters.tensorflow.adapter import TensorFlowAdapter
from dumpdb.recording.adapters.tensorflow.state import variable_values
from dumpdb.recording.replay import buffer, spill
from tests.trainings import fault_line
from tests.with_tensorflow import loops
from tests.with_tensorflow.recorded import data, plain, recorded, two_devices

WIDTH = 800
KERNEL_MB = WIDTH * WIDTH * 4 / 1e6
TOO_SMALL = {"memory_mb": 2 * KERNEL_MB}  # A snapshot may not even keep the weights.


class Root(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones", name="scale")

    def call(self, x):
        return ops.sqrt(x * ops.square(self.scale))  # FAULT


def wide(is_trained=True):
    body = [layers.Dense(WIDTH, "tanh", trainable=is_trained, name=name) for name in ("first", "second")]
    return keras.Sequential([keras.Input((6,)), Root(name="root"), *body, layers.Dense(1, name="head")], name="net")


def spoiled(value):
    """The bad row is sample 3 of step 5."""
    x, y = data()
    x[43] = value
    return x, y


def weights_of(model):
    return [weight.tobytes() for weight in model.get_weights()]


def fit(x, y, make=wide, optimizer="adam", **options):
    model = make()
    model.compile(optimizer, "mse", **{"jit_compile": False} | options)
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    return weights_of(model)


def loaded(said, make=wide):
    """Runs the line that the recorder printed."""
    model = make()
    exec(re.search("The last good state loads with (.*)\\.\n", said)[1], {"model": model, "dumpdb": dumpdb})
    return weights_of(model)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(params=["default", "tight"])
def limits(request, monkeypatch):
    """The model is too large for a whole snapshot. With a tight limit its weights alone do not fit in memory."""
    monkeypatch.setattr(settings, "SNAPSHOT_MB", KERNEL_MB / 2)
    return TOO_SMALL if request.param == "tight" else {}


def assert_blames_root(outcome, phase):
    assert outcome.error is None and "Warning" not in outcome.said
    verdict = outcome.said.strip().splitlines()[0]
    assert re.search(r"[Ss]tep 5\b", verdict) and "sample 3" in verdict and f".py:{fault_line(Root)}" in verdict
    assert "Sqrt" in verdict and bool(re.search(r"\bgradient\b", verdict)) == (phase == "backward")


@pytest.mark.sampled
def test_a_large_fit_gets_its_verdict_and_last_good_weights(limits, tmp_path):
    outcome = recorded(partial(fit, *spoiled(-1)), tmp_path, **limits)
    assert_blames_root(outcome, "forward")
    x, y = data()
    assert plain(partial(loaded, outcome.said)).result == plain(partial(fit, x[:40], y[:40])).result


@pytest.mark.sampled
@pytest.mark.parametrize("loop", [slow(loops.fit), loops.eager], ids=lambda loop: loop.__name__)
def test_a_bad_gradient_of_a_large_model_is_traced(loop, limits, tmp_path):
    outcome = recorded(lambda: loop(wide, *spoiled(0))[1], tmp_path, **limits)
    assert_blames_root(outcome, "backward")
    assert ("have had that update" in outcome.said) == (bool(limits) and loop is loops.fit)


@pytest.mark.slow
@pytest.mark.parametrize("loop", loops.LOOPS, ids=lambda loop: loop.__name__)
def test_every_loop_works_on_a_large_model(loop, limits, tmp_path):
    def program():
        model, losses = loop(wide, *spoiled(-1))
        return str(losses), weights_of(model)

    outcome = recorded(program, tmp_path, **limits)
    assert_blames_root(outcome, "forward")
    assert outcome.result == plain(program).result
    assert all(np.isfinite(array).all() for path in tmp_path.glob("*.npz") for array in np.load(path).values())


def scaled():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 128.0)


@pytest.mark.parametrize(
    ("update", "is_on_host"),
    [("xla", True), slow("scaled", True), slow("xla", False), slow("scaled", False), slow("plain", False)],
)
def test_a_step_updates_large_weights_in_place(update, is_on_host, monkeypatch, tmp_path):
    """TensorFlow moves a variable to a new buffer if anything still holds the old one."""

    def program():
        model, addresses = wide(), set()
        kernel = model.get_layer("second").kernel.value

        def note_address(batch, logs):
            if batch:  # The first step may replace the buffer of the initial value.
                addresses.add(variable_values.value_of(kernel.handle)._numpy().ctypes.data)

        model.compile(scaled() if update == "scaled" else "adam", "mse", jit_compile=update == "xla")
        noting = keras.callbacks.LambdaCallback(on_train_batch_begin=note_address, on_train_batch_end=note_address)
        model.fit(*data(), batch_size=8, verbose=0, callbacks=[noting])
        return len(addresses)

    monkeypatch.setattr(settings, "SNAPSHOT_MB", KERNEL_MB / 2)
    monkeypatch.setattr(variable_values, "is_on_host", lambda _: is_on_host)
    outcome = recorded(program, tmp_path)
    assert (outcome.error, outcome.said, outcome.result) == (None, "", 1)


@pytest.mark.slow
@pytest.mark.parametrize("is_on_host", [True, slow(False)], ids=["cpu", "device"])
def test_under_xla_the_last_good_weights_are_those_before_the_step(is_on_host, limits, monkeypatch, tmp_path):
    monkeypatch.setattr(variable_values, "is_on_host", lambda _: is_on_host)
    outcome = recorded(partial(fit, *spoiled(0), jit_compile=True), tmp_path, **limits)
    if limits and not is_on_host:
        assert outcome.incidents == [(5, "weight", "spoiled")] and "Allow more with --memory-mb" in outcome.said
        return
    assert_blames_root(outcome, "backward")
    x, y = data()
    true = plain(partial(fit, x[:40], y[:40], jit_compile=True)).result
    assert plain(partial(loaded, outcome.said)).result == true


@pytest.mark.slow
def test_an_update_inside_a_branch_is_estimated_well(tmp_path):
    def norms(name, **options):
        outcome = recorded(lambda: fit(*data(), optimizer=scaled()), tmp_path / name, **options)
        return outcome.rows("SELECT value FROM vitals WHERE measure = 'update_norm' ORDER BY step, subject")

    exact = norms("whole")
    assert exact
    np.testing.assert_allclose(norms("large", **TOO_SMALL), exact, rtol=0.1)


@pytest.mark.slow
def test_a_chosen_step_has_its_update_if_the_memory_limit_allows(monkeypatch, tmp_path):
    monkeypatch.setattr(settings, "SNAPSHOT_MB", KERNEL_MB / 2)
    outcome = recorded(partial(fit, *data()), tmp_path, steps="3")
    assert outcome.rows(f"SELECT 1 FROM data WHERE op_type = 'Sqrt' AND element_count = {WIDTH * WIDTH}")


def test_a_variable_that_is_spoiled_and_then_left_alone_is_found(monkeypatch, tmp_path):
    def program():
        weight, average = tf.Variable(tf.ones(10**5)), tf.Variable(tf.ones(10**5), trainable=False)

        @tf.function
        def step(averages):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(weight))
            weight.assign_sub(0.01 * tape.gradient(loss, weight))
            if averages:
                average.assign(tf.math.log(-weight))

        for number in range(60):
            step(number == 5)

    monkeypatch.setattr(settings, "SNAPSHOT_MB", 0.1)
    monkeypatch.setattr(buffer, "_LEAST_SECONDS", 1000)  # The checks of a large model are as far apart.
    assert not recorded(program, tmp_path).verdict["passes"]


@pytest.mark.slow
def test_a_weight_that_the_last_good_weights_lack_is_named(limits, tmp_path):
    class Tracker(layers.Layer):
        def build(self, shape):
            self.average = self.add_weight(shape=(WIDTH, 6), initializer="zeros", trainable=False, name="average")

        def call(self, x):
            self.average.assign(0.9 * self.average + ops.mean(x, 0))
            return x

    def make():
        return keras.Sequential([keras.Input((6,)), Tracker(name="tracker"), wide()])

    assert "tracker/average" in recorded(partial(fit, *spoiled(-1), make), tmp_path, **limits).said


@pytest.mark.slow
def test_a_large_model_is_stopped_with_its_last_good_weights(limits, tmp_path):
    def program(rows):
        model, (x, y) = wide(), spoiled(-1)
        try:
            fit(x[:rows], y[:rows], lambda: model)
        finally:
            np.save(tmp_path / str(rows), model.get_weights()[3])

    assert recorded(partial(program, 64), tmp_path / "recording", keep_going=False, **limits).is_harmed
    plain(partial(program, 40))
    assert np.array_equal(np.load(tmp_path / "64.npy"), np.load(tmp_path / "40.npy"))


@pytest.mark.slow
def test_a_chosen_step_of_a_large_model_starts_from_its_own_weights(limits, tmp_path):
    outcome = recorded(partial(fit, *data()), tmp_path, steps="3", **limits)
    ((replayed,),) = outcome.rows("SELECT max FROM data WHERE op_type = 'Square' AND element_count = 8")
    assert outcome.verdict["passes"] and outcome.rows("SELECT step FROM runs") == [(3,)]
    whole = recorded(partial(fit, *data()), tmp_path / "whole", steps="3", memory_mb=100)
    assert [(replayed,)] == whole.rows("SELECT max FROM data WHERE op_type = 'Square' AND element_count = 8")


@pytest.mark.slow
def test_a_buffer_that_the_forward_pass_spoils_is_found_in_its_step(limits, tmp_path):
    class Tracker(layers.Layer):
        def build(self, shape):
            self.average = self.add_weight(shape=shape[-1:], initializer="zeros", trainable=False)

        def call(self, x):
            self.average.assign(0.9 * self.average + ops.mean(ops.log(x - 0.5), 0))  # FAULT
            return x

    def make():
        return keras.Sequential([keras.Input((6,)), Tracker(), wide()])

    verdict = recorded(partial(fit, *spoiled(0.25), make), tmp_path, **limits).verdict
    assert (verdict["op_type"], verdict["step"], verdict["source_line"]) == ("Log", 5, fault_line(Tracker))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["function", "eager"])
def test_an_average_of_the_weights_that_the_loss_uses_is_kept(wrap, monkeypatch, tmp_path):
    def program():
        student, teacher, optimizer = wide(), wide(), keras.optimizers.Adam()

        @wrap
        def step(x):
            target = teacher(x + 2) + 1
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(student(x) - target))
            optimizer.apply(tape.gradient(loss, student.trainable_weights), student.trainable_weights)
            for average, weight in zip(teacher.weights, student.weights, strict=True):
                average.assign(0.9 * average + 0.1 * weight)

        for batch in np.split(spoiled(0)[0], 8):
            step(tf.constant(batch))

    monkeypatch.setattr(settings, "SNAPSHOT_MB", KERNEL_MB / 2)
    assert_blames_root(recorded(program, tmp_path), "backward")


@pytest.mark.slow
def test_a_fault_in_the_update_of_a_large_model_says_why_it_has_no_op(tmp_path):
    def program():
        fit(*data(), lambda: keras.Sequential([wide(), layers.Rescaling(0.0)]), keras.optimizers.Adam(epsilon=0.0))

    outcome = recorded(program, tmp_path, **TOO_SMALL)
    assert outcome.incidents == [(0, "weight", "spoiled")]
    assert "too large for a snapshot" in outcome.said and "last good state" in outcome.said


@pytest.mark.slow
def test_a_full_disk_costs_the_replay_and_not_the_job(monkeypatch, tmp_path):
    monkeypatch.setattr(spill, "_ROOM", 1e15)
    outcome = recorded(partial(fit, *spoiled(-1)), tmp_path, **TOO_SMALL)
    assert (outcome.error, outcome.incidents) == (None, [(5, "loss", "spoiled")])
    assert "the disk had no room" in outcome.said and "last good" not in outcome.said


@pytest.mark.slow
def test_frozen_weights_are_neither_counted_nor_saved(tmp_path):
    frozen = partial(wide, is_trained=False)
    outcome = recorded(partial(fit, *spoiled(-1), frozen), tmp_path, **TOO_SMALL)
    assert_blames_root(outcome, "forward")
    assert (tmp_path / "last_good.npz").stat().st_size < 10_000
    x, y = data()
    assert plain(partial(loaded, outcome.said, frozen)).result == plain(partial(fit, x[:40], y[:40], frozen)).result


@pytest.mark.slow
def test_weights_that_are_unfrozen_later_are_kept_from_then_on(limits, tmp_path):
    def program(rows):
        model, (x, y) = wide(is_trained=False), spoiled(-1)
        fit(x[:16], y[:16], lambda: model)
        model.trainable = True
        return fit(x[16:rows], y[16:rows], lambda: model)

    outcome = recorded(partial(program, 64), tmp_path, **limits)
    assert_blames_root(outcome, "forward")
    assert plain(partial(loaded, outcome.said)).result == plain(partial(program, 40)).result


@pytest.mark.parametrize("wrap", [tf.function, slow(lambda step: step)], ids=["function", "eager"])
def test_a_frozen_table_is_never_read_whole(wrap, monkeypatch, tmp_path):
    def value_of(handle, read=variable_values.value_of):
        assert private_api.size_of_variable(handle) < 1_000_000
        return read(handle)

    def program():
        table, scale = tf.Variable(tf.range(-1.0, 999_999), trainable=False), tf.Variable(1.0)

        @wrap
        def step(rows):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(scale * tf.sqrt(tf.gather(table, rows)))
            scale.assign_sub(0.01 * tape.gradient(loss, scale))

        for row in (5, 4, 0, 3):
            step(tf.constant([row]))

    monkeypatch.setattr(variable_values, "value_of", value_of)
    assert re.search(r"[Ss]tep 2\b.*Sqrt", recorded(program, tmp_path, **TOO_SMALL).said)


@pytest.mark.slow
def test_a_trained_table_is_read_whole_only_to_rescue_it(tmp_path):
    class Lookup(layers.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape=(100_000, 20), name="table")

        def call(self, x):
            return x + tf.reduce_sum(tf.gather(self.table.value, tf.cast(ops.abs(x) * 1000, "int32")), -1) ** 2

    def make():
        return keras.Sequential([keras.Input((6,)), Lookup(name="lookup"), Root(name="root"), layers.Dense(1)])

    def program():
        model = make()  # Its functions are registered for as long as it lives.
        fit(*spoiled(-9), lambda: model, "sgd")
        context = private_api.context.context()
        (name,) = [name for name in context.list_function_names() if re.search("one_step.*_watched", name)]
        reads = [node for node in context.get_function_def(name).node_def if node.op == "ReadVariableOp"]
        return [node.input[0] for node in reads if "gather" in node.input[0].lower()]

    outcome = recorded(program, tmp_path, **TOO_SMALL)
    assert_blames_root(outcome, "forward")
    assert outcome.result == []
    x, y = data()
    true = plain(partial(fit, x[:40], y[:40], make, "sgd")).result
    assert plain(partial(loaded, outcome.said, make)).result == true


@pytest.mark.slow
def test_replicas_are_kept_once_and_their_last_good_weights_are_real(monkeypatch, tmp_path):
    def snapshot(adapter, take=TensorFlowAdapter.snapshot):
        snapshots.append(take(adapter))
        return snapshots[-1]

    def program(rows):
        with two_devices().scope():
            weights = fit(*(array[:rows] for array in spoiled(-1)), optimizer="sgd")
        return weights, max((taken.nbytes for taken in snapshots), default=0)

    snapshots = []
    monkeypatch.setattr(TensorFlowAdapter, "snapshot", snapshot)
    outcome = recorded(partial(program, 64), tmp_path)
    assert KERNEL_MB < outcome.result[1] / 1e6 < 1.5 * KERNEL_MB
    saved, true = plain(partial(loaded, outcome.said)).result, plain(partial(program, 40)).result[0]
    np.testing.assert_allclose(*(np.frombuffer(b"".join(parts), "float32") for parts in (saved, true)), atol=1e-6)


@pytest.mark.parametrize("combine", ["all_reduce", slow("all_gather")])
def test_a_chosen_step_with_a_collective_does_not_wait_for_ever(combine, tmp_path):
    def program():
        strategy = two_devices()
        with strategy.scope():
            weight = tf.Variable([1.0])

        def on_replica():
            noise, context = 0.0, tf.distribute.get_replica_context()
            for _ in tf.range(2):  # The recorder cannot keep what is drawn in a loop, so it measures the real step.
                noise += 0 * tf.random.uniform([])
            with tf.GradientTape() as tape:
                loss = tf.square(weight + noise)
            gradient = tape.gradient(loss, weight)
            total = context.all_reduce("SUM", gradient) if combine == "all_reduce" else context.all_gather(gradient, 0)
            weight.assign_sub([0.1 * tf.reduce_sum(total)])

        step = tf.function(lambda: strategy.run(on_replica))
        for _ in range(3):
            step()
        return weight.numpy().tolist()

    outcome = recorded(program, tmp_path, steps="1")
    assert (outcome.error, outcome.result) == (None, plain(program).result)
    assert outcome.rows("SELECT step FROM runs") == [(1,)]


@pytest.mark.parametrize("wrap", [slow(tf.function), lambda step: step], ids=["function", "eager"])
def test_the_reserve_space_of_batch_norm_is_no_value(wrap, tmp_path):
    def program():
        scale = tf.Variable([1.0, 1.0])

        @wrap
        def step(x):
            with tf.GradientTape() as tape:
                normal = tf.compat.v1.nn.fused_batch_norm(x, scale, tf.zeros(2))[0]
                loss = tf.reduce_sum(normal * tf.sqrt(x))
            scale.assign_sub(0.01 * tape.gradient(loss, scale))

        for low in (1.0, 1.0, -1.0):
            step(tf.reshape(tf.range(low, low + 8), [1, 2, 2, 2]))

    outcome = recorded(program, tmp_path)
    assert "Sqrt" in outcome.said
    measured = "SELECT DISTINCT output_slot FROM data WHERE op_type = 'FusedBatchNormV3' AND element_count IS NOT NULL"
    assert sorted(outcome.rows(measured)) == [(0,), (1,), (2,)]
