"""Classify review sentiment with length-bucketed tf.data batches."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(109)
rng = np.random.default_rng(109)
labels = rng.integers(0, 2, 3000)
reviews = []
for label in labels:
    length = int(np.clip(rng.lognormal(2.6, 0.9), 2, 120))
    polar = rng.integers(1, 21, length) + 20 * label
    reviews.append(np.where(rng.random(length) < 0.3, polar, rng.integers(1, 200, length)).tolist())

data = tf.data.Dataset.from_tensor_slices((tf.ragged.constant(reviews), labels))
data = data.map(lambda x, y: (tf.convert_to_tensor(x), y)).shuffle(3000, seed=1)
data = data.bucket_by_sequence_length(lambda x, y: tf.shape(x)[0], [6, 16, 48], [32, 16, 8, 4])
model = keras.Sequential(
    [
        keras.Input((None,), dtype="int32"),
        keras.layers.Embedding(200, 16, mask_zero=True),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(16, activation="relu"),
        keras.layers.Dense(1, activation="sigmoid"),
    ]
)
model.compile(optimizer=keras.optimizers.Adam(4e-3), loss="binary_crossentropy", metrics=["accuracy"])
model.fit(data, epochs=3, verbose=2)
