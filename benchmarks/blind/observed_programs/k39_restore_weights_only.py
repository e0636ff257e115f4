"""Fit a demand model on daily shards, stop at a bad loss and restore only the best weights."""

import hashlib

import keras
import numpy as np
import tensorflow as tf


def digest(variables):
    return hashlib.sha256(b"".join(v.numpy().tobytes() for v in variables)).hexdigest()[:16]


def log_error(sales, log_rate):
    log_sales = tf.math.log1p(sales)
    return tf.square(log_rate - log_sales)


def shard(day):
    x = np.random.randn(32, 4).astype("float32")
    sales = np.random.poisson(np.exp(0.5 * x[:, :1] + 1)).astype("float32")
    if day == 11:
        sales[5] = -3  # Returns exceed sales.
    return x, sales


def main():
    keras.utils.set_random_seed(39)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.03), log_error)
    holdout = shard(-1)
    best, best_weights = np.inf, None
    for day in range(16):
        model.reset_metrics()
        if not np.isfinite(model.train_on_batch(*shard(day))):
            print("early stop on day", day)
            break
        model.reset_metrics()
        score = float(model.test_on_batch(*holdout))
        if score < best:
            best, best_weights = score, model.get_weights()
    model.set_weights(best_weights)
    model.save_weights("demand.weights.h5")
    print(f"best {best:.4f} forecast {float(model(holdout[0])[0, 0]):.4f}")
    print(digest(model.weights), np.random.rand())


if __name__ == "__main__":
    main()
