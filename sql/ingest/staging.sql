-- Where rows wait until their part has been read to its end. Nothing here reaches the database file.

CREATE OR REPLACE TEMP TABLE staged_tensors AS
SELECT 0 AS part_id, 0::BIGINT AS layout_id, * EXCLUDE (run_id, series_id, occurrence) FROM stored_tensors LIMIT 0;

CREATE OR REPLACE TEMP TABLE staged_layouts AS FROM stored_layouts LIMIT 0;
CREATE OR REPLACE TEMP TABLE staged_nodes AS FROM stored_nodes LIMIT 0;
CREATE OR REPLACE TEMP TABLE staged_edges AS FROM edges LIMIT 0;
CREATE OR REPLACE TEMP TABLE staged_watches AS FROM watches LIMIT 0;

CREATE OR REPLACE TEMP TABLE staged_source_files AS FROM stored_source_files LIMIT 0;
CREATE OR REPLACE TEMP TABLE staged_frames AS FROM stored_frames LIMIT 0;
CREATE OR REPLACE TEMP TABLE staged_stacks AS FROM stored_stacks LIMIT 0;

CREATE OR REPLACE TEMP TABLE staged_runs AS
SELECT * EXCLUDE (run_id, dump, run, since, until, t0, tensor_count, unmeasured_count) FROM stored_runs LIMIT 0;

CREATE OR REPLACE TEMP TABLE staged_problems (
    part_id INTEGER, path VARCHAR, severity VARCHAR, kind VARCHAR, message VARCHAR, timestamp BIGINT
);

CREATE OR REPLACE TEMP TABLE staged_withdrawn (part_id INTEGER, path VARCHAR, file_offset BIGINT);

-- The parts that are whole, and go into the next commit.
CREATE OR REPLACE TEMP TABLE settling AS FROM stored_parts LIMIT 0;
