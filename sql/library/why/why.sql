-- why names the cause of a NaN or an infinity. This file joins its stages, which are in the other files of this folder.
--
-- A value is bad if it holds a NaN or an infinity. It does harm if it spoils a variable, is a result of the program, or
-- stops or stalls the training. why goes backwards from the first harm, through bad values only, to the origins: the
-- bad values that no bad input explains. The likeliest origin is the verdict.
--
--      incidents.sql        Chooses the runs to explain. _why_verdicts is given these, and runs the stages below.
--   1. context.sql          Gathers their graphs and series, and finds which dumped tensors feed each op.
--   2. harmless.sql         Finds the infinities that are there by design, such as masks.
--      sinks.sql            Finds where bad values end up.
--      harms.sql            Decides which of those are harm, and where the trace starts.
--   3. cross_run_edges.sql  Links runs through variables, kept tensors, queues and workers.
--      trace.sql            Links each bad value to its bad inputs, and follows those links from the starts.
--   4. origins.sql          Picks and ranks the origins, and finds the path from each to its harm.
--      errors.sql           Takes the op that raised an error as the origin, where there is no bad value.
--   5. faults.sql           Classifies how each origin came to be bad.
--      divergence.sql       Decides whether growth over many steps led to the verdict.
--      root_causes.sql      Decides what the user has to change: the op, the state, or the training.
--   6. sentences.sql        Words the cause and the evidence. cures.sql and caveats.sql word the rest.
--      rows.sql             Adds the step, the source line and the variable.
--
-- A macro cannot take a table, so a stage takes the names of earlier CTEs and reads them with query_table. Each fact is
-- then worked out once. The names here begin with why_, so that no CTE inside a stage hides one of them.
--
-- Python reads this list too, and runs the stages one by one. The comments `Empty unless` and `Columns` let it skip a
-- stage; dumpdb/query/stages.py explains them.

-- Internal: runs the stages of why.
--   asked_table: rows of _why_runs_to_explain
--   wanted_stage: the CTE to return. An earlier one costs only the stages that it needs, and lets a test look at it.
-- Returns the rows of that stage: by default those of _why_rows, one per origin in each dump that is harmed.
CREATE OR REPLACE MACRO _why_verdicts(asked_table, wanted_stage := 'why_rows') AS TABLE
WITH
-- 1. The runs and their graphs.
why_candidates AS MATERIALIZED (FROM _why_candidate_runs(asked_table)),
why_problems AS MATERIALIZED (FROM _why_problems('why_candidates')),
why_nodes AS MATERIALIZED (FROM _core_ops('why_candidates')),
why_runs AS MATERIALIZED (FROM _why_runs('why_candidates', 'why_nodes')),
why_data_edges AS MATERIALIZED (FROM _core_data_edges('why_nodes')),
why_series AS MATERIALIZED (FROM _why_series('why_runs', 'why_nodes')),
why_ops AS MATERIALIZED (FROM _why_ops('why_nodes', 'why_series', 'why_data_edges')),
why_accesses AS MATERIALIZED (FROM _core_variable_accesses('why_nodes', 'why_data_edges')),
why_dependencies AS MATERIALIZED (FROM _core_dependency_edges('why_data_edges', 'why_accesses')),
why_watches AS MATERIALIZED (FROM _why_watches('why_runs')),
why_visible AS MATERIALIZED (FROM _why_visible_tensors('why_runs', 'why_series', 'why_watches')),
why_relevant_ops AS MATERIALIZED (FROM _why_relevant_ops('why_runs', 'why_series', 'why_ops')),
why_dumped_inputs AS MATERIALIZED (
    FROM _core_nearest_dumped_inputs('why_relevant_ops', 'why_visible', 'why_dependencies', false)
),

-- 2. The harm.
-- Empty unless: FROM stored_tensors WHERE has_inf_or_nan AND nan_count = 0
-- Columns: tensor_key UBIGINT
why_intentional AS MATERIALIZED (
    FROM _why_intentional_infs('why_runs', 'why_series', 'why_accesses', 'why_dumped_inputs')
),
-- Empty unless: FROM why_series JOIN why_accesses USING (node) WHERE is_ever_bad
-- Columns: dump VARCHAR, run INTEGER, run_id INTEGER, node UBIGINT, node_name VARCHAR, slot INTEGER,
--   occurrence INTEGER, timestamp BIGINT, variable_node_name VARCHAR, last_clean_run INTEGER, all_clean_run INTEGER,
--   first_bad_run INTEGER
why_bad_reads AS MATERIALIZED (FROM _why_bad_reads('why_runs', 'why_series', 'why_accesses')),
why_sinks AS MATERIALIZED (
    FROM _why_sinks('why_runs', 'why_series', 'why_ops', 'why_accesses', 'why_dependencies', 'why_dumped_inputs')
),
why_harms AS MATERIALIZED (FROM _why_harms('why_sinks', 'why_runs', 'why_series', 'why_bad_reads', 'why_intentional')),
why_starts AS MATERIALIZED (FROM _why_trace_starts('why_runs', 'why_series', 'why_harms')),

