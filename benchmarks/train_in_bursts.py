"""Trains a healthy Keras model. For each line on stdin it takes STEPS steps, and prints the mean seconds of one.

Usage: train_in_bursts.py MODEL STEPS (xla | graph) (plain | check_numerics | debugger_v2) [DUMP_DIRECTORY]
"""

import sys
import time

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def transformer():
    tokens = keras.Input((32,), dtype="int32")
    hidden = layers.Embedding(2000, 128)(tokens)
    for _ in range(2):
        hidden = layers.LayerNormalization()(hidden + layers.MultiHeadAttention(4, 32, dropout=0.1)(hidden, hidden))
        wide = layers.Dense(512, activation="gelu")(hidden)
        hidden = layers.LayerNormalization()(hidden + layers.Dense(128)(wide))
    classes = layers.Dense(10, activation="softmax")(layers.GlobalAveragePooling1D()(hidden))
    return keras.Model(tokens, classes), np.random.randint(2000, size=(28, 32))


def mobilenet():
    model = keras.applications.MobileNetV2(input_shape=(32, 32, 3), weights=None, classes=10)
    return model, np.random.rand(8, 32, 32, 3).astype("float32")


def tiny():
    model = keras.Sequential(
        [keras.Input((16,)), layers.Dense(32, activation="relu"), layers.Dense(10, activation="softmax")]
    )
    return model, np.random.rand(32, 16).astype("float32")


# Each model with its steps per execution.
MODELS = {
    "transformer": (transformer, 1),
    "mobilenet": (mobilenet, 1),
    "tiny": (tiny, 1),
    "tiny, 25 steps per execution": (tiny, 25),
}


class Clock(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        if batch % steps:
            return
        if batch:
            print((time.perf_counter() - self.began) / steps, flush=True)
        self.model.stop_training = not sys.stdin.readline()
        self.began = time.perf_counter()


name, steps, compiler, watcher = sys.argv[1], int(sys.argv[2]), *sys.argv[3:5]
if watcher == "check_numerics":
    tf.debugging.enable_check_numerics()
elif watcher == "debugger_v2":
    tf.debugging.experimental.enable_dump_debug_info(sys.argv[5], "FULL_HEALTH", circular_buffer_size=-1)
keras.utils.set_random_seed(0)
build, steps_per_execution = MODELS[name]
model, inputs = build()
model.compile(
    "adam", "sparse_categorical_crossentropy", jit_compile=compiler == "xla", steps_per_execution=steps_per_execution
)
labels = np.random.randint(10, size=(64, len(inputs)))  # They change, so that the gradients never die away.
batches = tf.data.Dataset.from_tensor_slices((np.stack([inputs] * len(labels)), labels)).repeat()
model.fit(batches, steps_per_epoch=10**9, shuffle=False, verbose=0, callbacks=[Clock()])
