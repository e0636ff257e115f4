"""Dumps each program under TensorFlow, and scores `dumpdb why` beside tfdbg's recipe.

    python -m benchmarks.causes.score DIRECTORY [--pack tests/corpus/causes.tar.xz]

An answer is right if it names the run and the node of the cause, or nothing for a healthy program.
"""

import argparse
import json
import os
import tarfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from rich.console import Console
from rich.table import Table
from tensorflow.python import debug as tf_debug

import dumpdb
from benchmarks.causes.programs import PROGRAMS
from benchmarks.causes.truth import is_right


def session_config(optimized):
    config = tf.ConfigProto(device_count={"CPU": 2, "GPU": 0})
    if not optimized:
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def dump(name):
    """Runs a program and returns its truth. The dump goes to a relative path, because graphs record that path."""
    program = PROGRAMS[name]
    was_v2 = tf.control_flow_v2_enabled()
    use_control_flow_v2(program.control_flow_v2)
    try:
        with tf.Graph().as_default(), tf.Session(config=session_config(program.optimized)) as session:
            fetches, feeds = program.build()
            session.run(tf.global_variables_initializer())
            watch_fn = (lambda *_: program.watch) if program.watch else None
            watched = tf_debug.DumpingDebugWrapperSession(session, name, watch_fn=watch_fn)
            harmed = [not all_finite(watched.run(fetches, feed) + session.run(tf.global_variables())) for feed in feeds]
    finally:
        use_control_flow_v2(was_v2)
    first_harmed = harmed.index(True) if any(harmed) else None
    if first_harmed != (program.cause and program.cause.run):
        raise AssertionError(f"{name} should have {program.cause}, but its first harmed run is {first_harmed}")
    return program.cause and asdict(program.cause)


def use_control_flow_v2(enabled):
    (tf.enable_control_flow_v2 if enabled else tf.disable_control_flow_v2)()


def all_finite(values):
    return all(np.isfinite(value).all() for value in values if value is not None)


def dumpdb_answer(root):
    rows = dumpdb.ingest(root).why()
    return (rows[0].run, rows[0].node_name) if rows else None


def tfdbg_answer(root):
    """The earliest bad tensor of the first run that has one."""
    for run, directory in enumerate(sorted(root.glob("run_*"))):
        for datum in tf_debug.DebugDumpDir(str(directory), validate=False).find(tf_debug.has_inf_or_nan, first_n=1):
            return run, datum.node_name
    return None


def print_scores(truths):
    table = Table("program", "cause", "dumpdb", "tfdbg", box=None)
    scores = {dumpdb_answer: 0, tfdbg_answer: 0}
    for name, cause in truths.items():
        cells = []
        for tool in scores:
            answer = tool(Path(name))
            right = is_right(answer, cause)
            scores[tool] += right
            cells.append("right" if right else f"wrong: {describe(answer)}")
        table.add_row(name, describe(cause and (cause["run"], cause["node_name"])), *cells)
    table.add_row("total", "", *(f"{score} of {len(truths)}" for score in scores.values()))
    Console(width=200, markup=False).print(table)


def describe(answer):
    return "run {}, {}".format(*answer) if answer else "healthy"


def pack(names, archive):
    def without_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as packed:
        for name in names:
            packed.add(name, filter=without_owner)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="a new directory for the dumps")
    parser.add_argument("--pack", type=os.path.abspath, help="also write the dumps and their truths to this .tar.xz")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True)
    os.chdir(arguments.directory)
    truths = {name: dump(name) for name in PROGRAMS}
    Path("manifest.json").write_text(json.dumps(truths, indent=1) + "\n")
    if arguments.pack:
        pack(["manifest.json", *truths], arguments.pack)
    print_scores(truths)


if __name__ == "__main__":
    main()
