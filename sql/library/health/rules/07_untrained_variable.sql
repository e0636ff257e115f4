-- The rules on a trainable variable that is not being trained.

INSERT INTO health_rules BY NAME
SELECT
    'no_gradient' AS rule, 'above' AS direction, 10 AS threshold, 5 AS note_threshold,
    'The number of updates for which a trainable variable has never had a gradient.' AS meaning,
    'An unused head is harmless. So if the gradient is None, a warning also needs the first layer to have none. If it '
        || 'is 0, a warning needs that of the whole layer to be 0, and a loss that is stuck.' AS reason,
    'Look for stop_gradient, rounding, NumPy or a weight of 0 between it and the loss, or freeze it.' AS advice,
    'gradient_norm' AS needs, 'no_gradient' AS cause, ['dead_units', 'unused_gradient'] AS follows;

INSERT INTO health_rules BY NAME
SELECT
    'unchanged_variable' AS rule, 'above' AS direction, 20 AS threshold, 1 AS note_threshold,
    'The number of updates for which a variable that has a gradient has never changed.' AS meaning,
    'A step that updates nothing counts a tenth unless the learning rate is 0, since it may accumulate gradients. '
        || 'A job that ends without any update is warned of after 30 steps. Gradients that are taken beside another '
        || 'training, and update nothing, may be for analysis.' AS reason,
    'Check that the optimizer steps, that it is given this variable, and its learning rate.' AS advice,
    'norm' AS needs, 'unchanged_variable' AS cause, ['skipped_updates', 'unused_gradient'] AS follows;

INSERT INTO health_rules BY NAME
SELECT
    'left_out_variable' AS rule, 'above' AS direction, NULL AS threshold, 5 AS note_threshold,
    'The number of updates for which a trainable variable was used, and its gradient never asked for.' AS meaning,
    'Programs often train part of a model without freezing the rest.' AS reason,
    'Add it to the variables that are differentiated, or freeze it.' AS advice,
    'gradient_norm' AS needs, 'left_out_variable' AS cause, [] AS follows;

-- Internal: finds the variables that were never trained, and counts the optimizer updates that they missed.
--   history_table: rows of _health_loss_history; uses training_id, step, step_number, update_count, update_chances,
--     stays_stuck, learning_rate
--   spans_table: rows of _health_variable_spans; uses training_id, variable_id, subject, layer, least_norm, norm,
--     gradient_norm, update_norm
--   metrics_table: rows of _health_other_metrics; uses training_id, step, position, subject, layer, measure
--   trainings_table: rows of _health_trainings; uses training_id, is_only_training, has_ended
-- Returns rows of _health_rule_values. Extra columns for the message:
--   learning_rate
-- Empty unless: SELECT 1 FROM spans_table
--   UNION ALL SELECT 1 FROM metrics_table WHERE measure IN ('unconnected', 'left_out')
CREATE OR REPLACE MACRO _health_evaluate_untrained_variable(
    history_table, spans_table, metrics_table, trainings_table
) AS TABLE
WITH
whole_trainings AS MATERIALIZED (
    SELECT
        training_id, variable_id,
        any_value(subject) AS subject,
        any_value(layer) AS layer,
        max(gradient_norm) AS largest_gradient,
        -- Where updates are not measured, an unchanging norm is the evidence.
        coalesce(max(update_norm) = 0, min(least_norm) = max(norm)) AS is_unchanged
    FROM query_table(spans_table)
    GROUP BY ALL
),
last_surveys AS (
    SELECT
        *,
        arg_min(layer, position) FILTER (measure = 'output_max') OVER (PARTITION BY training_id, step) AS first_layer
    FROM query_table(metrics_table)
    WHERE measure IN ('unconnected', 'left_out', 'output_max')
    QUALIFY step = max(step) OVER (PARTITION BY training_id)
),
untrained AS (
    -- The gradient has always been 0.
    SELECT
        training_id, subject, layer, 'no_gradient' AS rule,
        max(largest_gradient) OVER (PARTITION BY training_id, coalesce(layer, subject)) = 0 AS may_warn,
        true AS needs_stuck_loss,
        false AS is_final
    FROM whole_trainings
    QUALIFY largest_gradient = 0
    UNION ALL
    -- If nothing changes here while the worker has another training, these gradients may be for analysis.
    SELECT
        training_id, subject, layer, 'unchanged_variable',
        NOT bool_and(is_unchanged) OVER (PARTITION BY training_id) OR is_only_training,
        false,
        bool_and(is_unchanged) OVER (PARTITION BY training_id) AND is_only_training AND has_ended
    FROM whole_trainings
    JOIN query_table(trainings_table) USING (training_id)
    QUALIFY is_unchanged AND largest_gradient > 0
    UNION ALL
    -- The gradient is None, or never asked for. A cut in the graph leaves every layer before it without one, the first
    -- included, whereas an unused head comes late.
    SELECT
        training_id, subject, layer, if(measure = 'unconnected', 'no_gradient', 'left_out_variable'),
        bool_or(measure = 'unconnected' AND layer = first_layer) OVER (PARTITION BY training_id), false, false
    FROM last_surveys
    WHERE measure <> 'output_max'
),
-- Only the steps at which a count can first reach a threshold, so that many untrained variables make few rows.
sampled_steps AS (
    SELECT training_id, step, step_number, update_count, update_chances, stays_stuck, learning_rate
    FROM query_table(history_table)
    QUALIFY step_number <= 250
        OR step_number % 100 = 0
        OR step_number = max(step_number) OVER (PARTITION BY training_id)
)
SELECT
    training_id, step, rule, subject, layer,
    if(rule = 'unchanged_variable', round(update_chances, 1), update_count) AS value,
    may_warn AND (stays_stuck OR NOT needs_stuck_loss) AS may_warn,
    is_final AND step_number >= 30 AS must_warn,
    if(needs_stuck_loss, NULL, 'dead_units') AS unrelated_cause,  -- They give gradients of 0, and not None.
    learning_rate
FROM untrained
JOIN sampled_steps USING (training_id);

-- Internal: words a finding of no_gradient, unchanged_variable or left_out_variable.
--   first_row: the row that the finding is about, as a struct
--   subject_count: for how many subjects (layers, variables or losses) the rule fired
CREATE OR REPLACE MACRO _health_describe_untrained_variable(first_row, subject_count) AS concat(
    format('`{}` ', first_row.subject),
    CASE
        WHEN first_row.rule = 'no_gradient' THEN 'is trainable, and has never had a gradient.'
        WHEN first_row.rule = 'left_out_variable' THEN 'is trainable, and its gradient is never asked for.'
        WHEN first_row.learning_rate = 0 THEN 'has a gradient, and has never changed: the learning rate is 0.'
        ELSE 'has a gradient, and has never changed.'
    END,
    _health_same_problem(subject_count, 'variable', 'variables')
);
