"""Stop on NaN and restore the best weights, while the saved optimizer keeps the moments of the bad step."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(14)
rng = np.random.default_rng(14)
x = rng.normal(size=(96, 4)).astype("float32")
y = np.exp(x[:, :1] * 0.3)


class Feed(keras.utils.PyDataset):
    epoch = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = slice(index * 16, index * 16 + 16)
        return x[rows], y[rows] - (2.0 if self.epoch >= 3 else 0.0)

    def on_epoch_end(self):
        self.epoch += 1


def root_error(target, prediction):
    root = tf.sqrt(target)
    return tf.square(root - prediction)


model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.02), root_error)
callbacks = [
    keras.callbacks.TerminateOnNaN(),
    keras.callbacks.EarlyStopping("loss", patience=3, restore_best_weights=True),
]
history = model.fit(Feed(), epochs=8, shuffle=False, callbacks=callbacks, verbose=0)
print("epochs", len(history.epoch), "restored loss", model.evaluate(x, y, verbose=0))
np.savez("optimizer.npz", *[v.numpy() for v in model.optimizer.variables])
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
