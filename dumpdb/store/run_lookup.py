"""Finds each tensor's run by binary search, as the rows stream by. An ASOF join would hold and sort them all."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dumpdb.store.staging import integer_array, integers

RUN_ID = pa.field("run_id", pa.int32())
STAGED_ID = pa.field("staged_id", pa.int64())  # Numbers the rows of the stream, the same way each time it is read.


class RunLookup:
    """Maps tensors to runs by timestamp. A run lasts from its start (`since`) until its part's next run starts."""

    def __init__(self, runs: Sequence[tuple[int, int, int]]) -> None:
        """`runs` holds the part_id, since and run_id of each run, sorted by the first two."""
        no_run = (0, 0, 0)  # For the tensors of a part that has no runs.
        part_ids, starts, run_ids = np.array([no_run, *runs], np.int64).T
        self._distinct_starts = np.array(sorted({start for _, start, _ in runs}), np.int64)  # np.unique imports much.
        self._part_ids = part_ids
        self._run_ids = run_ids.astype(np.int32)
        self._keys = self._sort_keys(part_ids, starts)

    def with_run_ids(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """Yields each table of tensors with the columns RUN_ID and STAGED_ID added."""
        rows_before = 0
        for table in tables:
            part_ids = integers(table["part_id"])
            keys = self._sort_keys(part_ids, integers(table["timestamp"]))
            found = np.searchsorted(self._keys, keys, "right") - 1
            run_ids = self._run_ids[np.where(self._part_ids[found] == part_ids, found, 0)]
            staged_ids = np.arange(rows_before, rows_before + len(table), dtype=np.int64)
            rows_before += len(table)
            with_runs = table.append_column(RUN_ID, integer_array(run_ids))
            yield with_runs.append_column(STAGED_ID, integer_array(staged_ids))

    def _sort_keys(self, part_ids: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Combines each part and time into one integer, which sorts by the part first."""
        time_ranks = np.searchsorted(self._distinct_starts, times, "right")
        keys: np.ndarray = part_ids * (len(self._distinct_starts) + 1) + time_ranks
        return keys
