"""The recorder. It runs inside the training process, and imports no framework that the program has not imported."""
