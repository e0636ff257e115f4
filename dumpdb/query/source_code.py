"""Queries on the program's source files and on the stacks that created its nodes, for `ls`, `ps` and `ni -t`."""

from collections import defaultdict

from dumpdb.errors import InputError, NotFoundError
from dumpdb.formats import FORMAT_NAMES, all_formats, format_named
from dumpdb.query.graph import Node
from dumpdb.query.rows import Answer, Row, rows_of
from dumpdb.query.session import Scope, Session, matching
from dumpdb.text import counted

DEFAULT_MOST_PER_LINE = 10
_CANDIDATES_SHOWN = 5

# Each node of the scope, at the innermost line of each file in its stack, with the names of its dumped tensors.
_NODES_BY_LINE = f"""
    WITH made AS (
        SELECT dump, graph_id, node_name, file_path, arg_max(line, depth) AS line
        FROM stack_frames SEMI JOIN (FROM runs WHERE {Scope.CONDITION}) USING (dump, graph_id) GROUP BY ALL
    ),
    dumped AS (SELECT DISTINCT dump, graph_id, node_name, tensor_name FROM data WHERE {Scope.CONDITION})
    SELECT dump, file_path, line, node_name, tensor_name FROM made LEFT JOIN dumped USING (dump, graph_id, node_name)
"""


def list_source(session: Session, path_filter: str | None, node_names: str | None, scope: Scope) -> Answer[Row]:
    """Returns a row for each source file, with counts of the nodes whose stacks include it and of their tensors."""
    files = _files(session, scope)
    found = session.rows(
        f"""
        SELECT dump, file_path, is_user_code, len(lines) AS lines, coalesce(nodes, 0) AS nodes,
            coalesce(tensors, 0) AS tensors, first_line
        FROM source_files LEFT JOIN (
            SELECT dump, file_path, count(DISTINCT node_name) AS nodes, count(DISTINCT tensor_name) AS tensors,
                min(line) AS first_line
            FROM ({_NODES_BY_LINE}) WHERE $names IS NULL OR node_name IN (SELECT unnest($names::VARCHAR[])) GROUP BY ALL
        ) USING (dump, file_path)
        WHERE dump IN (SELECT dump FROM runs WHERE {Scope.CONDITION}) AND list_contains($paths::VARCHAR[], file_path)
            AND ($names IS NULL OR nodes > 0)
        ORDER BY is_user_code DESC, dump, file_path
        """,
        paths=matching(path_filter or "", {file.file_path for file in files}),
        names=matching(node_names, session.column("SELECT DISTINCT node_name FROM nodes")) if node_names else None,
        **scope.parameters,
    )
    if not files:
        found.notes.append(_no_files_message(session, scope))
    return found


def print_source(session: Session, name: str, first_line: int, most: int, tensors: bool, scope: Scope) -> Answer[Row]:
    """Returns a row for each line of the file `name`, with at most `most` of the nodes or tensors that it created."""
    if first_line < 1 or most < 0:
        raise InputError(f"Cannot show {most} names a line from line {first_line}. Lines count from 1, names from 0.")
    file = _file_named(session, name, scope)
    scope = Scope(file.dump, scope.run)
    kind = "tensor" if tensors else "node"
    created = session.rows(
        f"""
        SELECT DISTINCT line, {kind}_name AS name FROM ({_NODES_BY_LINE})
        WHERE file_path = $path AND line IS NOT NULL AND {kind}_name IS NOT NULL ORDER BY ALL
        """,
        path=file.file_path,
        **scope.parameters,
    )
    names_by_line = defaultdict(list)
    for row in created:
        names_by_line[row.line].append(row.name)
    lines = session.value(
        "SELECT lines FROM source_files WHERE dump = $dump AND file_path = $path", dump=file.dump, path=file.file_path
    )
    texts = dict(enumerate(lines, start=1))
    numbers = sorted({*texts, *names_by_line})
    if numbers and first_line > numbers[-1]:
        raise InputError(f"{file.file_path} has no line {first_line}. Begin at line {numbers[-1]} or before.")
    found = rows_of(
        ("line", "source_text", f"{kind}_count", f"{kind}s"),
        [
            (line, texts.get(line), len(names_by_line[line]), names_by_line[line][:most])
            for line in numbers
            if line >= first_line
        ],
    )
    if not lines:
        found.notes.append(f"The dump has no text of this file, so only the lines that made {kind}s are listed.")
    found.notes.append(f"From {file.file_path} in {scope}.")
    return found


