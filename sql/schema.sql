-- The tables that hold what was ingested. Those named stored_* are dumpdb's own, and may change between releases: query
-- the views of library/core/views.sql instead.
--
-- The comment above a table, and the one beside a column, are stored with COMMENT ON. A column's comment may go on in
-- lines that are indented by eight spaces. A column with no comment takes that of the first column of its name.

-- Facts about this database file.
CREATE TABLE dumpdb_info (
    format_version INTEGER NOT NULL,  -- The version of the database format.
    written_by VARCHAR NOT NULL,  -- The dumpdb release that last set the format.
    library VARCHAR  -- Identifies the views, macros and catalogue in this file. A writer that has others replaces them.
);

-- Internal: one row per dump.
CREATE TABLE stored_dumps (
    dump VARCHAR NOT NULL,  -- The dump's name.
    root VARCHAR NOT NULL,  -- The absolute path or URL of the dump.
    given_graph_id BIGINT,  -- The graph given with --graphs, for runs that hold none.
    replaced BOOLEAN DEFAULT false  -- Whether a later training was written to the same root. The dump then counts only
        -- where it is named.
);

-- Internal: one row per piece of a dump that is read as a unit, such as a run directory.
CREATE TABLE stored_parts (
    part_id INTEGER NOT NULL,  -- Identifies the part.
    dump VARCHAR NOT NULL,
    format VARCHAR NOT NULL,  -- The dump format: tfdbg, debugger_v2 or recorded.
    directory VARCHAR NOT NULL,  -- The part's directory below the dump's root; empty for the root itself.
    part_name VARCHAR NOT NULL,  -- Tells apart the parts of one directory.
    state VARCHAR NOT NULL  -- The reader's cursor: how far it has read, so that the next ingest reads only what is new.
);

-- Internal: one row per run.
CREATE TABLE stored_runs (
    run_id INTEGER NOT NULL,  -- Identifies the run, whatever its number becomes.
    part_id INTEGER NOT NULL,
    dump VARCHAR NOT NULL,
    run INTEGER,  -- The run's number within its dump, from 0 in time order.
    since BIGINT NOT NULL,  -- The part's tensors from this time on belong to the run...
    until BIGINT NOT NULL,  -- ...up to, but not including, this time.
    t0 BIGINT,  -- The timestamp of the run's first tensor; NULL if it has none.
    tensor_count BIGINT,  -- The number of rows of data.
    unmeasured_count BIGINT,  -- The number of rows of data whose statistics have not been computed yet.
    started BIGINT,  -- When the run began, if its metadata or its directory's name tells.
    graph_id BIGINT,  -- Identifies a graph by its content; NULL for a run that has none.
    graph_expected BOOLEAN,  -- Whether the writer of this run dumps graphs.
    global_step BIGINT,  -- In a recording, the program's own count of earlier steps, across resumes; NULL if it is not
        -- known. In a tfdbg dump, the global step that the program passed to the debugger; -1 if it passed none.
    feeds VARCHAR[],  -- The names of the fed tensors; NULL without core metadata.
    fetches VARCHAR[],  -- The names of the fetched tensors; NULL without core metadata.
    targets VARCHAR[],  -- The names of the ops that were run but not fetched; NULL without core metadata.
    run_key VARCHAR,  -- The JSON array [feeds, fetches + targets], equal for steps of one kind.
    session_run_index BIGINT,  -- The session's count of its runs, watched or not.
    executor_step_index BIGINT,  -- The session's count of runs of this graph with these watches.
    fetches_info VARCHAR,  -- Python's repr of the fetches, if a wrapper or hook wrote the dump.
    feed_keys_info VARCHAR,  -- Python's repr of the feed keys, if a wrapper or hook wrote the dump.
    graph_files VARCHAR[],  -- The files that hold the run's graph, relative to the run's path.
    is_told BOOLEAN DEFAULT false,  -- Whether the reader filled the four told_ columns. If not, the SQL library infers
        -- them.
    told_step INTEGER,  -- The run's step.
    told_epoch INTEGER,  -- The run's epoch.
    told_batch INTEGER,  -- The run's batch.
    told_worker INTEGER  -- The run's worker.
);

