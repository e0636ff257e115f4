"""Train a ranker in a tf.function that pulls its own data, counts queries and guards its update."""

import hashlib

import keras
import numpy as np
import tensorflow as tf

keras.utils.set_random_seed(18)
rng = np.random.default_rng(18)
documents = rng.normal(size=(14, 6, 4)).astype("float32")
clicks = (documents[..., 0] >= documents[..., 0].max(1, keepdims=True) - 0.5).astype("float32")
clicks[5] = 0
queries = iter(tf.data.Dataset.from_tensor_slices((np.arange(14), documents, clicks)))
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
opt = keras.optimizers.Adam(0.02)
opt.build(model.trainable_variables)
jitter = tf.random.Generator.from_seed(18)
seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int32, 0)
audit, traces = [], []


@tf.function
def train_step():
    traces.append(len(traces))
    key, x, clicked = next(queries)
    seen.insert(key % 3, seen.lookup(key % 3) + 1)
    tf.py_function(lambda k: audit.append((int(k), int(rng.integers(100)))), [key], [])
    with tf.GradientTape() as tape:
        scores = model(x + 0.05 * jitter.normal((6, 4)))[:, 0]
        target = clicked / tf.reduce_sum(clicked)
        loss = -tf.reduce_sum(target * tf.nn.log_softmax(scores))
    grads = tape.gradient(loss, model.trainable_variables)
    if tf.math.is_finite(loss):
        opt.apply(grads, model.trainable_variables)
    return loss


for step in range(14):
    print(step, f"{float(train_step()):.5f}")
print("audit", audit, "traces", traces)
print("shards", seen.lookup(tf.range(3, dtype=tf.int64)).numpy(), "updates", int(opt.iterations))
print("jitter", float(jitter.normal(())))
digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in model.weights))
print("weights", digest.hexdigest()[:16], "draw", float(tf.random.uniform(())), rng.random())
