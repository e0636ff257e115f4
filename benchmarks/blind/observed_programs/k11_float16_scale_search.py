"""Fit a float16 classifier with a loss scale that starts too high and grows every few steps."""

import hashlib

import keras
import numpy as np

keras.utils.set_random_seed(11)
keras.mixed_precision.set_global_policy("mixed_float16")
rng = np.random.default_rng(11)
x = rng.normal(size=(256, 8)).astype("float32")
y = x[:, :3].argmax(1)
model = keras.Sequential(
    [keras.Input((8,)), keras.layers.Dense(16, "relu"), keras.layers.Dense(3), keras.layers.Softmax(dtype="float32")]
)
inner = keras.optimizers.Adam(0.01)
opt = keras.optimizers.LossScaleOptimizer(inner, initial_scale=2.0**27, dynamic_growth_steps=5)
model.compile(opt, "sparse_categorical_crossentropy", steps_per_execution=4)


def show(epoch, logs):
    scale = float(opt.dynamic_scale.numpy())
    print(f"epoch {epoch} loss {logs['loss']:.4f} scale {scale} updates {int(inner.iterations.numpy())}")


model.fit(x, y, batch_size=16, epochs=5, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=show)])
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