-- Internal: one row per node of a graph, as the reader gave it.
CREATE TABLE stored_nodes (
    graph_id BIGINT NOT NULL,
    device VARCHAR NOT NULL,  -- The device's full name; empty if the dump does not tell.
    node_name VARCHAR NOT NULL,  -- The node's name.
    op_type VARCHAR,  -- The node's op, such as MatMul; NULL if no graph has the node.
    attributes JSON,  -- The node's attributes by name. Constants of up to 16 elements show their values.
    role VARCHAR,  -- feed; fetch if its input leaves the graph; result if its output does; unlinked if the dump lacks
        -- its inputs; or NULL.
    layer VARCHAR,  -- The layer that the op belongs to, as its user names it; for a gradient, that of its forward op.
    phase VARCHAR,  -- input, forward, backward or update; NULL if the reader leaves these three columns to the library.
    forward_op VARCHAR,  -- For an op of a gradient, the node whose gradient it computes.
    framework VARCHAR  -- Whose op it is, such as tensorflow or torch. It is the same for all nodes of a graph.
);

-- One row per input of a node.
CREATE TABLE edges (
    graph_id BIGINT NOT NULL,
    src_device VARCHAR NOT NULL,  -- The producer's device.
    src_node VARCHAR NOT NULL,  -- The producer.
    src_slot INTEGER,  -- The producer's output; NULL on a control edge.
    dst_device VARCHAR NOT NULL,  -- The consumer's device.
    dst_node VARCHAR NOT NULL,  -- The consumer.
    dst_index INTEGER,  -- The position among the consumer's inputs, from 0. Control inputs come last.
    kind VARCHAR NOT NULL,  -- data, control, or device for the edge from a _Send to its _Recv.
    carried VARCHAR,  -- iteration if from a loop's previous iteration; run if from an earlier run; queue if from any
        -- earlier time; else NULL.
    dst_slot INTEGER,  -- The one output of the consumer that the value reaches, as at a loop or a call; NULL for all.
    is_inferred BOOLEAN  -- Whether the reader guessed the edge, so that it may be wrong; NULL if that is not known.
);

-- One row per debug watch.
CREATE TABLE watches (
    graph_id BIGINT NOT NULL,
    device VARCHAR NOT NULL,
    node_name VARCHAR NOT NULL,
    output_slot INTEGER NOT NULL,  -- Which of the node's outputs, from 0.
    debug_op VARCHAR NOT NULL,  -- What recorded the tensor: an op such as DebugIdentity, or a mode such as FULL_HEALTH.
    watch_key VARCHAR NOT NULL,  -- node_name:output_slot:debug_op.
    gated_grpc BOOLEAN NOT NULL,  -- Whether a gRPC debug server can switch the watch on and off.
    mute_if_healthy BOOLEAN NOT NULL,  -- Whether healthy tensors were left out of the dump.
    lower_bound DOUBLE,  -- A numeric summary counts values at or below this as -Inf.
    upper_bound DOUBLE  -- A numeric summary counts values at or above this as +Inf.
);

-- Internal: one row per layout. A layout is what stays the same about a tensor from step to step, such as its name and
-- shape. That leaves only numbers for stored_tensors.
CREATE TABLE stored_layouts (
    layout_id BIGINT NOT NULL,  -- A hash of the layout.
    device VARCHAR NOT NULL,
    node_name VARCHAR NOT NULL,
    output_slot INTEGER NOT NULL,
    debug_op VARCHAR NOT NULL,
    path_stem VARCHAR NOT NULL,  -- The file's path below its part's directory, without any timestamp.
    stamped BOOLEAN NOT NULL,  -- Whether the file's name ends in the timestamp and the collision suffix.
    dtype VARCHAR,  -- NumPy's name of the type (object for strings), or qint8 and the like, resource or variant.
    shape BIGINT[],  -- The dimensions; empty for a scalar.
    has_values BOOLEAN NOT NULL  -- Whether the dump holds the tensor itself, and not just a summary of it.
);

-- Internal: one row per series: a layout within one graph, which supplies the op type and, for old dumps, the device.
CREATE TABLE stored_series (
    series_id INTEGER NOT NULL,  -- Identifies the series.
    layout_id BIGINT NOT NULL,
    graph_id BIGINT,
    device VARCHAR NOT NULL,
    op_type VARCHAR
);

