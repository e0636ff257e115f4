-- The incidents of recordings: the occasions on which a NaN, an infinity, an error or a loss spike showed in a
-- training. The recorder stores facts about each, and only this file derives outcomes from them.

-- Internal: the outcome of an incident: spoiled, recovered, skipped or finite.
--   facts: a row of stored_incidents
CREATE OR REPLACE MACRO _core_incident_outcome(facts) AS CASE
    -- A variable turned bad, or the training came to a halt.
    WHEN facts.variable IS NOT NULL OR facts.halt IS NOT NULL THEN if(facts.is_ongoing, 'spoiled', 'recovered')
    -- A precision is 0/0 until something is predicted, so a metric other than a loss counts only if it stays bad.
    WHEN facts.trigger = 'metric' THEN if(facts.is_loss OR facts.is_ongoing, 'recovered', 'skipped')
    -- No loss or gradient was NaN or infinite.
    WHEN facts.value IS NULL THEN 'finite'
    WHEN facts.was_updated THEN 'recovered'
    ELSE 'skipped'
END;

-- Internal: whether an outcome fails why --check.
--   outcome_name: a result of _core_incident_outcome
CREATE OR REPLACE MACRO _core_is_harmful_outcome(outcome_name) AS outcome_name IN ('spoiled', 'recovered');

-- Internal: what to say after a step's number, which is greatest(step, global_step); NULL in an ordinary fresh job.
--   facts: has step, global_step and may_be_resumed, as in stored_incidents
CREATE OR REPLACE MACRO _core_step_count_note(facts) AS CASE
    WHEN facts.global_step > facts.step THEN facts.step || ' since this start'
    WHEN facts.global_step < facts.step THEN facts.global_step || ' by the count of its optimizer'
    WHEN facts.global_step IS NULL AND facts.step IS NOT NULL AND facts.may_be_resumed THEN 'counted from this start'
END;

-- Internal: the sentence that says when an incident began, and what showed first.
--   facts: a row of stored_incidents
CREATE OR REPLACE MACRO _core_incident_symptom(facts) AS concat(
    CASE
        WHEN facts.trigger = 'error' AND facts.origin IS NULL
        THEN 'After ' || _core_count_with_noun(greatest(facts.step, facts.global_step), 'step', 'steps')
        WHEN facts.step IS NULL THEN 'Outside any training step'
        ELSE 'In step ' || greatest(facts.step, facts.global_step)
    END,
    ' (' || _core_step_count_note(facts) || ')',
    ' of worker ' || facts.worker,
    CASE facts.trigger
        WHEN 'loss' THEN ' the loss is ' || facts.value
        WHEN 'gradient' THEN ' a gradient is ' || facts.value
        WHEN 'metric' THEN if(facts.is_loss, ' a loss is ', ' a metric is ') || facts.value
        WHEN 'stall' THEN ' loss scaling skips the update'
        WHEN 'spike' THEN format(' the loss spikes to {:.3g}, from about {:.3g}', facts.loss, facts.usual_loss)
        WHEN 'guard' THEN ' the program refuses a value'
        WHEN 'error' THEN ' the program died of ' || rtrim(facts.error, '.:')
        ELSE coalesce(format(' `{}` turns {}', facts.variable, facts.variable_value), ' there is a ' || facts.trigger)
    END,
    ', from ' || facts.origin, '.'
);

