-- The last stages of why: the op, the step, the source line and the variable that each row names.

-- Internal: chooses the op that each row of why blames, which is usually the origin. If a write that dumps nothing
-- spoiled a variable, the origin is only the read that showed the bad value, so the writing op is blamed instead.
--   root_causes_table: rows of _why_root_causes
--   paths_table: rows of _why_paths_to_harm
-- Returns one row per origin:
--   run, graph_id, device, node_name, op_type, phase: the op
--   slot, occurrence: NULL for a writer
--   layer: the op's; for a divergence, the layer whose weights grew first
--   source_node_name: the node whose source line is shown; for a gradient, its forward op
--   is_read: whether the op only reads a variable
--   variable: the variable that is to blame, for a divergence or a bad state
--   id, rank, dump, dump_count, holds, has_nan, forward_op, attributes, by_design, root_fault, verdict_kind,
--     variable_node_name, incident_variable: as in root_causes_table
--   harm, first_nan_node, consumer_run, path: as in paths_table
CREATE OR REPLACE MACRO _why_blamed_ops(root_causes_table, paths_table) AS TABLE
SELECT
    coalesce(writer_run, c.run) AS run,
    coalesce(writer.graph_id, c.graph_id) AS graph_id,
    coalesce(writer.device, c.device) AS device,
    coalesce(writer.node_name, c.node_name) AS node_name,
    coalesce(writer.op_type, c.op_type) AS op_type,
    if(writer IS NULL, c.phase, writer.phase) AS phase,
    if(writer IS NULL, c.slot, NULL) AS slot,
    if(writer IS NULL, c.occurrence, NULL) AS occurrence,
    CASE
        WHEN verdict_kind = 'divergence' AND weight.layer IS NOT NULL THEN weight.layer
        WHEN writer IS NULL THEN c.layer
        ELSE writer.layer
    END AS layer,
    coalesce(forward_op, writer.node_name, c.node_name) AS source_node_name,
    _core_reads_variable(kind) AND writer IS NULL AS is_read,
    if(verdict_kind = 'divergence', weight.variable, state_variable) AS variable,
    id, rank, dump, dump_count, holds, has_nan, forward_op, attributes, by_design, root_fault, verdict_kind,
    variable_node_name, incident_variable, harm, first_nan_node, consumer_run, path
FROM query_table(root_causes_table) c
LEFT JOIN query_table(paths_table) USING (id);

-- Internal: finds the source lines of the blamed ops.
--   blamed_table: rows of _why_blamed_ops; uses graph_id, source_node_name
-- Returns the rows of _core_node_sources_of for those ops.
CREATE OR REPLACE MACRO _why_source_lines(blamed_table) AS TABLE
WITH
blamed_stacks AS (
    FROM stored_stacks s
    SEMI JOIN query_table(blamed_table) b ON b.graph_id = s.graph_id AND b.source_node_name = s.node_name
)
FROM _core_node_sources_of('blamed_stacks');

-- Internal: in a recording, finds a weight whose update was not finite in the step of each origin. It prefers the
-- variable of the origin's harm, then a weight of the origin's layer, then the first that the recorder lists.
--   blamed_table: rows of _why_blamed_ops; uses id, dump, run, layer, harm
--   runs_table: rows of _why_runs; uses dump, run, step
-- Returns one row per origin that has such a weight:
--   id: the origin
--   spoiled_weight: the weight's name
CREATE OR REPLACE MACRO _why_spoiled_weights(blamed_table, runs_table) AS TABLE
WITH
origin_steps AS (
    SELECT b.id, b.layer, b.harm.variable AS harmed_variable, r.step, s.part_id
    FROM query_table(blamed_table) b
    JOIN query_table(runs_table) r USING (dump, run)
    JOIN stored_runs s USING (dump, run)
)
SELECT o.id,
    arg_min(v.subject, (v.subject IS DISTINCT FROM o.harmed_variable, v.layer IS DISTINCT FROM o.layer, v.position))
        AS spoiled_weight
FROM _core_indexed_vitals() v
JOIN origin_steps o ON o.part_id = v.part_id AND o.step = v.step
WHERE v.measure = 'update_norm' AND NOT isfinite(v.value)
GROUP BY o.id;

