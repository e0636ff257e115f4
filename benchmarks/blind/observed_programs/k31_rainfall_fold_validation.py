"""Train a rainfall model with a gamma deviance and validate it on one station at a time."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(31)


def station(size):
    x = np.random.normal(size=(size, 4)).astype("float32")
    return x, np.random.gamma(4, np.exp(0.4 * x[:, :1]) / 4).astype("float32")


def gamma_deviance(rain, log_mean):
    log_ratio = tf.math.log(rain) - log_mean
    return 2 * tf.reduce_mean(tf.exp(log_ratio) - log_ratio - 1, axis=-1)


train = station(96)
stations = [station(24) for _ in range(4)]
stations[1][1][5] = 0.0  # A dry day.
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.02), gamma_deviance)
scores = []
for held_out in stations:
    history = model.fit(*train, batch_size=24, epochs=1, validation_data=held_out, verbose=0).history
    scores += history["val_loss"]
    print(f"train {history['loss'][-1]:.5f}")
print(f"median validation deviance {np.median(scores):.5f}")
weights = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
