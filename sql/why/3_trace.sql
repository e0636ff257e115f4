-- Traces bad tensors of one run back to their origins. Reads the variable why_run_id, and the table why_starts.

-- One row per dumped value, numbered in time order. Of a tensor's debug ops, the one that tells most is used.
CREATE OR REPLACE TEMP TABLE why_tensors AS
WITH best AS (
    SELECT t.*, s.graph_id, s.device, s.op_type, l.node_name, l.output_slot, l.debug_op, l.dtype
    FROM stored_tensors t JOIN stored_series s USING (series_id) JOIN stored_layouts l USING (layout_id)
    WHERE t.run_id = getvariable('why_run_id')
    QUALIFY rank() OVER (PARTITION BY s.device, l.node_name, l.output_slot ORDER BY l.has_values DESC, l.debug_op DESC) = 1
)
SELECT
    row_number() OVER (ORDER BY timestamp, file_offset, occurrence, node_name, output_slot, device) AS id,
    min(series_id) OVER tensor AS tensor_id, count(*) OVER tensor AS dumps,
    graph_id, device, node_name, output_slot, occurrence, timestamp, op_type, dtype, debug_op,
    coalesce(has_inf_or_nan, false) AS bad,
    nan_count > 0 AS has_nan, pos_inf_count > 0 AS has_pos_inf, neg_inf_count > 0 AS has_neg_inf,
    min, max, zero_count, element_count
FROM best WINDOW tensor AS (PARTITION BY device, node_name, output_slot);

-- For each input of each bad value, which dump of the source it was computed from.
CREATE OR REPLACE TEMP TABLE why_inputs AS
WITH
sources AS (
    SELECT t.graph_id, t.device, t.node_name, t.output_slot, t.tensor_id, t.dumps,
        min(t.id) FILTER (t.bad) AS first_bad, coalesce(bool_or(w.mute_if_healthy), false) AS muted
    FROM why_tensors t LEFT JOIN watches w USING (graph_id, device, node_name, output_slot, debug_op)
    GROUP BY ALL
),
feeds AS (
    SELECT *, bool_or(carried = 'iteration') OVER (PARTITION BY graph_id, dst_device, dst_node) AS takes_turns
    FROM why_feeds WHERE is_seen AND carried IS DISTINCT FROM 'run'
),
-- Within one loop, the counts of dumps tell which turns belong together; timestamps would not. NULL: they do not tell.
counted AS (
    SELECT d.id AS dst_id, f.dst_index, f.unseen, f.stored, s.tensor_id, s.first_bad, s.dumps AS src_dumps,
        d.dumps = 1 AND NOT s.muted AND NOT f.stored AS takes_latest,
        CASE
            WHEN f.stored OR s.muted AND greatest(s.dumps, d.dumps) > 1 THEN NULL
            WHEN f.carried = 'iteration' AND d.dumps > 1 THEN if(d.dumps - s.dumps IN (0, 1), d.occurrence - 1, NULL)
            WHEN f.carried = 'iteration' THEN NULL
            WHEN s.dumps = 1 THEN
                if(f.takes_turns AND d.occurrence > 0 AND d.op_type IN ('Merge', 'RefMerge', 'Placeholder'), -1, 0)
            WHEN s.dumps = d.dumps THEN d.occurrence
            WHEN s.dumps = d.dumps + 1 AND ends_with(d.op_type, 'Switch') AND ends_with(f.src_op, 'Merge')
                AND (d.dumps > 1 OR d.output_slot = 1) THEN d.occurrence
        END AS turn
    FROM why_tensors d
    JOIN feeds f ON f.graph_id = d.graph_id AND f.dst_device = d.device AND f.dst_node = d.node_name
    JOIN sources s ON s.device = f.src_device AND s.node_name = f.src_node AND s.output_slot = f.src_slot
    WHERE d.bad AND coalesce(f.dst_slot = d.output_slot, true)
)
SELECT c.dst_id, c.dst_index, c.unseen,
    CASE
        WHEN c.turn IS NOT NULL THEN exact.id
        WHEN c.takes_latest THEN latest.id
        WHEN c.stored AND c.first_bad < c.dst_id THEN c.first_bad
        ELSE coalesce(latest_bad.id, latest.id)
    END AS src_id,
    c.turn IS NOT NULL OR c.takes_latest OR c.stored AND c.src_dumps = 1 AS certain
