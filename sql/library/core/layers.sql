-- The context of each node: its layer, its phase, and for an op of a gradient its forward op. An ingest works these out
-- once for each graph, because every row of data has them. If the reader gave a node a phase, all three are as the
-- reader gave them. Otherwise they follow from name scopes and edges. docs/layers.md has the rules for users.

-- Internal: works out the layer, the phase and the forward op of each node of some graphs, for _core_node_contexts.
--   graphs_table: uses graph_id
-- Returns one row per node: graph_id, device, node_name, layer, phase and forward_op.
CREATE OR REPLACE MACRO _core_node_contexts_of(graphs_table) AS TABLE
WITH RECURSIVE
graph_nodes AS MATERIALIZED (
    FROM stored_nodes WHERE graph_id IN (SELECT graph_id FROM query_table(graphs_table))
),
node_names AS MATERIALIZED (
    SELECT DISTINCT graph_id, node_name FROM graph_nodes
),
-- A node's scope is its name up to and including the last slash.
scoped_nodes AS MATERIALIZED (
    SELECT graph_id, device, node_name, framework, op_type, role, regexp_extract(node_name, '(?s)^.*/') AS scope
    FROM graph_nodes
    WHERE phase IS NULL
),
-- A pattern is compiled again for each row, so each is tried only where its result is needed.
scopes AS MATERIALIZED (
    SELECT
        *,
        if(is_backward, false, regexp_matches(scope, _core_name_pattern('optimizer', framework))) AS is_of_optimizer,
        if(is_backward, regexp_extract(scope, _core_name_pattern('gradient_of', framework), 1), '') AS named_after
    FROM (
        SELECT *, regexp_matches(scope, _core_name_pattern('gradient', framework)) AS is_backward
        FROM (SELECT DISTINCT framework, scope FROM scoped_nodes)
    )
),
op_types AS (
    SELECT framework, op_type, kind, regexp_matches(op_type, _core_name_pattern('input_op', framework)) AS is_input_op
    FROM _core_known_ops()
),
-- The nodes whose phase the reader did not supply. An op of a gradient takes its layer from the scope of its forward
-- op.
open_nodes AS MATERIALIZED (
    SELECT
        hash(graph_id, node_name) AS id,
        graph_id, device, node_name, framework, kind, is_backward, is_of_optimizer,
        nullif(named_after, '') AS forward_name,
        role = 'feed' OR kind IN ('feed', 'argument') OR is_input_op AS is_input,
        if(is_backward, regexp_extract(forward_name, '(?s)^.*/'), scope) AS layer_scope
    FROM scoped_nodes
    JOIN scopes USING (framework, scope)
    LEFT JOIN op_types USING (framework, op_type)
),
scope_parts AS MATERIALIZED (
    SELECT graph_id, framework, layer_scope, path, unnest(path) AS part, unnest(range(1, len(path) + 1)) AS depth
    FROM (
        SELECT DISTINCT graph_id, framework, layer_scope, string_split(rtrim(layer_scope, '/'), '/') AS path
        FROM open_nodes
        WHERE layer_scope <> ''
    )
),
-- The parts that the framework adds for loops, branches and replicas.
added_parts AS (
    FROM (SELECT DISTINCT framework, part FROM scope_parts)
    WHERE regexp_matches(part, _core_name_pattern('added_scope', framework))
),
-- A scope that is also the name of a node holds the pieces of that one op. The layer ends before the first such scope.
layers AS (
    SELECT
        p.graph_id,
        layer_scope,
        coalesce(list_position(list(n.node_name IS NOT NULL ORDER BY depth), true) - 1, count(*)) AS layer_depth,
        array_to_string(list(part ORDER BY depth)[:layer_depth], '/') AS layer
    FROM scope_parts p
    ANTI JOIN added_parts USING (framework, part)
    LEFT JOIN node_names n ON n.graph_id = p.graph_id AND n.node_name = array_to_string(path[:depth], '/')
    GROUP BY p.graph_id, layer_scope
),
-- The update is what lies between a gradient and a write, and has no gradient itself. The next four CTEs find it: first
-- forwards from the gradients, and then back from the writes that this reaches. The recorder applies the same rule
-- to its traces in recording/trace/run_writer.py, because it needs the phase in the training process, which has no
-- DuckDB. A test keeps the two alike.
undifferentiated_edges AS MATERIALIZED (
    SELECT hash(e.graph_id, e.src_node) AS src, consumer.id AS dst
    FROM edges e
    JOIN open_nodes consumer ON consumer.id = hash(e.graph_id, e.dst_node)
    ANTI JOIN open_nodes gradient ON hash(gradient.graph_id, gradient.forward_name) = consumer.id
    WHERE e.kind <> 'control'
        AND NOT consumer.is_backward
        AND e.graph_id IN (SELECT graph_id FROM open_nodes WHERE is_backward)
),
after_gradients(id) AS (
    SELECT id FROM open_nodes WHERE is_backward
    UNION
    SELECT dst FROM undifferentiated_edges JOIN after_gradients ON src = id
),
edges_after_gradients AS MATERIALIZED (
    FROM undifferentiated_edges WHERE src IN (FROM after_gradients)
),
update_nodes(id) AS (
    SELECT id FROM open_nodes WHERE kind = 'write' AND id IN (SELECT dst FROM edges_after_gradients)
    UNION
    SELECT src FROM edges_after_gradients JOIN update_nodes ON dst = id
),
phased_nodes AS (
    SELECT
        graph_id, device, node_name, layer_scope, forward_name,
        CASE
            WHEN is_backward THEN 'backward'
            WHEN is_input THEN 'input'
            WHEN is_of_optimizer OR id IN (FROM update_nodes) THEN 'update'
            ELSE 'forward'
        END AS phase
    FROM open_nodes
)
SELECT graph_id, device, node_name, layer, phase, forward_op
FROM graph_nodes
WHERE phase IS NOT NULL
UNION ALL
SELECT n.graph_id, device, n.node_name, if(phase = 'update', NULL, nullif(layer, '')), phase, forward.node_name
FROM phased_nodes n
LEFT JOIN layers USING (graph_id, layer_scope)
LEFT JOIN node_names forward ON forward.graph_id = n.graph_id AND forward.node_name = forward_name;

-- Internal: the layer, the phase and the forward op of each node of a graph that a run has.
CREATE OR REPLACE TABLE _core_node_contexts (
    graph_id BIGINT NOT NULL,
    device VARCHAR NOT NULL,
    node_name VARCHAR NOT NULL,
    layer VARCHAR,  -- The layer that the op belongs to, as its user names it; for a gradient, that of its forward op.
    phase VARCHAR,  -- input, forward, backward or update.
    forward_op VARCHAR  -- For an op of a gradient, the node of the same graph whose gradient it computes, if known.
);

INSERT INTO _core_node_contexts FROM _core_node_contexts_of('stored_runs');
