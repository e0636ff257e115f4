"""The defaults of `dumpdb listen`. They are apart, so that the command line can show them without a slow import."""

HOST = "127.0.0.1"
PORT = 6064  # The one that TensorBoard's debugger was usually given.
DIRECTORY = "dumps/stream"
MAX_GB = 100.0  # As much as TensorFlow allows a file:// dump.