FROM counted c
LEFT JOIN why_tensors exact ON exact.tensor_id = c.tensor_id AND exact.occurrence = c.turn
ASOF LEFT JOIN why_tensors latest ON latest.tensor_id = c.tensor_id AND c.dst_id > latest.id
ASOF LEFT JOIN (FROM why_tensors WHERE bad) latest_bad ON latest_bad.tensor_id = c.tensor_id AND c.dst_id > latest_bad.id;

-- The bad inputs that can account for a bad value. One is `decisive` unless another input brought the NaN.
CREATE OR REPLACE TEMP TABLE why_flow AS
WITH RECURSIVE
paired AS (
    SELECT i.*, s.bad, s.has_nan AS src_nan, s.has_pos_inf AS src_pos_inf, s.has_neg_inf AS src_neg_inf,
        d.has_nan AS dst_nan, d.op_type,
        -- Where a Select's condition is the same throughout, one branch is discarded whole.
        max(CASE WHEN starts_with(d.op_type, 'Select') AND i.dst_index = 0 AND i.unseen IS NULL THEN
            CASE s.zero_count WHEN 0 THEN 2 WHEN s.element_count THEN 1 END
        END) OVER (PARTITION BY i.dst_id) AS discarded_input
    FROM why_inputs i JOIN why_tensors s ON s.id = i.src_id JOIN why_tensors d ON d.id = i.dst_id
),
accounting AS (
    FROM paired
    WHERE bad AND coalesce(dst_index <> discarded_input, true)
        AND coalesce(dst_nan OR src_pos_inf OR src_neg_inf, true)
        AND coalesce(op_type NOT IN ('Exp', 'Expm1', 'Softplus') OR unseen IS NOT NULL OR src_nan OR src_pos_inf, true)
),
-- Where the dump leaves no link, the guesses are the bad values with no known use, and the last one that is no mask.
guessable AS (
    SELECT *, (graph_id, node_name) NOT IN (SELECT (graph_id, src_node) FROM why_links) AS is_unused,
        max(id) FILTER (coalesce(has_nan OR has_pos_inf, true))
            OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS previous_id
    FROM why_tensors WHERE bad
),
cut_off AS (
    FROM guessable
    WHERE id NOT IN (SELECT dst_id FROM accounting) AND (graph_id, device, node_name) IN (
        SELECT (graph_id, dst_device, dst_node) FROM why_feeds WHERE NOT is_seen AND src_role = 'unlinked'
        UNION ALL SELECT (graph_id, device, node_name) FROM why_nodes WHERE role = 'unlinked'
    )
),
past_a_cut(id) AS (
    SELECT id FROM cut_off UNION SELECT a.dst_id FROM past_a_cut p JOIN accounting a ON a.src_id = p.id
),
unlinked AS (
    SELECT id, previous_id FROM cut_off WHERE previous_id IS NOT NULL
    UNION
    SELECT c.id, max(g.id) FROM cut_off c JOIN guessable g ON g.is_unused AND g.id < c.id GROUP BY c.id, g.tensor_id
    UNION  -- A call does not wait for the dump of its argument, which may therefore be stamped after the call's own.
    SELECT c.id, min(g.id) FROM cut_off c JOIN guessable g ON g.is_unused AND g.id > c.id
    JOIN why_nodes n ON n.graph_id = g.graph_id AND n.device = g.device AND n.node_name = g.node_name
    WHERE g.id NOT IN (FROM past_a_cut) AND n.role IS NULL AND g.op_type <> 'Const'
        AND NOT regexp_matches(g.node_name, '(^|/)(gradients|gradient_tape)(_[0-9]+)?/')
        AND coalesce(c.has_nan OR NOT g.has_nan, true)
    GROUP BY c.id, g.tensor_id
)
SELECT dst_id, src_id, unseen, if(certain, NULL, 'turn') AS doubt,
    coalesce(src_nan OR NOT dst_nan OR NOT bool_or(src_nan) OVER (PARTITION BY dst_id), true) AS decisive
