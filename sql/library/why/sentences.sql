-- The sentences in the rows of why: cause and evidence. A phrase that is built from a NULL is NULL itself, and
-- concat, concat_ws and coalesce then leave it out.

-- Internal: formats a number for a sentence. Adding 0 turns -0 into 0.
--   amount: the number
--   digits: how many significant digits to show
CREATE OR REPLACE MACRO _why_format_number(amount, digits := 4) AS printf('%.*g', digits, amount + 0);

-- Internal: words the range of a tensor's finite values, as in "-1 to 2.5".
--   low, high: the least and the greatest
CREATE OR REPLACE MACRO _why_format_range(low, high) AS
concat_ws(' to ', _why_format_number(low), if(high = low, NULL, _why_format_number(high)));

-- Internal: names one source of an op's operand.
--   given: an item of `sources` or `zero_sources` in the attributes of an op
CREATE OR REPLACE MACRO _why_source_name(given) AS CASE given.kind
    WHEN 'variable' THEN format('the variable `{}`', given.name)
    WHEN 'input' THEN format('input `{}`', given.name)
    ELSE concat(given.name, ' in layer `' || given.layer || '`', ' at ' || given.line)
END;

-- Internal: whether the recorder noted where an op's operand comes from or goes.
--   op_attributes: the op's attributes
CREATE OR REPLACE MACRO _why_has_operand_notes(op_attributes) AS
list_has_any(json_keys(op_attributes), ['operand', 'offending', 'first_use', 'growth_path']);

-- Internal: words what the recorder noted of each origin's operand. docs/recording-format.md describes the fields.
--   faults_table: rows of _why_faults; uses id, attributes, fault, noted
-- Returns one row per origin that has such notes. A sentence is NULL if its facts are missing:
--   id: the origin
--   first_use_sentence, zeros_sentence, sources_sentence, layer_growth_sentence
CREATE OR REPLACE MACRO _why_operand_sentences(faults_table) AS TABLE
SELECT id,
    format('It is first used at {}.', first_use) AS first_use_sentence,
    format(
        'The zeros in its {} go back to {}.', operand,
        _why_join([
            format('{} (0 in {:,} of {:,} elements)', _why_source_name(item), item.zeros, item.count)
            FOR item IN zero_sources
        ], separator := ' and ')
    ) AS zeros_sentence,
    format(
        '{} is computed from {}.',
        coalesce('That ' || if(fault = 'masked_label', 'label', offending.role), 'Its ' || operand),
        coalesce(
            format(
                'the variable `{}` alone ({})',
                only_variable.name, _why_format_range(only_variable.min, only_variable.max)
            ),
            _why_join([
                format('{} ({})', _why_source_name(item), _why_format_range(item.min, item.max)) FOR item IN sources
            ], separator := ' and ')
        )
    ) AS sources_sentence,
    'Values grow from layer to layer: ' || _why_join([
        concat(_why_format_number(greatest(-item.min, item.max)), coalesce(' in `' || item.layer || '`', ''))
        FOR item IN growth_path
    ], separator := ', ') || '.' AS layer_growth_sentence
