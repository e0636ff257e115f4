-- Turns a question to why into the runs that it is about. In a recording, that means choosing one incident.

-- Internal: chooses, for each dump, the incident that why explains: the wanted one, or else the most severe that does
-- harm. Ties go to a worker that made the bad value over one that only received it, and then to the earliest incident.
--   wanted_tensor: the tensor to trace, or NULL. With a tensor, no incident is chosen.
--   wanted_dump: a dump's name, or NULL
--   wanted_run: a run's number, or NULL
--   wanted_incident: an incident's number, or NULL
-- Returns at most one row per dump, with all columns of _core_numbered_incidents.
CREATE OR REPLACE MACRO _why_chosen_incidents(wanted_tensor, wanted_dump, wanted_run, wanted_incident) AS TABLE
SELECT DISTINCT ON (i.dump) i.*
FROM _core_numbered_incidents() i
WHERE wanted_tensor IS NULL
    AND _core_is_selected_dump(i.dump, wanted_dump)
    AND (wanted_run IS NULL OR i.run = wanted_run)
    AND if(wanted_incident IS NULL, _core_is_harmful_outcome(i.outcome), i.incident = wanted_incident)
ORDER BY i.dump, i.severity_rank, i.is_from_peer, i.incident;

-- Internal: lists the runs of the dumps that a question is about, and marks those in which a trace may start.
-- An incident that the database does not have is an error.
--   wanted_tensor: the tensor to trace, or NULL
--   wanted_dump: a dump's name, or NULL
--   wanted_run: a run's number, or NULL
--   wanted_incident: an incident's number, or NULL
-- Returns one row per run, with all columns of _core_selected_runs, and:
--   incident, outcome, halt: those of the dump's chosen incident; NULL if it has none
--   is_traced: whether a trace may start in the run. In a recording that is only the run of the chosen incident, unless
--     a tensor is asked about.
CREATE OR REPLACE MACRO _why_runs_to_explain(wanted_tensor, wanted_dump, wanted_run, wanted_incident) AS TABLE
SELECT r.*, i.incident, i.outcome, i.halt,
    r.is_asked AND CASE
        WHEN r.asked_tensor IS NOT NULL THEN true
        WHEN wanted_incident IS NOT NULL OR i.incident IS NOT NULL THEN (r.run = i.run AND i.trigger <> 'spike') IS true
        ELSE r.run_id NOT IN (SELECT run_id FROM stored_runs SEMI JOIN stored_recordings USING (part_id))
    END AS is_traced
FROM _core_selected_runs(wanted_tensor, wanted_dump, wanted_run) r
LEFT JOIN _why_chosen_incidents(wanted_tensor, wanted_dump, wanted_run, wanted_incident) i ON i.dump = r.dump
QUALIFY CASE
    WHEN wanted_incident IS NULL OR count(i.incident) OVER () > 0 THEN true
    ELSE error('The database has no incident ' || wanted_incident || '. The view incidents lists those that it has.')
END;

-- Internal: describes the incident that why explains, using only what the recorder noted. why returns this row when the
-- trace finds no origin.
--   wanted_tensor: the tensor to trace, or NULL
--   wanted_dump: a dump's name, or NULL
--   wanted_run: a run's number, or NULL
--   wanted_incident: an incident's number, or NULL
-- Returns one row per chosen incident that is no spike, with these columns of why:
--   dump, kind, cause, caveat, made, step, epoch, batch, worker, variable, incident, outcome, global_step
CREATE OR REPLACE MACRO _why_incidents_without_origin(wanted_tensor, wanted_dump, wanted_run, wanted_incident) AS TABLE
SELECT i.dump,
    if(i.trigger IN ('error', 'guard'), 'error', 'unknown') AS kind,
    rtrim(_core_incident_message(i), '.') AS cause,
    i.not_replayed AS caveat,
    coalesce(i.value, i.variable_value) AS made,
    i.step, i.epoch, i.batch, i.worker, i.variable, i.incident, i.outcome, i.global_step
FROM _why_chosen_incidents(wanted_tensor, wanted_dump, wanted_run, wanted_incident) i
WHERE i.trigger <> 'spike';
