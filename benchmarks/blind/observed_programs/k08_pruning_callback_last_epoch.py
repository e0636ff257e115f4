"""Prune a layer after fitting and restore each unit's norm, although some units have no weights left."""

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(8)
x = np.random.normal(size=(128, 4)).astype("float32")
y = (x[:, 0] > x[:, 1]).astype("float32")


class PruneAtEnd(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        kernel = self.model.get_layer("hidden").kernel
        dense = tf.convert_to_tensor(kernel)
        threshold = np.quantile(np.abs(dense), 0.8)
        sparse = tf.where(tf.abs(dense) > threshold, dense, 0.0)
        kernel.assign(sparse * (tf.norm(dense, axis=0) / tf.norm(sparse, axis=0)))
        print("kept", int(tf.math.count_nonzero(sparse)))


model = keras.Sequential(
    [
        keras.Input((4,)),
        keras.layers.Dense(16, "relu", name="hidden"),
        keras.layers.Dense(1, "sigmoid", name="out"),
    ]
)
model.compile(keras.optimizers.AdamW(1e-2), "binary_crossentropy")
history = model.fit(x, y, batch_size=16, epochs=4, verbose=0, callbacks=[PruneAtEnd()])
model.save_weights("pruned.weights.h5")
print("losses", history.history["loss"])
print("head", float(model.get_layer("out").get_weights()[0].sum()), "draw", np.random.rand())
