"""Reads the dumps of Debugger V2, which `tf.debugging.experimental.enable_dump_debug_info` writes.

Each process writes a *file set*: six files of TFRecords. Four describe the program (metadata, source files, stack
frames, graphs), and two grow while it runs:

- An *execution* is the record of one eager op, or of one top-level call of a tf.function.
- A *trace* is the record of one tensor that a running graph made.

The records state no step, no layer and few of the edges, so most of this package infers them. Each entry below
imports only from those after it:

    reader.py      The entry points that the indexer calls.
    incremental/   Turns a file set into rows, and continues where the last ingest stopped.
    infer/         What is deduced from the records: steps, names, edges, layers, missing data.
    decode/        What the records say.
    file_sets.py   The names of the six files.
    _records.c     An optional, faster version of the inner loops of decode/ and of infer/row_encoding.py. It includes
                   plain_fields.h and row_encoding.h.
"""