FROM accounting
UNION ALL
SELECT id, previous_id, NULL, 'order', true FROM unlinked;

CREATE OR REPLACE TEMP TABLE why_traced AS
WITH RECURSIVE traced(id, decisive, reaches_user) AS (
    SELECT t.id, true, s.harm_kind IN ('fetch', 'result')
    FROM why_tensors t JOIN why_starts s USING (device, node_name, output_slot, occurrence)
    WHERE t.bad
    UNION
    SELECT f.src_id, t.decisive AND f.decisive, t.reaches_user FROM traced t JOIN why_flow f ON f.dst_id = t.id
)
SELECT id, bool_or(decisive) AS decisive, bool_or(reaches_user) AS reaches_user FROM traced GROUP BY id;

-- Origins, the likeliest cause first.
CREATE OR REPLACE TEMP TABLE why_origins AS
WITH RECURSIVE
traced AS MATERIALIZED (FROM why_tensors JOIN why_traced USING (id)),
-- The earliest is an origin too, unless it is known to have been stamped before its own input.
unexplained AS (
    FROM traced WHERE id NOT IN (SELECT dst_id FROM why_flow) OR id = (SELECT min(id) FROM traced) AND (
        id NOT IN (SELECT dst_id FROM why_flow WHERE doubt IS DISTINCT FROM 'turn')
        OR NOT EXISTS (FROM traced WHERE id NOT IN (SELECT dst_id FROM why_flow))
    )
),
-- A tensor is bad as usual if an earlier run has it, and it was bad in every such run.
history AS (
    SELECT node_name, output_slot, bool_and(was_bad) AS as_usual
    FROM (
        SELECT s.node_name, s.output_slot, t.run_id, coalesce(bool_or(t.has_inf_or_nan), false) AS was_bad
        FROM why_series s SEMI JOIN unexplained USING (node_name, output_slot)
        JOIN stored_tensors t USING (series_id)
        WHERE t.run_id IN (
            SELECT run_id FROM why_runs WHERE run < (SELECT run FROM why_runs WHERE run_id = getvariable('why_run_id'))
        )
        GROUP BY ALL
    )
    GROUP BY ALL
),
roots AS MATERIALIZED (
    SELECT u.*, coalesce(h.as_usual, false) AS as_usual,
        coalesce(
            u.op_type IN ('Const', 'HostConst') AND u.has_nan IS NOT true
            OR h.as_usual AND NOT u.has_nan AND NOT u.has_pos_inf AND (
                n.role = 'feed' OR u.op_type IN ('Variable', 'VariableV2', 'ReadVariableOp', 'Placeholder')
            ),
            false
        ) AS by_design
    FROM unexplained u LEFT JOIN history h USING (node_name, output_slot)
    LEFT JOIN why_nodes n USING (graph_id, device, node_name)
),
-- Followed only if there is an infinity by design: the op that makes a NaN of nothing but such infinities is a cause.
faulty(id) AS (
    SELECT id FROM roots WHERE NOT by_design AND EXISTS (FROM roots WHERE by_design)
    UNION
    SELECT f.dst_id FROM faulty JOIN why_flow f ON f.src_id = faulty.id
),
origins AS (
    FROM roots
    UNION ALL
    SELECT *, false, false FROM traced
    WHERE EXISTS (FROM roots WHERE by_design) AND has_nan AND id NOT IN (FROM faulty UNION ALL SELECT id FROM roots)
        AND id NOT IN (SELECT f.dst_id FROM why_flow f JOIN traced s ON s.id = f.src_id WHERE s.has_nan)
)
SELECT *, row_number() OVER (
    ORDER BY by_design, as_usual, NOT decisive,
        regexp_matches(node_name, '(^|/)(gradients|gradient_tape)(_[0-9]+)?/'),
        reaches_user IS NOT true,
        coalesce(NOT has_nan AND NOT has_pos_inf, false),  -- Masks hold nothing but -Inf.
        id
) AS rank
FROM origins;
