-- Compares the values of the rules with their thresholds, folds what they find into one finding per cause, and words
-- it. No rule is named here: each has its file in rules/.

-- Internal: keeps the values that reach a threshold.
--   values_table: rows of _health_rule_values; uses rule, value, may_warn, must_warn
--   rules_table: rows of _health_rules_with_thresholds; uses rule, threshold, note_threshold, sign, is_overridden
-- Returns one row per finite value that reaches either threshold, with all columns of values_table, and:
--   badness: the value, with the sign that makes higher worse
--   reaches_threshold: whether it reaches the threshold of a warning
--   is_warning: whether it is a warning. If the user gave the threshold, reaching it is all that a warning needs.
CREATE OR REPLACE MACRO _health_threshold_crossings(values_table, rules_table) AS TABLE
SELECT
    v.*,
    sign * value AS badness,
    badness >= sign * threshold AS reaches_threshold,
    if(is_overridden, reaches_threshold, (may_warn AND reaches_threshold) OR must_warn) IS true AS is_warning
FROM query_table(values_table) v
JOIN query_table(rules_table) USING (rule)
WHERE isfinite(value) AND (reaches_threshold OR badness >= sign * note_threshold);

-- Internal: finds whether each training ends well, and which of its steps count as recent.
--   history_table: rows of _health_loss_history; uses training_id, step, has_learned
--   summaries_table: rows of _health_step_summaries; uses training_id, is_bad
--   metrics_table: rows of _health_other_metrics; uses training_id, step, measure
-- Returns one row per training that has a step before its first bad one:
--   training_id
--   ends_well: whether the loss has halved by its last step, and no step is bad
--   recent_from_step: where its recent past begins: 20 steps before the last, or at the last survey if that is earlier
CREATE OR REPLACE MACRO _health_training_ends(history_table, summaries_table, metrics_table) AS TABLE
SELECT
    training_id,
    has_learned AND training_id NOT IN (SELECT training_id FROM query_table(summaries_table) WHERE is_bad) AS ends_well,
    least(last_step - 20, last_survey_step) AS recent_from_step
FROM (
    SELECT training_id, max(step) AS last_step, arg_max(has_learned, step) AS has_learned
    FROM query_table(history_table)
    GROUP BY training_id
)
LEFT JOIN (
    SELECT training_id, max(step) AS last_survey_step
    FROM query_table(metrics_table)
    WHERE measure = 'output_max'
    GROUP BY training_id
) USING (training_id);

-- Internal: sums up what each rule found in each training.
--   crossings_table: rows of _health_threshold_crossings; uses training_id, rule, step, subject, badness,
--     reaches_threshold, is_warning, must_warn, is_one_off, judged_step, unrelated_cause
--   ends_table: rows of _health_training_ends; uses all columns
--   trainings_table: rows of _health_trainings; uses training_id, dump, worker
--   rules_table: rows of _health_rules_with_thresholds; uses rule, cause, follows, advice, threshold, note_threshold,
--     is_overridden
-- Returns one row per training and rule that reached a threshold:
--   training_id, dump, worker, rule, cause, follows, advice
--   first_row: as a struct, its first row of crossings_table that is a warning, or else its first
--   worst_row: the same for the row with the worst value
--   first_step, step_count, subject_count: the first step at which the rule fired, even as a note; at how many steps it
--     fired; and for how many subjects
--   threshold: the one that first_row reached
--   has_recovered: whether it was a warning, but has not fired recently, and the training ends well
--   is_warning: whether it was a warning, and the training has not recovered
CREATE OR REPLACE MACRO _health_rule_findings(crossings_table, ends_table, trainings_table, rules_table) AS TABLE
WITH crossings_by_rule AS (
    SELECT
        training_id, rule,
        arg_min(crossing, (NOT is_warning, step, -badness, subject)) AS first_row,
        arg_max(crossing, (badness, -step)) AS worst_row,
        min(coalesce(judged_step, step)) AS first_step,
        count(DISTINCT step) AS step_count,
        count(DISTINCT subject) AS subject_count,
        bool_or(is_warning) AS has_warned,
        max(step) FILTER (reaches_threshold OR must_warn) AS last_severe_step
    FROM query_table(crossings_table) crossing
    GROUP BY training_id, rule
)
SELECT
    training_id, t.dump, worker, rule, cause, advice,
    [other FOR other IN follows IF other IS DISTINCT FROM first_row.unrelated_cause] AS follows,
    first_row, worst_row, first_step, step_count, subject_count,
    if(
        first_row.is_warning AND first_row.reaches_threshold, r.threshold, coalesce(note_threshold, r.threshold)
    ) AS threshold,
    (
        has_warned AND ends_well AND last_severe_step < recent_from_step
        AND NOT is_overridden AND first_row.is_one_off IS NOT true
    ) IS true AS has_recovered,
    has_warned AND NOT has_recovered AS is_warning
