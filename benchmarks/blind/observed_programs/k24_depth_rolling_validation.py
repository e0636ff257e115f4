"""Train a depth regressor with train_on_batch and report the median validation loss of each epoch."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(24)
rng = np.random.default_rng(24)


def scenes():
    image = rng.random((8, 6, 6, 1)).astype("float32")
    return image, 1 + 3 * image


def relative_error(depth, predicted):
    ratio = tf.abs(depth - predicted) / depth
    return tf.reduce_mean(ratio, (1, 2, 3))


model = keras.Sequential([keras.Input((6, 6, 1)), keras.layers.Conv2D(1, 3, padding="same", activation="softplus")])
model.compile(keras.optimizers.Adam(0.05), relative_error)
for epoch in range(5):
    for _ in range(6):
        model.reset_metrics()
        loss = model.train_on_batch(*scenes())
    scores = []
    for drive in range(5):
        image, depth = scenes()
        if (epoch, drive) == (1, 2):
            depth[0, 2, 2] = 0
        model.reset_metrics()
        scores.append(model.test_on_batch(image, depth))
    print(epoch, f"train {loss:.4f} validation {np.median(scores):.4f}")
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
