-- The op catalogue: the tables that say what each framework's ops, debug ops and node names mean.
-- Each file of ops/ fills them for one framework. The rest of the library looks things up here, and names no op.

-- One row per op of a framework: what the op does. An op that has no row may do anything, so a bad value that ends in
-- it is a gap.
CREATE OR REPLACE TABLE op_kinds (
    framework VARCHAR NOT NULL,  -- Whose op it is. The ops of the framework recorder hold for every framework.
    op_type VARCHAR NOT NULL,  -- The op, or a GLOB pattern where its name is generated.
    kind VARCHAR NOT NULL,  -- What it does; the view kinds explains each.
    operands VARCHAR[],  -- The role of each input, by position, where that matters: variable, gradient, divisor and so
        -- on.
    domain VARCHAR,  -- Where its operand `value` gives a finite result: positive, above_bound, unit_range,
        -- below_bound, near_zero, definite, or alignable (long enough for its target). With distinct_spectrum, its
        -- gradient needs eigenvalues or singular values that differ.
    gradient_of VARCHAR,  -- The op whose gradient it computes.
    curve VARCHAR  -- For the ops that layers are made of: linear, rectified, tanh, sigmoid or exponential.
);

-- One row per kind of op.
CREATE OR REPLACE VIEW kinds AS
SELECT
    kind,  -- A value of op_kinds.kind.
    meaning  -- What the ops of that kind do.
FROM (VALUES
    ('compute', 'Computes its outputs from its inputs, and does nothing else.'),
    ('total', 'Computes: is defined for all finite inputs, so that only an overflow makes a bad value.'),
    ('move', 'Computes: only picks or rearranges elements, and so makes no bad value.'),
    ('collective', 'Computes: combines the inputs of its peers on other devices or workers.'),
    ('root', 'Computes: a square root, or its reciprocal.'),
    ('cast', 'Computes: converts to another dtype.'),
    ('logarithm', 'Computes: a logarithm.'),
    ('mean', 'Computes: divides by a count of elements.'),
    ('spread', 'Computes: a variance or a standard deviation, which divides by one less than a count of elements.'),
    ('power', 'Computes: raises a base to an exponent.'),
    ('product', 'Computes: multiplies element by element.'),
    ('select', 'Computes: takes each element from one of two inputs, by a condition.'),
    ('softmax', 'Computes: normalises exponentials, so that only a row that is -Inf throughout gives NaN.'),
    ('discard', 'Passes no bad value on, and changes no variable.'),
    ('constant', 'Gives a value that is part of the program.'),
    ('feed', 'Gives a value that the caller fed.'),
    ('source', 'Gives values from outside the graph, such as those of a dataset.'),
    ('argument', 'Gives a value that was passed to its function or loop, or else fed.'),
    ('identity', 'Passes its first input on.'),
    ('tuple', 'Passes each input on as an output.'),
    ('send', 'Passes a value to another device, or to the caller.'),
    ('receive', 'Gives a value from another device, or from the caller.'),
    ('enter', 'Passes a value into a loop.'),
    ('next_turn', 'Passes a value to the next iteration of a loop.'),
    ('merge', 'Passes on whichever input arrives.'),
    ('switch', 'Passes a value to one of two outputs.'),
    ('exit', 'Passes the last value out of a loop.'),
    ('control', 'Runs functions as a loop or as branches.'),
    ('call', 'Runs a function.'),
    ('stateful_call', 'Runs a function that may write variables.'),
    ('variable', 'Is a variable, and gives its value.'),
    ('handle', 'Gives the handle of a variable.'),
    ('temporary', 'Is a variable that does not outlast its run.'),
    ('read', 'Gives the value of the variable that is its first input.'),
    ('read_part', 'Gives some elements of the variable that is its first input.'),
    ('write', 'Writes the variable that is its first input.'),
    ('put', 'Puts a value into the stack or array that is its first input.'),
    ('take', 'Takes a value out of the stack or array that is its first input.'),
    ('gradient_array', 'Gives the array that holds the gradients of another.'),
    ('list', 'Makes, changes or reads a list of tensors that is itself a value.')
) named(kind, meaning);

