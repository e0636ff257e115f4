"""Fit a float16 attention tagger with a dynamic loss scale that starts high."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(19)
keras.mixed_precision.set_global_policy("mixed_float16")
rng = np.random.default_rng(19)
tokens = rng.integers(1, 20, (128, 6))
tags = tokens % 3


class CausalMix(keras.layers.Layer):
    def build(self, shape):
        mask = np.triu(np.full((shape[1], shape[1]), -np.inf), 1)
        self.mask = self.add_weight(shape=mask.shape, initializer=lambda shape, dtype: mask, trainable=False)

    def call(self, h):
        return h + tf.nn.softmax(tf.matmul(h, h, transpose_b=True) + self.mask) @ h


inputs = keras.Input((6,), dtype="int32")
hidden = CausalMix()(keras.layers.Dense(8)(keras.ops.one_hot(inputs, 20)))
model = keras.Model(inputs, keras.layers.Dense(3, dtype="float32")(hidden))
opt = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.02), initial_scale=2.0**27, dynamic_growth_steps=10)
model.compile(opt, keras.losses.SparseCategoricalCrossentropy(from_logits=True))


def report(epoch, logs):
    print(epoch, f"{logs['loss']:.4f}", "scale", float(opt.dynamic_scale), int(opt.inner_optimizer.iterations))


progress = keras.callbacks.LambdaCallback(on_epoch_end=report)
model.fit(tokens, tags, batch_size=8, epochs=4, shuffle=False, verbose=0, callbacks=[progress])
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