FROM (
    SELECT id, fault, noted.offending, noted.only_variable, unnest(json_transform(attributes, '{
        "operand": "VARCHAR", "first_use": "VARCHAR",
        "sources": [{
            "kind": "VARCHAR", "name": "VARCHAR", "layer": "VARCHAR", "line": "VARCHAR",
            "min": "DOUBLE", "max": "DOUBLE"
        }],
        "zero_sources": [{
            "kind": "VARCHAR", "name": "VARCHAR", "layer": "VARCHAR", "line": "VARCHAR",
            "zeros": "INT8", "count": "INT8"
        }],
        "growth_path": [{"layer": "VARCHAR", "min": "DOUBLE", "max": "DOUBLE"}]
    }'))
    FROM query_table(faults_table)
    WHERE _why_has_operand_notes(attributes)
);

-- Internal: words what the op of each origin did wrong, whatever led to that.
--   faults_table: rows of _why_faults
-- Returns one row per origin:
--   id: the origin
--   input_name: the input of the program that was bad, if the dump has its name
--   function_or_op: what the user knows the op as
--   op_clause: the fault, as a sentence without its full stop
CREATE OR REPLACE MACRO _why_op_clauses(faults_table) AS TABLE
WITH
phrases AS (
    SELECT *,
        coalesce(op_type, 'An op of unknown type') AS op,
        coalesce('`' || noted.public_function || '`', op) AS function_or_op,
        CASE
            WHEN fault IN ('bad_feed', 'bad_source') THEN own.input_name
            WHEN fault = 'bad_undumped_feed' AND unseen_feed_count = 1 THEN unseen_feed_name
        END AS input_name,
        ' up to ' || _why_format_number(largest_input, digits := 6) || ' in magnitude' AS up_to
    FROM query_table(faults_table)
),
clauses AS (
    SELECT id, input_name, op, function_or_op, up_to, holds, dtype, variable_node_name,
        forward.op_type AS forward_op_type, noted.public_function,
        CASE fault
            WHEN 'spoiled_variable' THEN CASE
                WHEN last_clean_run IS NULL
                    THEN format('The variable {} was already bad when the dump began', variable_node_name)
                WHEN writer IS NULL
                    THEN format('The variable {} turned bad after run {}', variable_node_name, last_clean_run)
                ELSE format(
                    '{} spoiled the variable {}, though no input of it was seen to be bad',
                    writer.op_type, variable_node_name
                )
            END
            WHEN 'no_graph' THEN 'Its inputs are unknown'
            WHEN 'raises_uncompiled'
                THEN format('{} gives {} when compiled, and otherwise raises: {}', op, holds, attributes ->> 'error')
            WHEN 'bad_feed' THEN coalesce(input_name, if(is_queued, 'The data', own.name)) || ' was fed in already bad'
            WHEN 'bad_undumped_feed' THEN coalesce(input_name, 'An input of ' || op) || ' was fed in already bad'
            WHEN 'bad_source' THEN format('{} came out of {} already bad', coalesce(input_name, 'The value'), op)
            WHEN 'constant' THEN 'A constant that ' || if(by_design, 'is infinite by design', 'holds ' || holds)
            WHEN 'bad_read' THEN 'A variable that is already bad when it is read'
            WHEN 'undumped_function' THEN 'Made inside a function whose body was not dumped'
            WHEN 'passed_on' THEN op || ' got the bad value from an op that the dump does not link to it'
            WHEN 'masked_row'
                THEN format('{} over a row in which every position is masked with {}', op, infinite_input.holds)
            WHEN 'infinite_operand' THEN format(
                if(kind = 'product', '{} of 0 by the {} in {}', '{} turned the {} in {} into NaN'),
                op, infinite_input.holds, infinite_input.node_name
            )
            WHEN 'unseen_infinity' THEN op || ' of 0 by an input that is likely infinite'
            WHEN 'equal_eigenvalues' THEN format(
                'The gradient of {} at a matrix whose eigenvalues or singular values are equal, or 0',
                forward.op_type
            )
            WHEN 'not_positive_definite' THEN op || ' of a matrix that is not positive definite'
            WHEN 'target_too_long' THEN op || ' of a target that is longer than its input can align'
            WHEN 'empty_input' THEN op || ' of no elements'
            WHEN 'single_value' THEN op || ' of a single value'
            WHEN 'zero_divisor' THEN CASE
                WHEN forward.kind IN ('root', 'logarithm', 'power')
                    OR forward.op_type IS NULL AND gradient_of IS NOT NULL
                    THEN format('The gradient of {} at 0', coalesce(forward.op_type, gradient_of))
                WHEN forward.domain IS NOT NULL
                    THEN format('The gradient of {} at the end of its domain', forward.op_type)
                WHEN forward.op_type IS NOT NULL THEN format('The gradient of {} divides by 0', forward.op_type)
                WHEN operands[1] = 'divisor' THEN op || ' of 0'
                WHEN has_nan THEN op || ' of 0 by 0'
                ELSE op || ' with a divisor that holds 0'
            END
            WHEN 'small_divisor' THEN concat(
                op, ' overflows ', coalesce(dtype, 'its type'),
                format(
                    ', with divisors from {} to {}', _why_format_number(divisor.min), _why_format_number(divisor.max)
                )
            )
            WHEN 'zero_base' THEN format('The gradient of {} at 0', coalesce(forward.op_type, op))
            WHEN 'negative_base' THEN op || coalesce(
                ' of a base whose minimum is ' || _why_format_number(first_input.min), ' of a negative base'
            )
            WHEN 'narrow_cast' THEN concat(
                format(
                    'Cast to {} of values above {}', dtype, _why_format_number(dtype_limits(dtype).largest, digits := 6)
                ),
                ',' || up_to
            )
            WHEN 'out_of_domain' THEN CASE
                WHEN forward.domain IS NOT NULL
                    THEN format('The gradient of {} at the end of its domain', forward.op_type)
                WHEN domain = 'unit_range' THEN concat(
                    op, ' of values',
                    format(
                        ' from {} to {},', _why_format_number(first_input.min, digits := 9),
                        _why_format_number(first_input.max, digits := 9)
                    ),
                    ' at or beyond the ends of its domain'
                )
                WHEN first_input.min IS NOT NULL
                    THEN op || ' of an input whose minimum is ' || _why_format_number(first_input.min)
                WHEN domain = 'positive' AND has_nan THEN op || ' of a negative input'
                WHEN domain = 'positive' AND NOT has_nan OR first_input.zero_count > 0
                    THEN op || ' of an input that holds 0'
                ELSE op || ' of an input at or below the end of its domain'
            END
            WHEN 'first_seen' THEN format('{} is the first op that is seen to hold {}', op, holds)
            WHEN 'overflow' THEN coalesce(
                op || ' of values up to ' || _why_format_number(
                    CASE domain WHEN 'below_bound' THEN first_input.max WHEN 'near_zero' THEN first_input.magnitude END
                ),
                concat(op, ' overflows ', coalesce(dtype, 'its type'), ', with inputs' || up_to)
            )
        END AS fault_clause
    FROM phrases
)
SELECT id, input_name, function_or_op,
    -- The user knows the function and not its ops, unless the op is named after it.
    CASE
        WHEN NOT contains(lower(coalesce(forward_op_type, op)), public_function) AND variable_node_name IS NULL
        THEN concat(
            function_or_op, if(dtype IN ('float16', 'bfloat16'), ' in ' || dtype, NULL), ' fails: ',
            regexp_replace(clause, '^The ', 'the ')
        )
        ELSE clause
    END AS op_clause
FROM (
    SELECT *, coalesce(fault_clause, concat(op, ' made ', holds, ', from finite inputs' || up_to)) AS clause
    FROM clauses
);

-- Internal: words the cause, the evidence and the cure of each origin.
--   root_causes_table: rows of _why_root_causes
--   op_clauses_table: rows of _why_op_clauses
--   operands_table: rows of _why_operand_sentences
-- Returns one row per origin:
--   id: the origin
--   input_name, cause, evidence, cure: as in why
CREATE OR REPLACE MACRO _why_causes(root_causes_table, op_clauses_table, operands_table) AS TABLE
WITH
phrases AS (
    SELECT *,
        fault IN ('zero_divisor', 'zero_base') OR fault = 'out_of_domain' AND domain = 'positive' AND NOT has_nan
            AS is_about_zeros,
        growth_start_step + earlier_steps AS first_step,
        _why_cure_for(root_fault, coalesce(forward.kind, kind), coalesce(forward.domain, domain), dtype) AS usual_cure,
        format(
            'the weights of {} grew from {} to {}', coalesce('layer ' || weight.layer, weight.variable),
            _why_format_number(weight.first, digits := 3), _why_format_number(weight.last, digits := 3)
        ) AS weight_growth,
        _why_join([weight_growth, format(
            'the loss rose from {} to {}',
            _why_format_number(loss.first, digits := 3), _why_format_number(loss.last, digits := 3)
        )], separator := ' and ') AS growth,
        concat('the ', noted.offending.role, ' ' || _why_format_number(noted.offending.value, digits := 9)) AS offender
    FROM query_table(root_causes_table)
    JOIN query_table(op_clauses_table) USING (id)
    LEFT JOIN query_table(operands_table) USING (id)
),
clauses AS (
    SELECT *,
        -- What led to the op's fault.
        CASE root_fault
            WHEN 'divergence' THEN concat('Training diverged from step ', first_step, ' on: ', growth)
            WHEN 'rising_learning_rate' THEN concat(
                'Training diverged from step ', first_step, ' on, as the learning rate rose from ',
                _why_format_number(rate.lowest), ' to ', _why_format_number(rate.last), ': ', growth
            )
            WHEN 'large_update' THEN concat(
                'The update of step ', weight.start_step + earlier_steps, ' was too large',
                ', at a learning rate of ' || _why_format_number(rate.at_growth), ': ', weight_growth
            )
            WHEN 'invalid_learning_rate'
                THEN concat('The learning rate is ', _why_format_number(rate.last), ', and ' || growth)
            WHEN 'float16_optimizer_state' THEN concat(
                'The optimizer keeps its second moment in float16, where it underflows, so it divides its updates by ',
                'nearly 0', ', and ' || growth
            )
            WHEN 'unconstrained_parameter' THEN format(
                'Training moved the variable `{}` to {}',
                noted.only_variable.name, _why_format_range(noted.only_variable.min, noted.only_variable.max)
            )
            WHEN 'huge_initial_value' THEN format(
                'The variable `{}` held values from {} before training used it',
                state_variable, _why_format_range(noted.largest_variable.min, noted.largest_variable.max)
            )
        END AS history_clause,
        -- The faults that are worded in terms of the public function.
        CASE
            WHEN root_fault = 'initial_value'
                THEN format('The variable `{}` held {} before training used it', variable_node_name, holds)
            WHEN root_fault = 'loaded_value' THEN format(
                'A value that holds {} was loaded or assigned into the variable `{}`',
                holds, coalesce(state_variable, variable_node_name)
            )
            WHEN fault = 'negative_variance' THEN format(
                '{} takes the root of the variable `{}`, which holds variances down to {}',
                function_or_op, noted.only_variable.name, _why_format_number(noted.only_variable.min)
            )
            WHEN fault = 'constant' AND NOT by_design AND noted.public_function IS NOT NULL
                THEN format('{} is given a constant that is {}', function_or_op, holds)
            WHEN fault = 'ignored_labels' THEN format(
                '{} averages over no labels, since every label of the batch is the ignore index {}',
                function_or_op, noted.ignored_label
            )
            WHEN fault = 'zero_class_weights'
                THEN function_or_op || ' divides by the class weights of the batch''s labels, which are all 0'
            WHEN fault = 'masked_label' THEN concat(
                function_or_op, ' picks a score that is masked with -Inf', ', for the label ' || noted.masked_label
            )
            WHEN fault = 'masked_sum' THEN function_or_op || ' adds up positions that are masked with -Inf'
            WHEN fault = 'boolean_mask'
                THEN function_or_op || ' got a boolean mask that hides every position of a row'
            WHEN noted.raised IS NOT NULL THEN concat(
                CASE
                    WHEN fault = 'failed_check' THEN concat(
                        if(history_clause IS NULL, 'A', 'a'), ' check', ' in `' || noted.public_function || '`',
                        ' fails', if(noted.offending.value IS NULL, NULL, ' on ' || offender), ' and'
                    )
                    WHEN fault = 'not_positive_definite'
                        THEN function_or_op || ' got a matrix that is not positive definite, and'
                    WHEN fault = 'singular_matrix' THEN function_or_op || ' got a singular matrix, and'
                    WHEN fault = 'raised' THEN function_or_op
                    ELSE format(
                        '{} got {}, which is outside 0 to {}, and',
                        function_or_op, offender, coalesce(noted.offending.size - 1, 1)
                    )
                END,
                ' raised ', if(fault = 'raised', rtrim(noted.raised, '.'), split_part(noted.raised, ':', 1))
            )
        END AS function_clause
    FROM phrases
)
SELECT id, input_name,
    concat(history_clause || '. Then: ', coalesce(function_clause, op_clause)) AS cause,
    _why_join([
        CASE
            WHEN fault IN ('ignored_labels', 'negative_variance', 'raised', 'target_too_long')
                OR root_fault = 'unconstrained_parameter' THEN NULL
            WHEN is_input THEN first_use_sentence
            WHEN is_about_zeros AND zeros_sentence IS NOT NULL AND history_clause IS NULL THEN zeros_sentence
            ELSE sources_sentence
        END,
        -- Data that is not scaled makes training diverge at an ordinary learning rate.
        CASE WHEN root_fault IN ('divergence', 'large_update') THEN format(
            if(
                _why_is_large(noted.largest_input),
                'Input `{}` is large in this batch ({}).', 'No input is large in this batch; `{}` is the largest ({}).'
            ),
            noted.largest_input.name, _why_format_range(noted.largest_input.min, noted.largest_input.max)
        ) END,
        CASE WHEN is_overflow AND history_clause IS NULL THEN layer_growth_sentence END,
        CASE WHEN root_fault = 'hidden_from_loss'
            THEN noted.hidden_by || ' keeps the bad value out of the loss, but not out of the gradient.'
        END,
        -- A noisy loss often grows tenfold, which says nothing.
        CASE WHEN history_clause IS NULL AND (
            weight IS NOT NULL OR loss.last >= (_core_growth_factors()).loss_before_overflow * greatest(loss.first, 1)
        ) THEN format('From step {} on, {}.', first_step, growth) END,
        CASE WHEN is_update_skipped AND verdict_kind <> 'state' THEN format(
            'The update was skipped, but that does not undo what the step wrote to `{}`, which has to be restored.',
            incident_variable
        ) END
    ]) AS evidence,
    _why_cure_with_evidence(usual_cure, root_fault, is_overflow, noted, keeps_bad_gradient) AS cure
FROM clauses;
