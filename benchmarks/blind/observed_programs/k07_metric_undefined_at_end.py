"""Fit a healthy regressor with an R-squared metric that divides by zero on a constant validation batch."""

import keras
import numpy as np
from keras import ops

keras.utils.set_random_seed(7)
x = np.random.normal(size=(161, 4)).astype("float32")
y = x @ np.array([[1.0], [-2.0], [0.5], [0.0]], "float32")


def r_squared(truth, prediction):
    residual = ops.sum(ops.square(truth - prediction))
    total = ops.sum(ops.square(truth - ops.mean(truth)))
    return 1 - residual / total


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(2e-2), "mse", metrics=[r_squared])
validation = (x[128:], y[128:])  # 33 rows, so the last batch holds one
history = model.fit(x[:128], y[:128], batch_size=16, epochs=4, validation_data=validation, verbose=0)

for name, values in sorted(history.history.items()):
    print(name, [round(value, 6) for value in values])
model.save_weights("regressor.weights.h5")
print("weights", sum(float(w.sum()) for w in model.get_weights()), "draw", np.random.rand())
