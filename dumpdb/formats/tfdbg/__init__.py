"""Reads the dumps of tfdbg, TensorFlow's debugger for sessions, which writes one file for each tensor.

A run directory holds tensor files and metadata files, each of them one serialized Event. The metadata files hold the
partition graphs (one for each device) and the core metadata (the feeds and fetches of one Session.run).
Version numbers in this package are TensorFlow's.

- reader.py: the `Format`.
- discovery.py: recognises run directories. file_names.py parses the names in them, and tensor_names.py many at once.
- planning.py: lists a run directory, and drives the reading of what is new.
- tensors.py: reads tensor files in batches. events.py parses one file, and templates.py caches the result.
- field_numbers.py: the protobuf fields that are found without parsing a whole Event.
- summaries.py: decodes the output of `DebugNumericSummary` and `DebugNanCount`.
- session_runs.py: builds runs from the metadata files, which metadata_files.py reads.
- listener_files.py: reads the stacks, source files and problems that `dumpdb listen` adds to a run directory.
- partitions.py: builds the rows of one partition graph, which graph_columns.py decodes. attributes.py converts its
  nodes' attributes to JSON.
- graphs.py: combines a run's partitions, with object_columns.py. fingerprint.py hashes each one for its cache.
- outlines.py and _canonical.c: find out in bulk which files and nodes are alike, so that only one of each is parsed.
  The C code is in tensor_outlines.h and graph_outlines.h, which share plain.h and hash.h.
"""
