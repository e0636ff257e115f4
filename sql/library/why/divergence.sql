-- Distinguishes a divergence, in which values grew over steps until they overflowed, from an op that met one bad batch.
-- The factors of growth are in core/growth.sql.

-- Internal: names the variables that the forward pass reads, as their user knows them.
--   runs_table: rows of _why_runs; uses dump, graph_id
--   nodes_table: rows of _core_ops; uses node, attributes
--   accesses_table: rows of _core_variable_accesses; uses graph_id, node_name, kind, layer, phase, variable_node,
--     variable_node_name
-- Returns one row per variable and dump:
--   dump, variable_node_name: the variable
--   variable: its name for the user
CREATE OR REPLACE MACRO _why_variable_names(runs_table, nodes_table, accesses_table) AS TABLE
WITH
forward_reads AS (FROM query_table(accesses_table) WHERE _core_reads_variable(kind) AND phase = 'forward'),
graphs_of_dumps AS (SELECT DISTINCT dump, graph_id FROM query_table(runs_table))
SELECT dump, variable_node_name, variable
FROM _core_variable_names('forward_reads', nodes_table, 'graphs_of_dumps');

-- Internal: measures the loss and the weights in each step up to the verdict (the likeliest origin). A recording has
-- these sizes in its vitals, and any other dump in its tensors.
--   origins_table: rows of _why_origins_and_errors; uses id, rank, dump, run, step, timestamp
--   runs_table: rows of _why_runs; uses dump, run, run_id, step
--   series_table: rows of _why_series; uses series_id, node, shape, phase, is_differentiated
--   accesses_table: rows of _core_variable_accesses; uses node, kind, layer, phase, variable_node_name
--   tensors_table: rows of _core_numbered_tensors; uses node, min, max
--   names_table: rows of _why_variable_names
-- Returns one row per verdict, step, and weight or loss:
--   id: the verdict
--   variable, layer: the weight; variable is NULL for the loss
--   loss_name: tells the losses of a recording apart
--   step: the step
--   size: the largest magnitude; for a weight of a recording, its norm
CREATE OR REPLACE MACRO _why_sizes_before_failure(
    origins_table, runs_table, series_table, accesses_table, tensors_table, names_table
) AS TABLE
WITH
verdicts AS (SELECT id, dump, run, step, timestamp FROM query_table(origins_table) WHERE rank = 1),
-- The forward reads of the variables that an optimizer writes.
weight_reads AS MATERIALIZED (
    SELECT node, variable_node_name, layer
    FROM query_table(accesses_table)
    QUALIFY _core_reads_variable(kind) AND phase = 'forward'
        AND bool_or(kind = 'write' AND phase = 'update') OVER (PARTITION BY variable_node_name)
),
-- The loss is any scalar that is differentiated. Only a weight that is large in the traced runs can have grown.
measured_series AS MATERIALIZED (
    SELECT series_id, variable_node_name, w.layer
    FROM query_table(series_table)
    LEFT JOIN weight_reads w USING (node)
    WHERE if(
        variable_node_name IS NULL,
        is_differentiated AND shape = [] AND phase = 'forward',
        variable_node_name IN (
            SELECT variable_node_name
            FROM query_table(tensors_table) JOIN weight_reads USING (node)
            WHERE greatest(-min, max) >= (_core_growth_factors()).grown
        )
    )
),
-- A verdict on validation has no step of its own. Only its own process counts, since another may train another model.
verdicts_by_process AS (
    SELECT v.id, r.part_id, coalesce(v.step, max(vitals.step)) AS step,
        max(vitals.step) FILTER (coalesce(vitals.step <= v.step, true)) AS last_step
    FROM verdicts v
    JOIN stored_runs r USING (dump, run)
    LEFT JOIN stored_vitals vitals ON vitals.part_id = r.part_id AND vitals.timestamp <= v.timestamp
    GROUP BY v.id, r.part_id, v.step
)
SELECT v.id, variable, any_value(t.layer) AS layer, NULL::VARCHAR AS loss_name, t.step,
    max(greatest(-min, max)) AS size
FROM _core_tensors_of_series('measured_series', runs_table) t
JOIN verdicts v ON v.dump = t.dump AND t.run <= v.run
LEFT JOIN query_table(names_table) n ON n.dump = t.dump AND n.variable_node_name = t.variable_node_name
WHERE t.step IS NOT NULL AND min IS NOT NULL AND t.dump NOT IN (SELECT dump FROM _core_recordings())
GROUP BY ALL
UNION ALL
-- Only the last 1,000 steps count: what grows in the course of a long training is not a divergence.
-- A step that raised has no vitals, so the last update stands in for the weights that it left.
SELECT v.id, if(measure = 'loss', NULL, subject), any_value(vitals.layer),
    if(measure = 'loss', subject, NULL), if(measure = 'update_norm', v.step, vitals.step), max(abs(value))
