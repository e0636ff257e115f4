-- Recordings have incidents. Those in format 1 have none, and are judged by their runs as before.
ALTER TABLE stored_vitals ADD COLUMN global_step BIGINT;

CREATE TABLE stored_recordings (
    part_id INTEGER NOT NULL,
    requested VARCHAR,
    started BIGINT,
    command VARCHAR[],
    error VARCHAR,
    job VARCHAR,
    rank INTEGER,
    rank_count INTEGER
);

CREATE TABLE stored_incidents (
    part_id INTEGER NOT NULL,
    number INTEGER NOT NULL,
    worker INTEGER,
    timestamp BIGINT NOT NULL,
    step INTEGER,
    epoch INTEGER,
    batch INTEGER,
    global_step BIGINT,
    may_be_resumed BOOLEAN,
    keeps_bad_gradient BOOLEAN,
    trigger VARCHAR NOT NULL,
    value VARCHAR,
    is_loss BOOLEAN NOT NULL,
    was_updated BOOLEAN NOT NULL,
    variable VARCHAR,
    variable_value VARCHAR,
    halt VARCHAR,
    error VARCHAR,
    is_ongoing BOOLEAN NOT NULL,
    repeats BIGINT NOT NULL,
    origin VARCHAR,
    is_from_peer BOOLEAN NOT NULL,
    ops_file VARCHAR,
    not_replayed VARCHAR,
    loss DOUBLE,
    usual_loss DOUBLE,
    update_step INTEGER
);

CREATE TABLE stored_samples (
    part_id INTEGER NOT NULL,
    number INTEGER NOT NULL,
    sample INTEGER,
    dataset_index BIGINT,
    loss DOUBLE,
    batch INTEGER,
    dataset VARCHAR,
    fields JSON,
    step INTEGER
);

CREATE TABLE stored_observations (
    part_id INTEGER NOT NULL,
    position INTEGER NOT NULL,
    worker INTEGER,
    step INTEGER NOT NULL,
    subject VARCHAR NOT NULL,
    measure VARCHAR NOT NULL,
    value DOUBLE NOT NULL,
    layer VARCHAR,
    detail VARCHAR
);

-- Only the reader of Debugger V2 guesses edges, and which ones it guessed was not stored.
ALTER TABLE edges ADD COLUMN is_inferred BOOLEAN;
UPDATE edges SET is_inferred = false
WHERE graph_id IN (
    SELECT graph_id FROM stored_runs SEMI JOIN (FROM stored_parts WHERE format <> 'debugger_v2') USING (part_id)
);

-- Format 2 knew two frameworks. PyTorch came only from recordings, and only TensorFlow's devices begin with a slash.
ALTER TABLE stored_nodes ADD COLUMN framework VARCHAR;
UPDATE stored_nodes SET framework = CASE
    WHEN graph_id IN (
        SELECT graph_id FROM stored_runs SEMI JOIN (FROM stored_parts WHERE format = 'recorded') USING (part_id)
        EXCEPT
        SELECT graph_id FROM stored_nodes WHERE starts_with(device, '/')
    ) THEN 'torch'
    ELSE 'tensorflow'
END;
