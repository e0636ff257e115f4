-- A run that was reopened has left its id free, or has another's.

DELETE FROM run_signs WHERE run_id NOT IN (SELECT run_id FROM stored_runs ANTI JOIN new_runs USING (run_id));
INSERT INTO run_signs FROM signs_of('new_runs');
