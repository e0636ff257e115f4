"""Ingest: finds the parts of a dump, reads them on workers, and hands the rows to the store. It starts in ingest.py.

A *part* is a piece of a dump that is read as a unit, such as a run directory. Its format gives a *plan* for it: a
generator of the tasks that read what is new. formats/interface.py defines both.

The package is not called `ingest`, which would hide the function `dumpdb.ingest`.

- ingest.py: runs an ingest, and dump_ingest.py that of each dump.
- options.py: its options. summary.py has its progress and its result.
- part_search.py: finds the parts below a root.
- scheduler.py: runs the plans. executors.py provides local workers, and cluster.py those that the user supplies.
- dump_names.py: chooses the name of a dump.
- replacement.py: notices deleted files, and a new training at an old root.
- replaced_recordings.py: marks the earlier recordings of a job as replaced.
- relocation.py: changes the root of a dump that has moved.
"""
