-- Which dumped tensors feed which ops, and which bad tensors do harm.

-- Ops whose outputs say nothing of the values of their inputs, or cannot hold a NaN.
CREATE OR REPLACE TEMP MACRO drops_bad_values(op) AS coalesce(regexp_full_match(op,
    'ShapeN?|Size|Rank|(Zeros|Ones)Like|Arg(Max|Min)|Is(Nan|Inf|Finite)|(Not)?Equal|(Less|Greater)(Equal)?|Logical.*|'
    || 'Any|All|Where|InTopK.*|BroadcastGradientArgs|AsString|.*Summary(V2)?|TensorList(Length|ElementShape)'
), false);

CREATE OR REPLACE TEMP TABLE why_writers AS
FROM why_handles WHERE writes_variable(op_type) AND holder_op IS DISTINCT FROM 'TemporaryVariable';

-- For each input of an op that matters here, the nearest tensors upstream that the dump shows.
-- `unseen` is the op's own input, if the dump does not show that. Rows with NULL in src_node mark a missing link.
CREATE OR REPLACE TEMP TABLE why_feeds AS
WITH RECURSIVE
seen AS (
    SELECT graph_id, device, node_name, output_slot FROM watches WHERE graph_id IN (SELECT graph_id FROM why_nodes)
    UNION SELECT graph_id, device, node_name, output_slot FROM why_series
    EXCEPT SELECT graph_id, device, node_name, output_slot FROM why_series WHERE dtype = 'variant'
    EXCEPT FROM why_lost
),
-- Nothing waits for the dump of an Enter or a NextIteration, so their timestamps mislead. They only pass values on.
links AS MATERIALIZED (
    SELECT l.*, coalesce(
            regexp_full_match(l.src_op, '(Ref)?(Enter|NextIteration)|_(Host)?Send')
            OR s.node_name IS NULL AND coalesce(l.src_role, '') NOT IN ('feed', 'unlinked') AND (
                l.src_op IS NULL OR regexp_full_match(l.src_op, '.*Recv|IdentityN?|Placeholder|(Stateless)?(While|If|Case)')
            ),
            false
        ) AS is_relay,
        s.node_name IS NOT NULL AND NOT is_relay OR l.carried IS NOT DISTINCT FROM 'run' AS is_seen
    FROM why_links l
    LEFT JOIN seen s ON s.graph_id = l.graph_id AND s.device = l.src_device AND s.node_name = l.src_node
        AND s.output_slot = l.src_slot
),
targets AS (
    SELECT graph_id, device, node_name FROM why_series WHERE ever_bad
    UNION SELECT graph_id, device, node_name FROM why_writers
    UNION SELECT graph_id, device, node_name FROM why_nodes WHERE role IN ('fetch', 'result')
),
walk AS (
    SELECT l.graph_id, l.dst_device, l.dst_node, l.dst_index, l.dst_slot,
        l.src_device, l.src_node, l.src_slot, l.src_op, l.src_role,
        l.carried, l.stored AND NOT l.is_seen OR l.dst_index IS NULL AS stored, l.is_seen,
        if(l.is_seen OR l.is_relay, NULL, l.src_node) AS unseen
    FROM links l SEMI JOIN targets t ON t.graph_id = l.graph_id AND t.device = l.dst_device AND t.node_name = l.dst_node
    UNION
    SELECT w.graph_id, w.dst_device, w.dst_node, w.dst_index, w.dst_slot,
        l.src_device, l.src_node, l.src_slot, l.src_op, l.src_role,
        greatest(w.carried, l.carried), w.stored OR l.stored AND NOT l.is_seen OR l.dst_index IS NULL, l.is_seen,
        coalesce(w.unseen, if(l.is_seen OR l.is_relay, NULL, l.src_node))
    FROM walk w JOIN links l ON l.graph_id = w.graph_id AND l.dst_device = w.src_device AND l.dst_node = w.src_node
    WHERE NOT w.is_seen AND NOT drops_bad_values(w.src_op) AND coalesce(l.dst_slot = w.src_slot, true)
)
FROM walk WHERE is_seen OR src_node = unseen AND NOT drops_bad_values(src_op) OR src_role = 'unlinked';

