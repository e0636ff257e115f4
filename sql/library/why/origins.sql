-- Picks the origins among the traced values, ranks them, and finds the path from each to its harm.
-- An origin is a bad value that no bad input explains.

-- Internal: finds the origins, which are the traced bad values that no bad input explains. Ranks them by how likely
-- each is to be the cause.
--   upstream_table: rows of _why_upstream_bad_tensors
--   tensors_table: rows of _why_reachable_tensors, numbered by _core_numbered_tensors
--   trace_edges_table: rows of _why_trace_edges; uses dst_id, src_id
--   unexplained_table: rows of _why_unexplained_tensors; uses id, is_usual, by_design
-- Returns one row per origin:
--   id, dump, run, step, timestamp, visibility_id, graph_id, device, node, node_name, slot, occurrence, dump_count,
--     dtype, advice, op_type, kind, role, operands, domain, gradient_of, layer, phase, forward_op, attributes,
--     is_queued, holds, has_nan, nan_count, element_count: as in tensors_table
--   is_usual, by_design: as in unexplained_table; false for a value that has no row in it
--   rank: 1 for the likeliest cause in its dump
CREATE OR REPLACE MACRO _why_origins(upstream_table, tensors_table, trace_edges_table, unexplained_table) AS TABLE
WITH RECURSIVE
traced AS MATERIALIZED (
    SELECT id, t.dump, t.run, t.run_id, t.kind, t.role, t.phase, t.has_nan, t.has_pos_inf,
        u.reaches_user, u.is_decisive, u.only_explains_usual,
        coalesce(x.is_usual, false) AS is_usual,
        coalesce(x.by_design, false) AS by_design,
        id NOT IN (SELECT dst_id FROM query_table(trace_edges_table)) AS has_no_bad_input,
        t.attributes ->> 'reduces_mask' AS reduces_mask,
        bool_or(by_design) OVER (PARTITION BY t.dump) AS dump_has_intentional_inf
    FROM query_table(upstream_table) u
    JOIN query_table(tensors_table) t USING (id)
    LEFT JOIN query_table(unexplained_table) x USING (id)
),
-- The values that a real fault reaches. Only a dump that also has an infinity by design needs this walk.
downstream_of_faults(id) AS (
    SELECT id FROM traced WHERE has_no_bad_input AND dump_has_intentional_inf AND NOT by_design
    UNION
    SELECT e.dst_id FROM downstream_of_faults f JOIN query_table(trace_edges_table) e ON e.src_id = f.id
),
found AS (
    FROM traced
    QUALIFY has_no_bad_input
        -- An op that makes a NaN from intentional infinities alone is an origin too.
        OR dump_has_intentional_inf AND has_nan AND id NOT IN (FROM downstream_of_faults) AND id NOT IN (
            SELECT e.dst_id FROM query_table(trace_edges_table) e JOIN traced src ON src.id = e.src_id WHERE src.has_nan
        )
        -- So is an op that picks or adds up the masked positions, as a loss does whose label is on a masked logit.
        OR dump_has_intentional_inf AND reduces_mask IS NOT NULL AND id NOT IN (FROM downstream_of_faults)
        -- Guessed links can form a cycle that leaves a dump with no origin. Then the earliest value is taken.
        OR NOT bool_or(has_no_bad_input) OVER (PARTITION BY dump) AND id = min(id) OVER (PARTITION BY dump)
),
compared_within_run AS (
    SELECT *,
        bool_or(reaches_user) OVER same_run AS run_reaches_user,
        coalesce(min(id) FILTER (NOT by_design AND NOT is_usual) OVER same_run, id) AS first_new_id
    FROM found
    WINDOW same_run AS (PARTITION BY run_id)
),
ranks AS (
    SELECT id, is_usual, by_design,
        -- False sorts first, so each condition is a reason to rank lower.
        row_number() OVER (
            PARTITION BY dump
            ORDER BY by_design,
                is_usual OR only_explains_usual,
                NOT is_decisive,
                -- The op can only pass on, or read, what an earlier origin may have made.
                ((_core_only_propagates(kind) OR kind = 'collective') AND role IS NULL AND phase <> 'input') IS true
                    AND reduces_mask IS NULL
                    OR _core_reads_variable(kind) AND id > first_new_id,
                NOT run_reaches_user,
                run,
                phase IS NOT DISTINCT FROM 'backward',
                NOT reaches_user,
                -- Masks hold nothing but -Inf.
                coalesce(NOT has_nan AND NOT has_pos_inf, false) AND reduces_mask IS DISTINCT FROM 'label',
                id
        ) AS rank
    FROM compared_within_run
)
SELECT id, dump, run, step, timestamp, visibility_id, graph_id, device, node, node_name, slot, occurrence, dump_count,
    dtype, advice, op_type, kind, role, operands, domain, gradient_of, layer, phase, forward_op, attributes, is_queued,
    holds, has_nan, nan_count, element_count, is_usual, by_design, rank
FROM query_table(tensors_table)
JOIN ranks USING (id);

