-- The measures of a training, step by step. A recording has them as its vitals. For TensorFlow's dumps, which have
-- only tensors, this file works the same measures out. docs/health.md lists them.

-- Internal: lists the dumps that the user's `dump` argument selects. A name that matches no dump is an error.
--   wanted_dump: a dump's name, or NULL for all
-- Returns one row per dump, or one with NULL if the database has none:
--   dump
CREATE OR REPLACE MACRO _health_selected_dumps(wanted_dump) AS TABLE
SELECT DISTINCT selected.dump
FROM _core_selected_runs(NULL, wanted_dump, NULL) selected;

-- Internal: lists the training steps of the dumps that are not recordings, and so have no vitals.
--   dumps_table: rows of _health_selected_dumps; uses dump
-- Returns one row per run that is a step:
--   run_id, dump, run, graph_id, worker, step
CREATE OR REPLACE MACRO _health_steps_without_vitals(dumps_table) AS TABLE
SELECT r.run_id, r.dump, r.run, r.graph_id, s.worker, s.step
FROM stored_runs r
JOIN _core_run_steps s USING (run_id)
WHERE s.step IS NOT NULL
    AND r.dump IN (SELECT asked.dump FROM query_table(dumps_table) asked)
    AND r.dump NOT IN (SELECT recording.dump FROM _core_recordings() recording);

-- Internal: finds the tensors that serve as the outputs of layers, as in the recorder's surveys: the float outputs,
-- with two axes or more, of matrix products, convolutions, activations and exponentials, in any phase.
--   steps_table: rows of _health_steps_without_vitals; uses run_id, dump, run, step
--   ops_table: rows of _core_ops; uses node, framework, layer, phase, curve, attributes
--   series_table: rows of _core_series; uses series_id, node, node_name, slot, dtype, shape, has_values
-- Returns one row per such tensor that has magnitudes, with all columns of _core_tensors_of_series, and:
--   dtype, shape, has_values, layer, phase
--   subject: its layer, or else its node's name
--   curve: that of its op, but 'rectified' for a linear op with a fused ReLU
CREATE OR REPLACE MACRO _health_layer_outputs(steps_table, ops_table, series_table) AS TABLE
WITH output_series AS MATERIALIZED (
    SELECT
        series_id, dtype, shape, has_values, layer, phase,
        coalesce(layer, s.node_name) AS subject,
        if(
            curve = 'linear' AND regexp_matches(attributes, _core_name_pattern('rectifies', o.framework)),
            'rectified', curve
        ) AS curve
    FROM query_table(series_table) s
    JOIN query_table(ops_table) o USING (node)
    WHERE curve IS NOT NULL AND slot = 0 AND coalesce(len(shape) >= 2, true) AND dtype_limits(dtype) IS NOT NULL
)
FROM _core_tensors_of_series('output_series', steps_table)
WHERE max IS NOT NULL;

-- Internal: keeps the activations of hidden layers in the forward pass. An activation that no linear op follows is a
-- prediction, which may rightly be saturated.
--   outputs_table: rows of _health_layer_outputs; uses run_id, timestamp, curve, phase
-- Returns one row per such activation, with all columns of outputs_table, and:
--   idle_kind: dead or saturated: the way in which its units can be idle
CREATE OR REPLACE MACRO _health_hidden_activations(outputs_table) AS TABLE
SELECT o.*, if(curve = 'rectified', 'dead', 'saturated') AS idle_kind
FROM query_table(outputs_table) o
JOIN (
    SELECT run_id, max(timestamp) AS last_linear_timestamp
    FROM query_table(outputs_table)
    WHERE curve = 'linear' AND phase = 'forward'
    GROUP BY run_id
) USING (run_id)
WHERE curve IN ('rectified', 'tanh', 'sigmoid') AND phase = 'forward' AND timestamp < last_linear_timestamp;