-- 3. The trace.
why_cross_run AS MATERIALIZED (
    FROM _why_cross_run_edges('why_runs', 'why_series', 'why_dumped_inputs', 'why_bad_reads', 'why_harms')
),
why_reachable AS (
    FROM _why_reachable_tensors('why_runs', 'why_series', 'why_ops', 'why_watches', 'why_starts', 'why_cross_run')
),
why_tensors AS MATERIALIZED (FROM _core_numbered_tensors('why_reachable')),
why_numbered_starts AS MATERIALIZED (FROM _why_numbered_starts('why_starts', 'why_tensors')),
why_inputs AS MATERIALIZED (FROM _core_input_tensors('why_tensors', 'why_dumped_inputs')),
why_input_edges AS MATERIALIZED (
    FROM _why_bad_input_edges('why_tensors', 'why_inputs', 'why_dumped_inputs', 'why_dependencies')
),
why_unexplained AS MATERIALIZED (
    FROM _why_unexplained_tensors('why_runs', 'why_series', 'why_tensors', 'why_input_edges', 'why_intentional')
),
why_trace_edges AS MATERIALIZED (
    FROM _why_trace_edges('why_input_edges', 'why_unexplained', 'why_cross_run', 'why_tensors')
),
why_upstream AS MATERIALIZED (FROM _why_upstream_bad_tensors('why_numbered_starts', 'why_trace_edges')),

-- 4. The origins.
why_all_origins AS (FROM _why_origins('why_upstream', 'why_tensors', 'why_trace_edges', 'why_unexplained')),
why_listed AS (FROM _why_listed_origins('why_all_origins', 'why_accesses')),
why_origins AS MATERIALIZED (FROM _why_origins_and_errors('why_listed', 'why_runs', 'why_ops')),
why_paths AS MATERIALIZED (
    FROM _why_paths_to_harm('why_origins', 'why_numbered_starts', 'why_trace_edges', 'why_upstream', 'why_tensors')
),

-- 5. The faults.
why_origin_inputs AS MATERIALIZED (
    FROM _why_origin_inputs('why_origins', 'why_tensors', 'why_inputs', 'why_dumped_inputs', 'why_ops', 'why_problems')
),
-- Empty unless: FROM why_origins JOIN why_bad_reads USING (dump, run, node)
-- Columns: id BIGINT, variable_node_name VARCHAR, last_clean_run INTEGER,
--   writer STRUCT(graph_id BIGINT, device VARCHAR, node_name VARCHAR, op_type VARCHAR, layer VARCHAR, phase VARCHAR),
--   writer_run INTEGER
why_corruptions AS (FROM _why_variable_corruptions('why_origins', 'why_runs', 'why_bad_reads', 'why_accesses')),
why_faults AS MATERIALIZED (FROM _why_faults('why_origins', 'why_origin_inputs', 'why_corruptions')),
why_names AS MATERIALIZED (FROM _why_variable_names('why_runs', 'why_nodes', 'why_accesses')),
why_sizes AS MATERIALIZED (
    FROM _why_sizes_before_failure('why_origins', 'why_runs', 'why_series', 'why_accesses', 'why_tensors', 'why_names')
),
-- Empty unless: FROM why_sizes WHERE size >= (_core_growth_factors()).grown
-- Columns: id BIGINT, growth_start_step INTEGER,
--   weight STRUCT(variable VARCHAR, layer VARCHAR, first DOUBLE, last DOUBLE, start_step INTEGER, jump_factor DOUBLE),
--   loss STRUCT(first DOUBLE, last DOUBLE), jump_step INTEGER, has_diverged BOOLEAN
why_growth AS MATERIALIZED (FROM _why_growth_before_failure('why_sizes', 'why_faults')),
-- Empty unless: FROM why_runs WHERE incident IS NOT NULL
-- Columns: id BIGINT, incident_variable VARCHAR, is_update_skipped BOOLEAN, keeps_bad_gradient BOOLEAN,
--   follows_spoil BOOLEAN, rate STRUCT(lowest DOUBLE, last DOUBLE, at_growth DOUBLE), has_float16_state BOOLEAN,
--   initial_size DOUBLE, is_moved BOOLEAN
why_training AS (FROM _why_training_facts('why_faults', 'why_runs', 'why_growth')),
why_root_causes AS MATERIALIZED (FROM _why_root_causes('why_faults', 'why_growth', 'why_training')),

