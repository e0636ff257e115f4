-- Fits the advice of a finding to its training. The rules on growth and on large updates advise a lower learning rate.
-- That does not help if the optimizer's state underflows in float16, and it hides a schedule that raises the rate.

-- Internal: finds the rise of a learning rate that led up to a step. The rate's peak in the 20 steps before must be at
-- least 1.5 times an earlier rate, of those steps or of the later half of the training so far. So a warm-up that ended
-- long ago does not count. Optimizers are not compared with each other.
--   steps_table: uses training_id, step
--   metrics_table: rows of _health_other_metrics; uses training_id, step, subject, measure, value
-- Returns one row per training and step that follows a rise, about the optimizer whose rate rose most:
--   training_id, step, optimizer
--   from_rate, from_step: where the rise began
--   to_rate, to_step: its peak
CREATE OR REPLACE MACRO _health_rate_rises(steps_table, metrics_table) AS TABLE
WITH
rates AS MATERIALIZED (
    SELECT
        training_id, asked.step, subject AS optimizer, m.step AS rate_step, value AS rate,
        rate_step >= asked.step - 20 AS is_recent,
        is_recent OR rate_step >= (min(rate_step) OVER so_far + asked.step) / 2 AS is_in_later_half,
        coalesce(rate > lag(rate) OVER so_far, false) AS is_rising
    FROM query_table(metrics_table) m
    JOIN (SELECT DISTINCT training_id, step FROM query_table(steps_table)) asked USING (training_id)
    WHERE measure = 'learning_rate' AND m.step <= asked.step AND isfinite(value)
    WINDOW so_far AS (PARTITION BY training_id, asked.step, subject ORDER BY m.step)
),
peaks AS (
    SELECT training_id, step, optimizer, max(rate) AS to_rate, arg_max(rate_step, (rate, -rate_step)) AS to_step
    FROM rates
    WHERE is_recent
    GROUP BY ALL
),
lows AS (
    SELECT training_id, step, optimizer, to_rate, to_step, arg_min(rate_step, (rate, -rate_step)) AS low_step
    FROM rates
    JOIN peaks USING (training_id, step, optimizer)
    WHERE is_in_later_half AND rate_step < to_step AND to_rate > 0
        AND to_rate >= (_core_growth_factors()).risen_rate * rate
    GROUP BY ALL
),
-- A rate that was already rising at its low is followed back to where that began.
rises AS (
    SELECT
        training_id, step, optimizer, arg_max(rate, rate_step) AS from_rate, max(rate_step) AS from_step,
        to_rate, to_step
    FROM rates
    JOIN lows USING (training_id, step, optimizer)
    WHERE rate_step <= low_step AND NOT is_rising
    GROUP BY ALL
)
SELECT DISTINCT ON (training_id, step) * FROM rises ORDER BY from_rate / to_rate, optimizer;

-- Internal: adds to each finding why its updates were too large, if that is known, and the advice that fits.
--   findings_table: rows of _health_rule_findings; uses training_id, cause, first_row.step, first_step, advice,
--     first_row.loss_scale, first_row.update_step, is_warning
--   metrics_table: rows of _health_other_metrics; uses training_id, step, subject, measure, value
-- Returns one row per finding, with all columns of findings_table, and:
--   explanation: a sentence on the optimizer's state or its learning rate; NULL if neither is to blame
CREATE OR REPLACE MACRO _health_advised_findings(findings_table, metrics_table) AS TABLE
WITH
blamed AS MATERIALIZED (
    SELECT
        * REPLACE (if(first_row.update_step IS NULL, advice, 'Lower the learning rate.') AS advice),
        cause IN ('divergence', 'large_update') OR first_row.update_step IS NOT NULL OR (
            cause = 'dead_units'
            AND min(first_step) FILTER (cause = 'large_update') OVER (PARTITION BY training_id) <= first_row.step
        ) IS true AS blames_updates
    FROM query_table(findings_table)
),
-- A healthy job with a warm-up has notes too, and its schedule is not at fault.
warned_steps AS (SELECT training_id, first_row.step AS step FROM blamed WHERE blames_updates AND is_warning),
float16_optimizers AS (
    SELECT training_id, min(subject) AS float16_optimizer
    FROM query_table(metrics_table)
    WHERE measure = 'float16_state'
    GROUP BY training_id
)
SELECT
    f.* EXCLUDE (blames_updates) REPLACE (
        CASE
            WHEN float16_optimizer IS NOT NULL
                THEN 'Keep the weights in float32 and use mixed precision (autocast, or mixed_float16 in Keras), or '
                    || 'use bfloat16.'
            WHEN rise.optimizer IS NOT NULL
                THEN 'Check its schedule. If the rise is intended, as in a warm-up, ' || lower(advice[1]) || advice[2:]
            WHEN cause = 'skipped_updates' AND first_row.loss_scale IS NULL
                THEN 'To see why their losses or gradients are not finite, run dumpdb why.'
            ELSE advice
        END AS advice
    ),
    coalesce(
        '`' || float16_optimizer || '` keeps its second moment in float16, where it underflows to 0, so that updates '
            || 'are divided by nearly 0.',
        'The learning rate of `' || rise.optimizer || '` had risen' || format(
            ' from {} at step {} to {} at step {}.',
            _health_format_number(from_rate), from_step, _health_format_number(to_rate), to_step
        )
    ) AS explanation
FROM blamed f
LEFT JOIN float16_optimizers o ON o.training_id = f.training_id AND blames_updates
LEFT JOIN _health_rate_rises('warned_steps', metrics_table) rise
    ON rise.training_id = f.training_id AND rise.step = first_row.step AND blames_updates AND is_warning;
