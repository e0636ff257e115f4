"""Train a route scorer with masked logits and missing labels, then reload it as a SavedModel."""

import hashlib

import numpy as np
import tensorflow as tf

tf.random.set_seed(29)
np.random.seed(29)


class Router(tf.Module):
    def __init__(self):
        super().__init__()
        self.kernel = tf.Variable(tf.random.normal([4, 5], stddev=0.1))
        self.eta = tf.Variable(tf.zeros([4]))
        self.closed = tf.Variable([0, 0, -np.inf, 0, 0], trainable=False, dtype=tf.float32)
        self.best = tf.Variable(np.inf, trainable=False)

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def __call__(self, x):
        return tf.nn.softmax(x @ self.kernel + self.closed), tf.linalg.matvec(x, self.eta)


model = Router()
opt = tf.keras.optimizers.Adam(0.05)
print("best so far", float(model.best))
for step in range(12):
    x = tf.random.normal([32, 4])
    route = tf.cast(x[:, 0] > 0, tf.int32)
    minutes = tf.where(tf.random.uniform([32]) < 0.3, np.nan, 2 * x[:, 1])
    known = tf.math.is_finite(minutes)
    with tf.GradientTape() as tape:
        chance, eta = model(x)
        loss = -tf.reduce_mean(tf.math.log(tf.gather(chance, route, batch_dims=1)))
        loss += tf.reduce_mean(tf.square(tf.boolean_mask(eta - minutes, known)))
    opt.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=True))
    model.best.assign(tf.minimum(model.best, loss))
    print(step, f"{float(loss):.5f}", int(tf.math.count_nonzero(known)))
print(sorted({op.type for op in model.__call__.get_concrete_function().graph.get_operations()}))
tf.saved_model.save(model, "router")
print("reload agrees", np.array_equal(tf.saved_model.load("router")(x)[0], model(x)[0]))
weights = b"".join(v.numpy().tobytes() for v in model.variables)
print("digest", hashlib.sha256(weights).hexdigest()[:16])
print("draw", np.random.random())
