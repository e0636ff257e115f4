"""Fit a listwise ranker with minus-infinity padding, stateful callbacks and a save and reload of the weights."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(9)
rng = np.random.default_rng(9)
x = rng.normal(size=(96, 5, 3)).astype("float32")
x[::3, 4] = 0.0
y = x[:, :4, 0].argmax(1)


class Ranker(keras.Model):
    def __init__(self):
        super().__init__()
        self.score = keras.Sequential([keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
        self.best = self.add_weight(shape=(), initializer=keras.initializers.Constant(np.inf), trainable=False)

    def call(self, items, training=False):
        logits = self.score(items, training=training)[..., 0]
        return tf.nn.softmax(tf.where(tf.reduce_any(items != 0, -1), logits, -np.inf))


def track_best(epoch, logs):
    print(f"epoch {epoch} val_loss {logs['val_loss']:.4f} best {float(model.best.numpy()):.4f} keys {sorted(logs)}")
    if epoch >= 2:
        model.best.assign(min(logs["val_loss"], float(model.best.numpy())))


model = Ranker()
model.compile(keras.optimizers.AdamW(0.02, use_ema=True), "sparse_categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_end=track_best),
    keras.callbacks.ReduceLROnPlateau(patience=1),
    keras.callbacks.CSVLogger("history.csv"),
    keras.callbacks.TerminateOnNaN(),
]
model.fit(x, y, batch_size=16, epochs=5, validation_split=0.25, callbacks=callbacks, verbose=0)
model.set_weights(model.get_weights())
state = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(state).hexdigest()[:16], "draw", float(keras.random.uniform(())))
