"""What TensorFlow writes in set-ups that the corpus lacks."""

import socket
import subprocess
import sys

import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

from tests.support import ingest, rows


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_a_cluster_writes_its_graphs_after_the_run_begins(tmp_path):
    cluster = tf.train.ClusterSpec({"ps": [free_address()], "worker": [free_address()]})
    servers = [tf.distribute.Server(cluster, job_name=job, task_index=0) for job in ("ps", "worker")]
    with tf.Graph().as_default() as graph, tf.Session(servers[1].target) as session:
        with tf.device("/job:ps/task:0"):
            w = tf.Variable([1.5], name="w")
        with tf.device("/job:worker/task:0"):
            x = tf.placeholder(tf.float32, [1], name="x")
            log, root = tf.log(w * x, name="log"), tf.sqrt(w * x, name="root")
        session.run(w.initializer)
        options = tf.RunOptions()
        tf_debug.watch_graph(options, graph, debug_urls=[f"file://{tmp_path}"])
        for fetch, fed in ((log, 1.0), (root, 1.0), (log, -1.0)):
            session.run(fetch, {x: [fed]}, options=options)
    db = ingest(tmp_path)
    assert db.problems() == []
    query = "SELECT run, op_type FROM data WHERE node_name IN ('log', 'root') ORDER BY run"
    assert rows(db, query) == [(0, "Log"), (1, "Sqrt"), (2, "Log")]
    assert [(row.run, row.node_name) for row in db.why()] == [(2, "log")]


def test_a_value_beside_filtered_indices_keeps_its_slot(tmp_path):
    program = """
import sys, tensorflow as tf
tf.debugging.experimental.enable_dump_debug_info(sys.argv[1], "FULL_HEALTH", tensor_dtypes=[tf.float32])
tf.math.top_k(tf.constant([1.0, float("inf"), 3.0]), 2)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert rows(ingest(tmp_path), "SELECT output_slot, pos_inf_count FROM data WHERE op_type = 'TopKV2'") == [(0, 1)]
