-- How values flow in the graphs of the dump's bad runs. Reads the variable why_dump.

CREATE OR REPLACE TEMP TABLE why_runs AS
SELECT run_id, run, graph_id FROM stored_runs WHERE dump = getvariable('why_dump');

CREATE OR REPLACE TEMP TABLE why_series AS
SELECT s.series_id, s.graph_id, s.device, l.node_name, l.output_slot, s.op_type, l.dtype,
    s.series_id IN (
        SELECT series_id FROM stored_tensors WHERE has_inf_or_nan AND run_id IN (SELECT run_id FROM why_runs)
    ) AS ever_bad
FROM stored_series s JOIN stored_layouts l USING (layout_id)
WHERE s.graph_id IN (SELECT graph_id FROM why_runs);

CREATE OR REPLACE TEMP TABLE why_nodes AS
SELECT graph_id, device, node_name, op_type, role FROM nodes
WHERE graph_id IN (SELECT graph_id FROM why_series WHERE ever_bad);

CREATE OR REPLACE TEMP TABLE why_handles AS
FROM handle_holders((SELECT list(DISTINCT graph_id) FROM why_nodes));

-- The edges that carry values, and one from each value put into a variable, a stack or a tensor array to each op that
-- takes one out.
CREATE OR REPLACE TEMP TABLE why_links AS
WITH flows AS (
    SELECT e.graph_id, e.dst_device, e.dst_node, e.dst_index, e.src_device, e.src_node, e.src_slot, e.carried,
        e.dst_slot,
        n.op_type AS src_op, n.role AS src_role
    FROM edges e
    LEFT JOIN why_nodes n ON n.graph_id = e.graph_id AND n.device = e.src_device AND n.node_name = e.src_node
    WHERE e.kind <> 'control' AND e.graph_id IN (SELECT graph_id FROM why_nodes)
)
SELECT *, coalesce(starts_with(src_op, 'TensorList'), false) AS stored FROM flows
UNION ALL
SELECT f.* REPLACE (taker.device AS dst_device, taker.node_name AS dst_node, NULL AS dst_index), true
FROM why_handles giver
JOIN why_handles taker USING (graph_id, holder_device, holder, of_gradient)
JOIN flows f ON f.graph_id = giver.graph_id AND f.dst_device = giver.device AND f.dst_node = giver.node_name
WHERE f.dst_index > 0 AND f.carried IS DISTINCT FROM 'run'
    AND (writes_variable(giver.op_type) OR regexp_matches(giver.op_type, '^(StackPush|TensorArray(Write|Scatter|Split))'))
    AND (reads_variable(taker.op_type) OR regexp_matches(taker.op_type, '^(StackPop|TensorArray(Read|Gather|Concat))'));

-- Watched tensors whose files were lost in the run in question. Empty for a whole run.
CREATE OR REPLACE TEMP TABLE why_lost (graph_id BIGINT, device VARCHAR, node_name VARCHAR, output_slot INTEGER);