-- Internal: finds the terms of the loss among the dumped tensors: the last scalars that are differentiated.
--   ops_table: rows of _core_ops; uses node, graph_id, device, forward_op, kind, phase
--   edges_table: rows of _core_data_edges; uses src, dst, carried
--   series_table: rows of _core_series; uses series_id, node, shape, dtype
-- Returns one row per series of such a scalar:
--   series_id, node
CREATE OR REPLACE MACRO _health_loss_series(ops_table, edges_table, series_table) AS TABLE
WITH RECURSIVE
-- The dumped ops that have a gradient op.
differentiated AS MATERIALIZED (
    SELECT DISTINCT node
    FROM query_table(series_table)
    JOIN query_table(ops_table) USING (node)
    WHERE node IN (SELECT _core_node_id(graph_id, device, forward_op) FROM query_table(ops_table))
        AND NOT _core_only_propagates(kind)
),
forward_edges AS MATERIALIZED (
    SELECT e.src, e.dst
    FROM query_table(edges_table) e
    JOIN query_table(ops_table) o ON o.node = e.dst
    WHERE e.carried IS NULL AND o.phase = 'forward'
),
feeds_differentiated(node) AS (
    SELECT src FROM forward_edges JOIN differentiated ON dst = node
    UNION
    SELECT src FROM forward_edges JOIN feeds_differentiated ON dst = node
)
SELECT series_id, node
FROM query_table(series_table)
SEMI JOIN differentiated USING (node)
ANTI JOIN feeds_differentiated USING (node)
WHERE shape = [] AND dtype_limits(dtype) IS NOT NULL;

-- Internal: finds the loss and the loss scale of each step among the dumped tensors. The loss is the sum of the
-- scalars of _health_loss_series. The scale is a variable that multiplies such a scalar, and is a power of two in every
-- step.
--   steps_table: rows of _health_steps_without_vitals; uses run_id, dump, run, step
--   ops_table: rows of _core_ops; uses node, graph_id, device, forward_op, kind, phase
--   edges_table: rows of _core_data_edges; uses src, dst, src_kind, carried
--   series_table: rows of _core_series; uses series_id, node, shape, dtype
-- Returns one row per step that has such a scalar:
--   run_id
--   loss: unscaled; NaN if it is NaN or infinite
--   loss_scale: NULL if there is none
CREATE OR REPLACE MACRO _health_dumped_losses(steps_table, ops_table, edges_table, series_table) AS TABLE
WITH
loss_series AS MATERIALIZED (FROM _health_loss_series(ops_table, edges_table, series_table)),
scale_series AS MATERIALIZED (
    SELECT series_id, node
    FROM query_table(series_table)
    WHERE shape = [] AND dtype_limits(dtype) IS NOT NULL AND node IN (
        SELECT e.src
        FROM query_table(edges_table) e
        JOIN loss_series l ON l.node = e.dst
        JOIN query_table(ops_table) o ON o.node = e.dst
        WHERE e.carried IS NULL AND o.phase = 'forward' AND o.kind = 'product' AND _core_reads_variable(e.src_kind)
    )
),
scales AS (
    SELECT run_id, max(max) AS scale
    FROM _core_tensors_of_series('scale_series', steps_table)
    GROUP BY dump, run_id
    QUALIFY bool_and(scale > 0 AND scale = 2 ** round(log2(greatest(scale, 1e-300)))) OVER (PARTITION BY dump)
),
loss_terms AS (
    SELECT run_id, arg_max(if(has_inf_or_nan, 'nan'::DOUBLE, mean), timestamp) AS term
    FROM _core_tensors_of_series('loss_series', steps_table)
    GROUP BY run_id, node
)
SELECT run_id, sum(term) / coalesce(any_value(scale), 1) AS loss, any_value(scale) AS loss_scale
FROM loss_terms
LEFT JOIN scales USING (run_id)
GROUP BY run_id;

