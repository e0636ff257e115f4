-- Reduces the measures of a training to the tables that the rules of health read.
--
-- A training is the steps of one process that train one model on one task. Each is judged by itself, so a second
-- model starts afresh. Its measures come from a recording's vitals, or from _health_dumped_measures for other dumps.
-- A subject is what a measure is of: a variable, a layer, a loss or an optimizer.

-- Internal: lists what the recordings measure, and where each number is in a row of stored_vitals.
--   dumps_table: rows of _health_selected_dumps; uses dump
-- Returns one row per row of stored_gauges:
--   dump, worker, training_id, subject, layer, measure
--   part_id, sheet_id: the rows of stored_vitals that hold the number
--   position: its index in their readings
CREATE OR REPLACE MACRO _health_training_metrics(dumps_table) AS TABLE
SELECT p.dump, worker, hash(part_id, training) AS training_id, subject, layer, measure, part_id, sheet_id, position
FROM stored_gauges
JOIN stored_parts p USING (part_id)
SEMI JOIN query_table(dumps_table) USING (dump);

-- Internal: lists the measures that each training has.
--   recorded_table: rows of _health_training_metrics; uses dump, worker, training_id, subject, layer, measure
--   dumped_table: rows of _health_dumped_measures with a training_id; uses the same columns, and value
-- Returns one row per training, subject and measure:
--   dump, worker, training_id, subject, measure, layer
--   has_value: false for a share of units that could not be counted
CREATE OR REPLACE MACRO _health_available_measures(recorded_table, dumped_table) AS TABLE
SELECT dump, worker, training_id, subject, measure, any_value(layer) AS layer, true AS has_value
FROM query_table(recorded_table)
GROUP BY ALL
UNION ALL
SELECT dump, worker, training_id, subject, measure, any_value(layer), count(value) > 0
FROM query_table(dumped_table)
GROUP BY ALL;

-- Internal: lists what the recorder saw of the training loops, beside the vitals.
--   dumps_table: rows of _health_selected_dumps; uses dump
-- Returns one row per row of stored_observations that no later one has withdrawn:
--   dump, worker, step, subject, measure, value, layer, detail
--   training_id: that of its step, or without such a step that of the first training, which may have no steps
--   job, rank_count: as in stored_recordings
CREATE OR REPLACE MACRO _health_observations(dumps_table) AS TABLE
SELECT
    p.dump, o.worker, step, subject, measure, value, layer, detail,
    hash(part_id, coalesce(training, 0)) AS training_id, job, rank_count
FROM stored_observations o
JOIN stored_parts p USING (part_id)
JOIN stored_recordings USING (part_id)
SEMI JOIN query_table(dumps_table) USING (dump)
LEFT JOIN (SELECT part_id, step, sheet_id FROM stored_vitals) USING (part_id, step)
LEFT JOIN (SELECT DISTINCT part_id, sheet_id, training FROM stored_gauges) USING (part_id, sheet_id)
QUALIFY min(value) OVER (PARTITION BY part_id, subject, measure ORDER BY position DESC) <> 0;

-- Internal: lists the trainings. A training is the steps of one process that train one model on one task.
--   available_table: rows of _health_available_measures or _health_observations; uses training_id, dump, worker
-- Returns one row per training:
--   training_id, dump, worker
--   is_only_training: whether its worker has no other
--   has_ended: false if its job is still running, or was killed
CREATE OR REPLACE MACRO _health_trainings(available_table) AS TABLE
SELECT
    training_id, dump, worker,
    count(*) OVER (PARTITION BY dump, worker) = 1 AS is_only_training,
    dump NOT IN (SELECT p.dump FROM problems p JOIN _core_problem_kinds USING (kind) WHERE effect = 'end_missing')
        AS has_ended
FROM query_table(available_table)
GROUP BY training_id, dump, worker;

-- Internal: gives the name and the layer of each variable_id.
--   available_table: rows of _health_available_measures; uses training_id, subject, layer, measure
-- Returns one row per training and variable:
--   variable_id, subject, layer
CREATE OR REPLACE MACRO _health_variable_names(available_table) AS TABLE
SELECT hash(training_id, subject) AS variable_id, subject, any_value(layer) AS layer
FROM query_table(available_table)
WHERE ends_with(measure, 'norm')
GROUP BY ALL;

