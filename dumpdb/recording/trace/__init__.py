"""The ops of a replayed step, and the files that a recording is written to."""
