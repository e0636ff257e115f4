-- The cure for each root cause. A cure must fit its cause, so a fault with no known cure gets none.

-- Internal: joins the parts that are not NULL; NULL if all are. nullif and array_to_string would do too, but they are
-- macros that repeat their argument, so that DuckDB would plan all the parts twice.
--   parts: a list of texts
--   separator: what to put between them
CREATE OR REPLACE MACRO _why_join(parts, separator := ' ') AS list_aggregate(parts, 'string_agg', separator);

-- Internal: the well-known cure for a fault; NULL if there is none.
--   fault_kind: a root_fault of _why_root_causes
--   op_kind: the kind of the op that the user wrote; for a gradient, that of its forward op
--   op_domain: the domain of that op
--   dtype_name: the dtype of the bad value
CREATE OR REPLACE MACRO _why_cure_for(fault_kind, op_kind, op_domain, dtype_name) AS CASE
    -- The training.
    WHEN fault_kind IN ('divergence', 'large_update')
        THEN 'Lower the learning rate, or scale the inputs and targets to about 1.'
    WHEN fault_kind = 'rising_learning_rate'
        THEN 'Check the learning rate''s schedule. If it is meant to rise, lower its peak.'
    WHEN fault_kind = 'invalid_learning_rate'
        THEN 'Correct the schedule, so that the learning rate is finite and at least 0 in every step.'
    WHEN fault_kind = 'float16_optimizer_state'
        THEN 'Keep the weights in float32 and use mixed precision, or use bfloat16.'
    WHEN fault_kind = 'unconstrained_parameter'
        THEN 'Keep that variable in its valid range: clamp it after each update, or train it through softplus, exp or '
            || 'sigmoid.'

    -- The state.
    WHEN fault_kind = 'loaded_value'
        THEN 'Load a checkpoint whose values are all finite, such as an earlier one.'
    WHEN fault_kind = 'negative_variance'
        THEN 'Training never makes a variance negative: correct the code or the checkpoint that sets it.'
    WHEN fault_kind IN ('initial_value', 'huge_initial_value')
        THEN 'Check how it is created or loaded. Memory that is allocated empty, and a new parameter that a pretrained '
            || 'checkpoint lacks, must be initialised explicitly.'

    -- The data.
    WHEN fault_kind = 'ignored_labels'
        THEN 'Leave out the examples that have no label, and check that truncation or masking does not remove them all.'
    WHEN fault_kind = 'zero_class_weights'
        THEN 'Give every class that occurs a weight above 0, or sum the loss and divide by the batch size.'
    WHEN fault_kind = 'masked_label'
        THEN 'Correct the label or the mask so that they agree, or leave that position out of the loss.'
    WHEN fault_kind = 'masked_sum'
        THEN 'Leave the masked positions out of the sum, or mask with a large finite number. Label smoothing sums over '
            || 'all classes.'
    WHEN fault_kind = 'boolean_mask'
        THEN 'Drop the samples that are all padding, or leave one position of each row unmasked. Check too that True '
            || 'in the mask means what the function takes it to mean.'
    WHEN fault_kind = 'id_out_of_range'
        THEN 'Give the table a row for every id, added tokens and late positions included, or map the ids into its '
            || 'range.'
    WHEN fault_kind = 'label_out_of_range'
        THEN 'Number the classes from 0 and give the output a unit for each, or have the loss ignore that label.'
    WHEN fault_kind = 'target_too_long'
        THEN 'Drop the samples whose target is too long, downsample the input less, or pass zero_infinity=True.'
    WHEN fault_kind = 'target_out_of_range'
        THEN 'Scale or map the targets to between 0 and 1.'
    WHEN fault_kind IN ('bad_feed', 'bad_undumped_feed', 'bad_source')
        THEN 'Fill in or drop the bad values before they reach the model, or correct the code that makes them.'

    -- The op.
    WHEN fault_kind = 'probability_rounding'
        THEN 'Rounding has taken it just out of range: clamp it to between 0 and 1.'
    WHEN fault_kind = 'probability_out_of_range'
        THEN 'Pass it through a sigmoid or softmax first, or use the form of this function that takes logits.'
    WHEN fault_kind = 'hidden_from_loss'
        THEN 'Apply the mask before the op and not only after it, as in log(where(is_valid, x, 1)).'
    WHEN fault_kind = 'growing_activations'
        THEN 'Normalise between the layers, or start with smaller weights.'
    WHEN fault_kind = 'negative_input'
        THEN 'No epsilon covers a value this far below 0. Correct the formula or the data that gives it, or clamp it.'
    WHEN fault_kind = 'equal_eigenvalues'
        THEN 'Add a little random noise to the matrix so that its values differ, or keep the gradient out of the '
            || 'vectors. An epsilon on the diagonal does not separate them.'
    WHEN fault_kind = 'float16_epsilon'
        THEN 'Compute this function in float32, since its epsilon is lost in float16.'
            || if(op_kind = 'logarithm', ' For probabilities, work from the logits (from_logits=True).', '')
    WHEN fault_kind = 'masked_row'
        THEN 'Mask with a large finite number that fits the dtype, or leave one position of each row unmasked.'
    WHEN fault_kind IN ('infinite_operand', 'unseen_infinity') AND op_kind = 'product'
        THEN if(
            dtype_name = 'float16',
            'Use a mask constant that fits float16, such as -1e4.',
            'Apply the mask with where, or use a large finite constant such as -1e9.'
        )
    WHEN fault_kind = 'narrow_cast'
        THEN format('Keep this part in float32, or use values that fit {}.', dtype_name)
    WHEN fault_kind = 'empty_input'
        THEN if(op_kind = 'mean', 'Divide the sum by a count that is at least 1.', 'Skip empty batches.')
    WHEN fault_kind = 'single_value'
        THEN 'Drop batches of one sample, or pass correction=0.'
    WHEN fault_kind IN ('not_positive_definite', 'singular_matrix')
        THEN 'Add a small constant to the diagonal, or compute this in float64.'
    WHEN fault_kind = 'infinite_slope'
        THEN 'Use a small epsilon to keep its inputs away from the point where its gradient is undefined.'
    WHEN fault_kind = 'zero_base'
        THEN 'Add a small epsilon to the base, since the slope of a power below 1 is infinite at 0.'
    WHEN fault_kind = 'negative_base'
        THEN 'Keep the base above 0, since a fractional power of a negative number is NaN.'
    WHEN fault_kind IN ('out_of_domain', 'zero_divisor') THEN CASE
        WHEN op_kind = 'root'
            THEN 'Keep the value under the root above 0, as in sqrt(maximum(x, 0) + epsilon).'
        WHEN op_kind = 'logarithm'
            THEN 'Keep its input above 0 with an epsilon; for probabilities, work from the logits '
                || '(from_logits=True, log_softmax).'
        WHEN op_domain = 'unit_range'
            THEN 'Clip its input to just inside -1 and 1.'
        WHEN fault_kind = 'zero_divisor' AND op_domain IS NULL
            THEN 'Add an epsilon to the divisor that fits the dtype, or leave out the places where it is 0.'
    END
    WHEN fault_kind = 'overflow' AND op_domain = 'below_bound'
        THEN 'Bound its input, or use a stable form such as softmax, logsumexp or softplus.'
    WHEN fault_kind = 'overflow' AND dtype_name = 'float16'
        THEN 'Compute this op in float32, or scale its inputs down.'
