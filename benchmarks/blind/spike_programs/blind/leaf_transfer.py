"""Pretrain on plant species, then transfer to leaf disease: first the head, then the whole network."""

import keras
import numpy as np

keras.utils.set_random_seed(127)
rng = np.random.default_rng(127)
leaves = rng.normal(size=(6000, 20)).astype("float32")
traits = leaves @ rng.normal(size=(20, 6))
species = traits.argmax(1)
disease = (traits @ rng.normal(size=(6, 4)) + 2 * leaves[:, :4]).argmax(1)
backbone = keras.Sequential(
    [
        keras.Input((20,)),
        keras.layers.Dense(64),
        keras.layers.BatchNormalization(),
        keras.layers.ReLU(),
    ]
)


def train(model, x, y, rate):
    model.compile(optimizer=keras.optimizers.Adam(rate), loss="sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=32, epochs=3, verbose=2)


train(keras.Sequential([backbone, keras.layers.Dense(6, "softmax")]), leaves[:4000], species[:4000], 4e-3)
backbone.trainable = False
classifier = keras.Sequential([backbone, keras.layers.Dropout(0.1), keras.layers.Dense(4, "softmax")])
train(classifier, leaves[4000:], disease[4000:], 5e-3)
backbone.trainable = True
train(classifier, leaves[4000:], disease[4000:], 5e-4)