-- Internal: puts the three norms of a variable side by side. The result is long, so it holds no text.
--   recorded_table: rows of _health_training_metrics; uses training_id, subject, measure, part_id, sheet_id, position
--   dumped_table: rows of _health_dumped_measures with a training_id; uses training_id, step, subject, measure, value
-- Returns one row per step and variable:
--   training_id, step, variable_id, norm, gradient_norm, update_norm
CREATE OR REPLACE MACRO _health_variable_norms(recorded_table, dumped_table) AS TABLE
SELECT
    training_id, step, variable_id,
    readings[norm_position] AS norm,
    readings[gradient_position] AS gradient_norm,
    readings[update_position] AS update_norm
FROM stored_vitals
JOIN (
    SELECT
        part_id, sheet_id, training_id,
        hash(training_id, subject) AS variable_id,
        max(position) FILTER (measure = 'norm') AS norm_position,
        max(position) FILTER (measure = 'gradient_norm') AS gradient_position,
        max(position) FILTER (measure = 'update_norm') AS update_position
    FROM query_table(recorded_table)
    WHERE ends_with(measure, 'norm')
    GROUP BY ALL
) USING (part_id, sheet_id)
UNION ALL
SELECT
    training_id, step, hash(training_id, subject),
    max(value) FILTER (measure = 'norm'),
    max(value) FILTER (measure = 'gradient_norm'),
    max(value) FILTER (measure = 'update_norm')
FROM query_table(dumped_table)
WHERE ends_with(measure, 'norm')
GROUP BY ALL;

-- Internal: lists the values of all measures but the norms of variables.
--   recorded_table: rows of _health_training_metrics; uses all but dump and worker
--   dumped_table: rows of _health_dumped_measures with a training_id; uses all but dump and worker
-- Returns one row per step, subject and measure:
--   training_id, step, epoch, batch, global_step, subject, layer, measure, value
--   position: as in stored_gauges, where a survey lists the layers as they ran; NULL for a dump without vitals
CREATE OR REPLACE MACRO _health_other_metrics(recorded_table, dumped_table) AS TABLE
SELECT
    training_id, step, epoch, batch, global_step, subject, layer, measure, readings[position]::DOUBLE AS value, position
FROM stored_vitals
JOIN (FROM query_table(recorded_table) WHERE NOT ends_with(measure, 'norm')) USING (part_id, sheet_id)
UNION ALL
SELECT training_id, step, NULL, NULL, NULL, subject, layer, measure, value, NULL
FROM query_table(dumped_table)
WHERE NOT ends_with(measure, 'norm');

-- Internal: summarizes each step by its loss and the largest norms among its variables.
--   norms_table: rows of _health_variable_norms; uses all columns
--   metrics_table: rows of _health_other_metrics; uses all but layer and position
-- Returns one row per step:
--   training_id, step, epoch, batch, global_step, learning_rate, loss_scale
--   optimizer: the name of the optimizer; if there were several, the name that sorts last
--   skipped: 1 if the update was skipped
--   is_trial: whether the step evaluates a trial point of a line search
--   loss: the sum of the losses. It is NULL if it is bad and the update was skipped, since training then goes on.
--   weight_norm, weight_variable_id: the largest norm of a variable, and the variable that has it
--   gradient_norm, gradient_variable_id: the same for the gradients
--   update_ratio, update_variable_id: the same for the norm of an update over that of its variable, or over 1
--   total_gradient, total_update: the norms over all variables
--   norm_checksum: of the variables' norms, which is equal for replicas of a model
--   is_bad: whether the loss is NaN or infinite, or a variable or its update is NaN
CREATE OR REPLACE MACRO _health_step_summaries(norms_table, metrics_table) AS TABLE
SELECT
    training_id, step, epoch, batch, global_step, learning_rate, loss_scale, optimizer, skipped,
    trial IS NOT NULL AS is_trial,
    if(skipped = 1 AND NOT isfinite(total_loss), NULL, total_loss) AS loss,
    weight_norm, weight_variable_id,
    gradient_norm, gradient_variable_id,
    update_ratio, update_variable_id,
    total_gradient, total_update, norm_checksum,
    (
        NOT isfinite(total_loss) AND skipped IS DISTINCT FROM 1 OR isnan(weight_norm) OR isnan(update_ratio)
    ) IS true AS is_bad
