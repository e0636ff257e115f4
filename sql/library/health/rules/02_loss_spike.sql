-- The rules on a loss that jumps. docs/spikes.md explains the definition. The recorder applies the same one while the
-- job runs, in dumpdb/recording/metrics/spike_detector.py, and tests/recording/test_spikes.py checks that they agree.
--
-- A loss's excess is how far it lies above the usual loss. The noise is how much the loss changes from step to step.

INSERT INTO health_rules BY NAME
SELECT
    'loss_spike' AS rule, 'above' AS direction, 2 AS threshold, 2 AS note_threshold,
    'How far a loss lies above the median of the 20 before it, over the 95th percentile of its last 100 changes.'
        AS meaning,
    'Small batches and heavy tails reach this often. A warning also needs a large update just before, or a loss '
        || 'that stands far out from its noise. The page on spikes has the conditions.' AS reason,
    'Look for a wrong label or an outlier in that batch.' AS advice,
    'loss' AS needs, 'loss_spike' AS cause, ['divergence'] AS follows;

INSERT INTO health_rules BY NAME
SELECT
    'loss_shift' AS rule, 'above' AS direction, NULL AS threshold, 2 AS note_threshold,
    'The value of loss_spike, for a loss that jumps after ordinary updates, and stays high or falls back slowly.'
        AS meaning,
    'A change of task or of data does this. So does a term that the loss has only now and then.' AS reason,
    'That is normal where the task or the data changes. Otherwise look for a bad part of the dataset, or for code '
        || 'that overwrites weights.' AS advice,
    'loss' AS needs, 'loss_shift' AS cause, ['divergence'] AS follows;

-- Internal: numbers the losses of each training, and puts beside each what the earlier ones were like.
--   history_table: rows of _health_loss_history; uses training_id, step, epoch, batch, global_step, loss,
--     total_gradient, total_update, learning_rate, optimizer
-- Returns one row per step that has a loss:
--   training_id, step, loss
--   loss_number: counts those steps from 0
--   gradient, update_size, rate: the norms over all variables, and the learning rate; 0 if not measured
--   change, log_change: of the loss and of its logarithm, since the step before
--   initial: the largest magnitude of the first 5 losses
--   usual: the median of the 20 losses before
--   noise, log_noise: the 95th percentile of the 100 changes before, and of those of the logarithm
--   peak_rate: the highest learning rate until 10 steps before
--   has_loader: whether a loader or fit gave the batch
--   is_fresh_start: whether it is the first step of a fit or of an optimizer
CREATE OR REPLACE MACRO _health_losses_in_context(history_table) AS TABLE
SELECT
    *,
    max(abs(loss)) FILTER (loss_number < 5) OVER so_far AS initial,
    quantile_disc(loss, 0.5) OVER (so_far ROWS BETWEEN 20 PRECEDING AND 1 PRECEDING) AS usual,
    quantile_disc(log_change, 0.95) OVER (so_far ROWS BETWEEN 100 PRECEDING AND 1 PRECEDING) AS log_noise,
    least(
        quantile_disc(change, 0.95) OVER (so_far ROWS BETWEEN 100 PRECEDING AND 1 PRECEDING),
        -- The changes of a loss that was far higher say nothing of it now.
        CASE WHEN usual > 0 AND log_noise < 1 THEN usual * (exp(log_noise) - 1) END
    ) AS noise,
    max(rate) OVER (so_far ROWS BETWEEN UNBOUNDED PRECEDING AND 11 PRECEDING) AS peak_rate
FROM (
    SELECT
        training_id, step, loss,
        row_number() OVER so_far - 1 AS loss_number,
        coalesce(if(isnan(total_gradient), 'inf', total_gradient), 0) AS gradient,
        coalesce(total_update, 0) AS update_size,
        coalesce(learning_rate, 0) AS rate,
        abs(loss - lag(loss) OVER so_far) AS change,
        CASE
            WHEN change IS NULL THEN NULL
            WHEN least(loss, lag(loss) OVER so_far) > 0 THEN abs(ln(loss / lag(loss) OVER so_far))
            ELSE 'inf'::DOUBLE
        END AS log_change,
        epoch IS NOT NULL AS has_loader,
        (
            (epoch = 0 AND batch = 0)
            OR global_step < lag(global_step) OVER so_far
            OR (optimizer IS NOT NULL AND step = min(step) OVER (PARTITION BY training_id, optimizer))
        ) IS true AS is_fresh_start
    FROM query_table(history_table)
    WHERE loss IS NOT NULL
    WINDOW so_far AS (PARTITION BY training_id ORDER BY step)
)
WINDOW so_far AS (PARTITION BY training_id ORDER BY step);

