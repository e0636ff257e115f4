-- Works out how an origin came to be bad, from the kind of its op and the statistics of its inputs.

-- Internal: sums up what the dump shows, and does not show, of the inputs of each origin.
--   origins_table: rows of _why_origins_and_errors; uses id, visibility_id, graph_id, device, node, slot, operands,
--     domain, forward_op, nan_count, dump
--   tensors_table: rows of _core_numbered_tensors; uses id, node_name, dtype, kind, holds, is_flagged, has_nan, min,
--     max, zero_count, element_count
--   inputs_table: rows of _core_input_tensors; uses dst_id, src_id, dst_index, unseen
--   dumped_inputs_table: rows of _core_nearest_dumped_inputs; uses visibility_id, dst, dst_slot, src, src_name,
--     src_kind, unseen, is_seen, is_inferred
--   ops_table: rows of _why_ops; uses node, node_name, framework, op_type, kind, role, domain, operands, attributes,
--     is_queued, may_be_bad_unseen
--   problems_table: rows of _why_problems; uses dump, run_id, severity, effect
-- Returns at most one row per origin:
--   id: the origin
--   own: its `name` as the user knows it, and its `input_name` if it is an input of the program
--   forward: the op_type, kind, domain and operands of the op that it is the gradient of
--   unseen_inputs: the names of its inputs that the dump does not show and that could be bad; NULL if there are none
--   unseen_feed_count, unseen_feed_name: how many of those come from outside the program, and the name of one
--   inferred_input: the name of a dumped input that the dump's reader linked to it by a guess
--   first_input, divisor, infinite_input: that input's node_name, holds, is_bad, min, max, zero_count and magnitude
--   largest_input: the largest finite magnitude in its float inputs
--   has_empty_input: whether an input has no elements
--   has_zero_for_each_nan: whether an input has as many zeros as the origin has NaNs
--   has_only_weights: whether all inputs that are shown are variables or constants
CREATE OR REPLACE MACRO _why_origin_inputs(
    origins_table, tensors_table, inputs_table, dumped_inputs_table, ops_table, problems_table
) AS TABLE
WITH
summarized AS (
    SELECT id, dtype, kind, has_nan, element_count,
        {
            node_name: node_name, holds: holds, is_bad: is_flagged, min: min, max: max, zero_count: zero_count,
            magnitude: greatest(abs(min), abs(max))
        } AS stats
    FROM query_table(tensors_table)
),
seen_inputs AS (
    SELECT o.id,
        -- For an op with a domain, the input that must lie in it.
        any_value(stats) FILTER (i.dst_index = if(o.domain IS NULL, 0, list_position(o.operands, 'value') - 1))
            AS first_input,
        any_value(stats) FILTER (o.operands[i.dst_index + 1] = 'divisor') AS divisor,
        arg_min(stats, coalesce(i.dst_index, -1)) FILTER (stats.is_bad AND src.has_nan IS NOT true) AS infinite_input,
        max(stats.magnitude) FILTER (coalesce(_core_is_float(src.dtype), true)) AS largest_input,
        bool_or(src.element_count = 0) AS has_empty_input,
        bool_or(stats.zero_count = o.nan_count) AS has_zero_for_each_nan,
        bool_and(_core_reads_variable(src.kind) OR src.kind = 'constant') AS has_only_weights
    FROM query_table(inputs_table) i
    JOIN query_table(origins_table) o ON i.dst_id = o.id AND i.unseen IS NULL
    JOIN summarized src ON src.id = i.src_id
    GROUP BY o.id
),
-- In a dump with missing data, any value that has no row may have been bad.
origins_in_incomplete_dumps AS (
    SELECT id FROM query_table(origins_table) WHERE dump IN (
        SELECT dump FROM query_table(problems_table)
        WHERE severity = 'loss' OR effect = 'training_hidden' AND run_id IS NULL
    )
),
-- The ops that a sentence on the origin may name.
related_ops AS (
    SELECT id, 'own' AS relation, node FROM query_table(origins_table)
    UNION
    SELECT id, 'forward', _core_node_id(graph_id, device, forward_op) FROM query_table(origins_table)
    UNION
    SELECT o.id, if(i.src_name = i.unseen, 'unseen', 'inferred'), i.src
    FROM query_table(dumped_inputs_table) i
    JOIN query_table(origins_table) o ON i.visibility_id = o.visibility_id AND i.dst = o.node
    WHERE coalesce(i.src_kind NOT IN ('constant', 'handle', 'discard'), true)
        AND (i.src_name = i.unseen OR i.is_seen AND i.is_inferred AND coalesce(i.dst_slot = o.slot, true))
),
named_ops AS (
    SELECT id, relation, op.op_type, op.kind, op.domain, op.operands,
        op.role = 'feed' OR op.kind = 'source' AS is_feed,
        -- A framework may give a feed a node with a name of its own making, such as _arg_x_0_0 for x:0.
        coalesce(regexp_replace(op.node_name, rule.pattern, '\1:\2'), op.node_name) AS name,
        rule.pattern IS NOT NULL OR op.kind = 'argument' AND NOT op.is_queued AND op.node_name NOT LIKE '%/%'
            AS is_named_by_user,
        coalesce(op.attributes ->> 'input_name', if(is_named_by_user, name, NULL)) AS input_name
    FROM query_table(ops_table) op
    JOIN related_ops USING (node)
    LEFT JOIN (FROM _core_name_rules WHERE meaning = 'feed') rule
        ON rule.framework = op.framework AND regexp_matches(op.node_name, rule.pattern)
    WHERE relation <> 'unseen' OR op.may_be_bad_unseen OR id IN (FROM origins_in_incomplete_dumps)
),
names AS (
    SELECT id,
        any_value({name: name, input_name: input_name}) FILTER (relation = 'own') AS own,
        any_value({op_type: op_type, kind: kind, domain: domain, operands: operands}) FILTER (relation = 'forward')
            AS forward,
        list(name ORDER BY name) FILTER (relation = 'unseen') AS unseen_inputs,
        count(*) FILTER (relation = 'unseen' AND is_feed) AS unseen_feed_count,
        min(input_name) FILTER (relation = 'unseen' AND is_feed) AS unseen_feed_name,
        min(name) FILTER (relation = 'inferred') AS inferred_input
    FROM named_ops
    GROUP BY id
)
SELECT id, own, forward, unseen_inputs, unseen_feed_count, unseen_feed_name, inferred_input,
    first_input, divisor, infinite_input, largest_input, has_empty_input, has_zero_for_each_nan, has_only_weights
