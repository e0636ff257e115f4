-- Says of each loss spike of a recording whether its data or the model's state is at fault, and words that.
-- The recorder has found the spikes, by the definition in health/rules/02_loss_spike.sql.

-- Internal: formats a number for a sentence, to three digits.
--   amount: the number
CREATE OR REPLACE MACRO _spike_number(amount) AS
    if(abs(amount) BETWEEN 100 AND 999999, format('{:,}', round(amount)::BIGINT), format('{:.3g}', amount::DOUBLE));

-- Internal: formats up to 16 numbers as text, such as 'row 3' or 'rows 1, 5 and 20 more'.
--   noun: what one number counts
--   numbers: a list, in which one may repeat
CREATE OR REPLACE MACRO _spike_number_list(noun, numbers) AS concat(
    noun, if(list_unique(numbers) > 1, 's ', ' '),
    list_aggregate(list_sort(list_distinct(numbers))[:16], 'string_agg', ', '),
    if(list_unique(numbers) > 16, format(' and {:,} more', list_unique(numbers) - 16), '')
);

-- Internal: names samples: by their rows if all are known and of one dataset, and else by their positions.
--   listed: a list of structs with sample, dataset and dataset_index
CREATE OR REPLACE MACRO _spike_sample_names(listed) AS if(
    list_unique([one.dataset FOR one IN listed]) <= 1
        AND list_bool_and([one.dataset_index IS NOT NULL FOR one IN listed]),
    concat(
        _spike_number_list('row', [one.dataset_index FOR one IN listed]),
        ' of the dataset', ' `' || list_any_value([one.dataset FOR one IN listed]) || '`'
    ),
    _spike_number_list('sample', [one.sample FOR one IN listed])
);

-- Internal: the sentence that says what is at fault.
--   facts: a row of _spike_facts
CREATE OR REPLACE MACRO _spike_fault_sentence(facts) AS CASE facts.fault
    WHEN 'spike_rows' THEN format(
        'The data is at fault: {} of its {} samples {} {}% of the excess loss: {}.',
        len(facts.culprits), facts.sample_count, if(len(facts.culprits) = 1, 'holds', 'hold'),
        round(100 * facts.culprit_share)::INTEGER, _spike_sample_names(facts.culprits)
    )
    WHEN 'spike_batch' THEN concat(
        'The data is at fault: no update before this batch was unusual',
        format(', and {} of its {} samples are worse than usual', facts.worse_count, facts.sample_count), '.'
    )
    ELSE concat(
        'The state is at fault: ',
        CASE WHEN facts.worse_count = facts.sample_count
            THEN 'every sample is worse than usual, after '
            ELSE coalesce(
                format('{} of {} samples are worse than usual, after ', facts.worse_count, facts.sample_count),
                'it follows '
            )
        END,
        format('the update of step {}.', facts.suspect_step + facts.step_offset),
        ' That was ' || _spike_number(facts.update_factor) || ' times the usual size.',
        format(' It moved `{}` most, by {}% of its norm.', facts.layer, _spike_number(100 * facts.layer_change))
    )
END;

-- Internal: the sentences on the learning rate and the gradient of the update that is at fault.
--   facts: a row of _spike_facts
CREATE OR REPLACE MACRO _spike_update_sentences(facts) AS concat_ws(
    ' ',
    CASE facts.has_rate_jumped
        WHEN true THEN format(
            'The learning rate of `{}` jumped from {} to {}.',
            facts.optimizer, _spike_number(facts.rate_before), _spike_number(facts.rate)
        )
        WHEN false THEN 'The learning rate did not jump.'
    END,
    CASE facts.has_gradient_jumped
        WHEN true
            THEN format('The gradient of `{}` was {} times ', facts.variable, _spike_number(facts.gradient_factor))
        WHEN false THEN 'No gradient of the backward pass was far above '
    END || if(facts.has_second_moment, 'the root of Adam''s second moment.', 'its usual size.')
);

-- Internal: the sentence that says whether the loss came back.
--   facts: a row of _spike_facts
CREATE OR REPLACE MACRO _spike_recovery_sentence(facts) AS CASE
    WHEN facts.steps_to_recover IS NOT NULL
        THEN format('The loss came back after {}.', _core_count_with_noun(facts.steps_to_recover, 'step', 'steps'))
    WHEN facts.later_steps > 0 THEN format(
        'The loss has not come back: {} later it is about {}.',
        _core_count_with_noun(facts.later_steps, 'step', 'steps'), _spike_number(facts.final_loss)
    )
    ELSE 'No step has followed.'
END;

-- Internal: what to change.
--   facts: a row of _spike_facts
CREATE OR REPLACE MACRO _spike_cure(facts) AS concat_ws(
    ' ',
    CASE facts.fault
        WHEN 'spike_rows' THEN 'Look for a wrong label, a wrong unit or a placeholder there, and repair or drop it.'
        WHEN 'spike_batch' THEN 'Look at the source of that batch, and at the code that loads and collates it.'
        WHEN 'spike_learning_rate' THEN 'Check the schedule of the learning rate.'
        WHEN 'spike_gradient' THEN format(
            'Clip the gradients{}, and look at the batch of step {}.',
            if(facts.has_second_moment, ' or lower beta2', ''), facts.suspect_step + facts.step_offset
        )
        ELSE 'Lower the learning rate, or clip the gradients.'
    END,
    CASE WHEN facts.steps_to_recover IS NULL AND facts.later_steps >= 100 THEN format(
        'Resume from a checkpoint of step {} or earlier.',
        if(facts.at_fault = 'state', facts.suspect_step, facts.step) + facts.step_offset
    ) END
);

