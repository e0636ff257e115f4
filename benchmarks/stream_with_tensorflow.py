"""The two processes of stream_cost.py that need TensorFlow.

serve PORT DIRECTORY  TensorFlow's own gRPC server. It asks for every gated watch, and writes each event to a file.
send WORKLOAD         A client. For each line [PORT, RUNS] of its input, it prints the seconds that those runs take.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug
from tensorflow.python.debug.lib import grpc_debug_server


def serve(port: str, directory: str) -> None:
    Path(directory).mkdir()
    numbers = itertools.count()

    def write(kind: str, message) -> None:
        with open(f"{directory}/{kind}-{next(numbers)}", "wb") as file:
            file.write(message.SerializeToString())

    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def on_core_metadata_event(self, event):
            write("core", event)

        def on_graph_def(self, graph_def, device_name, wall_time):
            write("graph", graph_def)
            for watch in server.gated_grpc_debug_watches():
                server.request_watch(*watch)

        def on_value_event(self, event):
            write("tensor", event)

    server = grpc_debug_server.EventListenerBaseServicer(int(port), Handler)
    server.run_server()


def training_step(layers: int):
    """Returns what to fetch for a step of dense layers of width 32 with Adam, and what to feed."""
    x = hidden = tf.placeholder(tf.float32, [16, 32])
    for layer in range(layers):
        with tf.variable_scope(f"layer{layer}"):
            hidden = tf.tanh(hidden @ tf.get_variable("kernel", [32, 32]) + tf.get_variable("bias", [32]))
    step = tf.train.AdamOptimizer().minimize(tf.reduce_mean(hidden * hidden))
    return step, {x: np.random.default_rng(0).normal(size=(16, 32))}


def send(workload: str) -> None:
    tf.disable_eager_execution()
    if workload == "100 MB tensor":
        count = tf.placeholder(tf.float32, [])
        fetch, feeds = tf.reduce_sum(tf.range(count)), {count: 25_000_000}
    else:
        fetch, feeds = training_step(1 if workload == "few tensors" else 24)
    session = tf.Session()
    session.run(tf.global_variables_initializer())
    wrapper = (
        tf_debug.TensorBoardDebugWrapperSession if workload == "gated watches" else tf_debug.GrpcDebugWrapperSession
    )
    wrapped = {}
    for line in sys.stdin:
        port, runs = json.loads(line)
        if port not in wrapped:
            wrapped[port] = wrapper(session, f"127.0.0.1:{port}")
        started = time.perf_counter()
        for _ in range(runs):
            wrapped[port].run(fetch, feeds)
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    {"serve": serve, "send": send}[sys.argv[1]](*sys.argv[2:])
