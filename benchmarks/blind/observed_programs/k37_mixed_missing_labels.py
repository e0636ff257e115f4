"""Fit a float16 multi-task model whose missing labels are NaN placeholders that the loss masks."""

import hashlib

import keras
import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


def masked_mse(labels, predicted):
    known = ~tf.math.is_nan(labels)
    error = tf.where(known, labels, tf.stop_gradient(predicted)) - predicted
    return tf.math.divide_no_nan(tf.reduce_sum(error**2, -1), tf.reduce_sum(tf.cast(known, tf.float32), -1))


def main():
    keras.utils.set_random_seed(37)
    keras.mixed_precision.set_global_policy("mixed_float16")
    x = np.random.randn(160, 6).astype("float32")
    y = 2 * x[:, :3] - x[:, 3:]
    y[np.random.rand(*y.shape) < 0.3] = np.nan
    inputs = keras.Input((6,))
    hidden = keras.layers.Dense(16, "relu")(inputs)
    model = keras.Model(inputs, keras.layers.Dense(3, dtype="float32")(hidden))
    opt = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.02), initial_scale=2.0**21)
    model.compile(opt, masked_mse)

    def report(epoch, logs):
        print(f"{epoch} loss {logs['loss']:.4f} val {logs['val_loss']:.4f} scale {opt.dynamic_scale.numpy():.0f}")

    callback = keras.callbacks.LambdaCallback(on_epoch_end=report)
    model.fit(x, y, batch_size=16, epochs=5, validation_split=0.2, verbose=0, callbacks=[callback])
    print(digest(model.weights), np.random.rand())


if __name__ == "__main__":
    main()
