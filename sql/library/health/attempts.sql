-- Joins the attempts of a resumed job into one history, for trend and the report.
--
-- An attempt is one process of a recording. A job that is started again gets a new recording, which replaces the last.
-- If it resumes from a checkpoint, its history goes on from the attempt that wrote the checkpoint, by global_step.

-- Internal: lists the processes that have vitals, with the range of their global steps.
-- Returns one row per process:
--   dump, part_id, worker
--   requested: the directory that its job asked for
--   began, ended: the timestamps of its first and last step
--   first_step, last_step: the global step of its first step, and its greatest; NULL if not known
--   is_ahead: whether a global step is greater than the count since its start
--   most_lost_steps: how many steps may follow its last one unrecorded: 5 seconds' worth if it was killed, and else 0
CREATE OR REPLACE MACRO _health_processes() AS TABLE
WITH
extents AS (
    SELECT part_id, min(timestamp) AS began, max(timestamp) AS ended,
        arg_min_null(global_step, step) AS first_step,
        max(global_step) AS last_step,
        bool_or(global_step > step) IS true AS is_ahead
    FROM stored_vitals
    GROUP BY part_id
),
unfinished AS (
    SELECT part_id FROM stored_problems JOIN _core_problem_kinds USING (kind) WHERE effect = 'end_missing'
)
SELECT p.dump, part_id, worker, requested, began, ended, first_step, last_step, is_ahead,
    if(part_id IN (FROM unfinished), 5e6 * (last_step - first_step) / greatest(ended - began, 1), 0) AS most_lost_steps
FROM extents
JOIN stored_parts p USING (part_id)
LEFT JOIN (SELECT part_id, min(worker) AS worker FROM stored_gauges GROUP BY part_id) USING (part_id)
LEFT JOIN (
    SELECT parts.dump, min(requested) AS requested FROM stored_recordings JOIN stored_parts parts USING (part_id)
    GROUP BY parts.dump
) r ON r.dump = p.dump;

-- Internal: finds the attempt that each resumed process goes on from. That is the latest earlier one of the same job
-- that reached the step of the checkpoint, and whose variables had the same norms there.
--   processes_table: rows of _health_processes; uses all columns
-- Returns one row per process that has such an attempt:
--   part_id, earlier_part_id
CREATE OR REPLACE MACRO _health_resumptions(processes_table) AS TABLE
WITH
candidates AS MATERIALIZED (
    SELECT later.part_id, earlier.part_id AS earlier_part_id, earlier.began, later.first_step AS resumed_step,
        least(earlier.last_step, later.first_step) AS nearest_step
    FROM query_table(processes_table) later
    JOIN query_table(processes_table) earlier
        ON earlier.worker IS NOT DISTINCT FROM later.worker AND earlier.ended < later.began
        AND earlier.first_step < later.first_step
        AND earlier.last_step + 1 + earlier.most_lost_steps >= later.first_step
    WHERE earlier.dump = later.dump OR earlier.requested = later.requested
),
variable_positions AS MATERIALIZED (
    SELECT part_id, sheet_id, subject,
        max(position) FILTER (measure = 'norm') AS norm_position,
        max(position) FILTER (measure = 'update_norm') AS update_position
    FROM stored_gauges
    GROUP BY ALL
    HAVING norm_position IS NOT NULL
),
norms_after AS (
    SELECT c.part_id, earlier_part_id, c.began, subject, arg_min(readings[norm_position], step) AS norm_after
    FROM candidates c
    JOIN stored_vitals v ON v.part_id = c.part_id AND v.global_step = resumed_step
    JOIN variable_positions g ON g.part_id = v.part_id AND g.sheet_id = v.sheet_id
    GROUP BY ALL
),
-- Models that take turns are not measured in every step, so a few steps are looked at. A norm can have changed by as
-- much as the updates in between, and by rounding in the checkpoint.
norms_before AS (
    SELECT c.part_id, earlier_part_id, subject,
        arg_max(readings[norm_position], (global_step, -step)) AS norm_before,
        0.01 * norm_before + (2 * min(resumed_step - global_step) + 1) * coalesce(
            max(readings[update_position]) FILTER (isfinite(readings[update_position])), 0.01 * norm_before
        ) AS tolerance
    FROM candidates c
    JOIN stored_vitals v ON v.part_id = earlier_part_id AND v.global_step BETWEEN nearest_step - 9 AND nearest_step
    JOIN variable_positions g ON g.part_id = v.part_id AND g.sheet_id = v.sheet_id
    GROUP BY c.part_id, earlier_part_id, subject
),
matches AS (
    SELECT part_id, earlier_part_id, began
    FROM norms_after
    LEFT JOIN norms_before USING (part_id, earlier_part_id, subject)
    GROUP BY ALL
    HAVING count(*) FILTER (isfinite(norm_before) AND abs(norm_after - norm_before) <= tolerance) >= 0.9 * count(*)
)
SELECT part_id, arg_max(earlier_part_id, began) AS earlier_part_id FROM matches GROUP BY part_id;

