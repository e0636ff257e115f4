"""Resume a Keras fit from BackupAndRestore after an interrupt and print what the callbacks saw."""

import hashlib
import signal
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(17)
rng = np.random.default_rng(17)
x = rng.normal(size=(96, 5)).astype("float32")
y = x[:, :2].sum(1)


class Preempt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            signal.raise_signal(signal.SIGINT)


def train(*extra):
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02, use_ema=True), "mse", steps_per_execution=2)
    callbacks = [
        keras.callbacks.BackupAndRestore("backup"),
        keras.callbacks.CSVLogger("log.csv", append=True),
        keras.callbacks.ReduceLROnPlateau(monitor="loss", patience=1),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: print("batch", batch, sorted(logs))),
        *extra,
    ]
    history = model.fit(x, y, batch_size=24, epochs=4, shuffle=False, verbose=0, callbacks=callbacks)
    print("epochs run", history.epoch, "callbacks", len(callbacks), "updates", int(model.optimizer.iterations))
    return model


signal.signal(signal.SIGINT, signal.default_int_handler)
Path("log.csv").write_text("")
try:
    model = train(Preempt())
except KeyboardInterrupt:
    print("interrupted, resuming")
    model = train()
print(Path("log.csv").read_text())
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