CREATE OR REPLACE TEMP TABLE why_sinks AS
WITH
takers AS (
    SELECT graph_id, device, node_name, 'fetch' AS harm_kind, NULL AS harm_op, NULL AS holder, 0 AS first_input
    FROM why_nodes WHERE role = 'fetch'
    UNION ALL
    SELECT graph_id, device, node_name, 'result', NULL, NULL, 0
    FROM why_nodes ANTI JOIN watches USING (graph_id, device, node_name) WHERE role = 'result' AND NOT drops_bad_values(op_type)
    UNION ALL
    SELECT graph_id, device, node_name, 'variable', op_type, holder, 1 FROM why_writers
),
suspects AS (FROM why_series WHERE ever_bad)
SELECT s.series_id, t.harm_kind, if(t.harm_op IS NULL, coalesce(f.unseen, f.src_node), t.node_name) AS harm_node,
    t.harm_op, t.holder, f.unseen
FROM takers t
JOIN why_feeds f ON f.graph_id = t.graph_id AND f.dst_device = t.device AND f.dst_node = t.node_name
    AND f.dst_index >= t.first_input AND f.carried IS DISTINCT FROM 'run'
JOIN suspects s ON s.graph_id = f.graph_id AND s.device = f.src_device AND s.node_name = f.src_node
    AND s.output_slot = f.src_slot AND f.is_seen
UNION ALL  -- The op that writes a reference variable dumps the new value.
SELECT s.series_id, 'variable', node_name, NULL, w.holder, NULL
FROM suspects s JOIN why_writers w USING (graph_id, device, node_name)
UNION ALL  -- A graph that fetches and writes nothing is run for the tensors that nothing consumes.
SELECT s.series_id, 'result', node_name, NULL, NULL, NULL
FROM suspects s JOIN why_nodes n USING (graph_id, device, node_name)
WHERE n.role = 'result' OR (
    graph_id NOT IN (SELECT graph_id FROM takers UNION SELECT graph_id FROM why_nodes WHERE role = 'result')
    AND (graph_id, device, node_name) NOT IN (SELECT (graph_id, src_device, src_node) FROM why_links)
);

-- Every read of a variable, bad or not.
CREATE OR REPLACE TEMP VIEW why_reads AS
WITH readers AS (
    SELECT graph_id, device, node_name, holder FROM why_handles WHERE reads_variable(op_type)
    UNION ALL SELECT graph_id, device, node_name, node_name FROM why_nodes WHERE op_type IN ('Variable', 'VariableV2')
)
SELECT t.run_id, r.run, t.series_id, t.occurrence, t.timestamp, t.has_inf_or_nan AS bad, s.node_name, readers.holder,
    NOT starts_with(s.op_type, 'ResourceGather') AS is_whole
FROM readers JOIN why_series s USING (graph_id, device, node_name)
JOIN stored_tensors t USING (series_id) JOIN why_runs r USING (run_id)
WHERE t.initialized IS NOT false;

CREATE OR REPLACE TEMP TABLE why_harms AS
WITH
-- Harm by way of unwatched ops is only a guess, and a poor one for a tensor that holds -Inf in step after step.
masks AS (
    SELECT series_id FROM stored_tensors WHERE series_id IN (SELECT series_id FROM why_sinks WHERE unseen IS NOT NULL)
    GROUP BY series_id
    HAVING bool_and(has_inf_or_nan) AND count(DISTINCT run_id) FILTER (nan_count + pos_inf_count = 0) > 1
)
SELECT t.run_id, r.run, t.series_id, t.occurrence, t.timestamp, k.* EXCLUDE (series_id)
FROM why_sinks k JOIN stored_tensors t USING (series_id) JOIN why_runs r USING (run_id)
WHERE t.has_inf_or_nan AND (k.unseen IS NULL OR t.nan_count + t.pos_inf_count > 0 OR t.series_id NOT IN (FROM masks))
UNION ALL  -- An optimizer can spoil a variable with finite inputs, and then only the next read shows it.
SELECT run_id, run, series_id, occurrence, timestamp, 'read', node_name, NULL, NULL, NULL
FROM why_reads
QUALIFY bad AND timestamp > min(timestamp) FILTER (NOT bad) OVER (PARTITION BY holder);