-- 6. The answer.
why_op_clauses AS MATERIALIZED (FROM _why_op_clauses('why_faults')),
-- Empty unless: FROM why_origins WHERE _why_has_operand_notes(attributes)
-- Columns: id BIGINT, first_use_sentence VARCHAR, zeros_sentence VARCHAR, sources_sentence VARCHAR,
--   layer_growth_sentence VARCHAR
why_operands AS (FROM _why_operand_sentences('why_faults')),
why_causes AS MATERIALIZED (FROM _why_causes('why_root_causes', 'why_op_clauses', 'why_operands')),
why_caveats AS MATERIALIZED (FROM _why_caveats('why_root_causes', 'why_paths', 'why_tensors', 'why_problems')),
why_blamed AS MATERIALIZED (FROM _why_blamed_ops('why_root_causes', 'why_paths')),
-- Empty unless: FROM stored_stacks
-- Columns: dump VARCHAR, graph_id BIGINT, node_name VARCHAR,
--   source_file VARCHAR, source_line INTEGER, source_text VARCHAR, source_function VARCHAR,
--   library_file VARCHAR, library_line INTEGER, library_text VARCHAR, library_function VARCHAR
why_sources AS (FROM _why_source_lines('why_blamed')),
-- Empty unless: FROM stored_vitals
-- Columns: id BIGINT, spoiled_weight VARCHAR
why_spoiled AS (FROM _why_spoiled_weights('why_blamed', 'why_runs')),
why_rows AS (
    FROM _why_rows('why_blamed', 'why_runs', 'why_names', 'why_spoiled', 'why_sources', 'why_causes', 'why_caveats')
)
FROM query_table(wanted_stage);

-- Where a NaN or an infinity came from: the rows of dumpdb why, one per origin, the verdict first.
--   tensor: a node, a tensor or a watch key to trace; by default the first harm is traced
--   dump, run: narrow the question; the answer may still lie in an earlier run
--   incident: the incident of a recording to explain; by default the most severe that does harm
-- Returns no rows for a healthy dump, and one of kind unknown where nothing is harmed but harm could be hidden.
-- Example: SELECT run, node_name, cause FROM why();
CREATE OR REPLACE MACRO why(tensor := NULL, dump := NULL, run := NULL, incident := NULL) AS TABLE
WITH
-- dumpdb/analysis/why/__init__.py joins the same four sources of rows, and says why it does not call this macro.
why_asked AS MATERIALIZED (FROM _why_runs_to_explain(tensor::VARCHAR, dump::VARCHAR, run::INTEGER, incident::INTEGER)),
-- left(..., 0) is the empty string; it only makes the table's name depend on a parameter. DuckDB then binds the stages
-- when why is called, and not when it is created. At creation it would take their columns dump and run for the
-- parameters of those names, which are released and cannot be renamed.
why_verdicts AS MATERIALIZED (FROM _why_verdicts('why_asked' || left(typeof(dump), 0))),
why_unharmed AS (FROM why_asked a ANTI JOIN why_verdicts v ON v.dump = a.dump WHERE a.incident IS NULL)
SELECT w.* EXCLUDE (
    rank, path, in_loop, is_read, stall, is_recorded, source_function, library_function, attributes, step_note
)
FROM (
    FROM why_verdicts
    UNION ALL BY NAME
    -- An incident for which the trace finds no origin.
    FROM _why_incidents_without_origin(tensor::VARCHAR, dump::VARCHAR, run::INTEGER, incident::INTEGER) i
    ANTI JOIN why_verdicts v ON v.dump = i.dump
    UNION ALL BY NAME
    SELECT * EXCLUDE (culprits) FROM _spike_verdicts(dump::VARCHAR, incident::INTEGER)
    UNION ALL BY NAME
    -- A dump that shows no harm, but has gaps.
    SELECT g.dump, 'unknown' AS kind, 'No harm was found, but it cannot be ruled out' AS cause,
        string_agg(g.message, ' ' ORDER BY g.kind, g.message) AS caveat
    FROM _core_gaps_of_runs('why_unharmed', dump::VARCHAR, run::INTEGER) g
    GROUP BY g.dump
) w
ORDER BY w.rank IS NULL, w.dump, w.rank;
