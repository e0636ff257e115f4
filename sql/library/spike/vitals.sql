-- Reads from the vitals what led up to a spike, and what came of it.

-- Internal: lists the spikes that a question is about.
--   wanted_dump: a dump's name, or NULL for all
--   wanted_incident: an incident's number, or NULL for all
-- Returns one row per spike, with all columns of _core_incidents_with_facts, and:
--   training: the training of its step, as in stored_gauges
CREATE OR REPLACE MACRO _spike_incidents(wanted_dump, wanted_incident) AS TABLE
SELECT i.*, training
FROM _core_incidents_with_facts() i
LEFT JOIN stored_vitals v ON v.part_id = i.part_id AND v.step = i.step
LEFT JOIN (SELECT DISTINCT part_id, sheet_id, training FROM stored_gauges) g
    ON g.part_id = v.part_id AND g.sheet_id = v.sheet_id
WHERE i.trigger = 'spike'
    AND _core_is_selected_dump(i.dump, wanted_dump)
    AND (wanted_incident IS NULL OR i.incident = wanted_incident);

-- Internal: gives the losses of the trainings that have a spike.
--   spikes_table: rows of _spike_incidents; uses part_id, training
-- Returns one row per step that has a loss:
--   part_id, training, step
--   loss: the sum of its losses
CREATE OR REPLACE MACRO _spike_losses(spikes_table) AS TABLE
SELECT part_id, training, step, sum(readings[position]) AS loss
FROM stored_vitals
JOIN (
    FROM stored_gauges SEMI JOIN query_table(spikes_table) USING (part_id, training) WHERE measure = 'loss'
) USING (part_id, sheet_id)
GROUP BY ALL;

-- Internal: finds when the loss came back: at the first step whose loss, and the median of it and the next 4, are as
-- low as 9 in 10 of the 20 losses before the spike, or very near the usual loss.
--   spikes_table: rows of _spike_incidents; uses part_id, number, training, step, loss, usual_loss
--   losses_table: rows of _spike_losses; uses all columns
-- Returns one row per spike:
--   part_id, number
--   steps_to_recover: NULL if the loss has not come back
--   later_steps: how many steps the training has after the spike
--   has_got_worse: whether one of the next 10 losses is higher still
--   final_loss: the median of the last 5 of those
CREATE OR REPLACE MACRO _spike_recoveries(spikes_table, losses_table) AS TABLE
WITH
smoothed AS MATERIALIZED (
    SELECT
        *,
        row_number() OVER so_far AS loss_number,
        greatest(loss, quantile_disc(loss, 0.5) OVER (so_far ROWS BETWEEN CURRENT ROW AND 4 FOLLOWING)) AS level_ahead,
        quantile_disc(loss, 0.5) OVER (so_far ROWS 4 PRECEDING) AS level_behind,
        quantile_disc(loss, 0.9) OVER (so_far ROWS BETWEEN 20 PRECEDING AND 1 PRECEDING) AS high_before
    FROM query_table(losses_table)
    WINDOW so_far AS (PARTITION BY part_id, training ORDER BY step)
),
targets AS (
    SELECT
        part_id, number, training, loss_number AS spike_number, smoothed.loss AS spike_loss,
        greatest(high_before, usual_loss + 0.1 * abs(usual_loss), usual_loss + 0.01 * least(i.loss - usual_loss, 1))
            AS target
    FROM query_table(spikes_table) i
    JOIN smoothed USING (part_id, training, step)
)
SELECT
    part_id, number,
    min(loss_number - spike_number) FILTER (loss_number > spike_number AND level_ahead <= target) AS steps_to_recover,
    max(loss_number - spike_number) AS later_steps,
    bool_or(loss_number - spike_number BETWEEN 1 AND 10 AND loss > spike_loss) AS has_got_worse,
    arg_max(if(loss_number - spike_number < 5, loss, level_behind), step) AS final_loss
FROM smoothed
JOIN targets USING (part_id, training)
GROUP BY part_id, number;

