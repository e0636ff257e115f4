-- The rules on numbers that are too small for an optimizer like Adam.

INSERT INTO health_rules BY NAME
SELECT 'recording' AS needs, rule AS cause, *
FROM (VALUES
    (
        'state_underflow', 'above', 0.5, 0.1, [],
        'The share of a float16 second moment that is 0, where the gradient has not been.',
        'A few elements with rare gradients do no harm.',
        'Keep the weights and the optimizer''s state in float32 and use mixed precision, or use bfloat16.'
    ), (
        'gradient_near_epsilon', 'below', 1, 3, ['divergence', 'dead_units', 'saturated_units', 'no_gradient'],
        'The root mean square of a gradient over Adam''s epsilon, for the lowest third of the weight matrices.',
        'The gradients of a model that has learned are rightly small, so a warning also needs three surveys in a row '
            || 'before the loss has halved. An epsilon above 1e-6 is taken as intended, down to a value of 0.01.',
        'Lower epsilon, or scale the loss and the targets to about 1.'
    )
) rules(rule, direction, threshold, note_threshold, follows, meaning, reason, advice);

-- Internal: evaluates state_underflow and gradient_near_epsilon. A gradient counts by the largest of three surveys.
--   observations_table: rows of _health_observations; uses training_id, step, subject, measure, value
--   metrics_table: rows of _health_other_metrics; uses training_id, step, subject, measure, value
--   history_table: rows of _health_loss_history; uses training_id, step, step_number, has_learned
-- Returns rows of _health_rule_values. Extra columns for the message:
--   epsilon
CREATE OR REPLACE MACRO _health_evaluate_optimizer_state(observations_table, metrics_table, history_table) AS TABLE
SELECT
    training_id, step, 'gradient_near_epsilon' AS rule, subject,
    max(ratio) OVER (PARTITION BY training_id, subject ORDER BY step ROWS 2 PRECEDING) AS value,
    epsilon <= 1.01e-6 OR value <= 0.01 AS may_warn,
    false AS is_one_off, epsilon
FROM (
    SELECT
        training_id, step, subject,
        max(value) FILTER (measure = 'over_epsilon') AS ratio,
        max(value) FILTER (measure = 'epsilon') AS epsilon
    FROM query_table(metrics_table)
    WHERE measure IN ('over_epsilon', 'epsilon')
    GROUP BY ALL
)
JOIN query_table(history_table) USING (training_id, step)
QUALIFY step_number >= 10 AND NOT has_learned
UNION ALL
SELECT training_id, step, measure, subject, value, true, true, NULL
FROM query_table(observations_table)
WHERE measure = 'state_underflow';

-- Internal: words a finding of state_underflow or gradient_near_epsilon.
--   first_row: the row that the finding is about, as a struct
CREATE OR REPLACE MACRO _health_describe_optimizer_state(first_row) AS if(
    first_row.rule = 'state_underflow',
    format(
        '{}% of the second moment of `{}` has underflowed to 0 in float16, so only epsilon divides those updates.',
        round(100 * first_row.value)::INTEGER, first_row.subject
    ),
    format(
        'A third of the weight matrices or more have gradients of {} or less, and the epsilon of `{}` is {}, which '
            || 'shrinks their updates.',
        _health_format_number(first_row.value * first_row.epsilon), first_row.subject,
        _health_format_number(first_row.epsilon)
    )
);
