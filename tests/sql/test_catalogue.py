"""What an op means is in the catalogue, and nowhere else. tests/sql/gaps.test has more on unknown ops."""

import ast
import codecs
import fnmatch
import json
import re
import shutil
import string

import duckdb
import pytest

from dumpdb.store.file import MemoryStore
from tests.recording.fake_adapter import FakeAdapter, Job
from tests.support import PROJECT, causes_database, rows, unpacked

TRUTHS = json.loads((unpacked("causes") / "manifest.json").read_text())
FAILING = {name for name, cause in TRUTHS.items() if cause}
MAY_NAME_OPS = ("sql/library/ops/", "dumpdb/formats/", "dumpdb/compat/", "dumpdb/recording/")

OP_COLUMN = r"\b(?:op_type|gradient_of|(?:src|dst|harm|optimizer)_op)\b"
SQL_STRING = r"'(?:[^']|'')*'"
_STRINGS = rf"(?:{SQL_STRING}|[(\[]\s*{SQL_STRING}(?:\s*,\s*{SQL_STRING})*\s*[)\]])"
_OPERATOR = r"\s*(?:=|<>|!=|(?:NOT\s+)?(?:IN|I?LIKE|GLOB|SIMILAR TO)|IS\s+(?:NOT\s+)?DISTINCT FROM)\s*"
_TEST = r"\b(?:regexp_\w+|\w*contains|starts_with|ends_with)\(\s*"
SQL_COMPARISONS = (
    rf"{OP_COLUMN}{_OPERATOR}{_STRINGS}",
    rf"{SQL_STRING}{_OPERATOR}(?:\w+\.)?{OP_COLUMN}",
    rf"{_TEST}(?:\w+\.)?{OP_COLUMN},\s*{SQL_STRING}",
    rf"{_TEST}{_STRINGS},\s*(?:\w+\.)?{OP_COLUMN}",
)

# Another framework, whose ops are TensorFlow's under ROT13. That leaves the stars of patterns as they are.
RESPELL = f"""
    CREATE TEMP MACRO respelled(op) AS
        'other::' || translate(op, '{string.ascii_letters}', '{codecs.encode(string.ascii_letters, "rot13")}');
    UPDATE stored_nodes SET framework = 'other', op_type = respelled(op_type);
    UPDATE stored_series SET op_type = respelled(op_type);
"""
MATCHING_CATALOGUE = """
    INSERT INTO op_kinds
    SELECT * REPLACE ('other' AS framework, respelled(op_type) AS op_type, respelled(gradient_of) AS gradient_of)
    FROM op_kinds WHERE framework = 'tensorflow';
    INSERT INTO _core_name_rules SELECT * REPLACE ('other' AS framework) FROM _core_name_rules
    WHERE framework = 'tensorflow'
"""
RECOMPUTE_CONTEXTS = (
    "DELETE FROM _core_node_contexts; INSERT INTO _core_node_contexts FROM _core_node_contexts_of('stored_runs')"
)


@pytest.fixture(scope="module")
def catalogue():
    store = MemoryStore()
    yield store.connect()
    store.close()


@pytest.fixture
def causes(tmp_path):
    with duckdb.connect(shutil.copy(causes_database(), tmp_path / "causes.duckdb")) as connection:
        yield connection


def column(connection, query):
    return [value for (value,) in connection.execute(query).fetchall()]


def literals(file):
    """The strings of a file's code, without its comments, docstrings, help texts and quoted types."""
    text = file.read_text(encoding="utf-8")
    if file.suffix != ".py":
        return re.findall(r"--.*|'((?:[^']|'')*)'", text)
    nodes = list(ast.walk(ast.parse(text)))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    prose |= {node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "help"}
    types = filter(None, (getattr(node, field, None) for node in nodes for field in ("annotation", "returns")))
    prose |= {node for annotation in types for node in ast.walk(annotation)}
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in prose]
    return [node.value for node in constants if isinstance(node.value, str)]


def named(text, pattern):
    """The names in a string. Ops such as All, Size and Where are English too, so in a sentence those do not count."""
    is_sentence = re.search(r"(?:^|\s)[a-z]+\b", text.strip()) and " " in text
    return {
        word
        for word in filter(pattern.match, re.findall(r"\w+", text))
        if not (is_sentence and re.fullmatch("[A-Z][a-z]+", word)) or f"'{word}'" in text
    }