FROM crossings_by_rule
JOIN query_table(trainings_table) t USING (training_id)
JOIN query_table(rules_table) r USING (rule)
LEFT JOIN query_table(ends_table) USING (training_id);

-- Internal: keeps one finding per dump and cause: the most severe, and then the earliest. Also drops a finding that is
-- an effect, which means that a cause in its `follows` list is at least as severe and began no later.
--   findings_table: rows of _health_rule_findings; uses dump, worker, rule, cause, follows, first_row.step, first_step,
--     is_warning
-- Returns one row per finding that is kept, with all columns of findings_table, and:
--   effects: the causes of the findings that were dropped for it, joined by 'and'; NULL if there are none
CREATE OR REPLACE MACRO _health_folded_findings(findings_table) AS TABLE
WITH
one_per_cause AS MATERIALIZED (
    SELECT DISTINCT ON (dump, cause) f.*, min(first_step) OVER (PARTITION BY dump, cause) AS cause_first_step
    FROM query_table(findings_table) f
    ORDER BY NOT is_warning, first_row.step, rule, worker
),
explained AS MATERIALIZED (
    SELECT
        effect.dump, effect.cause,
        arg_min(earlier.cause, (earlier.cause_first_step, earlier.cause)) AS explained_by
    FROM one_per_cause effect
    JOIN one_per_cause earlier
        ON earlier.dump = effect.dump
        AND list_contains(effect.follows, earlier.cause)
        AND earlier.is_warning >= effect.is_warning
        AND earlier.cause_first_step <= effect.cause_first_step
    GROUP BY ALL
)
SELECT one_per_cause.* EXCLUDE (cause_first_step), effects
FROM one_per_cause
ANTI JOIN explained USING (dump, cause)
LEFT JOIN (
    SELECT dump, explained_by AS cause, string_agg(cause, ' and ' ORDER BY cause) AS effects
    FROM explained
    GROUP BY dump, explained_by
) USING (dump, cause);

