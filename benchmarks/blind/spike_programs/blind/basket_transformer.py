"""Predict the department of a shopping basket with a stack of self-attention blocks."""

import keras
import numpy as np

keras.utils.set_random_seed(41)
rng = np.random.default_rng(41)
department = rng.integers(0, 5, 4800)
typical = department[:, None] * 12 + rng.integers(0, 12, (4800, 10))
baskets = np.where(rng.random((4800, 10)) < 0.4, typical, rng.integers(0, 60, (4800, 10)))

inputs = keras.Input((10,), dtype="int32")
hidden = keras.layers.Embedding(60, 32)(inputs)
for _ in range(2):
    hidden = hidden + keras.layers.MultiHeadAttention(num_heads=2, key_dim=16)(hidden, hidden)
hidden = keras.layers.LayerNormalization()(hidden)
hidden = keras.layers.GlobalAveragePooling1D()(hidden)
outputs = keras.layers.Dense(5)(hidden)
model = keras.Model(inputs, outputs)

rate = keras.optimizers.schedules.CosineDecay(1e-3, 2000, warmup_target=4e-2, warmup_steps=300)
model.compile(
    optimizer=keras.optimizers.Adam(rate, beta_2=0.95),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
)
model.fit(baskets, department, batch_size=32, epochs=4, verbose=2)
