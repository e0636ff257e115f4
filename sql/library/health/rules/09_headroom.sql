-- The rule on outputs that are close to the largest value of their dtype.

INSERT INTO health_rules BY NAME
SELECT
    'headroom' AS rule, 'below' AS direction, 3 AS threshold, 5 AS note_threshold,
    'How many times the outputs of a layer can double before they overflow their dtype.' AS meaning,
    'The largest output differs severalfold from batch to batch.' AS reason,
    'Compute this layer in float32 or bfloat16, or normalise its input.' AS advice,
    'output_max' AS needs, 'headroom' AS cause, ['divergence'] AS follows;

-- Internal: gives each layer's headroom in each surveyed step: how many times its largest output can double before it
-- overflows its dtype.
--   surveys_table: rows of _health_layer_surveys; uses training_id, step, subject, layer, headroom, output_max
-- Returns rows of _health_rule_values. Extra columns for the message:
--   output_max
-- Empty unless: FROM surveys_table
CREATE OR REPLACE MACRO _health_evaluate_headroom(surveys_table) AS TABLE
SELECT training_id, step, 'headroom' AS rule, subject, layer, headroom AS value, true AS may_warn, output_max
FROM query_table(surveys_table);

-- Internal: words a finding of headroom.
--   first_row: the row that the finding is about, as a struct
--   subject_count: for how many subjects (layers, variables or losses) the rule fired
CREATE OR REPLACE MACRO _health_describe_headroom(first_row, subject_count) AS concat(
    format(
        'The outputs of `{}` reach {}, and their dtype overflows above {}.',
        first_row.subject,
        _health_format_number(first_row.output_max),
        _health_format_number(first_row.output_max * 2 ** first_row.value)
    ),
    _health_same_problem(subject_count, 'layer', 'layers')
);