-- Internal: lists the attempts that make up the history of each recording: its own processes, and those that they go
-- on from.
--   dumps_table: rows of _health_selected_dumps; uses dump
-- Returns one row per dump and attempt:
--   dump: the dump whose history it is
--   attempt, part_id: the dump and the part that hold the attempt
--   first_step: its first global step
--   until_step: the global step from which a later attempt counts in its place; NULL if none does
--   counts_globally: whether its steps go by global_step, because it was resumed or is itself a resumption
CREATE OR REPLACE MACRO _health_attempts(dumps_table) AS TABLE
WITH RECURSIVE
all_processes AS MATERIALIZED (FROM _health_processes()),
all_resumptions AS MATERIALIZED (FROM _health_resumptions('all_processes')),
ancestors(of_dump, own_part_id, part_id) AS (
    SELECT p.dump, part_id, part_id FROM all_processes p SEMI JOIN query_table(dumps_table) d ON d.dump = p.dump
    UNION
    SELECT of_dump, own_part_id, earlier_part_id FROM ancestors JOIN all_resumptions USING (part_id)
),
-- The attempts of one history share their first attempt.
members AS MATERIALIZED (
    SELECT DISTINCT of_dump, p.dump AS attempt, part_id, began, first_step, is_ahead,
        arg_min(part_id, began) OVER (PARTITION BY own_part_id) AS first_part_id
    FROM ancestors
    JOIN all_processes p USING (part_id)
)
SELECT m.of_dump AS dump, m.attempt, m.part_id, m.first_step, min(later.first_step) AS until_step,
    until_step IS NOT NULL OR m.is_ahead AS counts_globally
FROM members m
LEFT JOIN members later
    ON later.of_dump = m.of_dump AND later.first_part_id = m.first_part_id AND later.began > m.began
GROUP BY m.of_dump, m.attempt, m.part_id, m.first_step, m.is_ahead;

-- Internal: gives the vitals of the steps that count in each history. Where attempts overlap, the later one counts.
--   attempts_table: rows of _health_attempts; uses dump, part_id, first_step, until_step, counts_globally
-- Returns one row per recorded step:
--   dump, counts_globally: as in attempts_table
--   part_id, sheet_id, readings, timestamp: as in stored_vitals
--   step: its place in the history, which in the last attempt is the number that why shows. Several recorded steps may
--     share one.
CREATE OR REPLACE MACRO _health_joined_steps(attempts_table) AS TABLE
SELECT a.dump, counts_globally, part_id, sheet_id, readings, timestamp,
    if(
        until_step IS NULL, greatest(v.step, coalesce(global_step, v.step + first_step)), global_step
    )::INTEGER AS step
FROM stored_vitals v
JOIN query_table(attempts_table) a USING (part_id)
WHERE until_step IS NULL OR global_step < until_step;

-- Internal: gives the measures of each dump's whole history. It differs from _health_measures_of only for a resumed
-- job. Of several values at one global step it keeps the greatest, where NaN is greatest of all.
--   dumps_table: rows of _health_selected_dumps; uses dump
--   dumped_table: rows of _health_dumped_measures; uses all columns
-- Returns one row per step, subject and measure that has a value:
--   dump, worker, step, subject, measure, value, layer
CREATE OR REPLACE MACRO _health_joined_measures(dumps_table, dumped_table) AS TABLE
WITH
asked_attempts AS MATERIALIZED (FROM _health_attempts(dumps_table)),
recorded_values AS NOT MATERIALIZED (
    SELECT s.dump, worker, step, subject, measure, readings[position]::DOUBLE AS value, layer, counts_globally
    FROM _health_joined_steps('asked_attempts') s
    JOIN stored_gauges USING (part_id, sheet_id)
)
SELECT d.dump, worker, step, subject, measure, value, layer FROM query_table(dumped_table) d WHERE value IS NOT NULL
UNION ALL
SELECT * EXCLUDE (counts_globally) FROM recorded_values WHERE NOT counts_globally
UNION ALL
SELECT r.dump, worker, step, subject, measure, max(value), layer FROM recorded_values r WHERE counts_globally
GROUP BY ALL;
