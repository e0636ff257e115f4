-- The rule on updates that hardly change any variable.

INSERT INTO health_rules BY NAME
SELECT
    'small_update' AS rule, 'below' AS direction, 1e-6 AS threshold, 1e-5 AS note_threshold,
    'The largest norm of an update over that of its variable, in the later half of the steps so far.' AS meaning,
    'float32 rounds away a change of a ten-millionth. A warning also needs a loss that is stuck, and a learning rate '
        || 'that has not risen since the start.' AS reason,
    'Raise the learning rate.' AS advice,
    'update_norm' AS needs, 'small_update' AS cause,
    ['unchanged_variable', 'gradient_underflow', 'no_gradient', 'skipped_updates', 'gradient_near_epsilon']
        AS follows;

-- Internal: at the end of each span of steps, gives the largest relative update (update norm / variable norm) in the
-- later half of the steps so far.
-- Variables with a norm below 0.1 do not count, since any update is large beside a bias that starts at 0.
--   spans_table: rows of _health_variable_spans; uses training_id, span, step, step_number, subject, layer, norm,
--     update_norm, update_count, learning_rate, initial_learning_rate, stays_stuck
-- Returns rows of _health_rule_values. Extra columns for the message:
--   learning_rate
-- Empty unless: FROM spans_table
CREATE OR REPLACE MACRO _health_evaluate_small_update(spans_table) AS TABLE
WITH largest_updates AS (
    SELECT
        training_id,
        max(step) AS step,
        max(step_number)::INTEGER AS steps_so_far,
        max(learning_rate) AS learning_rate,
        max(update_norm / norm) AS ratio,
        arg_max(subject, update_norm / norm) AS subject,
        arg_max_null(layer, update_norm / norm) AS layer,
        bool_and(stays_stuck AND coalesce(learning_rate <= initial_learning_rate, true)) AS may_warn
    FROM query_table(spans_table)
    WHERE norm >= 0.1 AND update_norm IS NOT NULL AND update_count > 0 AND step_number >= 10
    GROUP BY training_id, span
)
SELECT
    training_id, step, 'small_update' AS rule, subject, layer,
    max(ratio) OVER (PARTITION BY training_id ORDER BY step RANGE steps_so_far // 2 PRECEDING) AS value,
    may_warn, learning_rate
FROM largest_updates;

-- Internal: words a finding of small_update.
--   first_row: the row that the finding is about, as a struct
CREATE OR REPLACE MACRO _health_describe_small_update(first_row) AS if(
    first_row.learning_rate = 0,
    'The learning rate is 0.',
    format(
        'No recent update has changed a variable by more than {} of its norm.', _health_format_number(first_row.value)
    )
);
