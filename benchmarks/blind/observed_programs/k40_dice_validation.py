"""Fit a segmenter with a class-weighted Dice loss and validate on scans that include an empty mask."""

import hashlib

import keras
import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


def weighted_dice(mask, predicted):
    area = tf.reduce_sum(mask, (1, 2, 3))
    weight = 1.0 / area
    overlap = tf.reduce_sum(mask * predicted, (1, 2, 3))
    return (1 - 2 * overlap / (area + tf.reduce_sum(predicted, (1, 2, 3)))) * weight * 16


def scans(count):
    images = np.random.rand(count, 8, 8, 1).astype("float32")
    return images, (images > 0.7).astype("float32")


keras.utils.set_random_seed(40)
train, validation = scans(64), scans(16)
validation[1][11] = 0
model = keras.Sequential(
    [
        keras.Input((8, 8, 1)),
        keras.layers.Conv2D(4, 3, padding="same", activation="relu"),
        keras.layers.Conv2D(1, 1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.03), weighted_dice, metrics=["binary_accuracy"])
schedule = keras.callbacks.ReduceLROnPlateau("val_binary_accuracy", mode="max", patience=1)
history = model.fit(
    *train, batch_size=8, epochs=4, validation_data=validation, validation_freq=1, verbose=0, callbacks=[schedule]
)
print("loss", np.round(history.history["loss"], 4).tolist())
print("validation accuracy", np.round(history.history["val_binary_accuracy"], 4).tolist())
print(digest(model.weights), np.random.rand())
