-- Runs only for parts that have been ingested before. A run that has changed is deleted, and its tensors go back to
-- staging through returned_tensors, so that 4_tensors.sql stores old and new tensors together. Other runs stay as they
-- are, and are dropped from current_runs.

-- The stored tensors whose files have changed since the last ingest.
CREATE OR REPLACE TEMP TABLE stale_tensors AS
SELECT d.run_id, d.series_id, d.occurrence
FROM staged_withdrawn w
JOIN finished_parts p USING (part_id)
JOIN stored_runs r USING (part_id)
JOIN _core_located_data() d
    ON d.run_id = r.run_id AND d.path = _core_join_path(p.directory, w.path) AND d.file_offset >= w.file_offset;

-- DuckDB takes a stream for a few rows, and would then compare each staged tensor with every run.
SET asof_loop_join_threshold = 0;
CREATE OR REPLACE TEMP TABLE reopened_runs AS
WITH earlier AS (FROM stored_runs WHERE part_id IN (SELECT part_id FROM finished_parts))
-- Runs whose interval, graph or metadata has changed.
SELECT e.run_id FROM earlier e
ANTI JOIN current_runs c ON c.part_id = e.part_id AND c.since = e.since AND c.until = e.until
    AND (c.started, c.graph_id, c.run_key, c.session_run_index, c.fetches_info, c.feed_keys_info, c.graph_files)
    IS NOT DISTINCT FROM
        (e.started, e.graph_id, e.run_key, e.session_run_index, e.fetches_info, e.feed_keys_info, e.graph_files)
UNION
-- Runs that get new tensors.
SELECT e.run_id FROM staged_tensors t
ASOF JOIN (FROM earlier WHERE since < until) e ON t.part_id = e.part_id AND t.timestamp >= e.since
UNION
SELECT run_id FROM stale_tensors
UNION
-- Runs whose problems may change. Whether a tensor counts as missing depends on which files are damaged.
SELECT run_id FROM stored_problems
SEMI JOIN earlier USING (run_id)
WHERE NOT from_check
    OR kind = 'missing_tensor'
    OR kind IN (SELECT kind FROM _core_problem_kinds WHERE effect = 'data_exhausted');
RESET asof_loop_join_threshold;

CREATE OR REPLACE TEMP TABLE returned_tensors AS
SELECT r.part_id, s.layout_id, t.* EXCLUDE (run_id, series_id, occurrence)
FROM stored_tensors t
JOIN stored_runs r USING (run_id)
JOIN stored_series s USING (series_id)
ANTI JOIN stale_tensors USING (run_id, series_id, occurrence)
WHERE run_id IN (FROM reopened_runs);

DELETE FROM stored_tensors WHERE run_id IN (FROM reopened_runs);
DELETE FROM stored_runs WHERE run_id IN (FROM reopened_runs);
DELETE FROM stored_problems
WHERE run_id IN (FROM reopened_runs) OR (NOT from_check AND part_id IN (SELECT part_id FROM finished_parts));

DELETE FROM current_runs c
WHERE EXISTS (
    FROM stored_runs r
    WHERE r.part_id = c.part_id AND r.since = c.since AND r.until = c.until
        AND r.session_run_index IS NOT DISTINCT FROM c.session_run_index
);
