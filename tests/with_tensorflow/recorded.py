"""Runs a training function in a process of its own, with or without the recorder."""

import contextlib
import inspect
import io
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import dumpdb

_jobs = []


def in_child(job, *arguments):
    """Devices, seeds and precision are global. The child is forked, so TensorFlow is imported once."""
    _jobs[:] = [partial(job, *arguments)]  # Inherited, since a local function cannot be pickled.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_do_job).result()


def _do_job():
    return _jobs[0]()


@dataclass
class Outcome:
    result: object
    said: str
    error: str | None
    directory: Path | None = None
    is_harmed: bool = False

    def ask(self, question):
        """DuckDB's threads must not exist in the process that forks."""
        return in_child(_ask, question, self.directory)

    def rows(self, sql):
        return self.ask(sql)

    @property
    def verdict(self):
        return self.ask(None)


def _ask(sql, directory):
    db = dumpdb.ingest(directory)
    if sql:
        return db.sql(sql).fetchall()
    found = db.why()
    first = {name: getattr(found[0], name) for name in found.columns} if found else {}
    return {"kind": None, **first, "story": found.story, "passes": found.passes_check}


def _train(program, directory, options):
    keras.utils.set_random_seed(0)
    result = error = None
    with contextlib.redirect_stderr(io.StringIO()) as said:
        try:
            with dumpdb.record(directory, **options) if directory else contextlib.nullcontext() as recording:
                result = program()
        except Exception:
            error = traceback.format_exc()
    if not directory:
        return Outcome(result, said.getvalue(), error)
    return Outcome(result, said.getvalue(), error, recording.directory, recording.is_harmed)


def plain(program):
    return in_child(_train, program, None, {})


def recorded(program, directory, **options):
    return in_child(_train, program, directory, options)


def fault_line(function):
    lines, first = inspect.getsourcelines(function)
    (line,) = [first + at for at, text in enumerate(lines) if "# FAULT" in text]
    return line


def data(rows=64, width=6):
    random = np.random.default_rng(0)
    return random.uniform(1, 2, (rows, width)).astype("float32"), random.normal(size=(rows, 1)).astype("float32")


def network(*first):
    hidden = [layers.Dense(8, activation="tanh", name="hidden"), layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential(
        [keras.Input((6,), name="features"), *first, *hidden, layers.Dense(1, name="head")], name="net"
    )


def two_devices():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
