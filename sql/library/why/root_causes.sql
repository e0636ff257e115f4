-- Looks behind the fault of an op for what the user has to change: the state that training began with, the optimizer,
-- the learning rate, or a parameter that training moved out of range.

-- Internal: gathers what a recording tells of the training that led up to each verdict.
--   faults_table: rows of _why_faults; uses id, rank, dump, run, step, timestamp, noted
--   runs_table: rows of _why_runs; uses dump, run, incident
--   growth_table: rows of _why_growth_before_failure; uses id, weight
-- Returns one row per verdict on an incident:
--   id: the verdict
--   incident_variable, keeps_bad_gradient: those facts of the incident, as in stored_incidents
--   is_update_skipped: whether the step had a bad loss or gradient and its update was left out. A bad variable that
--     only a later check finds tells nothing of the update.
--   follows_spoil: whether an earlier incident of the same process has spoiled a variable
--   has_float16_state: whether an optimizer keeps its second moment in float16
--   rate: the `lowest` positive learning rate of the later half of the steps or the last 20, the `last`, and the one
--     `at_growth`, in the step from which a weight grew. Of several optimizers, the one whose rate rose most.
--   initial_size: the norm that the op's largest variable had in the first step; for a fault in that step, infinity
--   is_moved: whether an earlier update has changed the only variable behind the op's operand
CREATE OR REPLACE MACRO _why_training_facts(faults_table, runs_table, growth_table) AS TABLE
WITH
verdicts AS MATERIALIZED (
    SELECT f.id, f.step, f.timestamp, f.noted, g.weight.start_step AS growth_step, s.part_id,
        i.variable AS incident_variable, i.keeps_bad_gradient, i.follows_spoil,
        i.trigger IN ('loss', 'gradient') AND i.step IS NOT NULL AND NOT i.was_updated AS is_update_skipped
    FROM query_table(faults_table) f
    JOIN query_table(runs_table) r USING (dump, run)
    JOIN stored_runs s USING (dump, run)
    JOIN (
        SELECT *, count(variable) OVER (PARTITION BY part_id ORDER BY incident) > (variable IS NOT NULL)::INTEGER
            AS follows_spoil
        FROM _core_numbered_incidents()
    ) i ON i.dump = f.dump AND i.incident = r.incident
    LEFT JOIN query_table(growth_table) g ON g.id = f.id
    WHERE f.rank = 1
),
-- A verdict on validation has no step, so the time decides.
earlier_vitals AS MATERIALIZED (
    SELECT v.id, v.noted, v.growth_step, m.step, m.subject, m.measure, m.value,
        coalesce(m.step < v.step, true) AS is_before, max(m.step) OVER (PARTITION BY v.id) - m.step AS steps_ago
    FROM _core_indexed_vitals() m
    JOIN verdicts v ON v.part_id = m.part_id AND coalesce(m.step <= v.step, m.timestamp <= v.timestamp)
    WHERE m.measure IN ('learning_rate', 'float16_state')
        OR m.subject IN (v.noted.largest_variable.name, v.noted.only_variable.name)
),
optimizer_rates AS (
    SELECT id,
        {
            lowest: min(value) FILTER (value > 0 AND steps_ago <= greatest(step, 20)), last: arg_max(value, step),
            at_growth: max(value) FILTER (step = growth_step)
        } AS rate
    FROM earlier_vitals
    WHERE measure = 'learning_rate'
    GROUP BY id, subject
),
rates AS (SELECT id, arg_max(rate, (rate.last / rate.lowest, rate.last)) AS rate FROM optimizer_rates GROUP BY id),
history AS (
    SELECT id,
        bool_or(measure = 'float16_state') AS has_float16_state,
        bool_or(is_before) AS has_earlier_step,
        arg_min(value, step) FILTER (measure = 'norm' AND subject = noted.largest_variable.name) AS first_norm,
        bool_or(is_before AND measure = 'update_norm' AND subject = noted.only_variable.name AND value > 0) AS is_moved
    FROM earlier_vitals
    GROUP BY id
)
SELECT id, incident_variable, is_update_skipped, keeps_bad_gradient, follows_spoil, rate,
    has_float16_state IS true AS has_float16_state,
    if(has_earlier_step, first_norm, 'infinity') AS initial_size,
    is_moved IS true AS is_moved
FROM verdicts
LEFT JOIN rates USING (id)
LEFT JOIN history USING (id);