-- Internal: one row per dumped tensor, with its position in its file and its statistics.
CREATE TABLE stored_tensors (
    run_id INTEGER NOT NULL,
    series_id INTEGER NOT NULL,
    occurrence INTEGER NOT NULL,  -- Counts, from 0, the dumps of a watch key on one device in a run. In a loop, that is
        -- the iteration.
    timestamp BIGINT NOT NULL,  -- When the tensor was dumped, in microseconds since 1970.
    collision BIGINT NOT NULL,  -- Tells apart the tensors that share a file name's timestamp, or a record.
    file_offset BIGINT NOT NULL,  -- Where the tensor's record begins in its file; 0 if it has the file to itself.
    dump_size_bytes BIGINT NOT NULL,  -- The size of the tensor's file or record.
    modified_ns BIGINT,  -- The file's modification time when it was read.
    checksum UBIGINT,  -- XXH3-64 of the stored values or summary; NULL if there is nothing to load.
    measured BOOLEAN NOT NULL,  -- Whether the statistics have been computed; false after ingest --no-stats.
    initialized BOOLEAN,  -- False for a variable that had no value yet.
    has_inf_or_nan BOOLEAN,  -- Whether the tensor is bad; NULL if the dump cannot tell.
    element_count BIGINT,  -- The number of elements.
    nan_count BIGINT,  -- The number of NaN elements. Strings and handles have neither this nor the statistics below.
    pos_inf_count BIGINT,  -- The number of elements that are +Inf.
    neg_inf_count BIGINT,  -- The number of elements that are -Inf.
    zero_count BIGINT,  -- The number of elements that are 0.
    min DOUBLE,  -- The least finite element. For complex tensors this and the next four describe magnitudes.
    max DOUBLE,  -- The greatest finite element.
    mean DOUBLE,  -- The mean of the finite elements.
    std DOUBLE,  -- The population standard deviation of the finite elements.
    l2_norm DOUBLE  -- The Euclidean norm of the finite elements.
);

-- Internal: one row per problem.
CREATE TABLE stored_problems (
    dump VARCHAR NOT NULL,
    part_id INTEGER,
    run_id INTEGER,
    from_check BOOLEAN NOT NULL,  -- Whether a check of the tables found the problem, and not a reader.
    path VARCHAR NOT NULL,  -- The file or directory, relative to the dump's root.
    severity VARCHAR NOT NULL,  -- note if nothing is lost, loss if data is missing, so that an answer may miss
        -- something.
    kind VARCHAR NOT NULL,  -- The kind of problem, such as torn_file or stray_file.
    message VARCHAR NOT NULL  -- What is wrong and what to do about it.
);

-- Internal: the source files that a part's stacks name.
CREATE TABLE stored_source_files (
    part_id INTEGER NOT NULL,
    file_path VARCHAR,  -- The file's path where the program ran; NULL if the dump has lost it.
    ownership INTEGER NOT NULL,  -- 2 for the user's code, 1 for a library, 0 for a framework or Python itself.
    lines VARCHAR[] NOT NULL  -- The file's text, line by line; empty if the file was never on disk.
);

-- Internal: the distinct stack frames of a part.
CREATE TABLE stored_frames (
    part_id INTEGER NOT NULL,
    frame_id INTEGER NOT NULL,  -- Identifies the frame within its part.
    file_path VARCHAR,
    line INTEGER,  -- The line's number, from 1.
    function VARCHAR  -- The name of the Python function.
);

-- Internal: the stack that made each node.
CREATE TABLE stored_stacks (
    part_id INTEGER NOT NULL,
    graph_id BIGINT NOT NULL,
    node_name VARCHAR NOT NULL,
    frame_ids INTEGER[] NOT NULL  -- The frames, outermost first.
);

-- Internal: says what each position of the list stored_vitals.readings measures, in one row (a gauge) per position. A
-- sheet is a complete list of gauges, shared by the steps that measure the same things.
CREATE TABLE stored_gauges (
    part_id INTEGER NOT NULL,
    sheet_id INTEGER NOT NULL,  -- Identifies the sheet within its part.
    training INTEGER NOT NULL,  -- Numbers, within the part, the sheets that train one model on one task.
    position INTEGER NOT NULL,  -- The position among the readings, from 1.
    subject VARCHAR NOT NULL,  -- The variable, the layer, the loss or the optimizer that is measured.
    measure VARCHAR NOT NULL,  -- What the number is, such as loss or gradient_norm. The page on health lists them.
    layer VARCHAR,
    worker INTEGER  -- Tells apart the processes of one job, by their task's number if they have one; NULL for a lone
        -- process.
);

-- Internal: one row per recorded step.
CREATE TABLE stored_vitals (
    part_id INTEGER NOT NULL,
    step INTEGER,  -- Counts from 0, for each worker, the runs that train; NULL for set-up, validation and checkpoints.
    epoch INTEGER,  -- The epoch as the framework counts it, from 0; NULL if the dump does not tell.
    batch INTEGER,  -- The batch within its epoch, from 0; NULL if the dump does not tell.
    timestamp BIGINT,  -- When the step ended, in microseconds since 1970.
    sheet_id INTEGER,
    readings FLOAT[],  -- The step's numbers, one for each gauge of its sheet.
    global_step BIGINT  -- The program's own count of earlier steps, across resumes; NULL if it is not known.
);