-- Internal: finds the losses that are high: those after a large update, and those that stand far out from the noise.
--   losses_table: rows of _health_losses_in_context; uses all columns
--   rules_table: rows of _health_rules_with_thresholds; uses rule, threshold, note_threshold
-- Returns one row per high loss:
--   training_id, step, loss_number, loss, usual, excess
--   score: the excess over the noise
--   update_step: the first of the 10 steps before whose update was 3 times any of the 100 before those; or NULL
CREATE OR REPLACE MACRO _health_high_losses(losses_table, rules_table) AS TABLE
WITH
raised AS MATERIALIZED (
    SELECT *, loss - usual AS excess
    FROM query_table(losses_table)
    WHERE loss_number >= 20
        AND excess > greatest(0.05 * initial, 0.2 * abs(usual))
        AND excess >= noise * (
            SELECT least(threshold, note_threshold) FROM query_table(rules_table) WHERE rule = 'loss_spike'
        )
        -- An agent's loss starts near 0, and its first reward is no spike. Its batches come from no loader.
        AND (has_loader OR initial >= 0.05)
),
windows AS (
    SELECT
        training_id, r.loss_number,
        max(change) FILTER (age <= 100) AS largest_change,
        quantile_disc(gradient, 0.95) FILTER (age <= 100) AS high_gradient,
        max(update_size) FILTER (age > 10) AS largest_update,
        min(rate) FILTER (age > 10) AS least_rate,
        max(rate) FILTER (age <= 10) AS recent_rate,
        bool_or(is_fresh_start) FILTER (age <= 10) AS follows_fresh_start,
        list({step: step, size: update_size}) FILTER (age <= 10) AS recent_updates
    FROM (SELECT training_id AS own_training_id, loss_number, unnest(range(1, 111)) AS age FROM raised) r
    JOIN query_table(losses_table) earlier
        ON training_id = own_training_id AND earlier.loss_number = r.loss_number - age
    GROUP BY training_id, r.loss_number
),
judged AS (
    SELECT
        *,
        CASE WHEN usual > 0 THEN ln(loss / usual) / greatest(log_noise, 1e-9) ELSE 0 END AS log_score,
        recent_rate > 0 AND recent_rate BETWEEN 2 * least_rate AND 1.1 * peak_rate AS is_warm_restart,
        CASE
            WHEN largest_update = 0 OR is_warm_restart OR follows_fresh_start THEN NULL
            WHEN log_score >= 1.5 OR excess >= 4 * noise
                THEN list_min([recent.step FOR recent IN recent_updates IF recent.size >= 3 * largest_update])
        END AS update_step,
        log_score >= 3.3 AND excess >= 5 * noise AS stands_out,
        -- Near 0 a loss is noisy in its logarithm. There a spike must undo most of the training.
        largest_change <= initial / 2
            AND excess >= greatest(10 * largest_change, 0.75 * initial)
            AND (log_score >= 1.5 OR isinf(log_noise))
            AND gradient >= 2 * high_gradient AS undoes_training
    FROM raised
    JOIN windows USING (training_id, loss_number)
)
SELECT
    training_id, step, loss_number, loss, usual, excess, update_step,
    excess / greatest(noise, 1e-6 * initial, 1e-30) AS score
FROM judged
WHERE update_step IS NOT NULL OR stands_out OR undoes_training;

