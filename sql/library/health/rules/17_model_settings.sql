-- The notes on how the model is set up. Each may be intended.

INSERT INTO health_rules BY NAME
SELECT 'above' AS direction, NULL AS threshold, 'recording' AS needs, rule AS cause, [] AS follows, *
FROM (VALUES
    (
        'frozen_layers', 0, 'The share of a model''s weights that is frozen.', 'Fine-tuning freezes layers on purpose.',
        'If they should learn, unfreeze them before the optimizer is made.'
    ), (
        'training_mode', 1,
        'The number of dropout and batch norm layers that are in training mode during a validation.',
        'Monte Carlo dropout does this on purpose.',
        'Call model.eval() first, or in Keras pass on the argument training.'
    )
) rules(rule, note_threshold, meaning, reason, advice);

-- Internal: takes the recorder's observations of frozen layers, and of layers in training mode.
--   observations_table: rows of _health_observations; uses training_id, step, subject, layer, measure, value, detail
-- Returns rows of _health_rule_values. Extra columns for the message:
--   detail: the list of the layers
-- Empty unless: FROM observations_table
CREATE OR REPLACE MACRO _health_evaluate_model_settings(observations_table) AS TABLE
SELECT training_id, step, measure AS rule, subject, layer, value, false AS may_warn, detail
FROM query_table(observations_table)
WHERE measure IN ('frozen_layers', 'training_mode');

-- Internal: words a finding of frozen_layers or training_mode.
--   first_row: the row that the finding is about, as a struct
CREATE OR REPLACE MACRO _health_describe_model_settings(first_row) AS if(
    first_row.rule = 'frozen_layers',
    format('{}% of the weights are frozen: {}.', _health_format_number(100 * first_row.value), first_row.detail),
    format('A validation runs with dropout or batch norm in training mode: {}.', first_row.detail)
);
