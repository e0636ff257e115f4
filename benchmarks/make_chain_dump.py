"""One run of a long chain of nodes, each of them watched. `log`, near its start, makes a NaN. Needs TensorFlow 2."""

import argparse
import os

import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("--nodes", type=int, default=50_000)
    args = parser.parse_args()

    tf.disable_eager_execution()
    x = tf.placeholder(tf.float32, [4], name="x")
    y = tf.log(x, name="log")
    for index in range(args.nodes - 2):
        y = tf.negative(y, name=f"link_{index}")
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    session = tf_debug.DumpingDebugWrapperSession(tf.Session(config=config), os.path.abspath(args.out))
    session.run(y, {x: [-1, 2, 3, 4]})


if __name__ == "__main__":
    main()