FROM (
    SELECT
        training_id, step,
        max(norm)::DOUBLE AS weight_norm,
        -- All NaNs tie, and arg_max would take whichever came first. A key of two parts makes health a fifth slower.
        coalesce(min(variable_id) FILTER (isnan(norm)), arg_max(variable_id, norm)) AS weight_variable_id,
        max(gradient_norm)::DOUBLE AS gradient_norm,
        arg_max(variable_id, gradient_norm) AS gradient_variable_id,
        max(update_norm / greatest(norm, 1))::DOUBLE AS update_ratio,
        coalesce(
            min(variable_id) FILTER (isnan(update_norm)), arg_max(variable_id, update_norm / greatest(norm, 1))
        ) AS update_variable_id,
        sqrt(sum(gradient_norm::DOUBLE * gradient_norm)) AS total_gradient,
        sqrt(sum(update_norm::DOUBLE * update_norm)) AS total_update,
        bit_xor(hash(norm)) AS norm_checksum
    FROM query_table(norms_table)
    GROUP BY training_id, step
)
FULL JOIN (
    SELECT
        training_id, step,
        any_value(epoch) AS epoch,
        any_value(batch) AS batch,
        any_value(global_step) AS global_step,
        sum(value) FILTER (measure = 'loss') AS total_loss,
        max(value) FILTER (measure = 'learning_rate') AS learning_rate,
        min(value) FILTER (measure = 'loss_scale') AS loss_scale,
        max(subject) FILTER (measure = 'learning_rate') AS optimizer,
        max(value) FILTER (measure = 'skipped') AS skipped,
        max(value) FILTER (measure = 'trial') AS trial
    FROM query_table(metrics_table)
    GROUP BY training_id, step
) USING (training_id, step);

