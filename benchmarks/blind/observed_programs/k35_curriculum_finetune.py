"""Fit in two phases with a curriculum dataset, weight averaging, a CSV log and a reloaded model."""

import hashlib

import keras
import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


class Curriculum(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.level = 1

    def __len__(self):
        return 5

    def __getitem__(self, index):
        x = np.random.default_rng([self.level, index]).normal(0, self.level, (16, 6)).astype("float32")
        return x, (x[:, :1] > x[:, 1:2]).astype("float32")

    def on_epoch_end(self):
        self.level += 1


class Report(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        print(epoch, {key: round(float(value), 5) for key, value in sorted(logs.items())})


keras.utils.set_random_seed(35)
layers = [keras.layers.Dense(8, "relu", trainable=False), keras.layers.Dropout(0.2), keras.layers.Dense(1, "sigmoid")]
model = keras.Sequential([keras.Input((6,)), *layers])
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", steps_per_execution=2)
data = Curriculum()
model.fit(data, epochs=2, verbose=0, shuffle=False, callbacks=[Report(), keras.callbacks.CSVLogger("phase1.csv")])
model = keras.models.clone_model(model)
model.set_weights([w for layer in layers for w in layer.get_weights()])
model.layers[0].trainable = True
optimizer = keras.optimizers.AdamW(0.01, use_ema=True, ema_momentum=0.8, gradient_accumulation_steps=2)
model.compile(optimizer, "binary_crossentropy", metrics=["accuracy"])
stopper = keras.callbacks.EarlyStopping("loss", patience=3)
history = model.fit(data, epochs=4, initial_epoch=2, verbose=0, shuffle=False, callbacks=[Report(), stopper])
print("history", sorted(history.history), "level", data.level, "iterations", int(optimizer.iterations.numpy()))
print(digest(model.weights), np.random.rand(), float(tf.random.uniform(())))
