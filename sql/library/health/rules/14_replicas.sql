-- The rules on the ranks of a data-parallel PyTorch job, and on the workers of a loader.

INSERT INTO health_rules BY NAME
SELECT 'above' AS direction, 'recording' AS needs, rule AS cause, [] AS follows, *
FROM (VALUES
    (
        'replica_drift', 10, 10,
        'The number of steps since the copies of a model on all ranks last had the same weights.',
        'Local SGD averages its weights only now and then. So a warning also needs twice as many steps as any earlier '
            || 'pause, and while the job runs 1,000. A few variables may belong to one rank, so half must differ.',
        'Wrap the whole model in DistributedDataParallel and call the wrapper, and not model.module.'
    ), (
        'identical_batches', 3, 3,
        'The number of batches that were the same on all ranks, or that several workers of a loader both returned.',
        'Ranks are compared in their first 10 surveys, and must agree in all. Ranks that split one model do not count.',
        'Give each rank its own data with a DistributedSampler or its own seed, and each worker its own by '
            || 'get_worker_info().'
    )
) rules(rule, threshold, note_threshold, meaning, reason, advice);

-- Internal: finds how long the replicas of each model have differed, by a checksum of their variables' norms. A rank
-- may have skipped steps, so a checksum counts as shared if every rank has it at any step.
--   observations_table: rows of _health_observations; uses training_id, dump, worker, job, subject, measure
--   history_table: rows of _health_loss_history; uses training_id, step, loss, norm_checksum
-- Returns one row per model that two ranks or more train:
--   training_id: that of its first rank
--   training_ids: those of all its ranks
--   first_step, last_step: since when the replicas differ, and the last step that all have reached
--   longest_pause: the most steps between two earlier agreements
CREATE OR REPLACE MACRO _health_replica_agreements(observations_table, history_table) AS TABLE
WITH
models AS MATERIALIZED (
    SELECT DISTINCT list(training_id ORDER BY worker) AS training_ids
    FROM query_table(observations_table)
    WHERE measure = 'replica'
    GROUP BY dump, job, subject
    HAVING count(DISTINCT worker) > 1
),
checksums AS MATERIALIZED (
    SELECT training_ids[1] AS model_id, len(training_ids) AS rank_count, training_id, step, norm_checksum
    FROM (SELECT training_ids, unnest(training_ids) AS training_id FROM models)
    JOIN query_table(history_table) USING (training_id)
    WHERE loss IS NOT NULL AND norm_checksum IS NOT NULL
),
extents AS (
    SELECT model_id, min(own_first) AS began, min(own_last) AS last_step
    FROM (
        SELECT model_id, rank_count, training_id, min(step) AS own_first, max(step) AS own_last
        FROM checksums
        GROUP BY ALL
    )
    GROUP BY model_id, rank_count
    HAVING count(*) = rank_count
),
agreements AS (
    SELECT model_id, step, step - lag(step) OVER (PARTITION BY model_id ORDER BY step) AS pause
    FROM checksums
    SEMI JOIN (
        SELECT model_id, norm_checksum FROM checksums GROUP BY model_id, norm_checksum, rank_count
        HAVING count(DISTINCT training_id) = rank_count
    ) USING (model_id, norm_checksum)
    WHERE training_id = model_id
)
SELECT
    model_id AS training_id, training_ids, coalesce(max(step) + 1, began) AS first_step, last_step,
    coalesce(max(pause), 0) AS longest_pause
FROM extents
JOIN models ON training_ids[1] = model_id
LEFT JOIN agreements USING (model_id)
GROUP BY model_id, training_ids, began, last_step;