-- Internal: gathers what is known of each spike, and decides what is at fault. A spike after a large update is the
-- state's fault, unless a few rows hold it and the next loss is as usual. So is one that gets worse, if the updates had
-- begun to grow.
--   wanted_dump: a dump's name, or NULL for all
--   wanted_incident: an incident's number, or NULL for all
-- Returns one row per spike, with all columns of _spike_incidents, _spike_culprits, _spike_recoveries and
-- _spike_updates, and:
--   fault: spike_rows, spike_batch, spike_learning_rate, spike_gradient or spike_update
--   at_fault: data or state
--   has_rate_jumped, has_gradient_jumped: in the step suspect_step; NULL if that is not known
--   step_offset: what to add to a step for the number that messages give
CREATE OR REPLACE MACRO _spike_facts(wanted_dump, wanted_incident) AS TABLE
WITH
spike_incidents AS MATERIALIZED (FROM _spike_incidents(wanted_dump, wanted_incident)),
spike_losses AS MATERIALIZED (FROM _spike_losses('spike_incidents')),
spike_samples AS (FROM _spike_sample_losses('spike_incidents', 'spike_losses'))
SELECT
    i.* EXCLUDE (variable), c.* EXCLUDE (part_id, number), r.* EXCLUDE (part_id, number), u.* EXCLUDE (part_id, number),
    greatest(i.step, i.global_step) - i.step AS step_offset,
    rate >= (_core_growth_factors()).risen_rate * rate_before AS has_rate_jumped,
    gradient_factor >= 5 AS has_gradient_jumped,
    CASE
        WHEN update_step IS NULL THEN if(has_got_worse AND update_factor >= 2, 'state', 'data')
        WHEN culprits IS NOT NULL AND steps_to_recover = 1 AND has_rate_jumped IS NOT true THEN 'data'
        ELSE 'state'
    END AS at_fault,
    CASE
        WHEN at_fault = 'data' THEN if(culprits IS NULL, 'spike_batch', 'spike_rows')
        WHEN has_rate_jumped THEN 'spike_learning_rate'
        WHEN has_gradient_jumped THEN 'spike_gradient'
        ELSE 'spike_update'
    END AS fault
FROM spike_incidents i
LEFT JOIN _spike_culprits('spike_samples') c USING (part_id, number)
LEFT JOIN _spike_recoveries('spike_incidents', 'spike_losses') r USING (part_id, number)
LEFT JOIN _spike_updates('spike_incidents') u USING (part_id, number);

-- Internal: words the facts of each spike.
--   wanted_dump: a dump's name, or NULL for all
--   wanted_incident: an incident's number, or NULL for all
-- Returns one row per spike, with all columns of _spike_facts, those about the innocent side set to NULL, and:
--   cause, evidence, cure: as in why
CREATE OR REPLACE MACRO _spike_diagnoses(wanted_dump, wanted_incident) AS TABLE
SELECT
    f.* REPLACE (
        if(at_fault = 'data', culprits, NULL) AS culprits,
        if(at_fault = 'state', suspect_step, NULL) AS update_step,
        if(at_fault = 'state', layer, NULL) AS layer
    ),
    rtrim(_core_incident_symptom(f_incident) || ' ' || _spike_fault_sentence(f), '.') AS cause,
    concat_ws(' ', nullif(if(at_fault = 'state', _spike_update_sentences(f), ''), ''), _spike_recovery_sentence(f))
        AS evidence,
    _spike_cure(f) AS cure
FROM _spike_facts(wanted_dump, wanted_incident) f
JOIN stored_incidents f_incident USING (part_id, number);

-- Internal: gives the row of why for a spike.
--   wanted_dump: a dump's name, or NULL for all
--   wanted_incident: an incident's number. With NULL there are no rows, since a spike does no harm in the sense of why.
-- Returns at most one row per dump, with these columns of why:
--   dump, kind, fault, cause, evidence, cure, caveat, run, step, global_step, epoch, batch, worker, incident, outcome,
--   layer, variable, sample, dataset_index
-- and culprits, as in _spike_culprits.
CREATE OR REPLACE MACRO _spike_verdicts(wanted_dump, wanted_incident) AS TABLE
SELECT
    d.dump, 'spike' AS kind, fault, cause, evidence, cure, not_replayed AS caveat,
    d.run, step, global_step, epoch, batch, worker, d.incident, outcome,
    layer,
    if(fault = 'spike_gradient', variable, NULL) AS variable,
    culprits[1].sample AS sample,
    culprits[1].dataset_index AS dataset_index,
    culprits
FROM _spike_diagnoses(wanted_dump, coalesce(wanted_incident, -1)) d;

-- One row per loss spike of a recording, with what is at fault.
--   dump: by default every dump
-- Returns dump, incident, worker, step, loss, usual_loss, at_fault (data or state), fault, culprits (the samples that
-- hold the excess loss, if a few do), update_step and layer (of the update that is at fault), steps_to_recover (NULL if
-- the loss has not come back), and message.
-- Example: SELECT step, at_fault, unnest(culprits).dataset_index AS bad_row FROM spikes();
CREATE OR REPLACE MACRO spikes(dump := NULL) AS TABLE
SELECT
    d.dump, incident, worker, step, loss, usual_loss, at_fault, fault, culprits, update_step, layer, steps_to_recover,
    concat(cause, '. ', evidence) AS message
FROM _spike_diagnoses(dump::VARCHAR, NULL::INTEGER) d
ORDER BY 1, 2;