-- Internal: describes the update that may have caused a spike: the unusually large one, or else the last before it.
--   spikes_table: rows of _spike_incidents; uses part_id, number, training, step, update_step
-- Returns one row per spike:
--   part_id, number
--   suspect_step: the step of that update
--   update_factor: its norm over the median of the 100 updates before
--   layer, layer_change: the layer that it moved most, and by what share of the layer's norm
--   optimizer, rate_before, rate: the optimizer whose learning rate rose most, its least rate of the 10 steps before,
--     and its rate in that step
--   variable, gradient_factor: of the variables that moved much, the one whose gradient was largest beside its earlier
--     gradients, and by what factor. Their squares are averaged as Adam's second moment is, over up to 1,000 steps.
--   has_second_moment: whether the job has an optimizer like Adam
CREATE OR REPLACE MACRO _spike_updates(spikes_table) AS TABLE
WITH
decays AS (
    SELECT part_id, arg_max(value, position) AS decay FROM stored_observations WHERE measure = 'beta2' GROUP BY part_id
),
suspects AS MATERIALIZED (
    SELECT part_id, number, training, coalesce(update_step, max(v.step)) AS suspect_step
    FROM query_table(spikes_table) i
    JOIN (SELECT DISTINCT part_id, sheet_id, training FROM stored_gauges) USING (part_id, training)
    JOIN stored_vitals v USING (part_id, sheet_id)
    WHERE v.step < i.step
    GROUP BY part_id, number, training, update_step
),
readings_before AS MATERIALIZED (
    SELECT part_id, number, age, subject, layer, measure, readings[position]::DOUBLE AS value
    FROM (SELECT part_id, number, training, unnest(range(1001)) AS age, suspect_step - age AS step FROM suspects)
    JOIN stored_vitals USING (part_id, step)
    JOIN stored_gauges USING (part_id, sheet_id, training)
    WHERE isfinite(value) AND age <= CASE measure
        WHEN 'gradient_norm' THEN 1000 WHEN 'update_norm' THEN 100 WHEN 'learning_rate' THEN 10 WHEN 'norm' THEN 0
    END
),
sizes AS (
    SELECT part_id, number, max(size) FILTER (age = 0) / median(size) FILTER (age > 0 AND size > 0) AS update_factor
    FROM (
        SELECT part_id, number, age, sqrt(sum(value ** 2)) AS size
        FROM readings_before
        WHERE measure = 'update_norm'
        GROUP BY ALL
    )
    GROUP BY part_id, number
),
layers AS (
    SELECT DISTINCT ON (part_id, number)
        part_id, number, coalesce(layer, subject) AS layer,
        sqrt(sum(value ** 2) FILTER (measure = 'update_norm'))
            / greatest(sqrt(sum(value ** 2) FILTER (measure = 'norm')), 0.1) AS layer_change
    FROM readings_before
    WHERE age = 0
    GROUP BY 1, 2, 3
    ORDER BY layer_change DESC NULLS LAST, 3
),
rates AS (
    SELECT DISTINCT ON (part_id, number)
        part_id, number, subject AS optimizer,
        min(value) FILTER (age > 0) AS rate_before,
        max(value) FILTER (age = 0) AS rate
    FROM readings_before
    WHERE measure = 'learning_rate'
    GROUP BY 1, 2, 3
    ORDER BY rate_before / rate NULLS LAST, 3
),
variables AS (
    SELECT
        part_id, number, subject AS variable,
        max(value) FILTER (age = 0 AND measure = 'update_norm') AS update_size,
        max(value) FILTER (age = 0 AND measure = 'gradient_norm') AS gradient,
        weighted_avg(if(age > 0 AND measure = 'gradient_norm', value ** 2, NULL), coalesce(decay, 0.99) ** age)
            AS moment,
        bool_or(decay IS NOT NULL) AS has_second_moment
    FROM readings_before
    LEFT JOIN decays USING (part_id)
    GROUP BY 1, 2, 3
    QUALIFY update_size >= 0.1 * max(update_size) OVER (PARTITION BY part_id, number)
),
gradients AS (
    SELECT DISTINCT ON (part_id, number)
        part_id, number, variable, has_second_moment,
        gradient / greatest(sqrt(moment), 1e-9 * gradient) AS gradient_factor
    FROM variables
    WHERE gradient > 0 AND moment IS NOT NULL
    ORDER BY gradient_factor DESC, variable
)
SELECT * EXCLUDE (training)
FROM suspects
LEFT JOIN sizes USING (part_id, number)
LEFT JOIN layers USING (part_id, number)
LEFT JOIN rates USING (part_id, number)
LEFT JOIN gradients USING (part_id, number);
