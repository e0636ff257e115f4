"""Train a churn model with weight averaging, reload it from disk, and train it further."""

import hashlib
import pickle
from pathlib import Path

import keras
import numpy as np

keras.utils.set_random_seed(27)
x = np.random.normal(size=(96, 6)).astype("float32")
y = (x[:, :1] > x[:, 1:2]).astype("float32")


class Inspect(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        print(epoch, {k: round(v, 5) for k, v in sorted(logs.items())}, int(self.model.optimizer.iterations))


model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.2)])
model.add(keras.layers.Dense(1, "sigmoid", kernel_constraint=keras.constraints.MaxNorm(2)))
opt = keras.optimizers.Adam(0.02, use_ema=True, ema_momentum=0.8, gradient_accumulation_steps=2)
model.compile(opt, "binary_crossentropy", steps_per_execution=2)
stopper = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
print("initial best", stopper.best)
callbacks = [Inspect(), stopper, keras.callbacks.CSVLogger("churn.csv")]
model.fit(x, y, batch_size=12, epochs=3, validation_split=0.25, callbacks=callbacks, verbose=0)
model = pickle.loads(pickle.dumps(model))
history = model.fit(x, y, batch_size=12, initial_epoch=3, epochs=5, callbacks=[Inspect()], verbose=0)
print(sorted(history.history), len(model.optimizer.variables), [m.name for m in model.metrics])
print(Path("churn.csv").read_text())
weights = b"".join(w.tobytes() for w in model.get_weights())
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