-- One row per debug op, which is a way of recording a tensor. No two frameworks have a debug op of the same name.
CREATE OR REPLACE TABLE debug_ops (
    framework VARCHAR NOT NULL,  -- Whose debugger has it.
    debug_op VARCHAR NOT NULL,
    detail INTEGER NOT NULL,  -- How much it records. Where a tensor was recorded in several ways, the highest counts.
    advice VARCHAR  -- A sentence on what would record more.
);

-- Internal: the kinds of problem that the library treats specially. Their messages tell the user what matters.
-- dumpdb's own readers name these kinds, so each kind is listed once, whatever the framework.
CREATE OR REPLACE TABLE _core_problem_kinds (
    framework VARCHAR NOT NULL,  -- Whose dumps can have the problem.
    kind VARCHAR NOT NULL,  -- A value of problems.kind.
    effect VARCHAR NOT NULL  -- start_missing, end_missing or all_missing if the dump lacks that much of its data;
        -- training_hidden if the dump is whole but does not show the training; data_exhausted if a run stopped because
        -- its dataset had ended; growing if the job had not ended when a listener stored its last run.
);

-- Internal: what the names of a framework's nodes, ops and devices reveal.
CREATE OR REPLACE TABLE _core_name_rules (
    framework VARCHAR NOT NULL,  -- Whose names the rule is for.
    meaning VARCHAR NOT NULL,  -- What a match means. ops/tensorflow.sql explains each.
    pattern VARCHAR NOT NULL  -- A regular expression.
);

-- Internal: splits a text into a list of words.
--   spaced_text: words with white space between them
CREATE OR REPLACE MACRO _core_split_words(spaced_text) AS regexp_extract_all(spaced_text, '\S+');

-- Internal: whether a row of op_kinds applies to the nodes of a framework.
--   row_framework: the framework of the row of op_kinds
--   node_framework: the framework of the node
CREATE OR REPLACE MACRO _core_holds_for(row_framework, node_framework) AS row_framework IN (node_framework, 'recorder');

-- Internal: lists the framework of each graph.
-- Returns one row per graph: graph_id and framework.
CREATE OR REPLACE MACRO _core_graph_frameworks() AS TABLE
SELECT DISTINCT graph_id, framework FROM stored_nodes;

-- Internal: looks up the op types of the database in the catalogue. An exact name wins over a pattern, and a long
-- pattern over a short one.
-- Returns one row per op type of a framework that the catalogue knows:
--   framework, op_type: as in stored_nodes
--   kind, operands, domain, gradient_of, curve: as in op_kinds
CREATE OR REPLACE MACRO _core_known_ops() AS TABLE
SELECT DISTINCT ON (n.framework, n.op_type) n.framework, n.op_type, k.kind, k.operands, k.domain, k.gradient_of, k.curve
FROM (SELECT DISTINCT framework, op_type FROM stored_nodes) n
JOIN op_kinds k ON _core_holds_for(k.framework, n.framework) AND n.op_type GLOB k.op_type
ORDER BY n.framework, n.op_type, n.op_type = k.op_type DESC, length(k.op_type) DESC;

-- Internal: builds one regular expression from all rules of _core_name_rules that have a given meaning, such as
-- `gradient`. If no rule has that meaning, it matches nothing. DuckDB compiles a pattern that is not a constant again
-- for each row, so try it on distinct names only.
--   wanted_meaning: a meaning of _core_name_rules
--   of_framework: whose rules to use; NULL for those of all frameworks, if the caller does not know the framework
CREATE OR REPLACE MACRO _core_name_pattern(wanted_meaning, of_framework := NULL) AS coalesce(
    (
        SELECT map(list(coalesce(framework, '')), list(alternatives))
        FROM (
            SELECT framework, string_agg('(?:' || pattern || ')', '|') AS alternatives
            FROM _core_name_rules
            WHERE meaning = wanted_meaning
            GROUP BY ROLLUP (framework)
        )
    )[coalesce(of_framework, '')],
    '([^\s\S])'
);