-- Internal: builds the final rows of why: each blamed op with its sentences, step, source line and variable.
--   blamed_table: rows of _why_blamed_ops
--   runs_table: rows of _why_runs; uses dump, run, run_id, step, epoch, batch, worker, incident, outcome, last_step,
--     last_watched_step, last_update_run
--   names_table: rows of _why_variable_names
--   spoiled_table: rows of _why_spoiled_weights
--   sources_table: rows of _why_source_lines
--   causes_table: rows of _why_causes
--   caveats_table: rows of _why_caveats
-- Returns one row per origin, with the columns of why, and these for the wording of `dumpdb why`:
--   is_recorded: whether the dump is a recording
--   source_function: the function that the source line is in
--   library_function: the function that the library's line is in
--   attributes: those of the op, as JSON
--   rank: 1 for the verdict
--   path: as in _why_paths_to_harm
--   in_loop: whether the tensor has more than one occurrence in its run
--   is_read: as in blamed_table
--   step_note: how the step is counted, if that needs saying
--   stall: as in _why_stalls, if the harm is a stall
CREATE OR REPLACE MACRO _why_rows(
    blamed_table, runs_table, names_table, spoiled_table, sources_table, causes_table, caveats_table
) AS TABLE
SELECT b.run, b.node_name, b.op_type, b.holds AS made, c.cause, b.forward_op,
    if(b.has_nan, NULL, b.first_nan_node) AS nan_node,
    b.harm.run AS harm_run, b.harm.kind AS harm_kind, b.harm.node AS harm_node,
    b.by_design, caveat, b.dump, b.device, b.slot AS output_slot, b.occurrence,
    s.source_file, s.source_line, s.source_text,
    b.verdict_kind AS kind,
    b.layer, b.phase,
    coalesce(
        r.step,
        -- A guard may stop a step before it trains, so that its run has no step. A recording knows the step itself.
        if(b.harm.kind = 'guard' AND r.run > r.last_update_run AND r.last_watched_step IS NULL, r.last_step + 1, NULL)
    ) AS step,
    r.epoch, r.batch, r.worker,
    coalesce(
        b.variable,
        CASE
            WHEN b.variable_node_name IS NOT NULL THEN coalesce(n.variable, b.variable_node_name)
            -- The recorder knows whether the state is bad. An update's norm or a metric may be so without it.
            WHEN r.incident IS NULL OR b.rank > 1 OR b.incident_variable IS NOT NULL
            THEN coalesce(w.spoiled_weight, n.variable, b.harm.variable, b.incident_variable)
        END
    ) AS variable,
    c.input_name,
    (b.attributes -> 'first_bad_index')::BIGINT[] AS first_bad_index,
    -- A user cannot add an epsilon to a library's line.
    if(b.root_fault = 'zero_divisor' AND s.library_file <> s.source_file, NULL, c.cure) AS cure,
    r.incident, r.outcome,
    (b.attributes -> 'sample')::BIGINT AS sample,
    (b.attributes -> 'dataset_index')::BIGINT AS dataset_index,
    s.library_file, s.library_line, s.library_text, b.root_fault AS fault,
    b.attributes ->> 'public_function' AS public_function,
    nullif(stored.global_step, -1) AS global_step,
    c.evidence,
    r.last_watched_step IS NOT NULL OR r.incident IS NOT NULL OR first_bad_index IS NOT NULL AS is_recorded,
    s.source_function, s.library_function, b.attributes,
    b.rank, b.path,
    b.dump_count > 1 AS in_loop,
    b.is_read,
    _core_step_count_note({'step': r.step, 'global_step': stored.global_step, 'may_be_resumed': may_be_resumed})
        AS step_note,
    if(b.harm.kind = 'stall', b.harm.stall, NULL) AS stall
FROM query_table(blamed_table) b
JOIN query_table(causes_table) c ON c.id = b.id
JOIN query_table(caveats_table) caveats ON caveats.id = b.id
-- The input pipeline works ahead, so what counts is the step that got the batch.
JOIN query_table(runs_table) r ON r.dump = b.dump AND r.run = coalesce(if(b.phase = 'input', consumer_run, NULL), b.run)
JOIN stored_runs stored ON stored.run_id = r.run_id
LEFT JOIN (SELECT DISTINCT part_id, may_be_resumed FROM stored_incidents WHERE may_be_resumed) USING (part_id)
LEFT JOIN query_table(sources_table) s
    ON s.dump = b.dump AND s.graph_id = b.graph_id AND s.node_name = b.source_node_name
LEFT JOIN query_table(names_table) n
    ON n.dump = b.dump AND n.variable_node_name = coalesce(b.variable_node_name, b.harm.variable)
LEFT JOIN query_table(spoiled_table) w ON w.id = b.id;

-- Internal: gives the range of each float input of a node, over the last eight runs up to a given one.
--   wanted_dump: the dump
--   wanted_run: the last run
--   wanted_node: the node's name
-- Returns one row per input and run, in that order:
--   run, tensor_name: the input
--   min, max: over the finite elements of all its occurrences; NULL if there are none
--   has_inf_or_nan: whether any occurrence is bad
--   occurrences: how many times the run dumped the input
CREATE OR REPLACE MACRO _why_input_ranges(wanted_dump, wanted_run, wanted_node) AS TABLE
WITH
input_series AS (
    SELECT series_id, node_name || ':' || output_slot AS tensor_name
    FROM stored_series s
    JOIN stored_layouts l USING (layout_id)
    JOIN _core_graph_frameworks() g USING (graph_id)
    SEMI JOIN edges e
        ON e.graph_id = s.graph_id AND e.src_node = l.node_name AND e.src_slot = l.output_slot
        AND e.dst_node = wanted_node
    ANTI JOIN op_kinds k ON k.kind = 'constant' AND k.op_type = s.op_type AND _core_holds_for(k.framework, g.framework)
    WHERE s.op_type IS NOT NULL AND coalesce(_core_is_float(dtype), true)
)
SELECT run, tensor_name, min(min) AS min, max(max) AS max,
    bool_or(has_inf_or_nan) AS has_inf_or_nan,
    count(DISTINCT occurrence) AS occurrences
FROM stored_tensors
JOIN input_series USING (series_id)
JOIN stored_runs USING (run_id)
-- A tensor has no minimum if nothing in it is finite, or if the dump has no magnitudes. Only the first case is shown.
WHERE dump = wanted_dump AND run <= wanted_run AND (min IS NOT NULL OR has_inf_or_nan AND zero_count = 0)
GROUP BY run, tensor_name
QUALIFY dense_rank() OVER (ORDER BY run DESC) <= 8
ORDER BY tensor_name, run;