-- Internal: keeps the origins that why lists: the best ranked of each tensor and of each variable, up to 1,000 a dump.
-- One iteration of a loop is enough, and so is one read of a variable.
--   origins_table: rows of _why_origins
--   accesses_table: rows of _core_variable_accesses; uses node, variable_node_name
-- Returns one row per origin that is kept, with all columns of origins_table, and:
--   origin_count: the number of distinct origins in its dump, before the limit of 1,000
CREATE OR REPLACE MACRO _why_listed_origins(origins_table, accesses_table) AS TABLE
WITH
distinct_origins AS (
    SELECT o.*
    FROM query_table(origins_table) o
    LEFT JOIN query_table(accesses_table) a USING (node)
    QUALIFY rank = min(rank) OVER (
        PARTITION BY dump, if(
            _core_reads_variable(o.kind) AND a.variable_node_name IS NOT NULL,
            [a.variable_node_name],
            [o.device, o.node_name, o.slot::VARCHAR]
        )
    )
)
SELECT *, count(*) OVER (PARTITION BY dump) AS origin_count
FROM distinct_origins
QUALIFY row_number() OVER (PARTITION BY dump ORDER BY rank) <= 1000;

-- Internal: finds a shortest path of bad values from each origin to the most severe harm that the origin reaches. Also
-- reports which links on the path are uncertain.
--   origins_table: rows of _why_origins_and_errors; uses id, rank
--   starts_table: rows of _why_numbered_starts, the harmful values at which the paths end; uses id, harm, severity_rank
--   trace_edges_table: rows of _why_trace_edges; uses dst_id, src_id, doubt, is_inferred, harm
--   upstream_table: rows of _why_upstream_bad_tensors; uses id, severity_rank
--   tensors_table: rows of _core_numbered_tensors; uses id, run, device, node_name, slot, occurrence, op_type, phase,
--     holds, has_nan
-- Returns one row per origin that is a bad value:
--   id: the origin
--   harm: the first harm on the path; see _why_no_harm
--   first_nan_node: the first node on the path that holds a NaN
--   consumer_run: the run of the first value on the path that is outside the input pipeline
--   has_iteration_doubt: whether a link on the path may join values from different iterations of a loop
--   has_order_doubt: whether a link on the path was guessed from the order of execution
--   inferred_links: the `src` and `dst` of each link on the path that the dump's reader guessed, in order; NULL if none
--   path: for the origin of rank 1, its values in order, each with run, node_name, output_slot, occurrence, op_type,
--     device, harm and holds (which bad value the tensor contains, such as NaN or +Inf)
CREATE OR REPLACE MACRO _why_paths_to_harm(
    origins_table, starts_table, trace_edges_table, upstream_table, tensors_table
) AS TABLE
WITH RECURSIVE
-- The search goes upstream from the harmful values, and only between values with the same severity_rank.
search_roots AS MATERIALIZED (
    SELECT DISTINCT ON (id) id, harm, row_number() OVER (ORDER BY id, harm) AS position
    FROM query_table(starts_table)
    JOIN query_table(upstream_table) USING (id, severity_rank)
    ORDER BY id, harm
),
-- Of several links between the same two values, the one with the least doubt comes first.
search_edges AS MATERIALIZED (
    SELECT e.dst_id AS parent, e.src_id AS child, e.doubt, e.is_inferred, e.harm,
        row_number() OVER (ORDER BY e.src_id, e.doubt NULLS FIRST, e.harm, e.is_inferred) AS edge_id
    FROM query_table(trace_edges_table) e
    JOIN query_table(upstream_table) dst ON dst.id = e.dst_id
    JOIN query_table(upstream_table) src ON (src.id, src.severity_rank) = (e.src_id, dst.severity_rank)
),
-- For each value, the next one on its path, and its distance from the end.
next_values AS MATERIALIZED (
    SELECT b.id, b.depth, e.parent AS next_id, e.doubt, e.is_inferred, coalesce(e.harm, r.harm) AS harm
    FROM _core_breadth_first('search_roots', 'search_edges', NULL) b
    LEFT JOIN search_edges e USING (edge_id)
    LEFT JOIN search_roots r USING (id)
),
walk(origin_id, id) AS (
    SELECT id, id FROM query_table(origins_table)
    UNION ALL
    SELECT w.origin_id, n.next_id FROM walk w JOIN next_values n USING (id) WHERE n.next_id IS NOT NULL
)
SELECT w.origin_id AS id,
    arg_max(n.harm, n.depth) FILTER (n.harm IS NOT NULL) AS harm,
    arg_max(t.node_name, n.depth) FILTER (t.has_nan) AS first_nan_node,
    arg_max(t.run, n.depth) FILTER (t.phase IS DISTINCT FROM 'input') AS consumer_run,
    bool_or(n.doubt = 'iteration') AS has_iteration_doubt,
    bool_or(n.doubt = 'order') AS has_order_doubt,
    list(
        {
            src: t.node_name,
            -- The node of a fetch or a result is the value's own, so it does not name the other end.
            dst: if(n.is_inferred, next.node_name, nullif(n.harm.node, t.node_name))
        }
        ORDER BY n.depth DESC
    ) FILTER (n.is_inferred OR n.harm.is_inferred) AS inferred_links,
    list(
        {
            run: t.run, node_name: t.node_name, output_slot: t.slot, occurrence: t.occurrence, op_type: t.op_type,
            device: t.device, holds: t.holds, harm: n.harm
        }
        ORDER BY n.depth DESC
    ) FILTER (w.origin_id IN (SELECT id FROM query_table(origins_table) WHERE rank = 1)) AS path
FROM walk w
JOIN next_values n USING (id)
JOIN query_table(tensors_table) t USING (id)
LEFT JOIN query_table(tensors_table) next ON next.id = n.next_id
GROUP BY w.origin_id;
