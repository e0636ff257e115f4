"""Follows a real training process, and checks `gradients` against the values that TensorFlow computes."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

import dumpdb

TRAINING = """
import itertools, sys, time
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

tf.disable_eager_execution()
x = tf.placeholder(tf.float32, [2], name="x")
loss = tf.reduce_sum(tf.log(x * tf.Variable([1.0, 2.0], name="w"), name="log"), name="loss")
train = tf.train.GradientDescentOptimizer(0.001).minimize(loss)
session = tf.Session()
session.run(tf.global_variables_initializer())
session = tf_debug.DumpingDebugWrapperSession(session, sys.argv[1])
for step in range(2000):
    session.run([loss, train], {x: [-1.0 if step == 12 else 1.0, 2.0]})
    time.sleep(0.1)
"""


def test_follow_stops_a_watch_on_a_live_job(tmp_path):
    root, path = tmp_path / "dump", tmp_path / "db.duckdb"
    arguments = ["--follow", "--until", "has_nan", "--idle", "120", "--format", "json", "--db", path]
    with subprocess.Popen([sys.executable, "-c", TRAINING, root]) as job:
        try:
            printed = subprocess.check_output([sys.executable, "-m", "dumpdb", "ingest", root, *arguments])
            assert job.poll() is None
        finally:
            job.kill()
    assert [(row["run"], row["node_name"]) for row in json.loads(printed)] == [(12, "log")]


@pytest.mark.parametrize("use_resource", [False, True])
def test_gradients_of_every_optimizer(tmp_path, use_resource):
    train = tf.train
    with tf.Graph().as_default(), tf.Session() as session:
        optimizers = [
            *(train.GradientDescentOptimizer(0.1), train.MomentumOptimizer(0.1, 0.9), train.AdamOptimizer()),
            *(train.AdagradOptimizer(0.1), train.AdadeltaOptimizer(), train.RMSPropOptimizer(0.1)),
            *(train.RMSPropOptimizer(0.1, centered=True), train.FtrlOptimizer(0.1)),
            *(train.ProximalAdagradOptimizer(0.1), train.ProximalGradientDescentOptimizer(0.1)),
        ]
        x = tf.placeholder(tf.float32, [2])
        steps = [
            optimizer.minimize(
                tf.reduce_sum(x * (n + 1.0) * tf.Variable([1.0, 2.0], name=f"w{n}", use_resource=use_resource))
            )
            for n, optimizer in enumerate(optimizers)
        ]
        session.run(tf.global_variables_initializer())
        wrapped = tf_debug.DumpingDebugWrapperSession(session, str(tmp_path / "dump"))
        for fed in ([3.0, 5.0], [7.0, 11.0]):
            wrapped.run(steps, {x: fed})
    db = dumpdb.ingest(tmp_path / "dump")
    for n in range(len(optimizers)):
        found = [datum.get_tensor() for datum in db.gradients(f"w{n}")]
        np.testing.assert_allclose(found, np.array([[3.0, 5.0], [7.0, 11.0]]) * (n + 1))