-- Internal: judges each jump by the 10 losses after it. It is a spike if it follows a large update, ends abruptly or
-- gets far worse. Otherwise it is a shift, as after a change of task. A high loss is no new jump within 10 steps of
-- another. A damaged model fails on innocent rows, so after a large update that is 100 steps, and the data is not
-- blamed while the usual loss is twice what it was.
--   history_table: rows of _health_loss_history; uses what _health_losses_in_context does
--   summaries_table: rows of _health_step_summaries; uses training_id, is_bad
--   trainings_table: rows of _health_trainings; uses training_id, dump, worker, has_ended
--   observations_table: rows of _health_observations; uses training_id, step, measure
--   rules_table: rows of _health_rules_with_thresholds; uses what _health_high_losses does
-- Returns rows of _health_rule_values. Extra columns for the message:
--   loss, usual_loss, update_step
--   has_extra_term: whether the step computed more than the earlier ones, which makes it no spike
--   incident: the recording's incident for that step; NULL if there is none
-- Empty unless: FROM history_table WHERE step_number > 20
CREATE OR REPLACE MACRO _health_evaluate_loss_spike(
    history_table, summaries_table, trainings_table, observations_table, rules_table
) AS TABLE
WITH
spike_losses AS MATERIALIZED (FROM _health_losses_in_context(history_table)),
jumps AS MATERIALIZED (
    FROM _health_high_losses('spike_losses', rules_table)
    WINDOW earlier AS (PARTITION BY training_id ORDER BY step ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    QUALIFY (loss_number <= max(loss_number + if(update_step IS NULL, 10, 100)) OVER earlier) IS NOT true
        AND (update_step IS NULL AND usual > min(usual + abs(usual)) FILTER (update_step IS NOT NULL) OVER earlier)
            IS NOT true
),
-- The excess of the jump and of each later loss, as a share of the jump's.
later_shares AS (
    SELECT j.training_id, j.step, list((later.loss - j.usual) / excess ORDER BY distance) AS shares
    FROM (SELECT *, unnest(range(11)) AS distance FROM jumps) j
    JOIN spike_losses later ON later.training_id = j.training_id AND later.loss_number = j.loss_number + distance
    GROUP BY j.training_id, j.step
),
verdicts AS (
    SELECT
        *,
        list_bool_or([shares[i] >= 0.5 AND shares[i + 1] <= shares[i] / 3 FOR i IN [1, 2, 3, 4]]) AS drops,
        has_extra_term IS NULL AND (
            update_step IS NOT NULL
            OR len(shares) = 1
            OR (drops AND list_sort(shares[2:])[len(shares) // 2] <= 0.25)
            OR list_max(shares) >= 5
        ) IS true AS is_spike
    FROM jumps
    JOIN later_shares USING (training_id, step)
    LEFT JOIN (
        SELECT training_id, step, true AS has_extra_term
        FROM query_table(observations_table)
        WHERE measure = 'extra_loss_term'
    ) USING (training_id, step)
)
SELECT
    training_id, v.step, if(is_spike, 'loss_spike', 'loss_shift') AS rule, 'loss' AS subject, score AS value,
    true AS may_warn, true AS is_one_off, v.step + 10 AS judged_step,
    v.loss, usual AS usual_loss, v.update_step, has_extra_term, incident
FROM verdicts v
JOIN query_table(trainings_table) t USING (training_id)
LEFT JOIN (SELECT dump, worker, step, min(incident) AS incident FROM incidents WHERE trigger = 'spike' GROUP BY ALL) i
    ON i.dump = t.dump AND i.worker IS NOT DISTINCT FROM t.worker AND i.step = v.step
-- A running job waits for the later losses. If a NaN cuts them short, why tells of the growth.
WHERE len(shares) > 10
    OR (has_ended AND training_id NOT IN (SELECT training_id FROM query_table(summaries_table) WHERE is_bad));

-- Internal: words a finding of loss_spike or loss_shift.
--   first_row: the row that the finding is about, as a struct
--   worst_row: the row with the worst value, as a struct
--   step_count: at how many steps the rule fired
--   in_batch: the words for the epoch and the batch, if they are known
CREATE OR REPLACE MACRO _health_describe_loss_spike(first_row, worst_row, step_count, in_batch) AS concat(
    format('The loss jumped to {}{}', _health_format_number(first_row.loss), in_batch),
    format(', from about {}', _health_format_number(first_row.usual_loss)),
    ', after an unusually large update in step ' || first_row.update_step,
    CASE
        WHEN first_row.has_extra_term THEN ', in a step that computes more than the others, as for a penalty.'
        WHEN first_row.rule = 'loss_shift' THEN ', and was slow to fall.'
        ELSE '.'
    END,
    if(step_count > 1, format(' Of {} such jumps, the highest was at step {}.', step_count, worst_row.step), ''),
    ' For the cause, run dumpdb why --incident ' || first_row.incident || '.'
);