@pytest.fixture(scope="module")
def names(catalogue):
    """The names that can only be ops. Plain words, such as PyTorch's min and round, are left to `compared_names`."""
    query = """
        SELECT op_type FROM op_kinds WHERE framework <> 'recorder' AND op_type NOT SIMILAR TO '_?[a-z0-9]+_?'
        UNION SELECT debug_op FROM debug_ops UNION SELECT kind FROM _core_problem_kinds
    """
    return re.compile("|".join(map(fnmatch.translate, column(catalogue, query))))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Log", {"Log"}),
        ("Enter Exit", {"Enter", "Exit"}),
        ("^(Assign|TensorListStack)$", {"Assign", "TensorListStack"}),
        ("FROM nodes WHERE op_type = 'Const'", {"Const"}),
        ("Record with DebugIdentity or FULL_TENSOR.", {"DebugIdentity", "FULL_TENSOR"}),
        ("circular_buffer", {"circular_buffer"}),
        ("Where the dump ends.", set()),
    ],
)
def test_what_counts_as_a_name(names, text, expected):
    assert named(text, names) == expected


def compared_in_sql(text):
    """The string literals that SQL compares with an op type."""
    comparisons = [match[0] for pattern in SQL_COMPARISONS for match in re.finditer(pattern, text, re.IGNORECASE)]
    for case in re.findall(rf"CASE\s+{OP_COLUMN}(.*?)\bEND\b", text, re.DOTALL):
        comparisons += re.findall(rf"WHEN\s+{SQL_STRING}", case)
    return [value.strip("'") for comparison in comparisons for value in re.findall(SQL_STRING, comparison)]


def compared_in_python(text):
    """The strings that Python compares with an op type or looks one up among, also by way of a module's constant."""
    tree = ast.parse(text)
    constants = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}

    def is_op_type(node):
        return re.fullmatch(rf"""(?:.*\.)?{OP_COLUMN}|.*\[['"]{OP_COLUMN}['"]\]""", ast.unparse(node))

    def strings(node):
        node = constants.get(ast.unparse(node), node)
        if isinstance(node, ast.Constant):
            return [node.value] if isinstance(node.value, str) else []
        if isinstance(node, ast.Dict):
            children = filter(None, node.keys)
        elif isinstance(node, ast.Call):
            children = node.args if ast.unparse(node.func) in ("set", "frozenset") else []
        elif isinstance(node, ast.Tuple | ast.List | ast.Set | ast.MatchOr | ast.MatchValue):
            children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.Load)]
        else:
            children = []
        return [value for child in children for value in strings(child)]

    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            sides = [node.left, *node.comparators]
        elif isinstance(node, ast.Match):
            sides = [node.subject, *(case.pattern for case in node.cases)]
        elif isinstance(node, ast.Subscript):
            sides = [node.value, node.slice]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("get", "startswith", "endswith"):
            sides = [node.func.value, *node.args[:1]]
        else:
            continue
        if any(map(is_op_type, sides)):
            found += [value for side in sides for value in strings(side)]
    return found


def compared_names(file):
    """Every word that a file compares with an op type, whether or not the catalogue has it."""
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".py":
        strings = compared_in_python(text) + [value for sql in literals(file) for value in compared_in_sql(sql)]
    else:
        strings = compared_in_sql(re.sub(rf"({SQL_STRING})|--.*", lambda match: match[1] or "", text))
    return {word for value in strings for word in re.findall(r"\w+", value)}


@pytest.fixture(scope="module")
def ops_named_in(catalogue, names):
    """A function that returns the ops that a file names. The recorder's own ops are the same for every framework."""
    recorder_ops = set(column(catalogue, "SELECT op_type FROM op_kinds WHERE framework = 'recorder'"))

    def find(file):
        anywhere = {name for text in literals(file) for name in named(text, names)}
        return anywhere | (compared_names(file) - recorder_ops)

    return find


@pytest.mark.parametrize(
    ("suffix", "code", "expected"),
    [
        (".sql", "FROM nodes WHERE op_type = 'log'", {"log"}),
        (".sql", "FROM nodes n WHERE n.op_type NOT IN ('add',\n 'mul') AND kind = 'mean'", {"add", "mul"}),
        (".sql", "FROM e WHERE 'sqrt' <> src_op", {"sqrt"}),
        (".sql", "SELECT CASE op_type WHEN 'exp' THEN 'overflow' END", {"exp"}),
        (".sql", "SELECT regexp_matches(op_type, '^(relu|tanh)$')", {"relu", "tanh"}),
        (".sql", "SELECT list_contains(['div'], gradient_of)", {"div"}),
        (".sql", "SELECT 'min', op_type FROM nodes WHERE op_type = 'input'  -- op_type = 'log'", set()),
        (".py", "node.op_type == 'add'", {"add"}),
        (".py", "_CHEAP = frozenset({'view', 't'})\nrow['op_type'] in _CHEAP", {"view", "t"}),
        (".py", "_CURES = {'log': 'Clamp it.'}\n_CURES.get(op_type)", {"log"}),
        (".py", "op.op_type.startswith(('conv', 'mm'))", {"conv", "mm"}),
        (".py", "match node.op_type:\n case 'pow' | 'exp': pass", {"pow", "exp"}),
        (".py", """db.sql("FROM data WHERE op_type = 'where'")""", {"where"}),
        (".py", "column in ('min', 'max') and row['op_type'] and node.kind == 'mean'", set()),
    ],
)
def test_a_planted_op_with_a_plain_name_is_caught(ops_named_in, tmp_path, suffix, code, expected):
    file = tmp_path / f"planted{suffix}"
    file.write_text(code, encoding="utf-8")
    assert ops_named_in(file) == expected


