-- The table of the rules of health, and the helpers that the rules share. Each file of rules/ adds its rows to the
-- table, and all_rules.sql says what else such a file holds.

-- One row per rule of health.
CREATE OR REPLACE TABLE health_rules (
    rule VARCHAR NOT NULL,  -- The rule's name.
    threshold DOUBLE,  -- A value that reaches this is a warning; NULL for a rule that gives only notes.
    note_threshold DOUBLE,  -- A value that reaches this is a note.
    direction VARCHAR NOT NULL,  -- above or below: on which side of its thresholds a value is bad.
    meaning VARCHAR NOT NULL,  -- What the value is.
    reason VARCHAR NOT NULL,  -- Why the thresholds are what they are, and what else a warning needs.
    advice VARCHAR NOT NULL,  -- What to try.
    needs VARCHAR NOT NULL,  -- The measure without which the rule cannot tell, or recording if only that has it.
    cause VARCHAR NOT NULL,  -- The findings of rules with one cause are folded into one row.
    follows VARCHAR[] NOT NULL  -- A finding is folded into one of these causes that is as severe, and began no later.
);

-- Internal: applies the user's thresholds to health_rules. An unknown name is an error.
--   overrides: a map from the name of a rule, with .note for the threshold of its note, to a number; or NULL
-- Returns one row per rule, with all columns of health_rules, and:
--   sign: 1 if high values are bad, and -1 if low ones are
--   is_overridden: whether the user gave the threshold of its warning
CREATE OR REPLACE MACRO _health_rules_with_thresholds(overrides) AS TABLE
SELECT
    r.* REPLACE (
        coalesce(overrides[r.rule], r.threshold) AS threshold,
        coalesce(overrides[r.rule || '.note'], r.note_threshold) AS note_threshold
    ),
    if(direction = 'above', 1, -1) AS sign,
    overrides[r.rule] IS NOT NULL AS is_overridden
FROM health_rules r, (
    SELECT min(key) AS unknown_rule
    FROM unnest(map_keys(overrides)) given(key)
    WHERE regexp_replace(key, '\.note$', '') NOT IN (SELECT rule FROM health_rules)
)
WHERE CASE
    WHEN unknown_rule IS NULL THEN true
    ELSE error('There is no rule ' || unknown_rule || '. The table health_rules lists them.')
END;

-- Internal: formats a number for a sentence: as a whole number from 100 to 99,999, and otherwise to three digits.
--   amount: the number
CREATE OR REPLACE MACRO _health_format_number(amount) AS if(
    abs(amount) BETWEEN 100 AND 99999,
    format('{:,}', round(amount)::BIGINT),
    _why_format_number(amount, digits := 3)
);

-- Internal: says how many other layers or variables have the same problem, in a sentence that begins with a space; ''
-- if none.
--   subject_count: how many have the problem in all
--   singular: the noun for one of them
--   plural: the noun for several
CREATE OR REPLACE MACRO _health_same_problem(subject_count, singular, plural) AS CASE subject_count
    WHEN 1 THEN ''
    WHEN 2 THEN format(' One more {} has the same problem.', singular)
    ELSE format(' {} more {} have the same problem.', subject_count - 1, plural)
END;
