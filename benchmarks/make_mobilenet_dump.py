"""MobileNetV2 under Keras's `fit`, dumped in FULL_HEALTH. One pixel of one batch is NaN.

Usage: make_mobilenet_dump.py OUT_DIR STEPS BAD_STEP
"""

import sys

import numpy as np
import tensorflow as tf

BATCH, SIDE, CLASSES = 4, 32, 10

tf.debugging.experimental.enable_dump_debug_info(sys.argv[1], "FULL_HEALTH", circular_buffer_size=-1)
steps, bad_step = int(sys.argv[2]), int(sys.argv[3])

tf.keras.utils.set_random_seed(0)
images = np.random.rand(steps * BATCH, SIDE, SIDE, 3).astype("float32")
labels = np.random.randint(CLASSES, size=steps * BATCH)
images[bad_step * BATCH, 0, 0, 0] = np.nan

model = tf.keras.applications.MobileNetV2(input_shape=(SIDE, SIDE, 3), weights=None, classes=CLASSES)
model.compile("adam", "sparse_categorical_crossentropy", jit_compile=False)
model.fit(images, labels, batch_size=BATCH, shuffle=False, verbose=2)
