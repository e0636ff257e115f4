-- The rule on attention logits that grow, which makes each softmax one-hot and leads to divergence.

INSERT INTO health_rules BY NAME
SELECT
    'attention_logits' AS rule, 'above' AS direction, 1000 AS threshold, 200 AS note_threshold,
    'The largest input of the softmax of an attention layer.' AS meaning,
    'Trainings diverge once it passes 10,000. Some pretrained models start in the thousands, so a warning also needs '
        || 'ten times the first value.' AS reason,
    'Normalise the queries and keys, scale their product by one over the root of their size, or lower the learning '
        || 'rate.' AS advice,
    'recording' AS needs, 'attention_logits' AS cause, ['divergence'] AS follows;

-- Internal: gives the largest attention logit of each layer, in the surveys at which it has doubled since the first.
--   metrics_table: rows of _health_other_metrics; uses training_id, step, subject, layer, measure, value
--   history_table: rows of _health_loss_history; uses training_id, step
-- Returns rows of _health_rule_values. Extra columns for the message:
--   first_logit: the layer's first value
-- Empty unless: FROM metrics_table WHERE measure = 'attention_logit'
CREATE OR REPLACE MACRO _health_evaluate_attention_logits(metrics_table, history_table) AS TABLE
SELECT
    training_id, step, 'attention_logits' AS rule, subject, layer, value,
    arg_min(value, step) OVER (PARTITION BY training_id, subject) AS first_logit,
    value >= 10 * first_logit AS may_warn
FROM query_table(metrics_table)
SEMI JOIN query_table(history_table) USING (training_id, step)
WHERE measure = 'attention_logit'
QUALIFY value >= 2 * first_logit;

-- Internal: words a finding of attention_logits.
--   first_row: the row that the finding is about, as a struct
--   worst_row: the row with the worst value, as a struct
--   subject_count: for how many subjects (layers, variables or losses) the rule fired
CREATE OR REPLACE MACRO _health_describe_attention_logits(first_row, worst_row, subject_count) AS concat(
    format(
        'The largest attention logit of `{}` has grown from {} to {}.',
        first_row.subject, _health_format_number(first_row.first_logit), _health_format_number(first_row.value)
    ),
    CASE WHEN worst_row.value >= 2 * first_row.value THEN format(
        ' At step {}, that of `{}` is {}.', worst_row.step, worst_row.subject, _health_format_number(worst_row.value)
    ) END,
    _health_same_problem(subject_count, 'layer', 'layers')
);
