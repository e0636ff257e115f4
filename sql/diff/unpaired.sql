-- What only one side dumped: whole runs, whole nodes, and further tensors (turns of a loop, outputs) of shared nodes.
WITH sides(side, side_dump, side_run, shift) AS (
    VALUES ('a', $dump_a, $run_a::INTEGER, 0), ('b', $dump_b, $run_b::INTEGER, $shift)
),
steps AS (
    SELECT s.side, r.dump, r.run, r.run - s.shift AS step, r.tensor_count, count(*) OVER (PARTITION BY step) = 2 AS shared
    FROM runs r JOIN sides s ON r.dump = s.side_dump AND coalesce(r.run = s.side_run, true)
),
shared_nodes AS (
    SELECT node_name FROM diff_pairs WHERE step IN (SELECT step FROM steps WHERE shared)
    GROUP BY node_name HAVING count(device_a) > 0 AND count(device_b) > 0
)
SELECT s.side, s.dump, 'run' AS kind, s.run, NULL::VARCHAR AS node_name, coalesce(s.tensor_count, 0) AS tensor_count
FROM steps s WHERE NOT s.shared
UNION ALL
SELECT s.side, s.dump, CASE WHEN n.node_name IS NULL THEN 'node' ELSE 'tensors' END, min(s.run), p.node_name, count(*)
FROM diff_pairs p
JOIN steps s ON s.shared AND s.step = p.step AND p.state = 'only_' || s.side
LEFT JOIN shared_nodes n ON n.node_name = p.node_name
GROUP BY s.side, s.dump, p.node_name, n.node_name
ORDER BY side, kind, run, node_name;
