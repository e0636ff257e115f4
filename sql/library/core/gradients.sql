-- Finds the tensor that is the gradient of each trained variable. An optimizer op takes the gradient as an input. Where
-- the update is written with plain ops and assignments, the gradient is found by walking back from the assignment.

-- Internal: finds the reads of variables, in the forward pass, that a gradient depends on.
--   ops_table: rows of _core_ops; uses node, node_name
--   edges_table: rows of _core_data_edges; uses dst, src, src_name, carried
--   accesses_table: rows of _core_variable_accesses; uses node, kind, phase
-- Returns those rows of accesses_table, with all their columns.
CREATE OR REPLACE MACRO _core_differentiated_reads(ops_table, edges_table, accesses_table) AS TABLE
WITH RECURSIVE
-- A step may take several runs, each with a graph of its own. An edge from an earlier run leads to the hash of its
-- producer's name, and that leads to every node of the name.
edges_upstream AS MATERIALIZED (
    SELECT dst AS node, if(carried = 'run', hash(src_name), src) AS earlier
    FROM query_table(edges_table)
    WHERE carried IS DISTINCT FROM 'queue'
    UNION ALL
    SELECT hash(node_name), node
    FROM query_table(ops_table)
    WHERE node_name IN (SELECT src_name FROM query_table(edges_table) WHERE carried = 'run')
),
upstream_of_gradients(node) AS (
    SELECT unnest([_core_node_id(graph_id, device, node_name), _core_node_id(graph_id, device, forward_op)])
    FROM _core_node_contexts
    WHERE phase = 'backward'
    UNION
    SELECT earlier FROM upstream_of_gradients JOIN edges_upstream USING (node)
)
FROM query_table(accesses_table)
SEMI JOIN upstream_of_gradients USING (node)
WHERE _core_reads_variable(kind) AND phase = 'forward';

