"""Many runs of 12 tiny tensors each. In the last but one, `log` makes a NaN. Needs TensorFlow 2.

TensorFlow dumps one healthy run and one bad one. The rest are copies with their own names, times and indices.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import tensorflow.compat.v1 as tf
from tensorflow.python import debug as tf_debug

STAMP = re.compile(r"(?<=_)[0-9]{16}$")
MICROSECONDS_APART = 10_000_000


def dump_originals(root):
    tf.disable_eager_execution()
    x = tf.placeholder(tf.float32, [4], name="x")
    y = tf.log(x, name="log")
    for index in range(5):
        y = tf.multiply(y, tf.constant(index + 1.0, name=f"weight_{index}"), name=f"layer_{index}")
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    session = tf_debug.DumpingDebugWrapperSession(tf.Session(config=config), root)
    for first in (1, -1):
        session.run(y, {x: [first, 2, 3, 4]})
    return sorted(Path(root).iterdir())


def copy_run(original, files, out, index, start):
    name = f"run_{start}_{index}"
    shift = start - int(original.name.split("_")[1])
    for path, content in files.items():
        if path.startswith("_tfdbg_core_metadata_"):
            event = tf.Event.FromString(content)
            event.log_message.message = json.dumps(json.loads(event.log_message.message) | {"session_run_index": index})
            path, content = re.sub("(?<=sessionrun)[0-9]+", f"{index:014}", path), event.SerializeToString()
        elif "_tfdbg_graph_" in path:
            content = redirected(content, bytes(original), bytes(out / name))
        target = out / name / STAMP.sub(lambda stamp: str(int(stamp[0]) + shift), path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)


def redirected(content, old, new):
    """A graph names the directory that it dumps into."""
    event = tf.Event.FromString(content)
    graph = tf.GraphDef.FromString(event.graph_def)
    for node in graph.node:
        for key in {"debug_urls", "debug_ops_spec"}.intersection(node.attr):
            texts = node.attr[key].list.s
            texts[:] = [text.replace(old, new) for text in texts]
    event.graph_def = graph.SerializeToString()
    return event.SerializeToString()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--runs", type=int, default=2000)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        healthy, bad = (
            (run, {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()})
            for run in dump_originals(scratch)
        )
    start = int(healthy[0].name.split("_")[1])
    for index in range(args.runs):
        original, files = bad if index == args.runs - 2 else healthy
        copy_run(original, files, args.out.resolve(), index, start + index * MICROSECONDS_APART)


if __name__ == "__main__":
    main()