-- Internal: one row per part that the recorder wrote in format 2 or later. Its incidents decide whether it shows harm.
CREATE TABLE stored_recordings (
    part_id INTEGER NOT NULL,
    requested VARCHAR,  -- The directory that was asked for. The recording may lie in one with a number after that name.
    started BIGINT,  -- When the job began, in microseconds since 1970.
    command VARCHAR[],  -- The arguments that Python was started with.
    error VARCHAR,  -- The exception that ended the program, with the first line of its message.
    job VARCHAR,  -- Identifies the process group that the process has joined; NULL if there is none.
    rank INTEGER,  -- The process's rank in that group.
    rank_count INTEGER  -- How many ranks the group has.
);

-- Internal: the facts that the recorder noted of each incident. The view incidents derives the outcome from them.
CREATE TABLE stored_incidents (
    part_id INTEGER NOT NULL,
    number INTEGER NOT NULL,  -- Identifies the incident within its part.
    worker INTEGER,
    timestamp BIGINT NOT NULL,  -- When the recorder noticed it, in microseconds since 1970.
    step INTEGER,
    epoch INTEGER,
    batch INTEGER,
    global_step BIGINT,  -- The program's own count of earlier steps, across resumes; NULL if it is not known.
    may_be_resumed BOOLEAN,  -- Whether the job loaded a checkpoint before its first step, or its launcher restarted it.
    keeps_bad_gradient BOOLEAN,  -- Whether the program skipped the update, and left its bad gradients uncleared.
    trigger VARCHAR NOT NULL,  -- What showed first: loss, gradient, weight, state, metric, stall, guard, error or
        -- spike.
    value VARCHAR,  -- What the loss, gradient or metric was: NaN, +Inf or -Inf.
    is_loss BOOLEAN NOT NULL,  -- Whether the bad value was a loss, of training or of validation.
    was_updated BOOLEAN NOT NULL,  -- Whether the program applied the step's update.
    variable VARCHAR,  -- A variable that turned bad; NULL if the state stayed clean.
    variable_value VARCHAR,  -- What that variable then held.
    halt VARCHAR,  -- How it ended training: stall, exit if the program left its loop, error; or NULL.
    error VARCHAR,
    is_ongoing BOOLEAN NOT NULL,  -- Whether it was still going on when the recorder last checked.
    repeats BIGINT NOT NULL,  -- In how many more steps or readings it showed.
    origin VARCHAR,  -- The op or the input in which a replay saw the bad value first.
    is_from_peer BOOLEAN NOT NULL,  -- Whether another worker sent the bad value.
    ops_file VARCHAR,  -- The file of the run that was replayed for it.
    not_replayed VARCHAR,  -- Why the incident was not replayed, or not exactly.
    loss DOUBLE,  -- For a spike, the loss of its step.
    usual_loss DOUBLE,  -- For a spike, the median of the 20 losses before it.
    update_step INTEGER  -- For a spike, the step of an unusually large update just before it; NULL if there was none.
);

-- Internal: what the recorder knows of each sample in the batches of an incident.
CREATE TABLE stored_samples (
    part_id INTEGER NOT NULL,
    number INTEGER NOT NULL,
    sample INTEGER,  -- The position within its batch, from 0.
    dataset_index BIGINT,  -- The sample's index in its dataset.
    loss DOUBLE,  -- The sample's own loss.
    batch INTEGER,
    dataset VARCHAR,  -- The program's name for that dataset.
    fields JSON,  -- The sample's texts and ids.
    step INTEGER  -- The step that trained on it; NULL means that of its incident.
);

-- Internal: what the recorder saw of the training loop, beside the vitals. A later row with the same subject and
-- measure supersedes an earlier one.
CREATE TABLE stored_observations (
    part_id INTEGER NOT NULL,
    position INTEGER NOT NULL,  -- Orders the observations of a part.
    worker INTEGER,
    step INTEGER NOT NULL,  -- The step during or before which it was made.
    subject VARCHAR NOT NULL,
    measure VARCHAR NOT NULL,  -- What was seen, such as idle_optimizer. The page on health lists the measures.
    value DOUBLE NOT NULL,  -- 0 withdraws the earlier rows.
    layer VARCHAR,
    detail VARCHAR  -- A name or a list of names, for the message.
);
