-- The program's source code, and the stacks that made its nodes. The `ownership` of a file ranks how likely the user is
-- to care for it: 2 for the user's own code, 1 for a library, and 0 for a framework or Python itself.

-- Internal: whether a source file is the user's own.
--   file_ownership: stored_source_files.ownership
CREATE OR REPLACE MACRO _core_is_user_code(file_ownership) AS file_ownership = 2;

-- One row per source file of a recording, a Debugger V2 dump or a gRPC stream, as it was when the program ran.
CREATE OR REPLACE VIEW source_files AS
SELECT
    p.dump, f.file_path,
    _core_is_user_code(f.ownership) AS is_user_code,  -- Whether the file is the user's own, and not a framework's,
        -- Python's or a library's.
    f.lines
FROM stored_source_files f
JOIN stored_parts p USING (part_id)
QUALIFY row_number() OVER (PARTITION BY p.dump, f.file_path ORDER BY p.directory DESC, p.part_name DESC) = 1;

-- Internal: unpacks stacks into their frames. Where several parts of a dump have a stack for a node, the last part's is
-- used.
--   stacks_table: rows of stored_stacks; uses part_id, graph_id, node_name, frame_ids
-- Returns one row per frame:
--   dump, graph_id, node_name, depth, file_path, line, function, source_text: as in stack_frames
--   ownership: that of the frame's file; NULL if the file is not in the dump
CREATE OR REPLACE MACRO _core_frames_with_ownership(stacks_table := 'stored_stacks') AS TABLE
WITH
latest_stacks AS (
    SELECT p.dump, part_id, s.graph_id, s.node_name, s.frame_ids
    FROM query_table(stacks_table) s
    JOIN stored_parts p USING (part_id)
    QUALIFY row_number() OVER (
        PARTITION BY p.dump, s.graph_id, s.node_name ORDER BY p.directory DESC, p.part_name DESC
    ) = 1
),
frames_with_text AS (
    SELECT f.*, file.ownership, if(f.line > 0, file.lines[f.line], NULL) AS source_text
    FROM stored_frames f
    LEFT JOIN stored_source_files file USING (part_id, file_path)
)
SELECT s.dump, s.graph_id, s.node_name, s.depth, f.file_path, f.line, f.function, f.source_text, f.ownership
FROM (SELECT *, unnest(frame_ids) AS frame_id, unnest(range(len(frame_ids))) AS depth FROM latest_stacks) s
JOIN frames_with_text f USING (part_id, frame_id);

-- One row per frame of the Python stack that made a node of a recording, a Debugger V2 dump or a gRPC stream.
CREATE OR REPLACE VIEW stack_frames AS
SELECT
    f.dump, graph_id, node_name,
    depth,  -- The frame's position in the stack, from 0 for the outermost.
    file_path, line, function,
    source_text,  -- The line's text; NULL if the file was never on disk, as in a notebook.
    coalesce(_core_is_user_code(ownership), false) AS is_user_code
FROM _core_frames_with_ownership() f;

-- Internal: picks the lines to show for each stack. The source line is the innermost of the user's own, or else of a
-- library. The library's line is the innermost outside the framework, if that is not the user's.
--   of_stacks: the name of a table with rows of stored_stacks
-- Returns one row per node whose stack has such a line:
--   dump, graph_id, node_name, source_file, source_line, source_text: as in node_sources
--   library_file, library_line, library_text: as in why
--   source_function, library_function: the Python functions that have those lines
CREATE OR REPLACE MACRO _core_node_sources_of(of_stacks) AS TABLE
WITH
picked AS (
    SELECT f.dump, graph_id, node_name,
        arg_max(f, (ownership, depth)) AS source,
        if(_core_is_user_code(arg_max(ownership, depth)), NULL, arg_max(f, depth)) AS library
    FROM _core_frames_with_ownership(stacks_table := of_stacks) f
    WHERE ownership > 0
    GROUP BY ALL
)
SELECT p.dump, graph_id, node_name,
    source.file_path AS source_file,
    source.line AS source_line,
    trim(source.source_text) AS source_text,
    source.function AS source_function,
    library.file_path AS library_file,
    library.line AS library_line,
    trim(library.source_text) AS library_text,
    library.function AS library_function
FROM picked p;

-- One row per node with a stack: the innermost line of the user's own that made it, or else of a library.
CREATE OR REPLACE VIEW node_sources AS
SELECT
    s.dump, graph_id, node_name,
    source_file,  -- The file's path where the program ran.
    source_line,  -- The line's number, from 1.
    source_text
FROM _core_node_sources_of('stored_stacks') s;