-- Internal: the sentences that say what came of an incident; empty if there is nothing to say.
--   facts: a row of stored_incidents
CREATE OR REPLACE MACRO _core_incident_consequence(facts) AS concat_ws(
    ' ',
    if(facts.trigger IN ('weight', 'state'), NULL, 'It spoils `' || facts.variable || '`.'),
    CASE
        WHEN facts.trigger IN ('error', 'spike') THEN NULL
        WHEN facts.halt = 'error' THEN 'The program died of ' || coalesce(rtrim(facts.error, '.:'), 'it') || '.'
        WHEN facts.halt = 'exit' THEN 'The program ended its training there.'
        WHEN facts.halt = 'stall' THEN if(facts.is_ongoing, 'Training has stalled.', 'Training stalled for a while.')
        WHEN facts.variable IS NOT NULL
        THEN if(facts.is_ongoing, 'The state is still bad.', 'The program rolled back, or went on with another model.')
        WHEN facts.trigger = 'metric'
        THEN if(facts.is_ongoing, 'It is still bad at its last reading.', 'It was finite again later.')
        WHEN facts.was_updated THEN 'The update was applied, and the state stayed finite.'
        ELSE 'The update was left out.'
    END,
    if(facts.keeps_bad_gradient, 'The bad gradients were not cleared, so later steps inherit them.', NULL),
    if(facts.repeats > 0, format('It showed {} more.', _core_count_with_noun(facts.repeats, 'time', 'times')), NULL)
);

-- Internal: the sentences that say what happened in an incident, and what came of it.
--   facts: a row of stored_incidents
CREATE OR REPLACE MACRO _core_incident_message(facts) AS
rtrim(_core_incident_symptom(facts) || ' ' || _core_incident_consequence(facts));

-- Internal: adds to each stored incident its number and its outcome.
-- Returns one row per incident, with all columns of stored_incidents, and:
--   dump, incident, outcome, run: as in incidents
--   part_name: the prefix of the file names of the incident's process
--   severity_rank: orders the outcomes, from 1 for the most severe
CREATE OR REPLACE MACRO _core_numbered_incidents() AS TABLE
SELECT
    i.*, p.dump, p.part_name, r.run,
    (row_number() OVER (PARTITION BY p.dump ORDER BY i.timestamp, i.part_id, i.number) - 1)::INTEGER AS incident,
    _core_incident_outcome(i) AS outcome,
    list_position(['spoiled', 'recovered', 'skipped', 'finite'], outcome) AS severity_rank
FROM stored_incidents i
JOIN stored_parts p USING (part_id)
LEFT JOIN stored_runs r ON r.part_id = i.part_id AND r.graph_files[1] = i.ops_file;

-- Internal: adds to each incident its message, which takes longer to plan than all the rest.
-- Returns one row per incident, with all columns of _core_numbered_incidents, and:
--   message: as in incidents
CREATE OR REPLACE MACRO _core_incidents_with_facts() AS TABLE
SELECT *, _core_incident_message(i) AS message FROM _core_numbered_incidents() i;

-- Internal: lists the incidents that the user should be told of. While the job runs, an incident may be withdrawn until
-- it has been replayed, and a bad metric may yet turn out to be harmless.
--   wanted_dump: a dump's name
--   has_ended: whether the recording has ended
-- Returns one row per incident that no other worker has caused:
--   dump, incident
--   event_key: equal for the spikes that one update causes on several ranks. It changes if an incident turns severe.
CREATE OR REPLACE MACRO _core_incident_events(wanted_dump, has_ended) AS TABLE
SELECT
    i.dump, incident,
    coalesce(
        'update/' || update_step, concat(part_name, '/', number, if(coalesce(variable, halt) IS NULL, '', '/severe'))
    ) AS event_key
FROM _core_numbered_incidents() i
WHERE i.dump = wanted_dump AND NOT is_from_peer AND (
    has_ended OR trigger = 'spike'
    OR ((run IS NOT NULL OR not_replayed IS NOT NULL) AND (trigger <> 'metric' OR is_loss))
);

-- One row per occasion on which something went wrong in a recording. Repeats of one cause share a row.
CREATE OR REPLACE VIEW incidents AS
SELECT
    i.dump,
    i.incident,  -- The incident's number within its dump, from 0 in time order.
    worker, step, epoch, batch, trigger,
    outcome,  -- spoiled or recovered, which fail why --check; skipped; or finite, for a loss spike.
    repeats,
    i.run,  -- The run that was replayed for it, or that holds the batch of a spike; NULL if there is none.
    message,  -- What happened, and what came of it.
    global_step  -- The program's own count of earlier steps, across resumes; NULL if it is not known.
FROM _core_incidents_with_facts() i;
