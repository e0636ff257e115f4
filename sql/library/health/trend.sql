-- One measure over the steps, for each layer or variable.

-- Internal: numbers the layers of each dump in the order in which they run. A recording that has no ops does not show
-- that order, so there it is the order in which the recorder listed the layers' outputs or variables.
--   dumps_table: rows of _health_selected_dumps; uses dump
--   prefers_outputs: whether the order of the outputs comes before that of the variables
-- Returns one row per dump and layer:
--   dump, layer
--   layer_number: from 1
CREATE OR REPLACE MACRO _health_layer_order(dumps_table, prefers_outputs) AS TABLE
WITH
-- The first run that is a step, or else the first run.
first_runs AS (
    SELECT r.dump, arg_min(run_id, (step IS NULL, run)) AS run_id
    FROM stored_runs r
    JOIN _core_run_steps USING (run_id)
    WHERE r.dump IN (SELECT asked.dump FROM query_table(dumps_table) asked)
    GROUP BY ALL
),
appearances AS (
    SELECT d.dump, layer, {priority: 0, position: timestamp} AS sort_key
    FROM _core_located_data() d
    SEMI JOIN first_runs USING (run_id)
    WHERE phase = 'forward'
    UNION ALL
    SELECT p.dump, layer, {priority: if(ends_with(measure, 'norm') = prefers_outputs, 2, 1), position: position::BIGINT}
    FROM stored_gauges
    JOIN stored_parts p USING (part_id)
)
SELECT dump, layer, row_number() OVER (PARTITION BY dump ORDER BY min(sort_key), layer) AS layer_number
FROM appearances
WHERE layer IS NOT NULL
GROUP BY dump, layer;

-- Internal: gives one measure for each layer or variable. The norms of a layer's variables add up as squares, and any
-- other measure is the largest in the layer.
--   measures_table: rows of _health_measures_of; uses all columns
--   wanted_measure: a measure, or update_ratio
--   group_by: layer or variable
-- Returns the rows of trend, one per step and layer or variable:
--   dump, worker, step, subject, value, layer
CREATE OR REPLACE MACRO _health_trend_of(measures_table, wanted_measure, group_by) AS TABLE
SELECT
    dump, worker, step,
    if(group_by = 'layer', coalesce(layer, subject), subject) AS subject,
    CASE
        WHEN wanted_measure = 'update_ratio' THEN sqrt(
            sum(value ** 2) FILTER (measure = 'update_norm') / nullif(sum(value ** 2) FILTER (measure = 'norm'), 0)
        )
        WHEN ends_with(wanted_measure, 'norm') THEN sqrt(sum(value ** 2))
        ELSE max(value)
    END AS value,
    any_value(layer) AS layer
FROM query_table(measures_table)
WHERE measure = wanted_measure OR (wanted_measure = 'update_ratio' AND measure IN ('norm', 'update_norm'))
GROUP BY 1, 2, 3, 4;

-- Internal: gives back the name of a measure, or fails if there is no such measure.
--   measure_name: the name
CREATE OR REPLACE MACRO _health_checked_measure(measure_name) AS CASE
    WHEN measure_name IN (
        'loss', 'learning_rate', 'loss_scale', 'skipped', 'trial',
        'norm', 'gradient_norm', 'update_norm', 'update_ratio',
        'output_max', 'headroom', 'float16_gradient', 'dead_units', 'dead_share', 'saturated_units', 'saturated_share',
        'unconnected', 'left_out', 'unsurveyed', 'float16_state', 'attention_logit', 'epsilon', 'over_epsilon'
    ) THEN measure_name
    ELSE error('There is no measure ' || measure_name || '.')
END;

-- One measure over the steps, for each layer. A resumed job's steps are its global steps, earlier attempts included.
--   of_measure: one of measures(), or update_ratio for the norm of an update over that of its weights
--   dump: by default every dump
--   per: layer or variable
-- Returns dump, worker, step, subject, value and layer.
-- Example: SELECT subject, max(value) FROM trend('gradient_norm') GROUP BY subject ORDER BY subject;
CREATE OR REPLACE MACRO trend(of_measure, dump := NULL, per := 'layer') AS TABLE
WITH
trend_dumps AS MATERIALIZED (FROM _health_selected_dumps(dump::VARCHAR)),
-- As in why, the table's name is made to depend on the parameter, so that DuckDB does not take the column dump for it.
trend_tensors AS MATERIALIZED (FROM _health_dumped_measures('trend_dumps' || left(typeof(dump), 0))),
trend_measures AS (FROM _health_joined_measures('trend_dumps' || left(typeof(dump), 0), 'trend_tensors'))
FROM _health_trend_of('trend_measures' || left(typeof(dump), 0), _health_checked_measure(of_measure), per);