-- Internal: decides the root cause and the kind of each origin. docs/why.md lists the causes.
--   faults_table: rows of _why_faults
--   growth_table: rows of _why_growth_before_failure
--   training_table: rows of _why_training_facts
-- Returns one row per origin, with all columns of the three tables, and:
--   earlier_steps: what to add to a step to name it by the program's own count, which goes on after a resume
--   root_fault: the column `fault` of why. It is the op's own fault unless something else led to that.
--   verdict_kind: the column `kind` of why
--   state_variable: for the kind `state`, the variable, unless the origin reads it
CREATE OR REPLACE MACRO _why_root_causes(faults_table, growth_table, training_table) AS TABLE
WITH
decided AS (
    SELECT *,
        CASE
            WHEN is_input THEN if(noted.hidden_by IS NULL, fault, 'hidden_from_loss')
            WHEN fault IN ('loaded_value', 'negative_variance', 'ignored_labels', 'masked_label') THEN fault

            -- The state was bad before training used it.
            WHEN fault = 'spoiled_variable' AND writer IS NULL AND NOT by_design AND NOT follows_spoil
                THEN if(noted.public_function = 'load_state_dict', 'loaded_value', 'initial_value')
            WHEN least(greatest(-noted.largest_variable.min, noted.largest_variable.max), coalesce(initial_size, 0))
                >= (_core_growth_factors()).uninitialised AND noted.largest_variable IS NOT NULL
                THEN 'huge_initial_value'

            -- The updates drove the weights to where the op fails.
            WHEN if(isfinite(rate.last), rate.last < 0 AND (has_diverged OR weight IS NOT NULL), phase = 'update')
                AND rate.last IS NOT NULL
                THEN 'invalid_learning_rate'
            WHEN has_float16_state AND (has_diverged OR weight IS NOT NULL OR phase = 'update')
                OR phase = 'update' AND dtype = 'float16' AND fault = 'zero_divisor'
                THEN 'float16_optimizer_state'
            WHEN has_diverged THEN if(
                rate.last >= (_core_growth_factors()).risen_rate * rate.lowest, 'rising_learning_rate', 'divergence'
            )
            WHEN jump_step IS NULL AND weight.jump_factor >= if(
                weight.variable = noted.only_variable.name,
                (_core_growth_factors()).grown, (_core_growth_factors()).weight_jump
            ) THEN 'large_update'
            WHEN is_moved AND phase = 'forward' AND (
                domain IS NOT NULL OR fault IN ('zero_divisor', 'small_divisor', 'negative_base', 'failed_check')
                OR noted.offending.role = 'probability'
            ) THEN 'unconstrained_parameter'

            -- The op's own fault, where its function tells more.
            WHEN is_overflow AND dtype <> 'float16' AND (attributes ->> 'growth_path') IS NOT NULL
                AND noted.outlier IS NULL AND weight IS NULL THEN 'growing_activations'
            WHEN noted.hidden_by IS NOT NULL THEN 'hidden_from_loss'
            WHEN fault IN ('zero_divisor', 'out_of_domain') AND dtype = 'float16' AND noted.public_function IS NOT NULL
                THEN 'float16_epsilon'
            WHEN fault = 'out_of_domain' AND domain = 'positive' AND first_input.min < -1e-3 THEN 'negative_input'
            -- The division is in the gradient of an op that has no divisor of its own, such as a norm.
            WHEN fault = 'zero_divisor' AND forward.kind = 'compute' AND forward.operands IS NULL THEN 'infinite_slope'
            ELSE fault
        END AS root_fault
    FROM query_table(faults_table)
    JOIN (SELECT dump, run, greatest(global_step - told_step, 0) AS earlier_steps FROM stored_runs) USING (dump, run)
    LEFT JOIN query_table(growth_table) USING (id)
    LEFT JOIN query_table(training_table) USING (id)
)
SELECT *,
    CASE
        WHEN root_fault IN ('divergence', 'rising_learning_rate')
            OR root_fault = 'invalid_learning_rate' AND has_diverged THEN 'divergence'
        WHEN root_fault IN ('loaded_value', 'initial_value', 'huge_initial_value', 'negative_variance') THEN 'state'
        WHEN is_input THEN 'input'
        WHEN noted.raised IS NOT NULL THEN 'error'
        ELSE 'op'
    END AS verdict_kind,
    CASE root_fault
        WHEN 'huge_initial_value' THEN noted.largest_variable.name
        WHEN 'negative_variance' THEN noted.only_variable.name
        ELSE noted.assigned_to
    END AS state_variable
FROM decided;
