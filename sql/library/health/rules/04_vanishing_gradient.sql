-- The rule on layers whose gradients are tiny beside those of other layers.

INSERT INTO health_rules BY NAME
SELECT
    'vanishing_gradient' AS rule, 'below' AS direction, 1e-4 AS threshold, 1e-5 AS note_threshold,
    'The gradient norm of a layer over the largest of any layer.' AS meaning,
    'The queries and keys of attention start this low, so a warning also needs a third of the layers to be at 0.001 '
        || 'or below, and a loss that is stuck while the learning rate is not rising.' AS reason,
    'Look for dead or saturated units after it. A deep network needs residual connections or normalisation.' AS advice,
    'gradient_norm' AS needs, 'vanishing_gradient' AS cause,
    ['divergence', 'exploding_gradient', 'dead_units', 'saturated_units', 'gradient_underflow', 'no_gradient']
        AS follows;

-- Internal: divides each layer's gradient norm by the largest of any layer, for each span of 5 or more steps, until the
-- loss has halved.
--   spans_table: rows of _health_variable_spans; uses training_id, span, step, step_count, subject, layer,
--     gradient_norm, has_learned, stays_stuck, learning_rate, variable_id
-- Returns rows of _health_rule_values. A variable that has no layer counts as a layer of its own.
-- Extra columns for the message:
--   layer_gradient: the largest gradient norm among the layer's variables
--   largest_gradient: the largest of any layer
-- Empty unless: FROM spans_table
CREATE OR REPLACE MACRO _health_evaluate_vanishing_gradient(spans_table) AS TABLE
WITH
layer_spans AS (
    SELECT
        training_id, span,
        coalesce(layer, subject) AS layer_name,
        any_value(layer) AS layer,
        max(step) AS step,
        max(gradient_norm) AS layer_gradient,
        bool_or(stays_stuck AND NOT is_warming_up) AS stays_stuck
    FROM (
        SELECT
            *,
            (learning_rate > lag(learning_rate) OVER (PARTITION BY variable_id ORDER BY step)) IS true AS is_warming_up
        FROM query_table(spans_table)
    )
    WHERE step_count >= 5 AND isfinite(gradient_norm) AND NOT has_learned
    GROUP BY training_id, span, layer_name
),
shares AS (
    SELECT
        *,
        max(layer_gradient) OVER (PARTITION BY training_id, span) AS largest_gradient,
        if(largest_gradient = 0, 0, layer_gradient / largest_gradient) AS share
    FROM layer_spans
)
SELECT
    training_id, step, 'vanishing_gradient' AS rule, layer_name AS subject, layer,
    share AS value,
    stays_stuck AND avg((share <= 1e-3)::INTEGER) OVER (PARTITION BY training_id, span) >= 1 / 3 AS may_warn,
    layer_gradient, largest_gradient
FROM shares;

-- Internal: words a finding of vanishing_gradient.
--   first_row: the row that the finding is about, as a struct
--   subject_count: for how many subjects (layers, variables or losses) the rule fired
CREATE OR REPLACE MACRO _health_describe_vanishing_gradient(first_row, subject_count) AS concat(
    if(first_row.largest_gradient = 0, 'Every gradient is 0.', format(
        'The gradient of `{}` has a norm of {}, while the largest of any layer is {}.',
        first_row.subject,
        _health_format_number(first_row.layer_gradient),
        _health_format_number(first_row.largest_gradient)
    )),
    _health_same_problem(subject_count, 'layer', 'layers')
);