-- Internal: finds the norms of each trained variable, of its gradient and of its update.
--   steps_table: rows of _health_steps_without_vitals; uses run_id, dump, run, step
--   gradients_table: rows of _core_gradient_sources for those steps; uses dump, variable, graph_id, variable_node_name,
--     node, src, src_slot
--   accesses_table: rows of _core_variable_accesses; uses graph_id, variable_node_name, node, kind, operands, layer,
--     phase
--   edges_table: rows of _core_data_edges; uses src, src_slot, dst, dst_index
--   series_table: rows of _core_series; uses series_id, node, slot
-- Returns one row per step, variable and norm that the dump has:
--   run_id, subject, layer
--   measure: norm, gradient_norm or update_norm
--   norm: NaN if the tensor is bad. That of a gradient still includes the loss scale.
CREATE OR REPLACE MACRO _health_dumped_norms(
    steps_table, gradients_table, accesses_table, edges_table, series_table
) AS TABLE
WITH
trained AS MATERIALIZED (
    FROM query_table(gradients_table)
    LEFT JOIN (
        SELECT graph_id, variable_node_name, min(layer) AS layer
        FROM query_table(accesses_table)
        WHERE phase = 'forward'
        GROUP BY ALL
    ) USING (graph_id, variable_node_name)
),
measured_outputs AS (
    SELECT t.dump, variable AS subject, layer, 'gradient_norm' AS measure, src AS node, src_slot AS slot
    FROM trained t
    UNION ALL
    -- The variable as the forward pass reads it.
    SELECT t.dump, variable, t.layer, 'norm', a.node, 0
    FROM trained t
    JOIN query_table(accesses_table) a USING (graph_id, variable_node_name)
    WHERE a.kind IN ('variable', 'read') AND a.phase = 'forward'
    UNION ALL
    -- What the update adds to it or takes from it.
    SELECT t.dump, variable, t.layer, 'update_norm', e.src, e.src_slot
    FROM trained t
    JOIN query_table(accesses_table) a USING (node)
    JOIN query_table(edges_table) e ON e.dst = a.node
    WHERE a.operands[e.dst_index + 1] = 'increment'
),
norm_series AS MATERIALIZED (
    SELECT DISTINCT series_id, m.dump AS variable_dump, subject, layer, measure
    FROM measured_outputs m
    JOIN query_table(series_table) USING (node, slot)
)
SELECT
    run_id, subject, measure,
    any_value(layer) AS layer,
    arg_max(if(has_inf_or_nan, 'nan'::DOUBLE, l2_norm), timestamp) AS norm
FROM _core_tensors_of_series('norm_series', steps_table) t
WHERE (t.dump = variable_dump AND l2_norm IS NOT NULL) OR has_inf_or_nan
GROUP BY ALL;

-- Internal: works out the measures of the dumps that have no vitals, from the statistics of their tensors.
--   dumps_table: rows of _health_selected_dumps; uses dump
-- Returns one row per step, subject and measure:
--   dump, worker, step, subject, measure, layer
--   value: NULL for a share of idle units that only the tensor's values can tell
CREATE OR REPLACE MACRO _health_dumped_measures(dumps_table) AS TABLE
WITH
dumped_steps AS MATERIALIZED (FROM _health_steps_without_vitals(dumps_table)),
step_graphs AS MATERIALIZED (SELECT DISTINCT s.dump, graph_id FROM dumped_steps s),
step_ops AS MATERIALIZED (FROM _core_ops('step_graphs')),
step_edges AS MATERIALIZED (FROM _core_data_edges('step_ops')),
step_series AS MATERIALIZED (FROM _core_series('step_graphs')),
step_losses AS MATERIALIZED (FROM _health_dumped_losses('dumped_steps', 'step_ops', 'step_edges', 'step_series')),
step_accesses AS MATERIALIZED (FROM _core_variable_accesses('step_ops', 'step_edges')),
step_gradients AS (FROM _core_gradient_sources('step_ops', 'step_edges', 'step_accesses', 'step_graphs')),
step_norms AS MATERIALIZED (
    FROM _health_dumped_norms('dumped_steps', 'step_gradients', 'step_accesses', 'step_edges', 'step_series')
),
step_outputs AS MATERIALIZED (
    SELECT
        run_id, timestamp, subject, layer, phase, curve, dtype,
        min, max, l2_norm, element_count, zero_count, has_inf_or_nan
    FROM _health_layer_outputs('dumped_steps', 'step_ops', 'step_series')
),
forward_sizes AS (
    SELECT
        run_id, subject, layer,
        max(greatest(-min, max)) AS output_max,
        min(log2(dtype_limits(dtype).largest / greatest(-min, max, 1))) AS headroom
    FROM step_outputs
    WHERE phase = 'forward'
    GROUP BY ALL
),
-- Empty unless: FROM dumped_steps
-- Columns: run_id INTEGER, subject VARCHAR, measure VARCHAR, value DOUBLE, layer VARCHAR
step_measures AS (
    SELECT run_id, 'loss' AS subject, 'loss' AS measure, loss AS value, NULL::VARCHAR AS layer
    FROM step_losses
    WHERE loss IS NOT NULL
    UNION ALL
    SELECT run_id, 'update', 'loss_scale', loss_scale, NULL
    FROM step_losses
    WHERE loss_scale IS NOT NULL
    UNION ALL
    -- A loss scaler skips the update if any gradient is bad.
    SELECT run_id, 'update', 'skipped', bool_or(isnan(norm) AND measure = 'gradient_norm')::DOUBLE, NULL
    FROM step_norms
    JOIN step_losses USING (run_id)
    WHERE loss_scale IS NOT NULL
    GROUP BY run_id
    UNION ALL
    SELECT run_id, subject, measure, norm / if(measure = 'gradient_norm', coalesce(loss_scale, 1), 1), layer
    FROM step_norms
    LEFT JOIN step_losses USING (run_id)
    UNION ALL
    SELECT run_id, subject, unnest(['output_max', 'headroom']), unnest([output_max, headroom]), layer
    FROM forward_sizes
    UNION ALL
    SELECT run_id, subject, 'float16_gradient', min(l2_norm / sqrt(greatest(element_count - zero_count, 1))), layer
    FROM step_outputs
    WHERE phase = 'backward' AND dtype = 'float16' AND NOT has_inf_or_nan
    GROUP BY ALL
    UNION ALL
    -- Statistics show only a layer in which every unit is dead.
    SELECT run_id, subject, idle_kind || '_share', if(bool_or(idle_kind = 'dead' AND max = 0), 1, NULL), layer
    FROM _health_hidden_activations('step_outputs')
    GROUP BY run_id, subject, idle_kind, layer
)
SELECT s.dump, worker, step, subject, measure, value, layer
FROM step_measures
JOIN dumped_steps s USING (run_id);

