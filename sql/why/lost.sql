-- In a run with losses, a watched tensor that has no row may have been lost. Elsewhere it was dead, or muted.
-- Reads the variable why_run_id.

DELETE FROM why_lost;

INSERT INTO why_lost
SELECT graph_id, device, node_name, output_slot FROM watches
WHERE NOT mute_if_healthy AND graph_id = (SELECT graph_id FROM why_runs WHERE run_id = getvariable('why_run_id'))
    AND getvariable('why_run_id') IN (SELECT run_id FROM stored_problems WHERE severity = 'loss')
EXCEPT
SELECT graph_id, device, node_name, output_slot FROM why_series
WHERE series_id IN (SELECT series_id FROM stored_tensors WHERE run_id = getvariable('why_run_id'));
