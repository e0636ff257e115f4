"""Train an assay model on the torch backend and report its correlation on each plate."""

import hashlib
import importlib
import os

import numpy as np

os.environ["KERAS_BACKEND"] = "torch"
keras = importlib.import_module("keras")
ops = keras.ops
keras.utils.set_random_seed(33)


def pearson(measured, predicted):
    a, b = measured - ops.mean(measured), predicted - ops.mean(predicted)
    return ops.sum(a * b) / ops.sqrt(ops.sum(a * a) * ops.sum(b * b))


x = np.random.normal(size=(96, 7)).astype("float32")
y = np.maximum(x[:, :1] + x[:, 3:4], -1)
model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(10, "gelu"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.02), "mse", metrics=[pearson])
history = model.fit(x[:64], y[:64], batch_size=16, epochs=5, verbose=0)
print(np.round(history.history["pearson"], 4))
plates = {"compounds": (x[64:], y[64:]), "negative controls": (x[:16], np.zeros((16, 1), "float32"))}
for name, plate in plates.items():
    print(name, model.evaluate(*plate, verbose=0, return_dict=True))
weights = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