-- Internal: runs all stages of health, and words the findings. Python runs its CTEs one by one, as it does those of
-- _health_dumped_measures: see dumpdb/analysis/health/rule_stages.py.
--   dumps_table: rows of _health_selected_dumps; uses dump
--   dumped_table: rows of _health_dumped_measures; uses all columns
--   rules_table: rows of _health_rules_with_thresholds; uses all columns
-- Returns the rows of health, in its order:
--   rule, severity, step, subject, value, threshold, message, dump, worker, layer, epoch, batch
CREATE OR REPLACE MACRO _health_findings(dumps_table, dumped_table, rules_table) AS TABLE
WITH
-- What was measured. A dump without vitals has one training for each worker.
health_recorded AS MATERIALIZED (FROM _health_training_metrics(dumps_table)),
health_dumped AS MATERIALIZED (SELECT *, hash(dump, worker) AS training_id FROM query_table(dumped_table)),
health_available AS MATERIALIZED (FROM _health_available_measures('health_recorded', 'health_dumped')),
health_observations AS MATERIALIZED (FROM _health_observations(dumps_table)),
health_subjects AS (FROM health_available UNION ALL BY NAME FROM health_observations),
health_trainings AS MATERIALIZED (FROM _health_trainings('health_subjects')),
health_names AS MATERIALIZED (FROM _health_variable_names('health_available')),
-- The norms are too many to hold in memory, so each of their two readers unpacks them.
health_norms AS NOT MATERIALIZED (FROM _health_variable_norms('health_recorded', 'health_dumped')),
health_metrics AS MATERIALIZED (FROM _health_other_metrics('health_recorded', 'health_dumped')),
-- What the rules read.
health_summaries AS MATERIALIZED (FROM _health_step_summaries('health_norms', 'health_metrics')),
health_history AS MATERIALIZED (FROM _health_loss_history('health_summaries')),
health_span_norms AS MATERIALIZED (FROM _health_span_norms('health_norms')),
health_spans AS MATERIALIZED (FROM _health_variable_spans('health_span_norms', 'health_names', 'health_history')),
health_surveys AS MATERIALIZED (FROM _health_layer_surveys('health_metrics', 'health_history')),
-- What they find.
health_values AS (
    FROM _health_rule_values(
        'health_history', 'health_summaries', 'health_metrics', 'health_spans', 'health_surveys', 'health_names',
        'health_trainings', 'health_observations', rules_table
    )
),
health_crossings AS MATERIALIZED (FROM _health_threshold_crossings('health_values', rules_table)),
health_ends AS (FROM _health_training_ends('health_history', 'health_summaries', 'health_metrics')),
health_found AS (FROM _health_rule_findings('health_crossings', 'health_ends', 'health_trainings', rules_table)),
health_advised AS MATERIALIZED (FROM _health_advised_findings('health_found', 'health_metrics')),
-- The findings in words.
health_placed AS MATERIALIZED (
    SELECT f.*, first_row.family AS family, epoch, batch,
        coalesce(format(' in epoch {}, batch {}', epoch, batch), '') AS in_batch
    FROM _health_folded_findings('health_advised') f
    LEFT JOIN health_summaries s ON s.training_id = f.training_id AND s.step = first_row.step
),
health_observed AS (
    SELECT *, _health_observation(family, first_row, worst_row, step_count, subject_count, in_batch) AS observation
    FROM health_placed
),
-- Empty unless: FROM health_crossings
-- Columns: rule VARCHAR, severity VARCHAR, step INTEGER, subject VARCHAR, value DOUBLE, threshold DOUBLE,
--   message VARCHAR, dump VARCHAR, worker INTEGER, layer VARCHAR, epoch INTEGER, batch INTEGER
health_worded AS (
    SELECT
        rule,
        if(is_warning, 'warning', 'note') AS severity,
        first_row.step AS step,
        first_row.subject AS subject,
        first_row.value AS value,
        threshold,
        concat_ws(
            ' ', observation, 'It explains ' || effects || '.', explanation,
            if(has_recovered, 'Training has recovered since.', advice)
        ) AS message,
        dump, worker, first_row.layer AS layer, epoch, batch
    FROM health_observed
),
health_gaps AS MATERIALIZED (
    FROM _health_gaps(dumps_table, 'health_trainings', 'health_summaries', 'health_available')
)
FROM (
    FROM health_worded
    UNION ALL BY NAME
    SELECT 'cannot_tell' AS rule, 'note' AS severity, dump, subject, message FROM health_gaps
)
ORDER BY severity = 'note', step NULLS LAST, dump, rule, subject NULLS FIRST, message;

-- What is going wrong in a training, before any NaN: the rows of dumpdb health, warnings first and then by step.
--   dump: by default every dump
--   thresholds: a map from the name of a rule in health_rules to another threshold; add .note for that of its note
-- Returns rule, severity (warning or note), step (the first at which the rule held), subject, value, threshold,
-- message, dump, worker, layer, epoch and batch. In a row whose rule is cannot_tell, subject names the rules that could
-- not be checked, or is NULL if most could not.
-- Example: SELECT rule, severity, step FROM health(thresholds := MAP {'dead_units': 0.5});
CREATE OR REPLACE MACRO health(dump := NULL, thresholds := NULL) AS TABLE
WITH
health_asked AS MATERIALIZED (FROM _health_selected_dumps(dump::VARCHAR)),
health_rules_set AS MATERIALIZED (FROM _health_rules_with_thresholds(thresholds::MAP(VARCHAR, DOUBLE))),
-- As in why, the table's name is made to depend on the parameter, so that DuckDB does not take the column dump for it.
health_tensors AS MATERIALIZED (FROM _health_dumped_measures('health_asked' || left(typeof(dump), 0)))
FROM _health_findings('health_asked' || left(typeof(dump), 0), 'health_tensors', 'health_rules_set');
