"""Fit a multi-task assay model whose unmeasured labels are NaN placeholders, fed by a PyDataset."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(21)
rng = np.random.default_rng(21)
fingerprints = rng.normal(size=(96, 8)).astype("float32")
assays = fingerprints[:, :3] * 0.7
assays[rng.random(assays.shape) < 0.4] = np.nan


class Plates(keras.utils.PyDataset):
    def __init__(self, start, stop):
        super().__init__()
        self.rows, self.epochs = np.arange(start, stop), 0

    def __len__(self):
        return len(self.rows) // 16

    def __getitem__(self, index):
        rows = self.rows[index * 16 : index * 16 + 16]
        return fingerprints[rows], assays[rows]

    def on_epoch_end(self):
        self.epochs += 1
        rng.shuffle(self.rows)


@keras.saving.register_keras_serializable()
def measured_mse(y_true, y_pred):
    known = tf.math.is_finite(y_true)
    error = tf.where(known, y_true - y_pred, 0.0)
    return tf.math.divide_no_nan(tf.reduce_sum(error**2, 1), tf.reduce_sum(tf.cast(known, "float32"), 1))


model = keras.Sequential([keras.Input((8,)), keras.layers.GaussianNoise(0.05), keras.layers.Dense(3)])
model.compile(keras.optimizers.AdamW(0.05, gradient_accumulation_steps=2), measured_mse)
train, held_out = Plates(0, 64), Plates(64, 96)
history = model.fit(train, validation_data=held_out, validation_freq=2, epochs=6, shuffle=False, verbose=0)
print(history.history, "epoch ends", train.epochs, held_out.epochs)
print("clone", [type(layer).__name__ for layer in keras.models.clone_model(model).layers])
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