-- Internal: gives the starting level of a series: the largest of its first 10 values, and at least 1. Only the first
-- third of the values so far count, so that early growth is not mistaken for the starting level.
--   first_sizes: the magnitudes of the first values, in order
--   value_count: how many values the series has had so far
CREATE OR REPLACE MACRO _health_initial_level(first_sizes, value_count) AS
    greatest(list_max(first_sizes[:least(1 + (value_count - 1) // 3, 10)]), 1);

-- Internal: adds to each step the progress of the training so far, such as whether the loss has halved. Stops before
-- the first step with a bad loss or variable. Leaves out the trials of a line search, which overshoot on purpose.
--   summaries_table: rows of _health_step_summaries; uses all columns
-- Returns one row per such step, with all columns of summaries_table, and:
--   step_number: counts the steps of the training from 1
--   update_count: the steps so far that were not skipped, and changed a variable or may have
--   update_chances: the steps so far. One that changed nothing counts a tenth, as it may have accumulated gradients,
--     unless its learning rate was 0.
--   last_updated_variable_id: the variable with the largest update_ratio in the latest step that changed any
--   recent_loss: the mean loss of the last 20 steps
--   first_loss: the magnitude of the first step's loss, and at least 1
--   initial_loss: the _health_initial_level of the loss
--   has_learned: whether the loss has halved since the start
--   is_stuck: whether, after 20 steps, the loss has neither halved nor fallen by a tenth in the later half of the steps
--     so far
--   stays_stuck: whether it is stuck both here and at the last step
CREATE OR REPLACE MACRO _health_loss_history(summaries_table) AS TABLE
WITH
first_bad_steps AS (
    SELECT training_id AS bad_training_id, min(step) AS bad_step
    FROM query_table(summaries_table)
    WHERE is_bad
    GROUP BY ALL
),
kept_steps AS (
    -- The update before a trial only leads to the trial point, which the line search may reject.
    SELECT * REPLACE (if(lead(is_trial) OVER so_far, NULL, update_ratio) AS update_ratio)
    FROM query_table(summaries_table)
    WINDOW so_far AS (PARTITION BY training_id ORDER BY step)
    QUALIFY NOT is_trial
),
counted_steps AS MATERIALIZED (
    SELECT
        s.*,
        row_number() OVER so_far AS step_number,
        count(*) FILTER (update_ratio IS DISTINCT FROM 0 AND skipped IS DISTINCT FROM 1) OVER so_far AS update_count,
        sum(if(update_ratio = 0 AND learning_rate IS DISTINCT FROM 0, 0.1, 1)) OVER so_far::DOUBLE AS update_chances,
        arg_max(update_variable_id, step) FILTER (update_ratio > 0) OVER so_far AS last_updated_variable_id,
        avg(loss) OVER (so_far ROWS 19 PRECEDING) AS recent_loss
    FROM kept_steps s
    ANTI JOIN first_bad_steps ON bad_training_id = training_id AND step >= bad_step
    WINDOW so_far AS (PARTITION BY training_id ORDER BY step)
),
starts AS (
    SELECT
        training_id,
        list(abs(loss) ORDER BY step) AS first_sizes,
        least(arg_min(loss, step), median(loss)) AS early_loss
    FROM counted_steps
    WHERE step_number <= 20
    GROUP BY training_id
),
progress AS (
    SELECT
        s.*,
        _health_initial_level(first_sizes, 1) AS first_loss,
        _health_initial_level(first_sizes, s.step_number) AS initial_loss,
        -- A loss that falls far below 0 has not been learned: it has no lower bound.
        (
            early_loss - s.recent_loss >= abs(early_loss) / 2
            AND abs(s.recent_loss) <= 10 * greatest(abs(early_loss), 1)
        ) IS true AS has_learned,
        s.step_number >= 20
            AND NOT has_learned
            AND (halfway.recent_loss - s.recent_loss > abs(halfway.recent_loss) / 10) IS NOT true AS is_stuck
    FROM counted_steps s
    JOIN starts USING (training_id)
    LEFT JOIN counted_steps halfway ON halfway.training_id = s.training_id AND halfway.step_number = s.step_number // 2
)
SELECT progress.*, is_stuck AND arg_max(is_stuck, step) OVER (PARTITION BY training_id) AS stays_stuck
FROM progress;

-- Internal: summarizes each variable's norms over spans of steps: 10 steps to a span until step 100, and 100 from then
-- on.
--   norms_table: rows of _health_variable_norms; uses all columns
-- Returns one row per variable and span:
--   training_id, variable_id, span, step, step_count, least_norm, norm, gradient_norm, update_norm: as in
--     _health_variable_spans
CREATE OR REPLACE MACRO _health_span_norms(norms_table) AS TABLE
SELECT
    training_id, variable_id,
    if(step < 100, step // 10, step // 100 + 10) AS span,
    max(step) AS step,
    count(*) AS step_count,
    min(norm)::DOUBLE AS least_norm,
    max(norm)::DOUBLE AS norm,
    max(gradient_norm)::DOUBLE AS gradient_norm,
    max(update_norm)::DOUBLE AS update_norm
FROM query_table(norms_table)
GROUP BY ALL;

-- Internal: adds to each span of a variable its name, and the progress of the training.
--   span_norms_table: rows of _health_span_norms; uses all columns
--   names_table: rows of _health_variable_names; uses all columns
--   history_table: rows of _health_loss_history; uses training_id, step, and the columns named below
-- Returns one row per variable and span that ends before the first bad step:
--   training_id, variable_id, subject, layer
--   span, step, step_count: the span's number, its last step, and how many steps it has
--   least_norm, norm, gradient_norm, update_norm: the variable's smallest norm in the span, and the largest of each
--   step_number, update_count, learning_rate, has_learned, stays_stuck: those of the span's last step
--   initial_learning_rate: the highest of the training's first 10 steps
CREATE OR REPLACE MACRO _health_variable_spans(span_norms_table, names_table, history_table) AS TABLE
SELECT
    training_id, variable_id, subject, layer,
    span, step, step_count,
    least_norm, norm, gradient_norm, update_norm,
    step_number, update_count, learning_rate, has_learned, stays_stuck, initial_learning_rate
FROM query_table(span_norms_table)
JOIN query_table(names_table) USING (variable_id)
JOIN (
    SELECT
        training_id, step, step_number, update_count, learning_rate, has_learned, stays_stuck,
        max(learning_rate) FILTER (step_number <= 10) OVER (PARTITION BY training_id) AS initial_learning_rate
    FROM query_table(history_table)
) USING (training_id, step);

-- Internal: puts side by side what was measured of a layer's outputs in one step.
--   metrics_table: rows of _health_other_metrics; uses training_id, step, subject, layer, measure, value
--   history_table: rows of _health_loss_history; uses training_id, step, and the columns named below
-- Returns one row per layer and surveyed step before the first bad one:
--   training_id, step, subject, layer
--   output_max, headroom, float16_gradient, dead_share, dead_units, saturated_share, saturated_units: those measures
--   step_number, update_count, has_learned, stays_stuck: those of the step
CREATE OR REPLACE MACRO _health_layer_surveys(metrics_table, history_table) AS TABLE
SELECT surveys.*, step_number, update_count, has_learned, stays_stuck
FROM (
    SELECT
        training_id, step, subject, layer,
        max(value) FILTER (measure = 'output_max') AS output_max,
        min(value) FILTER (measure = 'headroom') AS headroom,
        min(value) FILTER (measure = 'float16_gradient') AS float16_gradient,
        max(value) FILTER (measure = 'dead_share') AS dead_share,
        max(value) FILTER (measure = 'dead_units') AS dead_units,
        max(value) FILTER (measure = 'saturated_share') AS saturated_share,
        max(value) FILTER (measure = 'saturated_units') AS saturated_units
    FROM query_table(metrics_table)
    WHERE measure IN ('output_max', 'headroom', 'float16_gradient') OR measure SIMILAR TO '.*_(share|units)'
    GROUP BY ALL
) surveys
JOIN query_table(history_table) USING (training_id, step);
