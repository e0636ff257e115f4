"""Fit a model with input batch normalization on sensor data that holds one very large fill value."""

import hashlib

import keras
import numpy as np

keras.utils.set_random_seed(12)
rng = np.random.default_rng(12)
x = rng.normal(size=(192, 5)).astype("float32")
y = (x[:, 0] + x[:, 2] > 0).astype("float32")
x[50, 2] = 1e20  # the fill value of the climate archive
model = keras.Sequential(
    [
        keras.Input((5,)),
        keras.layers.BatchNormalization(momentum=0.9),
        keras.layers.Dense(12, "relu"),
        keras.layers.Dense(1, "sigmoid"),
    ]
)
model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(
    x,
    y,
    batch_size=16,
    epochs=3,
    validation_split=0.25,
    shuffle=False,
    verbose=0,
    callbacks=[keras.callbacks.TerminateOnNaN()],
)
for name, values in history.history.items():
    print(name, np.round(values, 4).tolist())
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
