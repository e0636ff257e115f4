"""Runs seeded random graphs in TensorFlow, and puts the same questions to its reader and to dumpdb.compat."""

import inspect
import itertools
import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.debug.lib import common, debug_data, debug_gradients, debug_graphs, debug_utils

from dumpdb import compat
from tests.support import sweep

v1 = tf.compat.v1
FLAGS = list(itertools.product((True, False), repeat=2))


def run_watched(fetches, root, feeds=None):
    config = v1.ConfigProto()
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with v1.Session(config=config) as session:
        session.run(v1.global_variables_initializer())
        options = v1.RunOptions()
        debug_utils.watch_graph(options, session.graph, debug_urls=[f"file://{root}"])
        session.run(fetches, feeds, options=options)


def random_graph(rng):
    """Vectors of two floats, through ops that make NaN and Inf, with scopes, control edges and second outputs."""
    fed = v1.placeholder(tf.float32, [2], name="fed")
    tensors = [fed, tf.constant([0.0, -1.0]), tf.identity(v1.Variable([2.0, 0.5], use_resource=rng.random() < 0.5))]
    makers = [
        lambda a, b: [a + b],
        lambda a, b: [a * a],
        lambda a, b: [a / b],
        lambda a, b: [tf.math.log(a)],
        lambda a, b: [tf.sqrt(a)],
        lambda a, b: tf.split(tf.concat([a, b], 0), 2),
        lambda a, b: [tf.cast(tf.cast(a, rng.choice([tf.float16, tf.float64, tf.bool])), tf.float32)],
    ]
    for _ in range(rng.randint(5, 25)):
        after = [tensor.op for tensor in rng.sample(tensors[1:], rng.choice([0, 0, 0, 1, 2]))]
        with v1.name_scope(rng.choice(["", "a", "a/b_1", "c.d"])), tf.control_dependencies(after):
            tensors += rng.choice(makers)(rng.choice(tensors), rng.choice(tensors))
    return tensors[-4:], {fed: [rng.uniform(-1, 1), 3.0]}


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (ValueError, LookupError) as error:
        return type(error).__name__, str(error)


def first_of_each_node(names):
    """TensorFlow leaves out a node's further outputs."""
    firsts = {}
    for name in names:
        firsts.setdefault(compat.get_node_name(name), name)
    return list(firsts.values())


def described(data):
    fields = ("timestamp", "file_path", "extended_timestamp", "watch_key", "device_name", "dump_size_bytes")
    return sorted((*(getattr(datum, field) for field in fields), repr(datum)) for datum in data)


def assert_same_tensor(ours, theirs):
    assert type(ours).__name__ == type(theirs).__name__
    if isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape, repr(ours.tolist())) == (theirs.dtype, theirs.shape, repr(theirs.tolist()))
    else:
        assert (ours.initialized, str(ours)) == (theirs.initialized, str(theirs))


@pytest.mark.parametrize("seed", sweep(range(20), always=range(4)))
def test_random_graph(seed, tmp_path):
    rng = random.Random(seed)
    with tf.Graph().as_default():
        fetches, feeds = random_graph(rng)
        run_watched(fetches, tmp_path, feeds)
    ours, theirs = compat.DebugDumpDir(str(tmp_path)), debug_data.DebugDumpDir(str(tmp_path))

    def agree(method, *arguments):
        found, expected = (outcome(getattr(dump, method), *arguments) for dump in (ours, theirs))
        assert found == expected, (method, arguments)

    assert compat.get_run_key(feeds, {"k": fetches}) == common.get_run_key(feeds, {"k": fetches})
    for name in ("size", "t0", "core_metadata", "run_fetches_info", "run_feed_keys_info"):
        assert getattr(ours, name) == getattr(theirs, name)
    for method in ("devices", "nodes", "partition_graphs", "reconstructed_non_debug_partition_graphs"):
        agree(method)
    assert described(ours.dumped_tensor_data) == described(theirs.dumped_tensor_data)
    for pattern in (None, "a/"):
        assert described(ours.find(compat.has_inf_or_nan, exclude_node_names=pattern)) == described(
            theirs.find(debug_data.has_inf_or_nan, exclude_node_names=pattern)
        )
    for datum in theirs.dumped_tensor_data:
        watch = datum.node_name, datum.output_slot, datum.debug_op
        for method in ("get_tensor_file_paths", "get_rel_timestamps", "get_dump_sizes_bytes"):
            agree(method, *watch)
        assert_same_tensor(*ours.get_tensors(*watch), datum.get_tensor())
        agree("get_tensors", datum.node_name, 9, datum.debug_op)

    nodes = theirs.nodes()
    for node in [*nodes, "no_such_node"]:
        for method in ("node_exists", "node_device", "node_op_type", "node_attributes"):
            agree(method, node)
        assert sorted(ours.debug_watch_keys(node)) == sorted(theirs.debug_watch_keys(node))
        for method, is_control in itertools.product(("node_inputs", "node_recipients"), (False, True)):
            agree(method, node, is_control)
    for node, flags in itertools.product(nodes, FLAGS):
        assert first_of_each_node(ours.transitive_inputs(node, *flags)) == theirs.transitive_inputs(node, *flags)
        for source in rng.sample(nodes, 5):
            agree("find_some_path", source, node, *flags)


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint16", "qint32", "bfloat16", "complex64", "string", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_events_load_alike(dtype, shape):
    event = v1.Event()
    kind = tf.as_dtype(dtype)
    values = np.full(shape, b"a\0", object) if dtype == "string" else np.ones(shape).astype(kind.as_numpy_dtype)
    proto = event.summary.value.add().tensor
    proto.dtype = kind.as_datatype_enum
    proto.tensor_shape.CopyFrom(tf.TensorShape(shape).as_proto())
    if dtype == "string":
        proto.string_val.extend(values.ravel())
    else:
        proto.tensor_content = values.tobytes()
    assert_same_tensor(compat.load_tensor_from_event(event), debug_data.load_tensor_from_event(event))


def test_gradients_of_a_real_gradients_debugger(tmp_path):
    with tf.Graph().as_default():
        x = tf.constant([1.0, 2.0], name="x")
        debugger = debug_gradients.GradientsDebugger()
        y = tf.square(debugger.identify_gradient(x))
        with debugger:
            gradients = tf.gradients(y, x)
        run_watched(gradients, tmp_path / "backward")
        run_watched(y, tmp_path / "forward")
    backward, forward = (compat.DebugDumpDir(tmp_path / name) for name in ("backward", "forward"))
    assert [values.tolist() for values in compat.gradient_values_from_dump(debugger, x, backward)] == [[2.0, 4.0]]
    assert compat.gradient_values_from_dump(debugger, x, forward) == []
    assert forward.gradient_watched_tensors() == ["x:0"]


def parameters(function):
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def test_signatures_are_tensorflows():
    for name, member in vars(debug_data.DebugDumpDir).items():
        if name == "__init__" or not name.startswith("_"):
            ours = getattr(compat.DebugDumpDir, name)
            assert parameters(ours) == parameters(member) if callable(member) else not callable(ours), name
    for module in (debug_data, debug_graphs, common):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if not name.startswith("_"):
                ours = getattr(getattr(compat, module.__name__.rpartition(".")[2]), name)
                assert parameters(ours) == parameters(function), name