END;

-- Internal: whether an input is far larger than the size of about 1 that learning rates are made for.
--   input_range: its `min` and `max`
CREATE OR REPLACE MACRO _why_is_large(input_range) AS greatest(-input_range.min, input_range.max) >= 100;

-- Internal: fits the usual cure for a fault to what the recorder saw of the data and of the loop.
--   usual_cure: a result of _why_cure_for
--   fault_kind: a root_fault of _why_root_causes
--   has_overflowed: is_overflow of _why_faults
--   facts: a result of _why_noted_facts
--   is_gradient_kept: whether the program left a bad gradient uncleared
CREATE OR REPLACE MACRO _why_cure_with_evidence(usual_cure, fault_kind, has_overflowed, facts, is_gradient_kept) AS
_why_join([
    CASE
        WHEN fault_kind IN ('divergence', 'large_update') AND facts.largest_input IS NOT NULL THEN if(
            _why_is_large(facts.largest_input),
            'Scale that input to about 1, or else lower the learning rate.',
            'Lower the learning rate, or clip the gradients.'
        )
        WHEN has_overflowed AND facts.outlier IS NOT NULL AND fault_kind IN ('overflow', 'narrow_cast', 'other')
        THEN concat(
            'Correct, clip or drop that sample.',
            ' If such values are right: ' || lower(usual_cure[1]) || usual_cure[2:]
        )
        ELSE usual_cure
    END,
    if(is_gradient_kept, 'Call zero_grad after a skipped update too, or its gradients spoil every later step.', NULL)
]);
