-- Says where the rules of health could not be checked, so that a lack of warnings is not mistaken for health.

-- Internal: lists the reasons why some health rules could not be checked, such as too few steps or a missing measure.
--   dumps_table: rows of _health_selected_dumps; uses dump
--   trainings_table: rows of _health_trainings; uses dump, training_id
--   summaries_table: rows of _health_step_summaries; uses training_id, loss, weight_norm, gradient_norm, is_bad
--   available_table: rows of _health_available_measures; uses dump, subject, measure, has_value
-- Returns one row per dump and reason:
--   dump, message
--   subject: the names of the rules that could not be checked; NULL if so little was checked that the dump must fail a
--     check
CREATE OR REPLACE MACRO _health_gaps(dumps_table, trainings_table, summaries_table, available_table) AS TABLE
WITH
training_lengths AS (
    SELECT training_id, count(*) AS step_count
    FROM query_table(summaries_table)
    WHERE isfinite(loss) OR isfinite(weight_norm) OR isfinite(gradient_norm)
    GROUP BY ALL
),
dump_lengths AS (
    SELECT
        dump,
        coalesce(max(step_count), 0) AS longest_training,
        sum(step_count) FILTER (step_count < 10) > sum(step_count) / 2 AS is_mostly_short_trainings,
        bool_or(training_id IN (SELECT training_id FROM query_table(summaries_table) WHERE is_bad)) AS has_gone_bad
    FROM query_table(dumps_table)
    LEFT JOIN query_table(trainings_table) USING (dump)
    LEFT JOIN training_lengths USING (training_id)
    GROUP BY dump
),
-- The advice is how to get more detail than the dump's most detailed debug op gives.
dump_contents AS (
    SELECT
        dump,
        bool_or(step IS NOT NULL) AS has_steps,
        bool_or(has_magnitudes) AS has_magnitudes,
        min(advice) AS advice
    FROM stored_runs
    JOIN _core_run_steps USING (run_id)
    LEFT JOIN (
        SELECT graph_id, arg_max(advice, detail) AS advice
        FROM stored_series
        JOIN stored_layouts USING (layout_id)
        JOIN debug_ops USING (debug_op)
        GROUP BY ALL
    ) USING (graph_id)
    LEFT JOIN (SELECT run_id, count(min) > 0 AS has_magnitudes FROM stored_tensors GROUP BY ALL) USING (run_id)
    GROUP BY ALL
),
-- NULL, which selects every dump, if several are asked for.
only_dump AS (SELECT if(count(*) = 1, any_value(dump), NULL) AS name FROM dump_lengths)
-- The dump has too few steps with measures.
SELECT dump, NULL::VARCHAR AS subject, 'No rule can tell: ' || CASE
    WHEN longest_training >= 10 THEN 'most steps belong to trainings of fewer than 10 steps, each with other variables.'
    WHEN longest_training > 0 THEN format(
        'the dump has only {}{}, and the rules need at least 10.',
        _core_count_with_noun(longest_training, 'step', 'steps'), if(has_gone_bad, ' with finite values', '')
    )
    WHEN has_gone_bad THEN 'the training holds a NaN or an infinity from its first step on.'
    WHEN NOT has_magnitudes
        THEN concat_ws(' ', 'the dump has no magnitudes. Record the program with dumpdb run.', advice)
    WHEN has_steps THEN 'the dump has the magnitudes of neither a loss nor a trained variable. '
        || 'Watch every node, or use dumpdb run.'
    ELSE 'the dump has no steps of training.'
END AS message
FROM dump_lengths
LEFT JOIN dump_contents USING (dump)
WHERE longest_training < 10 OR is_mostly_short_trainings
UNION ALL
-- The dump is incomplete, or did not see all of the training.
SELECT asked.dump, NULL, gaps.message
FROM query_table(dumps_table) asked
JOIN (
    SELECT dump, message FROM _core_missing_data_gaps((FROM only_dump), NULL)
    UNION ALL
    SELECT dump, message FROM _core_coverage_gaps((FROM only_dump), NULL)
) gaps USING (dump)
UNION ALL
-- A measure that some rules need is missing.
SELECT
    dump,
    if(list_has_all(list(needs), ['loss', 'update_norm']), NULL, string_agg(rule, ', ' ORDER BY rule)),
    concat(
        _core_count_with_noun(count(*), 'rule', 'rules'),
        ' cannot tell: the dump has no measure ', string_agg(DISTINCT needs, ' or ' ORDER BY needs), '.',
        CASE WHEN list_contains(list(needs), 'loss')
            THEN ' A dump has the loss only if Session.run fetches it, or a GradientTape differentiates a scalar.'
        END
    )
FROM dump_lengths, health_rules r
WHERE longest_training >= 10
    AND needs <> 'recording'
    AND NOT EXISTS (FROM query_table(available_table) a WHERE a.dump = dump_lengths.dump AND a.measure = r.needs)
GROUP BY dump
UNION ALL
-- Only the recorder sees what some rules are about.
SELECT
    dump,
    (SELECT string_agg(rule, ', ' ORDER BY rule) FROM health_rules WHERE needs = 'recording'),
    'Only a recording shows how the program uses its optimizers, its data and its layers. Use dumpdb run.'
FROM dump_lengths
WHERE longest_training >= 10 AND dump IN (SELECT p.dump FROM stored_parts p WHERE format IN ('tfdbg', 'debugger_v2'))
UNION ALL
-- The recorder could not survey some layers.
SELECT
    dump,
    (SELECT string_agg(rule, ', ' ORDER BY rule) FROM health_rules WHERE needs = 'output_max'),
    format(
        'The recorder could not compute the outputs of {} a second time, such as `{}`. '
            || 'Run the step eagerly to see them.',
        _core_count_with_noun(count(DISTINCT subject), 'layer', 'layers'), min(subject)
    )
FROM query_table(available_table)
WHERE measure = 'unsurveyed'
GROUP BY dump
UNION ALL
-- The units of a dump's activations were not counted.
SELECT
    dump,
    string_agg(DISTINCT replace(measure, '_share', '_units'), ', '),
    'Counting dead or saturated units needs the values of the activations. '
        || 'dumpdb health loads them if the dump has them, and SQL alone cannot.'
FROM query_table(available_table)
JOIN dump_lengths USING (dump)
WHERE longest_training >= 10 AND NOT has_value
GROUP BY dump;