FROM names
FULL JOIN seen_inputs USING (id);

-- Internal: for each origin that reads a variable, finds what may have spoiled the variable. No bad value was seen to
-- be written to it, or the trace would have gone on.
--   origins_table: rows of _why_origins_and_errors; uses id, dump, run, node, occurrence
--   runs_table: rows of _why_runs; uses dump, run, graph_id
--   bad_reads_table: rows of _why_bad_reads; uses dump, run, node, occurrence, variable_node_name, last_clean_run,
--     first_bad_run
--   accesses_table: rows of _core_variable_accesses; uses kind, variable_node_name, and the fields of `writer`
-- Returns one row per such origin:
--   id: the origin
--   variable_node_name, last_clean_run: as in bad_reads_table
--   writer: the graph_id, device, node_name, op_type, layer and phase of an op that wrote the variable between its
--     clean and its bad read; NULL if there is none
--   writer_run: the last run that writes the variable before the run of the first bad read, or else that run itself
CREATE OR REPLACE MACRO _why_variable_corruptions(origins_table, runs_table, bad_reads_table, accesses_table) AS TABLE
WITH
origin_reads AS MATERIALIZED (
    SELECT o.id, dump, b.variable_node_name, b.last_clean_run, b.first_bad_run
    FROM query_table(origins_table) o
    JOIN query_table(bad_reads_table) b USING (dump, run, node, occurrence)
),
writes_between AS (
    SELECT o.id, r.run AS writer_run,
        {
            graph_id: a.graph_id, device: a.device, node_name: a.node_name, op_type: a.op_type, layer: a.layer,
            phase: a.phase
        } AS writer
    FROM origin_reads o
    JOIN query_table(runs_table) r
        ON r.dump = o.dump AND r.run BETWEEN least(o.last_clean_run, o.first_bad_run) AND o.first_bad_run
    JOIN query_table(accesses_table) a ON (a.graph_id, a.variable_node_name) = (r.graph_id, o.variable_node_name)
    WHERE a.kind = 'write' AND o.last_clean_run IS NOT NULL
)
SELECT DISTINCT ON (id) id, variable_node_name, last_clean_run, writer, writer_run
FROM origin_reads
LEFT JOIN writes_between USING (id)
ORDER BY id, writer_run = first_bad_run, writer_run DESC, writer.node_name;

