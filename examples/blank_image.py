"""Trains a small Keras model on images of which one is blank. Try: dumpdb run examples/blank_image.py"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)


def standardise(image, label):
    centred = image - tf.reduce_mean(image)
    return centred / tf.math.reduce_std(image), label


images = np.random.uniform(0, 255, (64, 8, 8, 1)).astype("float32")
images[43] = 0
batches = tf.data.Dataset.from_tensor_slices((images, np.random.randint(3, size=64))).map(standardise).batch(8)

stack = [keras.Input((8, 8, 1)), layers.Conv2D(4, 3, activation="tanh"), layers.Flatten(), layers.Dense(3, "softmax")]
model = keras.Sequential(stack, name="net")
model.compile("adam", "sparse_categorical_crossentropy")
model.fit(batches, epochs=2, shuffle=False, verbose=2)
