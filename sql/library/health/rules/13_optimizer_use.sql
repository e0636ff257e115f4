-- The rules on a PyTorch loop that misuses its optimizer.

INSERT INTO health_rules BY NAME
SELECT 'above' AS direction, 'recording' AS needs, *
FROM (VALUES
    (
        'uncleared_gradient', 8, 2, 'uncleared_gradient', [],
        'The number of updates in a row that added a gradient to the one that the update before had used.',
        'To accumulate gradients between two updates does not count.',
        'Call optimizer.zero_grad() after each step, or before the next backward pass.'
    ), (
        'idle_optimizer', 10, 5, 'unused_gradient', [],
        'The number of backward passes whose gradients an optimizer has never applied.',
        'An optimizer may start late, or after a long accumulation. So while the job runs, a warning also needs 1,000 '
            || 'passes, and no other update. To drop the gradients of some layers is a way to freeze them.',
        'Call optimizer.step() after backward(), and before zero_grad().'
    ), (
        'wrong_parameters', 10, 5, 'unused_gradient', [],
        'The number of backward passes that gave gradients to variables in place of those that the optimizer holds.',
        'The optimizer must have stepped without any gradient, or hold a variable that the model has replaced.',
        'Make the optimizer from model.parameters() after the model is complete: after copying or wrapping it, and '
            || 'after replacing a layer.'
    ), (
        'not_in_optimizer', NULL, 5, 'unused_gradient', [],
        'The number of backward passes that gave a gradient to a variable that no optimizer holds.',
        'Programs often train part of a model without freezing the rest.',
        'Give it to the optimizer, or save the work with requires_grad_(False).'
    )
) rules(rule, threshold, note_threshold, cause, follows, meaning, reason, advice);

-- Internal: takes the recorder's counts of gradients that were not cleared, or never applied.
--   observations_table: rows of _health_observations; uses training_id, dump, worker, step, subject, layer, measure,
--     value, detail
--   trainings_table: rows of _health_trainings; uses training_id, dump, worker, has_ended
--   history_table: rows of _health_loss_history; uses training_id, update_ratio
-- Returns rows of _health_rule_values. Extra columns for the message:
--   measure, detail: those of the observation. The detail is the optimizer's class.
-- Empty unless: FROM observations_table
CREATE OR REPLACE MACRO _health_evaluate_optimizer_use(observations_table, trainings_table, history_table) AS TABLE
SELECT
    training_id, step, if(measure = 'cleared_before_step', 'idle_optimizer', measure) AS rule, subject, layer, value,
    CASE measure
        WHEN 'idle_optimizer' THEN has_ended OR (value >= 1000 AND has_updated IS NOT true)
        WHEN 'cleared_before_step' THEN has_updated IS NOT true
        ELSE true
    END AS may_warn,
    true AS is_one_off, measure, detail
FROM query_table(observations_table) o
JOIN (SELECT training_id, has_ended FROM query_table(trainings_table)) USING (training_id)
LEFT JOIN (
    SELECT dump, worker, true AS has_updated
    FROM query_table(trainings_table)
    WHERE training_id IN (SELECT training_id FROM query_table(history_table) WHERE update_ratio > 0)
    GROUP BY dump, worker
) u ON u.dump = o.dump AND u.worker IS NOT DISTINCT FROM o.worker
WHERE measure IN (
    'uncleared_gradient', 'idle_optimizer', 'cleared_before_step', 'wrong_parameters', 'not_in_optimizer'
);

-- Internal: words a finding on the use of an optimizer.
--   first_row: the row that the finding is about, as a struct
--   worst_row: the row with the worst value, as a struct
CREATE OR REPLACE MACRO _health_describe_optimizer_use(first_row, worst_row) AS CASE first_row.measure
    WHEN 'uncleared_gradient' THEN format(
        'The gradients are not zeroed: that of `{}` has piled up over {} updates or more.',
        first_row.subject, _health_format_number(worst_row.value)
    )
    ELSE format(
        '`{}` has had a gradient in {} backward passes or more, and has never changed: ',
        first_row.subject, _health_format_number(worst_row.value)
    ) || CASE first_row.measure
        WHEN 'idle_optimizer' THEN format('its optimizer, {}, never steps.', first_row.detail)
        WHEN 'cleared_before_step' THEN format('the gradient is gone when {} steps.', first_row.detail)
        WHEN 'wrong_parameters'
            THEN format('the optimizer, {}, holds other parameters, which get none.', first_row.detail)
        ELSE 'no optimizer holds it.'
    END
END;