-- Internal: finds the gradient of each variable that is trained by a plain assignment. The gradient is the nearest
-- backward-phase tensor upstream of the assignment: clipping by a global norm links the other gradients too, but by
-- longer paths. If several tensors are equally near, as with replicas, the first tensor that combines them is used.
--   ops_table, edges_table, accesses_table: rows of _core_ops, _core_data_edges and _core_variable_accesses
--   trained_table: the trained variables; uses graph_id, variable_node_name
-- Returns one row per graph and trained variable whose gradient is found:
--   graph_id, variable_node_name: the variable
--   node, node_name, op_type: the assignment
--   src, src_slot: the gradient
--   is_loop_sum: whether a loop adds the gradient up, so that only its last value in a run is complete
CREATE OR REPLACE MACRO _core_assigned_gradients(ops_table, edges_table, accesses_table, trained_table) AS TABLE
WITH RECURSIVE
dumped_floats AS MATERIALIZED (
    SELECT DISTINCT node, slot FROM _core_series('stored_runs') WHERE coalesce(_core_is_float(dtype), true)
),
-- A variable that the update writes and that is not trained is the optimizer's own, such as a momentum.
update_writes AS MATERIALIZED (
    SELECT a.*, t.variable_node_name IS NOT NULL AS is_trained
    FROM query_table(accesses_table) a
    LEFT JOIN query_table(trained_table) t USING (graph_id, variable_node_name)
    WHERE a.kind = 'write' AND a.phase = 'update'
),
update_edges AS MATERIALIZED (
    SELECT
        e.src, e.src_slot, e.dst, e.dst_slot,
        false AS is_stored,
        o.kind = 'control' AND o.phase = 'backward' AS leaves_loop
    FROM query_table(edges_table) e
    JOIN query_table(ops_table) o ON o.node = e.dst
    WHERE e.carried IS NULL
        AND o.kind IS DISTINCT FROM 'discard'
        -- A loop or a branch passes on only what its body returns.
        AND (o.kind IS DISTINCT FROM 'control' OR e.dst_slot < e.dst_index)
        AND (o.phase = 'update' OR o.op_type IS NULL OR o.kind IN ('identity', 'tuple', 'argument', 'control'))
    UNION ALL
    -- From what is written to one of the optimizer's own variables, to each read of it.
    SELECT e.src, e.src_slot, reader.node, NULL, true, false
    FROM update_writes w
    JOIN query_table(edges_table) e ON e.dst = w.node AND e.dst_index > 0
    JOIN query_table(accesses_table) reader
        ON reader.variable_node = w.variable_node AND _core_reads_variable(reader.kind)
    WHERE NOT w.is_trained
),
update_tensors AS MATERIALIZED (
    SELECT DISTINCT
        hash(e.src, e.src_slot) AS tensor, e.src, e.src_slot,
        f.node IS NOT NULL AS is_dumped,
        o.phase = 'backward' AND is_dumped AND o.kind IS DISTINCT FROM 'argument' AS is_gradient,
        -- The dump does not show where this tensor comes from, so it may be a gradient.
        o.op_type IS NULL AND o.role = 'unlinked' AS is_unknown,
        -- One of several outputs of a split. What was split holds the gradients of several variables.
        o.phase = 'update' AND is_dumped AND o.kind = 'move' AND max(e.src_slot) OVER (PARTITION BY e.src) > 0
            AS is_unpacked
    FROM update_edges e
    JOIN query_table(ops_table) o ON o.node = e.src
    LEFT JOIN dumped_floats f ON f.node = e.src AND f.slot = e.src_slot
),
tensor_edges AS MATERIALIZED (
    SELECT hash(e.src, e.src_slot) AS earlier, t.tensor AS later, e.is_stored, e.leaves_loop
    FROM update_edges e
    JOIN update_tensors t ON t.src = e.dst AND coalesce(e.dst_slot = t.src_slot, true)
    WHERE t.is_gradient IS NOT true
),
-- A momentum is computed from itself, so the edges have cycles. The two limits end the walk.
from_gradients(tensor, distance, variables_passed) AS (
    SELECT tensor, 0, 0 FROM update_tensors WHERE is_gradient OR is_unknown
    UNION
    SELECT later, distance + 1, variables_passed + is_stored::INTEGER
    FROM from_gradients
    JOIN tensor_edges ON earlier = tensor
    WHERE variables_passed + is_stored::INTEGER <= 2 AND distance < 100
),
-- With each tensor's distance from the nearest gradient.
reached_tensors AS MATERIALIZED (
    FROM update_tensors
    JOIN (SELECT tensor, min(distance) AS distance FROM from_gradients GROUP BY tensor) USING (tensor)
),
shortest_path_edges AS MATERIALIZED (
    SELECT e.earlier, e.later, e.leaves_loop
    FROM tensor_edges e
    JOIN reached_tensors a ON a.tensor = e.earlier
    JOIN reached_tensors b ON b.tensor = e.later
    WHERE b.distance = a.distance + 1 AND b.is_unpacked IS NOT true
),
-- Walks back from the value that each assignment writes, which is its last operand.
from_assignments(writer, tensor, is_loop_sum) AS (
    SELECT w.node, t.tensor, false
    FROM update_writes w
    JOIN query_table(edges_table) e ON e.dst = w.node AND e.dst_index = len(w.operands) - 1
    JOIN reached_tensors t ON t.tensor = hash(e.src, e.src_slot)
    WHERE is_trained
    UNION
    SELECT writer, earlier, is_loop_sum OR leaves_loop IS true
    FROM from_assignments
    JOIN shortest_path_edges ON later = tensor
),
-- The tensors that are alone at their distance, so that all shortest paths to an assignment meet in them.
bottlenecks AS (
    SELECT writer, distance, min(tensor) AS tensor, bool_or(is_loop_sum) AS is_loop_sum
    FROM from_assignments
    JOIN reached_tensors USING (tensor)
    GROUP BY writer, distance
    HAVING count(DISTINCT tensor) = 1
)
SELECT DISTINCT ON (w.graph_id, w.variable_node_name)
    w.graph_id, w.variable_node_name, w.node, w.node_name, w.op_type, t.src, t.src_slot, is_loop_sum
FROM bottlenecks
JOIN reached_tensors t USING (tensor)
JOIN update_writes w ON w.node = writer
WHERE t.is_dumped OR t.is_unknown
ORDER BY w.graph_id, w.variable_node_name, t.distance, length(w.node_name), w.node_name;

