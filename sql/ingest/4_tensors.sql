-- Stores the new runs and their tensors. It gives each row of tensors_with_runs its series and its occurrence. That
-- view is a stream, which is read once for each statement that needs it and is never held in memory.

INSERT INTO stored_layouts
SELECT * EXCLUDE (is_first) FROM staged_layouts ANTI JOIN stored_layouts USING (layout_id) WHERE is_first = 1;

-- Files from before TensorFlow 1.3 name no device. The graph supplies it, if only one device has the node.
INSERT INTO stored_series
WITH new_pairs AS (
    SELECT layout_id, graph_id FROM tensors_with_runs JOIN new_runs USING (run_id)
    EXCEPT SELECT layout_id, graph_id FROM stored_series
)
SELECT
    (SELECT coalesce(max(series_id), 0) FROM stored_series) + row_number() OVER (),
    u.layout_id, u.graph_id,
    if(count(n.device) = 1, any_value(n.device), any_value(l.device)),
    if(min(n.op_type) = max(n.op_type), min(n.op_type), NULL)
FROM stored_nodes n RIGHT JOIN (stored_layouts l JOIN new_pairs u USING (layout_id))
    ON n.graph_id = u.graph_id AND n.node_name = l.node_name AND l.device IN (n.device, '')
GROUP BY u.layout_id, u.graph_id;

-- The series of the new runs' graphs. key_id numbers their watch keys, each on its device.
CREATE OR REPLACE TEMP TABLE new_series AS
SELECT
    s.*, l.node_name, l.output_slot, l.debug_op, l.stamped,
    w.lower_bound, w.upper_bound, w.mute_if_healthy,
    dense_rank() OVER (ORDER BY s.device, l.node_name, l.output_slot, l.debug_op)::INTEGER AS key_id
FROM watches w RIGHT JOIN (
    stored_layouts l JOIN (
        FROM stored_series s SEMI JOIN new_runs r ON r.graph_id IS NOT DISTINCT FROM s.graph_id
    ) s USING (layout_id)
) ON w.graph_id = s.graph_id AND w.device = s.device AND w.node_name = l.node_name
    AND w.output_slot = l.output_slot AND w.debug_op = l.debug_op;

CREATE OR REPLACE TEMP VIEW keyed_tensors AS
SELECT t.* EXCLUDE (part_id, layout_id), s.series_id, s.key_id, s.lower_bound, s.upper_bound
FROM tensors_with_runs t
JOIN (SELECT run_id, coalesce(graph_id, -1) AS graph_id FROM new_runs) r USING (run_id)
JOIN new_series s ON s.layout_id = t.layout_id AND coalesce(s.graph_id, -1) = r.graph_id;

-- Counts the tensors of each run in blocks of 64 keys. Each key sets one bit, so a key repeats in a block that has more
-- tensors than bits. Counting each key separately would take 64 times as many groups.
CREATE OR REPLACE TEMP TABLE tensor_counts AS
SELECT
    run_id,
    key_id >> 6 AS block,
    min(timestamp) AS t0,
    count(*) AS tensor_count,
    count(*) FILTER (NOT measured) AS unmeasured_count,
    count(*) > bit_count(bit_or(1::UBIGINT << (key_id & 63)::UBIGINT)) AS has_repeats
FROM keyed_tensors
GROUP BY ALL;

INSERT INTO stored_tensors BY NAME
WITH
-- Outside loops every occurrence is 0, so only the blocks with repeats are sorted.
repeated AS (
    SELECT staged_id,
        row_number() OVER (PARTITION BY k.run_id, key_id ORDER BY timestamp, collision, file_offset) - 1 AS occurrence
    FROM keyed_tensors k
    JOIN (FROM tensor_counts WHERE has_repeats) t ON t.run_id = k.run_id AND t.block = k.key_id >> 6
    QUALIFY occurrence > 0
),
-- A numeric summary counts finite values beyond its bounds as infinite. If its minimum or maximum shows such values,
-- the affected statistics become NULL.
corrected AS (
    SELECT * EXCLUDE (staged_id, key_id, lower_bound, upper_bound) REPLACE (
        coalesce(occurrence, 0) AS occurrence,
        if(min <= lower_bound, NULL, neg_inf_count) AS neg_inf_count,
        if(max >= upper_bound, NULL, pos_inf_count) AS pos_inf_count,
        if((lower_bound >= 0 AND min <= 0) OR (upper_bound <= 0 AND max >= 0), NULL, zero_count) AS zero_count,
        if(min <= lower_bound OR max >= upper_bound, NULL, l2_norm) AS l2_norm
    )
    FROM keyed_tensors LEFT JOIN repeated USING (staged_id)
)
SELECT * REPLACE (coalesce(has_inf_or_nan, nan_count > 0 OR pos_inf_count > 0 OR neg_inf_count > 0) AS has_inf_or_nan)
FROM corrected;

INSERT INTO stored_runs BY NAME
SELECT r.*, t.t0, coalesce(t.tensor_count, 0) AS tensor_count, coalesce(t.unmeasured_count, 0) AS unmeasured_count
FROM new_runs r
LEFT JOIN (
    SELECT run_id, min(t0) AS t0, sum(tensor_count) AS tensor_count, sum(unmeasured_count) AS unmeasured_count
    FROM tensor_counts GROUP BY run_id
) t USING (run_id);

-- A new run may come before older ones, so all runs of the dump are numbered again.
UPDATE stored_runs SET run = numbered.run
FROM (
    SELECT run_id, row_number() OVER (
        ORDER BY coalesce(r.started, r.t0), r.session_run_index, p.directory, p.part_name, r.since
    ) - 1 AS run
    FROM stored_runs r JOIN stored_parts p USING (part_id)
    WHERE r.dump IN (SELECT dump FROM finished_parts)
) numbered
WHERE stored_runs.run_id = numbered.run_id AND stored_runs.run IS DISTINCT FROM numbered.run;
