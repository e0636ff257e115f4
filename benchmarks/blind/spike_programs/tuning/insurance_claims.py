"""Model insurance claim counts, with Monte Carlo dropout for uncertainty."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(32)
rng = np.random.default_rng(32)
policies = rng.normal(size=(5003, 10)).astype("float32")
rate = np.exp(0.25 * policies @ rng.normal(size=10)) * rng.gamma(3, 1 / 3, size=5003)
claims = rng.poisson(rate).astype("float32")[:, None]
data = tf.data.Dataset.from_tensor_slices((policies, claims)).shuffle(5003, seed=32).batch(16).prefetch(1)
inputs = keras.Input((10,))
hidden = keras.layers.Dense(48, activation="tanh")(inputs)
hidden = keras.layers.Dropout(0.15)(hidden, training=True)
model = keras.Model(inputs, keras.layers.Dense(1, activation="exponential")(hidden))


def deviance(y, mu):
    return 2 * (tf.math.xlogy(y, y) - y * tf.math.log(mu) - y + mu)


rate_schedule = keras.optimizers.schedules.CosineDecayRestarts(4e-3, 250, m_mul=0.8)
model.compile(optimizer=keras.optimizers.AdamW(rate_schedule), loss=deviance)
history = model.fit(data, epochs=3, verbose=0)
draws = np.stack([model(policies[:50], training=True) for _ in range(10)])
print(history.history["loss"], draws.std(0).mean())