-- Internal: reads what the recorder noted of an origin into a struct. docs/recording-format.md describes the fields.
--   op_attributes: the op's attributes
CREATE OR REPLACE MACRO _why_noted_facts(op_attributes) AS json_transform(op_attributes, '{
    "public_function": "VARCHAR", "raised": "VARCHAR", "assigned_to": "VARCHAR",
    "reduces_mask": "VARCHAR", "masked_label": "BIGINT", "ignored_label": "BIGINT", "zero_class_weights": "BOOLEAN",
    "boolean_mask": "BOOLEAN", "offending": {"role": "VARCHAR", "value": "DOUBLE", "size": "BIGINT"},
    "only_variable": {"name": "VARCHAR", "min": "DOUBLE", "max": "DOUBLE"},
    "largest_variable": {"name": "VARCHAR", "min": "DOUBLE", "max": "DOUBLE"},
    "largest_input": {"name": "VARCHAR", "min": "DOUBLE", "max": "DOUBLE"}, "hidden_by": "VARCHAR",
    "negative_variance": "BOOLEAN", "outlier": {"magnitude": "DOUBLE"}
}');

-- Internal: classifies how each origin came to be bad. sentences.sql has a sentence for each class.
--   origins_table: rows of _why_origins_and_errors
--   origin_inputs_table: rows of _why_origin_inputs
--   corruptions_table: rows of _why_variable_corruptions
-- Returns one row per origin, with all columns of the three tables, and:
--   noted: see _why_noted_facts
--   fault: the class; the first matching WHEN below decides
--   is_input: whether the bad value came in with the data
--   is_overflow: whether the fault is one that growing values can cause
CREATE OR REPLACE MACRO _why_faults(origins_table, origin_inputs_table, corruptions_table) AS TABLE
WITH
classified AS (
    SELECT *,
        CASE
            -- 0. The recorder saw the fault in the values.
            WHEN noted.raised IS NOT NULL THEN _why_error_fault(noted.offending, domain)
            WHEN noted.assigned_to IS NOT NULL AND NOT by_design THEN 'loaded_value'
            WHEN noted.ignored_label IS NOT NULL THEN 'ignored_labels'
            WHEN noted.zero_class_weights THEN 'zero_class_weights'
            WHEN noted.reduces_mask IS NOT NULL THEN 'masked_' || noted.reduces_mask
            WHEN noted.boolean_mask THEN 'boolean_mask'
            WHEN noted.negative_variance AND noted.only_variable IS NOT NULL THEN 'negative_variance'

            -- 1. The op did not compute the value, or the dump does not show how.
            -- It reads a variable that something else spoiled.
            WHEN variable_node_name IS NOT NULL THEN 'spoiled_variable'
            WHEN graph_id IS NULL THEN 'no_graph'
            -- The recorder replayed a compiled op by itself, and there it raised.
            WHEN (attributes ->> 'error') IS NOT NULL THEN 'raises_uncompiled'
            -- A constant of the input pipeline is the data set.
            WHEN role = 'feed' OR kind = 'argument' AND role IS NULL OR kind = 'constant' AND is_queued THEN 'bad_feed'
            -- A mask whose constant is not dumped is first seen where it is applied.
            WHEN kind = 'constant' OR by_design AND kind IN ('select', 'move') THEN 'constant'
            -- It reads a variable that cannot be identified.
            WHEN _core_reads_variable(kind) THEN 'bad_read'
            -- It takes a batch from a data set.
            WHEN kind = 'source' THEN 'bad_source'
            -- The op at fault is inside a function that it runs.
            WHEN kind IN ('call', 'stateful_call', 'control') THEN 'undumped_function'

            -- 2. The inputs that are shown identify the fault.
            -- It makes a NaN from an intentional infinity.
            WHEN has_nan AND infinite_input IS NOT NULL THEN if(kind = 'softmax', 'masked_row', 'infinite_operand')
            -- A product has a NaN for each 0 of one factor, so the other factor, an undumped feed, is infinite.
            WHEN kind = 'product' AND has_zero_for_each_nan AND nan_count > 0 AND unseen_feed_count > 0
            THEN 'unseen_infinity'
            -- The gradient of a decomposition divides by the differences of its eigenvalues or singular values.
            WHEN forward.domain = 'distinct_spectrum' THEN 'equal_eigenvalues'
            WHEN domain = 'alignable' AND NOT has_nan THEN 'target_too_long'
            -- A mean of no elements, say.
            WHEN has_empty_input AND NOT _core_only_propagates(kind) THEN 'empty_input'
            -- A variance whose squares cannot overflow is NaN only if it divides by n - 1 = 0.
            WHEN kind = 'spread' AND has_nan AND largest_input < sqrt(dtype_limits(dtype).largest) THEN 'single_value'
            WHEN divisor.zero_count > 0 THEN 'zero_divisor'

            -- 3. The op is unlikely to be at fault, so the value came from an input that is not shown.
            WHEN unseen_feed_count > 0 AND phase IN ('input', 'forward') AND (
                -- It makes no bad value, or no NaN, from finite inputs.
                _core_only_propagates(kind)
                OR kind IN ('total', 'mean', 'product', 'cast', 'softmax') AND has_nan
                -- Only some quotients are NaN, no divisor is known to be 0, and the dividend is not shown.
                OR operands[1] = 'dividend' AND has_nan AND nan_count < element_count AND first_input IS NULL
                -- Its other inputs are weights, and too small to overflow.
                OR kind = 'total' AND has_only_weights AND coalesce(largest_input < 1e3, true)
            ) THEN 'bad_undumped_feed'
            WHEN _core_only_propagates(kind) OR kind = 'collective' OR op_type IS NULL THEN 'passed_on'

            -- 4. The kind of op identifies the fault.
            -- An infinity from a cast to float32 or narrower.
            WHEN kind = 'cast' AND has_nan IS NOT true AND dtype_limits(dtype).largest < 1e39 THEN 'narrow_cast'
            -- The gradient of x ** p has x ** (p - 1), which is infinite at 0 if p < 1.
            WHEN kind = 'power' AND coalesce(first_input.zero_count > 0, true) AND has_nan IS NOT true
                AND phase = 'backward'
            THEN 'zero_base'
            WHEN kind = 'power' AND has_nan AND first_input.is_bad IS NOT true THEN 'negative_base'
            -- An op such as log, unless its NaN may just as well come from an unwatched op.
            WHEN domain IN ('positive', 'above_bound', 'unit_range')
                AND (first_input IS NOT NULL OR unseen_inputs IS NULL OR NOT has_nan OR unseen_feed_count > 0)
            THEN 'out_of_domain'
            -- An op such as cholesky.
            WHEN domain = 'definite' AND unseen_inputs IS NULL THEN 'not_positive_definite'
            -- An op such as exp or cosh.
            WHEN domain IN ('below_bound', 'near_zero') AND first_input IS NOT NULL THEN 'overflow'
            WHEN divisor.zero_count = 0 THEN 'small_divisor'

            -- 5. Nothing identifies the fault.
            -- An input that is not shown may have been bad. A feed alone is not blamed for an infinity.
            WHEN unseen_inputs IS NOT NULL AND (has_nan IS NOT false OR len(unseen_inputs) > unseen_feed_count)
            THEN 'first_seen'
            -- The op can fail in no other way; or the square of an input overflows; or it made an infinity, and is not
            -- a forward op of the generic kind `compute`.
            WHEN kind IN ('total', 'mean', 'softmax') AND has_nan IS NOT NULL
                OR largest_input > sqrt(dtype_limits(dtype).largest)
                OR NOT has_nan AND (kind IS DISTINCT FROM 'compute' OR phase <> 'forward')
            THEN 'overflow'
            ELSE 'other'
        END AS fault
    FROM (SELECT *, _why_noted_facts(attributes) AS noted FROM query_table(origins_table))
    LEFT JOIN query_table(origin_inputs_table) USING (id)
    LEFT JOIN query_table(corruptions_table) USING (id)
)
SELECT *,
    fault IN ('bad_feed', 'bad_source', 'bad_undumped_feed') AS is_input,
    fault IN ('overflow', 'narrow_cast', 'spoiled_variable')
        -- An op that fuses several steps, such as a loss or a normalisation, overflows inside with smaller inputs.
        OR (fault = 'other' AND largest_input > dtype_limits(dtype).largest ** 0.25) IS true AS is_overflow
FROM classified;