-- Internal: evaluates replica_drift and identical_batches.
--   observations_table: rows of _health_observations; uses all columns
--   history_table: rows of _health_loss_history; uses what _health_replica_agreements does
--   spans_table: rows of _health_variable_spans; uses training_id, step, subject, layer, norm
--   trainings_table: rows of _health_trainings; uses training_id, has_ended
-- Returns rows of _health_rule_values. Extra columns for the message:
--   spread: by what share the norm of the subject differs between ranks, in the last span of steps that they share
--   differing_count, variable_count: how many variables differ there, and of how many
--   source_count: how many ranks or workers there are
--   measure: that of the observation, for identical_batches
-- Empty unless: FROM observations_table
CREATE OR REPLACE MACRO _health_evaluate_replicas(
    observations_table, history_table, spans_table, trainings_table
) AS TABLE
WITH
drifts AS MATERIALIZED (
    FROM _health_replica_agreements(observations_table, history_table) WHERE first_step <= last_step
),
spreads AS (
    SELECT model_id, step, subject, any_value(layer) AS layer, 1 - min(norm) / nullif(max(norm), 0) AS spread
    FROM (SELECT training_id AS model_id, unnest(training_ids) AS member_id FROM drifts)
    JOIN query_table(spans_table) s ON s.training_id = member_id
    GROUP BY model_id, step, subject
    HAVING count(*) > 1
    QUALIFY step = max(step) OVER (PARTITION BY model_id)
),
widest AS (
    SELECT
        model_id AS training_id, arg_max(subject, spread) AS subject, arg_max_null(layer, spread) AS layer,
        max(spread) AS spread, count(*) FILTER (spread > 0) AS differing_count, count(*) AS variable_count
    FROM spreads
    GROUP BY model_id
),
checksums AS (
    SELECT
        dump, job, subject, rank_count, min(step) AS step, arg_min(training_id, worker) AS training_id,
        min(value) AS checksum, min(value) = max(value) AS is_identical
    FROM query_table(observations_table)
    WHERE measure = 'batch_checksum'
    GROUP BY dump, job, subject, rank_count
    HAVING count(DISTINCT worker) = rank_count
)
SELECT
    training_id, first_step AS step, 'replica_drift' AS rule, coalesce(subject, 'weights') AS subject, layer,
    last_step - first_step + 1 AS value,
    value >= 2 * longest_pause AND (has_ended OR value >= 1000) AND 2 * differing_count >= variable_count AS may_warn,
    true AS is_one_off, spread, differing_count, variable_count, len(training_ids) AS source_count,
    NULL::VARCHAR AS measure
FROM drifts
JOIN query_table(trainings_table) USING (training_id)
LEFT JOIN widest USING (training_id)
WHERE value >= longest_pause
UNION ALL BY NAME
SELECT
    arg_min(training_id, step) AS training_id, min(step) AS step, 'identical_batches' AS rule, 'ranks' AS subject,
    count(*) AS value, true AS may_warn, true AS is_one_off, rank_count AS source_count, 'batch_checksum' AS measure
FROM checksums
GROUP BY dump, job, rank_count
-- A checksum that never changes has not covered the data.
HAVING bool_and(is_identical) AND count(DISTINCT checksum) > 1
UNION ALL BY NAME
SELECT
    training_id, step, 'identical_batches' AS rule, subject, value, true AS may_warn, true AS is_one_off,
    try_cast(detail AS BIGINT) AS source_count, measure
FROM query_table(observations_table)
WHERE measure = 'repeated_batches';

-- Internal: words a finding of replica_drift or identical_batches.
--   first_row: the row that the finding is about, as a struct
CREATE OR REPLACE MACRO _health_describe_replicas(first_row) AS CASE
    WHEN first_row.rule = 'replica_drift' THEN concat(
        format(
            'The weights of the {} ranks have differed for {} steps',
            first_row.source_count, _health_format_number(first_row.value)
        ),
        format(', in {} of {} variables', first_row.differing_count, first_row.variable_count), '.',
        format(' The norm of `{}` differs by {}%.', first_row.subject, _health_format_number(100 * first_row.spread))
    )
    WHEN first_row.measure = 'batch_checksum' THEN format(
        'All {} ranks had the same batch in each of the {} steps that were compared.',
        first_row.source_count, first_row.value::BIGINT
    )
    ELSE format(
        'The {} workers of the loader of `{}` return the same batches: {} of the first few were copies.',
        first_row.source_count, first_row.subject, first_row.value::BIGINT
    )
END;
