-- The rule on gradients that are too small for float16.

INSERT INTO health_rules BY NAME
SELECT
    'gradient_underflow' AS rule, 'below' AS direction, 2 ** -21 AS threshold, 2 ** -14 AS note_threshold,
    'The root mean square of the nonzero elements of a float16 gradient.' AS meaning,
    'Below the threshold of the note float16 loses precision, and at that of the warning three bits are left. A '
        || 'warning also needs a loss that is stuck.' AS reason,
    'Use loss scaling, as LossScaleOptimizer does, or bfloat16.' AS advice,
    'gradient_norm' AS needs, 'gradient_underflow' AS cause, ['divergence', 'dead_units'] AS follows;

-- Internal: gives the size of each layer's float16 gradients, in the surveys from the third update until the loss
-- halves. The gradients of a model that has learned are rightly small.
--   surveys_table: rows of _health_layer_surveys; uses training_id, step, subject, layer, float16_gradient,
--     update_count, has_learned, stays_stuck
-- Returns rows of _health_rule_values.
-- Empty unless: FROM surveys_table
CREATE OR REPLACE MACRO _health_evaluate_gradient_underflow(surveys_table) AS TABLE
SELECT
    training_id, step, 'gradient_underflow' AS rule, subject, layer,
    float16_gradient AS value, stays_stuck AS may_warn
FROM query_table(surveys_table)
WHERE update_count > 2 AND NOT has_learned;

-- Internal: words a finding of gradient_underflow.
--   first_row: the row that the finding is about, as a struct
--   subject_count: for how many subjects (layers, variables or losses) the rule fired
CREATE OR REPLACE MACRO _health_describe_gradient_underflow(first_row, subject_count) AS concat(
    format(
        'The float16 gradients of `{}` are about {}, and underflow.',
        first_row.subject, _health_format_number(first_row.value)
    ),
    _health_same_problem(subject_count, 'layer', 'layers')
);
