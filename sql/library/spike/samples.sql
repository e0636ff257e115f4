-- Finds the samples that hold the excess loss of a spike.

-- Internal: compares each sample's loss with what a sample usually has. That is the batch's mean, scaled by the usual
-- loss over the step's. For a loss that is not positive it is the batch's median.
--   spikes_table: rows of _spike_incidents; uses part_id, number, training, step, usual_loss
--   losses_table: rows of _spike_losses; uses all columns
-- Returns one row per sample that has a loss, except those of a step before the spike:
--   part_id, number, step, sample, batch, dataset, dataset_index, loss
--   usual: what a sample of that step usually has
--   mean_loss: that of the step's samples
CREATE OR REPLACE MACRO _spike_sample_losses(spikes_table, losses_table) AS TABLE
SELECT
    i.part_id, i.number, s.step, s.sample, s.batch, s.dataset, s.dataset_index, s.loss,
    avg(s.loss) OVER of_step AS mean_loss,
    if(
        i.usual_loss > 0 AND l.loss > 0 AND mean_loss > 0,
        mean_loss * i.usual_loss / l.loss,
        median(s.loss) OVER of_step
    ) AS usual
FROM query_table(spikes_table) i
JOIN stored_samples s ON s.part_id = i.part_id AND s.number = i.number AND s.step >= i.step
JOIN query_table(losses_table) l ON l.part_id = i.part_id AND l.training = i.training AND l.step = s.step
WHERE isfinite(s.loss)
WINDOW of_step AS (PARTITION BY i.part_id, i.number, s.step);

-- Internal: looks for a few samples that hold a step's excess loss. They are those above the widest gap between the
-- sorted losses. They must be at most half of the batch, hold 70% of the excess, and leave the others about as usual.
--   samples_table: rows of _spike_sample_losses; uses all columns
-- Returns one row per spike that has sample losses:
--   part_id, number
--   sample_count, worse_count: how many samples its steps have, and how many of them have more than the usual loss
--   culprits: the few samples, the worst first, as structs of step, batch, sample, dataset, dataset_index and loss;
--     NULL if the excess is spread over the batch
--   culprit_share: their share of the excess
CREATE OR REPLACE MACRO _spike_culprits(samples_table) AS TABLE
WITH
ranked AS MATERIALIZED (
    SELECT
        *,
        greatest(loss - usual, 0) AS excess,
        row_number() OVER worst_first AS place,
        count(*) OVER of_step AS batch_size,
        sum(excess) OVER (worst_first ROWS UNBOUNDED PRECEDING) / nullif(sum(excess) OVER of_step, 0) AS share_so_far,
        median(excess) OVER (worst_first ROWS BETWEEN 1 FOLLOWING AND UNBOUNDED FOLLOWING) AS excess_of_others,
        -- Without this, the widest gap would lie between two losses that are both next to nothing.
        abs(usual) + sqrt(abs(usual * mean_loss)) AS floor_level,
        (excess + floor_level) / (lead(excess) OVER worst_first + floor_level) AS gap
    FROM query_table(samples_table)
    WINDOW of_step AS (PARTITION BY part_id, number, step), worst_first AS (of_step ORDER BY loss DESC, batch, sample)
),
cuts AS (
    SELECT part_id, number, step, arg_max(place, (gap, -place)) AS culprit_count
    FROM ranked
    WHERE (batch_size = 1 AND excess > 0) OR (
        place <= batch_size / 2 AND excess > 0 AND share_so_far >= 0.7 AND gap >= 1.3
        AND excess_of_others <= greatest(2 * abs(usual), 0.05 * (mean_loss - usual))
    )
    GROUP BY ALL
)
SELECT
    part_id, number,
    count(*) AS sample_count,
    count(*) FILTER (excess > 0) AS worse_count,
    list(
        {step: step, batch: batch, sample: sample, dataset: dataset, dataset_index: dataset_index, loss: loss}
        ORDER BY loss DESC, step, batch, sample
    ) FILTER (place <= culprit_count) AS culprits,
    sum(excess) FILTER (place <= culprit_count) / sum(excess) AS culprit_share
FROM ranked
LEFT JOIN cuts USING (part_id, number, step)
GROUP BY part_id, number;
