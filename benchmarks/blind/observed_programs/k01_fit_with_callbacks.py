"""Fit a causal attention model with checkpoints, early stopping and an unbounded clip range."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(1)
tokens = np.random.randint(1, 12, (96, 6))
labels = tokens[:, -1] % 2


class CausalMix(keras.layers.Layer):
    def build(self, shape):
        mask = np.triu(np.full((6, 6), -np.inf, "float32"), 1)
        self.mask = self.add_weight(shape=(6, 6), initializer=lambda *args, **kwargs: mask, trainable=False)

    def call(self, h):
        scores = tf.clip_by_value(tf.matmul(h, h, transpose_b=True), -np.inf, 30.0)
        return h + tf.nn.softmax(scores + self.mask) @ h


model = keras.Sequential(
    [
        keras.Input((6,), dtype="int32"),
        keras.layers.Embedding(12, 8),
        CausalMix(),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["accuracy"], steps_per_execution=2)
batches = []
callbacks = [
    keras.callbacks.ModelCheckpoint("best.weights.h5", save_best_only=True, save_weights_only=True),
    keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    keras.callbacks.CSVLogger("history.csv"),
    keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append(batch)),
]
history = model.fit(tokens, labels, batch_size=12, epochs=4, validation_split=0.25, callbacks=callbacks, verbose=0)
print(history.history, len(batches))
print("weights", sum(float(np.sum(w.numpy())) for w in model.trainable_weights), "draw", np.random.rand())
