-- The caveat in the rows of why. As in sentences.sql, a phrase that is built from a NULL is left out.

-- Internal: words the caveat on links that the dump's reader guessed; NULL if a verdict rests on none.
--   origin_name: the node of the origin
--   origin_input: the inferred_input of _why_origin_inputs
--   path_links: the inferred_links of _why_paths_to_harm
CREATE OR REPLACE MACRO _why_inferred_link_caveat(origin_name, origin_input, path_links) AS _why_join([
    format(
        'The dump does not record that {} is an input of {}: dumpdb inferred it, so the origin may lie elsewhere.',
        origin_input, origin_name
    ),
    format(
        'The dump does not record the link from {} to {}: dumpdb inferred it, so it may be wrong.',
        path_links[1].src, coalesce(path_links[1].dst, 'the program''s result')
    ),
    CASE WHEN len(path_links) > 1 THEN format(
        'It also inferred {} of this path.', _core_count_with_noun(len(path_links) - 1, 'later link', 'later links')
    ) END
]);

-- Internal: words the caveat of each origin: what the explanation assumes, and what the dump does not show.
--   root_causes_table: rows of _why_root_causes
--   paths_table: rows of _why_paths_to_harm
--   tensors_table: rows of _core_numbered_tensors; uses dump, min
--   problems_table: rows of _why_problems; uses dump, effect, message
-- Returns one row per origin:
--   id: the origin
--   caveat: as in why
CREATE OR REPLACE MACRO _why_caveats(root_causes_table, paths_table, tensors_table, problems_table) AS TABLE
WITH
missing_starts AS (
    SELECT dump, min(message) AS missing_start_message
    FROM query_table(problems_table)
    WHERE effect = 'start_missing'
    GROUP BY dump
)
SELECT id,
    _why_join([
        CASE WHEN rank = 1 THEN missing_start_message END,
        CASE
            WHEN verdict_kind IN ('state', 'error') THEN NULL
            WHEN fault = 'spoiled_variable' THEN CASE
                WHEN last_clean_run IS NULL THEN 'What spoiled it is not in the dump.'
                WHEN writer IS NULL THEN 'No dumped run writes it, so the cause is not seen.'
                ELSE 'The op dumps nothing itself; a run that was not dumped could also have spoiled the variable.'
            END
            WHEN fault = 'no_graph' THEN
                'The run has no graphs, so this is only the earliest tensor that turned bad, and it may be harmless. '
                || 'Pass the graphs with `dumpdb ingest --graphs FILE`.'
            ELSE _why_join([
                -- On the origin.
                CASE WHEN is_usual AND NOT by_design AND has_diverged IS NOT true AND harm.kind IS DISTINCT FROM 'stall'
                    THEN 'It was bad in every earlier run too, so it may be meant to be.'
                END,
                -- On its inputs.
                CASE
                    WHEN op_type IS NULL THEN 'No graph has this node, so its inputs are unknown.'
                    WHEN fault = 'undumped_function'
                        THEN 'The body of this function was not dumped, so the op at fault is not seen.'
                    WHEN fault = 'bad_undumped_feed'
                        THEN 'It came in through ' || _why_join(unseen_inputs[:3], separator := ' or ')
                            || ', which the dump does not show.'
                    WHEN fault IN ('first_seen', 'passed_on', 'other', 'unseen_infinity')
                        OR fault = 'out_of_domain' AND has_nan AND first_input IS NULL
                        THEN 'It may have been given a bad value by '
                            || _why_join(unseen_inputs[:3], separator := ', ')
                            || if(len(unseen_inputs) > 3, ', ...', '')
                            || ', which the dump does not show (unwatched or lost).'
                END,
                -- On divergence.
                CASE WHEN is_overflow AND largest_input IS NULL AND step > 0
                    AND dump NOT IN (SELECT dump FROM query_table(tensors_table) WHERE min IS NOT NULL)
                    THEN concat_ws(
                        ' ', 'The dump has no magnitudes, so dumpdb cannot tell whether training diverged.', advice
                    )
                END,
                format(
                    'The loss jumped at step {} before any weight grew, so that batch may hold very large values.',
                    jump_step + earlier_steps
                ),
                -- On the path.
                CASE WHEN has_iteration_doubt THEN
                    'It is uncertain which iterations of a loop belong together: on this path their counts do not '
                    || 'match.'
                END,
                CASE WHEN has_order_doubt THEN
                    'The dump does not link some of these ops, so their order of execution was used.'
                END,
                harm.unseen || ' was not seen, so the bad value may not have got that far.'
            ])
        END,
        _why_inferred_link_caveat(node_name, inferred_input, inferred_links),
        CASE WHEN rank = 1 AND origin_count > 1000 THEN
            format('Only the 1,000 likeliest of {:,} origins are listed.', origin_count)
        END
    ]) AS caveat
FROM query_table(root_causes_table)
LEFT JOIN query_table(paths_table) USING (id)
LEFT JOIN missing_starts USING (dump);