FROM _core_indexed_vitals() vitals
JOIN verdicts_by_process v ON v.part_id = vitals.part_id AND vitals.step BETWEEN v.step - 1000 AND v.step
WHERE (measure IN ('norm', 'loss') OR measure = 'update_norm' AND vitals.step = v.step - 1 AND v.last_step < v.step)
    AND isfinite(value)
GROUP BY ALL;

-- Internal: finds how the loss and the weights grew before each verdict, and whether training diverged.
--   sizes_table: rows of _why_sizes_before_failure
--   faults_table: rows of _why_faults; uses id, is_input, is_overflow
-- Returns one row per verdict that follows growth, and does not blame the input data:
--   id: the verdict
--   growth_start_step: the earliest step from which something grew
--   weight: the `variable` and `layer` that grew first, with its `first` and `last` size, the `start_step` of its
--     growth, and the `jump_factor` by which that step's update grew it for good; NULL if no weight grew
--   loss: the `first` and `last` size of the loss that grew most; NULL if none grew
--   jump_step: the step in which the loss jumped before any weight grew, which points to one batch; else NULL
--   has_diverged: whether the growth is a divergence
CREATE OR REPLACE MACRO _why_growth_before_failure(sizes_table, faults_table) AS TABLE
WITH
-- A size below 1 is no sign of anything, so it counts as 1.
levels AS (
    SELECT *, greatest(size, 1) AS level, min(level) OVER (PARTITION BY id, variable, loss_name) AS lowest_level
    FROM query_table(sizes_table)
    JOIN (SELECT id, is_overflow FROM query_table(faults_table) WHERE NOT is_input) USING (id)
),
since_last_calm_step AS (
    SELECT *,
        max(step) FILTER (level <= (_core_growth_factors()).raised * lowest_level) OVER same_series AS calm_step,
        if(step > calm_step, lag(level) OVER (same_series ORDER BY step), NULL) AS previous_level
    FROM levels
    WINDOW same_series AS (PARTITION BY id, variable, loss_name)
    QUALIFY step >= calm_step
),
-- One row for each loss, and one for each weight, if it grew.
trends AS (
    SELECT id, is_overflow, variable, any_value(layer) AS layer,
        variable IS NULL AS is_loss,
        min(step) AS start_step,
        count(*) FILTER (level > previous_level) AS rise_count,
        arg_min(size, step) AS first_size,
        arg_max(level, step) AS last_size,
        last_size / any_value(lowest_level) AS factor,
        -- The growth factor that it reached in one step and never fell below.
        min(level) FILTER (step > calm_step) / any_value(lowest_level) AS jump_factor
    FROM since_last_calm_step
    GROUP BY id, is_overflow, variable, loss_name
    HAVING factor >= (_core_growth_factors()).grown
),
verdict_trends AS (
    SELECT id,
        min(start_step) AS growth_start_step,
        arg_min(
            {
                variable: variable, layer: layer, first: first_size, last: last_size, start_step: start_step,
                jump_factor: jump_factor
            },
            (start_step, -factor)
        ) FILTER (NOT is_loss) AS weight,
        arg_max({first: first_size, last: last_size}, factor) FILTER (is_loss) AS loss,
        min(start_step) FILTER (NOT is_loss) AS weight_start_step,
        min(start_step + 1) FILTER (is_loss AND start_step > 0 AND jump_factor >= (_core_growth_factors()).loss_jump)
            AS loss_jump_step,
        bool_or(NOT is_loss AND factor >= (_core_growth_factors()).diverged_weight) AS has_exploded_weight,
        bool_or(
            is_overflow AND rise_count >= 2 AND factor >= if(
                is_loss, (_core_growth_factors()).loss_before_overflow, (_core_growth_factors()).weight_before_overflow
            )
        ) AS grew_into_overflow
    FROM trends
    GROUP BY id
)
SELECT id, growth_start_step, weight, loss,
    if(loss_jump_step <= weight_start_step, loss_jump_step, NULL) AS jump_step,
    jump_step IS NULL AND (has_exploded_weight OR grew_into_overflow) AS has_diverged
FROM verdict_trends;
