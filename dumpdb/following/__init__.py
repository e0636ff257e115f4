"""Indexes a job while it runs.

- loop.py: `dumpdb.follow`. watcher.py polls its dump for changes.
- live_index.py: indexes the runs that a listener reports, through the process of index_worker.py.
- search.py: looks for the first tensor that passes a filter, for both.

The package is not called `follow`, because importing it would then replace the function of that name.
"""

from dumpdb.following.loop import follow

__all__ = ["follow"]