-- Internal: chooses the activations whose values Python loads to count dead or saturated units: those of the first 10
-- steps, and of up to 20 more, evenly spaced, that end with the last.
--   dumps_table: rows of _health_selected_dumps; uses dump
-- Returns one row per finite hidden activation that has values, at its last occurrence in the step, with all columns of
-- _core_located_data, and:
--   worker, step, subject, curve
CREATE OR REPLACE MACRO _health_countable_activations(dumps_table) AS TABLE
WITH
sampled_steps AS MATERIALIZED (
    FROM _health_steps_without_vitals(dumps_table)
    WINDOW training AS (PARTITION BY dump, worker)
    QUALIFY step < 10 OR (max(step) OVER training - step) % (max(step) OVER training // 20 + 1) = 0
),
sampled_ops AS MATERIALIZED (FROM _core_ops('sampled_steps')),
sampled_series AS MATERIALIZED (FROM _core_series('sampled_steps')),
sampled_outputs AS MATERIALIZED (FROM _health_layer_outputs('sampled_steps', 'sampled_ops', 'sampled_series'))
SELECT d.*, s.worker, s.step, h.subject, h.curve
FROM _core_located_data() d
JOIN _health_hidden_activations('sampled_outputs') h USING (run_id, series_id, occurrence)
JOIN sampled_steps s USING (run_id)
WHERE h.has_values AND NOT h.has_inf_or_nan
QUALIFY d.occurrence = max(d.occurrence) OVER (PARTITION BY run_id, series_id);

-- Internal: combines the vitals of recordings with the measures computed from the tensors of other dumps.
--   dumps_table: rows of _health_selected_dumps; uses dump
--   dumped_table: rows of _health_dumped_measures; uses all columns
-- Returns the rows of measures, one per step, subject and measure that has a value:
--   dump, worker, step, subject, measure, value, layer
CREATE OR REPLACE MACRO _health_measures_of(dumps_table, dumped_table) AS TABLE
SELECT d.dump, worker, step, subject, measure, value, layer
FROM query_table(dumped_table) d
WHERE value IS NOT NULL
UNION ALL
SELECT v.dump, worker, step, subject, measure, value, layer
FROM _core_indexed_vitals() v
WHERE v.dump IN (SELECT asked.dump FROM query_table(dumps_table) asked);

-- One row per step and number that tells how a training is going: a recording's vitals, and the same worked out from
-- the tensors of any other dump that has magnitudes.
--   dump: by default every dump
-- Returns dump, worker, step, subject, measure, value and layer.
-- Example: SELECT measure, count(*) FROM measures() GROUP BY measure ORDER BY measure;
CREATE OR REPLACE MACRO measures(dump := NULL) AS TABLE
WITH
measured_dumps AS MATERIALIZED (FROM _health_selected_dumps(dump::VARCHAR)),
-- As in why, the table's name is made to depend on the parameter, so that DuckDB does not take the column dump for it.
measured_tensors AS MATERIALIZED (FROM _health_dumped_measures('measured_dumps' || left(typeof(dump), 0)))
FROM _health_measures_of('measured_dumps' || left(typeof(dump), 0), 'measured_tensors');