-- Internal: finds the gradient of each trained variable of some graphs, and the op that applies it.
-- For health, Python runs its CTEs one by one: see dumpdb/query/stages.py.
--   ops_table, edges_table, accesses_table: rows of _core_ops, _core_data_edges and _core_variable_accesses
--   graphs_table: uses dump, graph_id; has each pair once
-- Returns one row per dump, graph, variable and op that applies a gradient to it:
--   dump, variable: the dump, and the name by which its user knows the variable
--   graph_id, variable_node_name, node, node_name, op_type, src, src_slot, is_loop_sum: as in _core_assigned_gradients
CREATE OR REPLACE MACRO _core_gradient_sources(ops_table, edges_table, accesses_table, graphs_table) AS TABLE
WITH
optimizer_inputs AS MATERIALIZED (
    SELECT
        a.graph_id, a.variable_node_name, a.node, a.node_name, a.op_type, e.src_slot,
        _core_node_id(a.graph_id, a.device, e.src_name) AS src
    FROM query_table(accesses_table) a
    JOIN query_table(edges_table) e ON e.dst = a.node AND a.operands[e.dst_index + 1] = 'gradient'
),
trained_reads AS (
    FROM _core_differentiated_reads(ops_table, edges_table, accesses_table)
),
trained_names AS MATERIALIZED (
    FROM _core_variable_names('trained_reads', ops_table, graphs_table)
),
trained_variables AS MATERIALIZED (
    SELECT DISTINCT graph_id, variable_node_name FROM trained_names JOIN query_table(graphs_table) USING (dump)
),
-- Empty unless: FROM query_table(accesses_table) ANTI JOIN optimizer_inputs USING (graph_id, variable_node_name)
--   WHERE kind = 'write' AND phase = 'update'
-- Columns: dump VARCHAR, variable VARCHAR, graph_id BIGINT, variable_node_name VARCHAR, node UBIGINT,
--   node_name VARCHAR, op_type VARCHAR, src UBIGINT, src_slot INTEGER, is_loop_sum BOOLEAN
assigned_gradients AS (
    SELECT dump, variable, assigned.*
    FROM _core_assigned_gradients(ops_table, edges_table, accesses_table, 'trained_variables') assigned
    JOIN query_table(graphs_table) USING (graph_id)
    JOIN trained_names USING (dump, variable_node_name)
    ANTI JOIN optimizer_inputs USING (graph_id, variable_node_name)
    -- The first replica's gradient represents all replicas.
    WHERE NOT is_mirror
)
SELECT dump, variable_node_name AS variable, o.*, false AS is_loop_sum
FROM optimizer_inputs o
JOIN query_table(graphs_table) USING (graph_id)
UNION ALL BY NAME
FROM assigned_gradients;

-- Internal: the rows of the view gradients, plus the columns needed to load their values from the dump.
-- Returns variable, optimizer_node and optimizer_op as in gradients, and all columns of _core_located_data.
CREATE OR REPLACE MACRO _core_located_gradients() AS TABLE
WITH
all_ops AS MATERIALIZED (FROM _core_ops('stored_runs')),
all_edges AS MATERIALIZED (FROM _core_data_edges('all_ops')),
all_accesses AS MATERIALIZED (FROM _core_variable_accesses('all_ops', 'all_edges')),
all_graphs AS MATERIALIZED (SELECT DISTINCT dump, graph_id FROM stored_runs),
sources AS MATERIALIZED (FROM _core_gradient_sources('all_ops', 'all_edges', 'all_accesses', 'all_graphs'))
SELECT s.variable, s.node_name AS optimizer_node, s.op_type AS optimizer_op, d.*
FROM sources s
JOIN all_ops o ON o.node = s.src
JOIN _core_located_data() d
    ON d.dump = s.dump AND d.graph_id = s.graph_id AND d.device = o.device AND d.node_name = o.node_name
    AND d.output_slot = s.src_slot
-- A gradient that a loop adds up is complete after the last iteration.
QUALIFY row_number() OVER (
    PARTITION BY d.run_id, s.node, if(s.is_loop_sum, 0, d.occurrence) ORDER BY d.detail DESC, d.occurrence DESC
) = 1;

-- One row per trained variable and step: the row of data for its gradient. For an optimizer op, that is what the op was
-- given. For plain assignments, as in Keras 3, it is the gradient before clipping and unscaling, summed over replicas.
CREATE OR REPLACE VIEW gradients AS
SELECT
    variable,  -- The variable's layer and name, where the dump tells them; else its node name.
    optimizer_node,  -- The node that applies the gradient.
    optimizer_op,  -- That node's op.
    g.* EXCLUDE (
        variable, optimizer_node, optimizer_op,
        collision, checksum, modified_ns, root, format, replaced, run_id, series_id, detail, advice
    )
FROM _core_located_gradients() g;
