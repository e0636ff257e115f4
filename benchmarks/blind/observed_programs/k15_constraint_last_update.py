"""Prune a layer during the last epoch under a constraint that divides each column by its sum."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(15)
rng = np.random.default_rng(15)


class SparseSimplex(keras.constraints.Constraint):
    def __init__(self):
        self.threshold = tf.Variable(0.0, trainable=False)

    def __call__(self, w):
        kept = tf.where(w > self.threshold, w, 0.0)
        return kept / tf.reduce_sum(kept, axis=0, keepdims=True)


x = rng.normal(size=(64, 12)).astype("float32")
y = np.stack([x[:, 0], x.mean(1)], 1)
constraint = SparseSimplex()
mix = keras.layers.Dense(
    2, use_bias=False, kernel_initializer=keras.initializers.Constant(1 / 12), kernel_constraint=constraint
)
model = keras.Sequential([keras.Input((12,)), mix])
model.compile(keras.optimizers.SGD(0.2), "mse")


def schedule(epoch, logs):
    constraint.threshold.assign(0.2 if epoch == 9 else 0.0)


prune = keras.callbacks.LambdaCallback(on_epoch_begin=schedule)
history = model.fit(x, y, batch_size=64, epochs=10, callbacks=[prune, keras.callbacks.TerminateOnNaN()], verbose=0)
print("loss", np.round(history.history["loss"], 4).tolist())
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
