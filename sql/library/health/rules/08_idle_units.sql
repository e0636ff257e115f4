-- The rules on hidden layers whose units pass no gradient. dumpdb/formats/units.py defines dead and saturated.

INSERT INTO health_rules BY NAME
SELECT
    'dead_units' AS rule, 'above' AS direction, 0.9 AS threshold, 0.4 AS note_threshold,
    'The share of the ReLU units of a hidden layer that are 0 for a whole batch.' AS meaning,
    'Healthy networks lose up to three quarters. A warning also needs a loss that is stuck, or at least 30 units and '
        || '95% of the layer that stay dead.' AS reason,
    'Lower the learning rate, check the initial biases, or use a leaky activation.' AS advice,
    'output_max' AS needs, 'dead_units' AS cause, ['divergence'] AS follows;

INSERT INTO health_rules BY NAME
SELECT
    'saturated_units' AS rule, 'above' AS direction, 0.9 AS threshold, 0.5 AS note_threshold,
    'The share of the tanh or sigmoid units of a hidden layer that are flat for most of a batch.' AS meaning,
    'Gates and generators learn to saturate, so a warning also needs half the units to be saturated from the start, '
        || 'and a loss that is stuck.' AS reason,
    'Scale the inputs to about 1, or start with smaller weights.' AS advice,
    'output_max' AS needs, 'saturated_units' AS cause, ['divergence'] AS follows;

-- Internal: gives each layer's share of dead units, and of saturated units, in each step that measured activations.
--   surveys_table: rows of _health_layer_surveys; uses training_id, step, step_number, subject, layer, dead_share,
--     dead_units, saturated_share, saturated_units, stays_stuck
-- Returns rows of _health_rule_values. Extra columns for the message:
--   idle_units: how many units are dead or saturated; NULL if the dump shows only that all are
-- Empty unless: FROM surveys_table
CREATE OR REPLACE MACRO _health_evaluate_idle_units(surveys_table) AS TABLE
SELECT
    training_id, step, 'dead_units' AS rule, subject, layer,
    dead_share AS value,
    stays_stuck OR (
        dead_units >= 30
        AND least(dead_share, arg_max(dead_share, step) OVER (PARTITION BY training_id, subject)) >= 0.95
        AND step_number > 1
    ) AS may_warn,
    dead_units AS idle_units
FROM query_table(surveys_table)
WHERE dead_share IS NOT NULL
UNION ALL
SELECT
    training_id, step, 'saturated_units', subject, layer,
    saturated_share,
    stays_stuck AND max(saturated_share) FILTER (step_number <= 10) OVER (PARTITION BY training_id, subject) >= 0.5,
    saturated_units
FROM query_table(surveys_table)
WHERE saturated_share IS NOT NULL;

-- Internal: says how many of a layer's units are idle, as in '60 of the 64 units'; NULL if they were not counted.
--   idle_count: how many are idle
--   idle_share: their share of the layer
CREATE OR REPLACE MACRO _health_format_unit_count(idle_count, idle_share) AS
    format('{} of the {} units', idle_count::BIGINT, try_cast(round(idle_count / idle_share) AS BIGINT));

-- Internal: words a finding of dead_units or saturated_units.
--   first_row: the row that the finding is about, as a struct
--   worst_row: the row with the worst value, as a struct
--   subject_count: for how many subjects (layers, variables or losses) the rule fired
CREATE OR REPLACE MACRO _health_describe_idle_units(first_row, worst_row, subject_count) AS concat(
    format(
        '{} of `{}` are {}.',
        coalesce(_health_format_unit_count(first_row.idle_units, first_row.value), 'All units'),
        first_row.subject,
        if(first_row.rule = 'dead_units', 'dead', 'saturated')
    ),
    CASE WHEN worst_row.value > first_row.value + 0.1 THEN format(
        ' It was worst at step {}, with {} of `{}`.',
        worst_row.step,
        coalesce(_health_format_unit_count(worst_row.idle_units, worst_row.value), 'all units'),
        worst_row.subject
    ) END,
    _health_same_problem(subject_count, 'layer', 'layers')
);
