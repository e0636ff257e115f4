-- Gathers the files of rules/. dumpdb/store/rule_files.py fills in the two placeholders below, so that a new rule is
-- one new file. Files run in the order of their names, which is the order of health_rules.
--
-- A file holds one rule, or a family of rules that share their measuring. For the family NAME it has:
--   an INSERT of its rows into health_rules;
--   the table macro _health_evaluate_NAME, which gives the rule's value at each step;
--   the macro _health_describe_NAME, which words a finding.
-- Each of the two macros declares those parameters of its counterpart below that it needs, under the same names.
-- The header of the first may have a line `Empty unless: QUERY`. Python skips the family if that query has no rows.
--
-- A rule's value at a step should rest on that step and earlier ones. Later steps may withdraw a finding, but never
-- move it to an earlier step.

-- Internal: gives their types to the columns of _health_rule_values that the stages after it read.
-- Returns no rows.
CREATE OR REPLACE MACRO _health_no_rule_values() AS TABLE
SELECT unnest(NULL::STRUCT(
    family VARCHAR, training_id UBIGINT, step INTEGER, rule VARCHAR, subject VARCHAR, layer VARCHAR, value DOUBLE,
    may_warn BOOLEAN, must_warn BOOLEAN, is_one_off BOOLEAN, judged_step INTEGER, unrelated_cause VARCHAR,
    loss_scale DOUBLE, update_step INTEGER
))
WHERE false;

-- Internal: evaluates every rule, before any threshold is applied.
--   history_table: rows of _health_loss_history
--   summaries_table: rows of _health_step_summaries
--   metrics_table: rows of _health_other_metrics
--   spans_table: rows of _health_variable_spans
--   surveys_table: rows of _health_layer_surveys
--   names_table: rows of _health_variable_names
--   trainings_table: rows of _health_trainings
--   observations_table: rows of _health_observations
--   rules_table: rows of _health_rules_with_thresholds
-- Returns one row per rule, subject and step that the rule looks at. A column that a rule does not give is NULL:
--   family: the NAME of the macro that gave the row
--   training_id, step, rule, subject, layer
--   value: what is compared with the thresholds; NULL if its measure is missing
--   may_warn: whether the conditions for a warning, other than its threshold, are met
--   must_warn: whether to warn even if the value has reached only the threshold of a note
--   is_one_off: whether it is a single event, which stays a warning however well the training ends
--   judged_step: if only later steps can tell, the last of those. A cause that begins until then explains the finding.
--   unrelated_cause: one of the rule's `follows` that cannot explain this row
--   and the columns that each family gives for its sentences
CREATE OR REPLACE MACRO _health_rule_values(
    history_table, summaries_table, metrics_table, spans_table, surveys_table, names_table, trainings_table,
    observations_table, rules_table
) AS TABLE
$union_of_evaluate_macros;

-- Internal: says what a rule has seen, in one or more sentences.
--   family: that column of _health_rule_values
--   first_row: as a struct, the row of _health_rule_values that the finding is about
--   worst_row: the same for the row with the rule's worst value
--   step_count: at how many steps the rule fired
--   subject_count: for how many subjects (layers, variables or losses) it fired
--   in_batch: ' in epoch E, batch B' for first_row's step, or '' if the dump does not tell
CREATE OR REPLACE MACRO _health_observation(family, first_row, worst_row, step_count, subject_count, in_batch) AS
$cases_of_describe_macros;
