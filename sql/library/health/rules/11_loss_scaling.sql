-- The rules on dynamic loss scaling, which skips an update and halves its scale when a gradient overflows.

INSERT INTO health_rules BY NAME
SELECT
    'falling_loss_scale' AS rule, 'above' AS direction, 256 AS threshold, 16 AS note_threshold,
    'The highest loss scale at which an update was made, over the present one.' AS meaning,
    'A scale falls at the start until it fits, and later halves now and then.' AS reason,
    'The gradients keep growing: lower the learning rate, or use bfloat16.' AS advice,
    'gradient_norm' AS needs, 'falling_loss_scale' AS cause, [] AS follows;

INSERT INTO health_rules BY NAME
SELECT
    'skipped_updates' AS rule, 'above' AS direction, 0.3 AS threshold, 0.1 AS note_threshold,
    'The share of the last 50 updates that were skipped.' AS meaning,
    'A healthy scale skips one in thousands. Up to 20 at the start do not count.' AS reason,
    'Let the loss scale grow more slowly, lower the learning rate, or use bfloat16.' AS advice,
    'gradient_norm' AS needs, 'skipped_updates' AS cause, [] AS follows;

-- Internal: evaluates falling_loss_scale and skipped_updates at each step of the trainings that have skipped an update.
--   history_table: rows of _health_loss_history; uses training_id, step, step_number, update_count, loss_scale, skipped
-- Returns rows of _health_rule_values. Extra columns for the message:
--   loss_scale, highest_loss_scale: the present scale, and the highest at which an update was made
--   recent_skips, recent_steps: how many of the last 50 steps were skipped, and how many there were
-- Empty unless: FROM history_table WHERE skipped = 1
CREATE OR REPLACE MACRO _health_evaluate_loss_scaling(history_table) AS TABLE
SELECT
    training_id, step, 'update' AS subject, true AS may_warn,
    unnest(['falling_loss_scale', 'skipped_updates']) AS rule,
    unnest([highest_loss_scale / loss_scale, recent_skips / greatest(recent_steps, 20)]) AS value,
    loss_scale, highest_loss_scale, recent_skips, recent_steps
FROM (
    SELECT
        training_id, step, loss_scale,
        max(loss_scale) FILTER (skipped = 0) OVER so_far AS highest_loss_scale,
        sum(skipped) OVER recent AS recent_skips,
        count(*) OVER recent AS recent_steps
    FROM query_table(history_table)
    -- Until its first update, for up to 20 steps, a scaler is only finding its scale.
    WHERE (update_count > 0 OR step_number > 20)
        AND training_id IN (SELECT training_id FROM query_table(history_table) WHERE skipped = 1)
    WINDOW so_far AS (PARTITION BY training_id ORDER BY step), recent AS (so_far ROWS 49 PRECEDING)
);

-- Internal: words a finding of falling_loss_scale or skipped_updates.
--   first_row: the row that the finding is about, as a struct
CREATE OR REPLACE MACRO _health_describe_loss_scaling(first_row) AS if(
    first_row.rule = 'falling_loss_scale',
    format(
        'The loss scale has fallen from {} to {}.',
        _why_format_number(first_row.highest_loss_scale, digits := 8),
        _why_format_number(first_row.loss_scale, digits := 8)
    ),
    format('{} of the last {} updates were skipped.', first_row.recent_skips::BIGINT, first_row.recent_steps)
);
