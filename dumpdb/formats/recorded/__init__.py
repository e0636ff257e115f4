"""Reads the recordings that dumpdb's own recorder writes. docs/recording-format.md describes their files.

One process's recording is one part. It has a journal of events, a vitals file with the metrics of every step, and an
ops file and a values file for each run, which is a step that was traced op by op.

- reader.py: the `Format`.
- layout.py: the file names, and schemas.py the Arrow schemas. The recorder shares both.
- planning.py: decides what is new, and drives the reading.
- journal.py: reads the journal. recorded_runs.py reads an ops file.
- streams.py: reads Arrow streams, and single tensor values.
"""
