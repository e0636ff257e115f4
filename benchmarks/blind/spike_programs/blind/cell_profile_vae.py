"""Embed cell expression profiles with a Keras VAE and cosine warm restarts."""

import keras
import numpy as np
from keras import ops

keras.utils.set_random_seed(113)
rng = np.random.default_rng(113)
cells = np.tanh(rng.normal(size=(4000, 4)) @ rng.normal(size=(4, 30))) + 0.1 * rng.normal(size=(4000, 30))
cells = cells.astype("float32")


class Sampler(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(113)

    def call(self, stats):
        mean, log_var = ops.split(stats, 2, axis=-1)
        self.add_loss(0.01 * ops.mean(ops.square(mean) + ops.exp(log_var) - log_var - 1))
        return mean + ops.exp(0.5 * log_var) * keras.random.normal(ops.shape(mean), seed=self.seeds)


model = keras.Sequential(
    [
        keras.Input((30,)),
        keras.layers.Dense(48, activation="elu"),
        keras.layers.Dense(12),
        Sampler(),
        keras.layers.Dense(48, activation="elu"),
        keras.layers.Dense(30),
    ]
)
rate = keras.optimizers.schedules.CosineDecayRestarts(8e-3, first_decay_steps=250, t_mul=1.0)
model.compile(optimizer=keras.optimizers.AdamW(rate), loss="mse")
model.fit(cells, cells, batch_size=16, epochs=4, verbose=2)
