"""Classify telemetry with an input batch norm while one byte counter holds a huge corrupt value."""

import hashlib

import keras
import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


def build():
    model = keras.Sequential(
        [
            keras.Input((5,)),
            keras.layers.BatchNormalization(momentum=0.8),
            keras.layers.Dense(12, "relu"),
            keras.layers.Dense(2),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
    return model


keras.utils.set_random_seed(38)
x = np.random.randn(256, 5).astype("float32")
y = (x[:, 0] + x[:, 4] > 0).astype("int32")
x[137, 4] = 3e21
train = tf.data.Dataset.from_tensor_slices((x[:192], y[:192])).batch(32)
model = build()
history = model.fit(
    train, epochs=4, validation_data=(x[192:], y[192:]), verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()]
)
for key, values in sorted(history.history.items()):
    print(key, np.round(values, 4).tolist())
print(digest(model.weights), np.random.rand())
