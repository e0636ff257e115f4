"""Grows the database of one dump by repeating its healthy runs: `python -m benchmarks.synthetic FROM TO TENSORS`.

The copies come first and have no files. The real runs come last and keep their timestamps, so their values load.
"""

import math
import shutil
import sys
from pathlib import Path

import duckdb

GROW = """
CREATE TEMP TABLE copies AS
SELECT r.*, copy * {healthy_runs} + run AS new_run, ({copies} - copy) * {span} AS earlier
FROM stored_runs r, range({copies}) numbers(copy) WHERE run < {healthy_runs};
CREATE TEMP TABLE real_tensors AS FROM stored_tensors;
DELETE FROM stored_tensors;

INSERT INTO stored_tensors
SELECT t.* REPLACE (c.new_run AS run_id, t.timestamp - c.earlier AS timestamp)
FROM real_tensors t JOIN copies c USING (run_id) ORDER BY c.new_run, t.timestamp;
INSERT INTO stored_tensors SELECT * REPLACE (run_id + {added_runs} AS run_id) FROM real_tensors;

UPDATE stored_problems SET run_id = run_id + {added_runs};
UPDATE stored_runs SET run_id = run_id + {added_runs}, run = run + {added_runs};
INSERT INTO stored_runs
SELECT * EXCLUDE (new_run, earlier) REPLACE (
    new_run AS run_id, new_run AS run, t0 - earlier AS t0, started - earlier AS started,
    t0 - earlier AS since, t0 - earlier + {span} AS until
) FROM copies ORDER BY new_run;
"""
SIZES = """
WITH first_bad AS (SELECT min(run) AS run FROM data WHERE has_inf_or_nan)
SELECT any_value(b.run), count(*) FILTER (d.run < b.run), count(*), max(timestamp) - min(timestamp) + 1
FROM data d, first_bad b
"""


def grow(source: str | Path, destination: str | Path, tensors: int) -> int:
    """Writes a database of at least `tensors` tensors, and returns how many it has."""
    shutil.copyfile(source, destination)
    with duckdb.connect(destination) as connection:
        connection.execute("SET enable_progress_bar = false")
        [(healthy_runs, healthy_tensors, present, span)] = connection.sql(SIZES).fetchall()
        if not healthy_tensors:
            raise SystemExit(f"{source} has nothing to repeat. Give a dump whose bad runs follow healthy ones.")
        copies = max(0, math.ceil((tensors - present) / healthy_tensors))
        connection.execute(
            GROW.format(healthy_runs=healthy_runs, copies=copies, span=span, added_runs=copies * healthy_runs)
        )
        return connection.sql("SELECT count(*) FROM data").fetchall()[0][0]


if __name__ == "__main__":
    print(grow(sys.argv[1], sys.argv[2], int(sys.argv[3])))
