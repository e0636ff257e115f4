-- The first tensor that holds a NaN, and every tensor that feeds it, in time order.
SET VARIABLE first_nan = (SELECT {'dump': dump, 'run': run, 'node': node_name} FROM find('has_nan') LIMIT 1);

WITH upstream AS (
    SELECT node_name FROM transitive_inputs(
        getvariable('first_nan').node, dump := getvariable('first_nan').dump, run := getvariable('first_nan').run
    )
    UNION SELECT getvariable('first_nan').node
)
SELECT run, rel_timestamp, tensor_name, op_type, nan_count, min, max
FROM data JOIN upstream USING (node_name)
WHERE dump = getvariable('first_nan').dump AND run = getvariable('first_nan').run
ORDER BY timestamp;