def test_only_the_catalogue_and_the_readers_name_ops(ops_named_in):
    files = [*PROJECT.glob("dumpdb/**/*.py"), *PROJECT.glob("sql/**/*.sql")]
    found = {
        (path, name)
        for file in files
        if not (path := file.relative_to(PROJECT).as_posix()).startswith(MAY_NAME_OPS)
        for name in ops_named_in(file)
    }
    assert len(files) > 50
    assert sorted(found) == []


@pytest.mark.slow
def test_another_framework_needs_only_its_catalogue(causes):
    def spelled_back(value):
        if not isinstance(value, str):
            return value
        return re.sub(r"other::(\w+)", lambda match: codecs.decode(match[1], "rot13"), value)

    queries = "FROM why()", "FROM gaps ORDER BY ALL", "FROM gradients ORDER BY ALL", "FROM nodes ORDER BY ALL"
    before = [causes.execute(query).fetchall() for query in queries]
    causes.execute(RESPELL).execute(MATCHING_CATALOGUE).execute(RECOMPUTE_CONTEXTS)
    assert set(column(causes, "SELECT dump FROM why() WHERE starts_with(op_type, 'other::')")) == FAILING
    for query, expected in zip(queries, before, strict=True):
        assert [tuple(map(spelled_back, row)) for row in causes.execute(query).fetchall()] == expected, query


def test_a_recording_of_a_third_framework_takes_no_meaning_from_pytorch(tmp_path, monkeypatch):
    jobs = {}
    for framework in ("torch", "third"):
        monkeypatch.setattr(FakeAdapter, "framework", framework)
        jobs[framework] = Job(tmp_path / framework).do(4.0, 4.0, -2.0).end()
    known = "SELECT DISTINCT framework, op_type FROM _core_ops('runs') WHERE op_type IN ('sqrt', 'write') AND kind > ''"
    assert sorted(rows(jobs["torch"].db, known)) == [("torch", "sqrt"), ("torch", "write")]
    assert rows(jobs["third"].db, known) == [("third", "write")]
    torch, third = jobs["torch"].db.why()[0], jobs["third"].db.why()[0]
    assert torch.op_type == third.op_type == "sqrt"
    assert torch.cause != third.cause
    graphs = "SELECT graph_id FROM runs"
    assert set(rows(jobs["torch"].db, graphs)).isdisjoint(rows(jobs["third"].db, graphs))


def test_without_its_catalogue_no_failing_dump_is_called_healthy(causes):
    causes.execute(RESPELL).execute(RECOMPUTE_CONTEXTS)
    answered = set(column(causes, "SELECT dump FROM why()"))
    assert FAILING - answered == set()
    assert "no_bad_values" not in answered


def test_a_bad_value_that_ends_in_an_unknown_op_is_a_gap(causes):
    for table in ("stored_nodes", "stored_series"):
        causes.execute(
            f"UPDATE {table} SET op_type = 'Novel' WHERE op_type IN (SELECT op_type FROM op_kinds WHERE kind = 'write')"
        )
    gaps = "SELECT kind || ' ' || subject FROM gaps WHERE dump = '{}'"
    assert column(causes, gaps.format("only_train_op_fetched")) == ["unknown_op Novel"]
    assert column(
        causes, "SELECT run FROM runs JOIN nodes USING (graph_id) WHERE dump = 'no_bad_values' AND op_type = 'Novel'"
    )
    assert column(causes, gaps.format("no_bad_values")) == []


def test_every_kind_is_explained_and_used(catalogue):
    assert sorted(column(catalogue, "SELECT kind FROM kinds")) == sorted(
        column(catalogue, "SELECT DISTINCT kind FROM op_kinds")
    )


def test_no_op_is_listed_twice_for_a_framework(catalogue):
    query = """
        SELECT op_type FROM (SELECT DISTINCT framework FROM op_kinds) f
        JOIN op_kinds k ON _core_holds_for(k.framework, f.framework)
        GROUP BY f.framework, op_type HAVING count(*) > 1
    """
    assert column(catalogue, query) == []


@pytest.mark.parametrize(("table", "key"), [("debug_ops", "debug_op"), ("_core_problem_kinds", "kind")])
def test_a_name_that_is_looked_up_without_its_framework_is_unique(catalogue, table, key):
    assert column(catalogue, f"SELECT {key} FROM {table} GROUP BY {key} HAVING count(*) > 1") == []