def stack_of(session: Session, node: Node) -> list[Row]:
    """Returns the frames of the stack that created a node, outermost first.

    `is_source` marks the frame that the table `node_sources` names. That is the innermost frame in the user's own code,
    or else the innermost in a library other than the framework.
    """
    return list(
        session.rows(
            """
            SELECT depth, file_path, line, function, source_text, coalesce(ownership = 2, false) AS is_user_code,
                coalesce(ownership > 0, false) AND row_number() OVER (ORDER BY ownership DESC, depth DESC) = 1
                    AS is_source
            FROM _core_frames_with_ownership() WHERE dump = $dump AND graph_id = $graph_id AND node_name = $name
            ORDER BY depth
            """,
            dump=node.dump,
            graph_id=node.graph_id,
            name=node.node_name,
        )
    )


def why_no_stack(session: Session, node: Node) -> str:
    """Returns a sentence on why the dump has no stack for a node."""
    if not _can_have_source(session, Scope(node.dump)):
        return _unsupported_format_message()
    return f"The dump has no stack for '{node.node_name}' in this run: it was made earlier, or was not recorded."


def _files(session: Session, scope: Scope) -> list[Row]:
    """Returns the dump and path of each source file in the scope, those of the latest dump first."""
    session.check(scope)
    return session.rows(
        f"""
        SELECT dump, file_path FROM source_files
        JOIN (SELECT dump, max(coalesce(started, t0)) AS latest FROM stored_runs WHERE {Scope.CONDITION} GROUP BY dump)
            USING (dump)
        WHERE file_path IS NOT NULL ORDER BY latest DESC, dump, file_path
        """,
        **scope.parameters,
    )


def _file_named(session: Session, name: str, scope: Scope) -> Row:
    """Finds the one file that `name` means: by its whole path, else by its last components, else by any suffix."""
    if not (files := _files(session, scope)):
        raise NotFoundError(_no_files_message(session, scope))
    ending = "/" + name.replace("\\", "/").removeprefix("./").lstrip("/")
    found = (
        [file for file in files if file.file_path == name]
        or [file for file in files if f"/{file.file_path}".replace("\\", "/").endswith(ending)]
        or [file for file in files if name and file.file_path.endswith(name)]
    )
    if not found:
        raise NotFoundError(f"There is no source file '{name}' in {scope}. `dumpdb ls` lists the files.")
    if len(paths := sorted({file.file_path for file in found})) > 1:
        listed = ", ".join(paths[:_CANDIDATES_SHOWN])
        if len(paths) > _CANDIDATES_SHOWN:
            listed += ", ..."
        raise InputError(f"'{name}' is the end of {counted(len(paths), 'file')}: {listed}. Give more of the path.")
    return found[0]


def _no_files_message(session: Session, scope: Scope) -> str:
    cause = (
        "`dumpdb info` lists any missing data." if _can_have_source(session, scope) else _unsupported_format_message()
    )
    return f"There are no source files in {scope}. {cause}"


def _can_have_source(session: Session, scope: Scope) -> bool:
    """Whether any dump of the scope has source files, or is in a format that always records them."""
    held = session.column(f"SELECT DISTINCT format FROM dumps WHERE {Scope.IN_DUMP}", dump=scope.dump)
    has_files = session.value(f"SELECT count(*) > 0 FROM source_files WHERE {Scope.IN_DUMP}", dump=scope.dump)
    return has_files or any(format_named(name).records_source for name in FORMAT_NAMES if name in held)


def _unsupported_format_message() -> str:
    titles = " and ".join(dump_format.title for dump_format in all_formats() if dump_format.records_source)
    return (
        f"Only {titles} record stacks and source files. "
        "A session can send them to `dumpdb listen`, through TensorBoardDebugWrapperSession."
    )
