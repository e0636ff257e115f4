-- Records the settling parts, and works out their runs. A run is a stretch of time within its part.

DELETE FROM stored_parts WHERE part_id IN (SELECT part_id FROM settling);
INSERT INTO stored_parts FROM settling;

CREATE OR REPLACE TEMP TABLE current_runs AS
WITH bounded AS (
    SELECT
        r.*, p.dump,
        if(row_number() OVER in_time = 1, -9223372036854775807, r.started) AS since,
        lead(r.started, 1, 9223372036854775807) OVER in_time AS until
    FROM staged_runs r JOIN settling p USING (part_id)
    WINDOW in_time AS (PARTITION BY part_id ORDER BY r.started, r.session_run_index)
)
-- A graph that was read once outlives its file, unless the user gives another.
SELECT b.* REPLACE (coalesce(b.graph_id, d.given_graph_id, earlier.graph_id) AS graph_id)
FROM bounded b
JOIN stored_dumps d USING (dump)
LEFT JOIN (
    SELECT part_id, since, any_value(graph_id) AS graph_id FROM stored_runs GROUP BY ALL
) earlier USING (part_id, since);
