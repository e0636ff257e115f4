-- Pairs the tensors of two sides. Run r of A goes with run r + $shift of B; $run_a and $run_b narrow a side to one run.
-- state is only_a, only_b, skipped (handles, and copies between devices), equal, or open: yet to be compared.
CREATE OR REPLACE TEMP TABLE diff_pairs AS
WITH both_sides AS (
    SELECT 'a' AS side, d.run AS step, d.* FROM data d WHERE d.dump = $dump_a AND coalesce(d.run = $run_a, true)
    UNION ALL
    SELECT 'b', d.run - $shift, d.* FROM data d WHERE d.dump = $dump_b AND coalesce(d.run = $run_b, true)
),
spread AS (
    SELECT DISTINCT step, node_name FROM both_sides GROUP BY side, step, node_name HAVING min(device) <> max(device)
),
keyed AS (
    SELECT
        side, step, node_name, output_slot, debug_op, occurrence, device, timestamp,
        dtype, shape, initialized, content_hash, has_values,
        CASE WHEN spread.step IS NULL THEN '' ELSE device END AS telling_device,
        -- The runtime numbers its copies afresh for each placement, so equal names need not mean the same tensor.
        dtype IN ('resource', 'variant')
            OR (op_type IN ('_Recv', '_HostRecv') AND regexp_matches(node_name, '/_[0-9]+$')) AS skipped
    FROM both_sides LEFT JOIN spread USING (step, node_name)
)
SELECT
    step, node_name, output_slot, debug_op, occurrence,
    a.device AS device_a, b.device AS device_b, a.timestamp AS timestamp_a, b.timestamp AS timestamp_b,
    CASE WHEN b.side IS NULL THEN 'only_a'
         WHEN a.side IS NULL THEN 'only_b'
         WHEN a.skipped OR b.skipped THEN 'skipped'
         WHEN NOT a.initialized AND NOT b.initialized THEN 'equal'
         WHEN a.content_hash = b.content_hash AND a.dtype = b.dtype AND a.shape = b.shape THEN 'equal'
         ELSE 'open' END AS state
FROM (FROM keyed WHERE side = 'a') a
FULL JOIN (FROM keyed WHERE side = 'b') b USING (step, node_name, output_slot, debug_op, occurrence, telling_device);
