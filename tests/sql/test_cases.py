"""Runs the cases of tests/sql/, whose README gives their format."""

import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pytest

from dumpdb.store import versions
from tests.sql.stage_checks import assert_health_agrees, assert_why_agrees
from tests.support import ingest, unpacked

FOLDER = Path(__file__).parent
DIRECTIVE = re.compile(r"^(corpus|observed|dump|graph|run|vitals)\b(.*(?:\n .*)*)", re.MULTILINE)
SAMPLED_FILES = ("why", "why_inferred_edges")  # Each of their cases plans the whole of why(), which takes a second.


def cases():
    for file in sorted(FOLDER.glob("*.test")):
        text = re.sub(r"(?m)^#.*\n", "", file.read_text(encoding="utf-8"))
        preamble, *parts = re.split(r"(?m)^== (.+)\n", text)
        assert parts and not preamble.strip(), f"{file} must begin with a line `== title`"
        marks = [pytest.mark.sampled] if file.stem in SAMPLED_FILES else []
        for title, body in zip(parts[::2], parts[1::2], strict=True):
            yield pytest.param(body, id=f"{file.stem}-{title.replace(' ', '_')}", marks=marks)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    path = tmp_path_factory.mktemp("sql") / "empty.duckdb"
    with duckdb.connect(path) as connection:
        versions.initialise(connection)
    return path


@pytest.mark.parametrize("case", list(cases()))
def test_case(case, empty_database, tmp_path):
    assert "\n----" in case, "The case expects nothing."
    if "wanted_stage" in case and duckdb.__version__.startswith("1."):
        pytest.skip("DuckDB 1.5 corrupts its memory if the stages of why are cut off in the middle of the trace.")
    with after_case(case, empty_database, tmp_path, check):
        pass


def cases_of(*stems):
    """The cases of some files. All but one in forty are slow, since each runs an analysis three times."""
    found = [case for case in cases() if case.id.partition("-")[0] in stems]
    return [
        pytest.param(*case.values, id=case.id, marks=[pytest.mark.slow] if number % 40 else [])
        for number, case in enumerate(found)
    ]


@pytest.mark.parametrize("case", cases_of("why", "why_inferred_edges", "why_stages"))
def test_why_gives_the_same_rows_stage_by_stage(case, empty_database, tmp_path):
    with after_case(case, empty_database, tmp_path, set_up) as connection:
        assert_why_agrees(connection)


@pytest.mark.parametrize("case", cases_of("health_rules", "health_advice"))
def test_health_gives_the_same_rows_stage_by_stage(case, empty_database, tmp_path):
    with after_case(case, empty_database, tmp_path, set_up) as connection:
        assert_health_agrees(connection)


@contextmanager
def after_case(case, empty_database, tmp_path, run_block):
    """Sets up a case, and passes each of its other blocks to `run_block`. Yields the connection."""
    path = shutil.copy(empty_database, tmp_path / "case.duckdb")
    blocks = re.split(r"\n\n+", case.strip())
    directives = DIRECTIVE.findall(blocks.pop(0)) if DIRECTIVE.match(blocks[0]) else []
    roots = [text.strip().split("/", 1) for word, text in directives if word == "corpus"]
    if roots:
        ingest([unpacked(archive) / root for archive, root in roots], database=path).close()
    with duckdb.connect(path) as connection:
        connection.execute("PRAGMA disable_checkpoint_on_shutdown")  # The file is not opened again.
        if directives and not roots:
            sketch(connection, directives)
        for block in blocks:
            run_block(connection, block)
        yield connection


def sketch(connection, directives):
    connection.execute("CREATE TEMP TABLE sketch (line INTEGER, word VARCHAR, text VARCHAR)")
    for line, (word, text) in enumerate(directives):
        text = text.strip()
        if text.startswith("SELECT "):
            ((text,),) = connection.execute(text).fetchall()
        connection.execute("INSERT INTO sketch VALUES (?, ?, ?)", [line, word, text])
    connection.execute((FOLDER / "sketch.sql").read_text(encoding="utf-8"))
    recorded = "SELECT line, dump, word, text FROM sketch_lines WHERE word IN ('vitals', 'observed') ORDER BY line"
    for line, dump, word, text in connection.execute(recorded).fetchall():
        if word == "vitals":
            sketch_vitals(connection, part_id := line, dump, text)
        else:
            sketch_observation(connection, part_id, line, text)


def sketch_observation(connection, part_id, position, text):
    """Adds an observation from a line such as `9: a/w idle_optimizer = 10 SGD`. Its part is one of two ranks."""
    observed = re.fullmatch(r"(\d+): (\S+) (\w+) = (\S+)(?: (.+))?", text).groups()
    connection.execute(
        "INSERT INTO stored_observations VALUES (?, ?, NULL, ?, ?, ?, ?, NULL, ?)", [part_id, position, *observed]
    )
    connection.execute("DELETE FROM stored_recordings WHERE part_id = ?", [part_id])
    connection.execute("INSERT INTO stored_recordings (part_id, job, rank_count) VALUES (?, 'job', 2)", [part_id])


def sketch_vitals(connection, part_id, dump, text):
    """Adds a recording's part from a line such as `30: loss = 1; dense/kernel norm = 2 ** step`."""
    steps, _, metrics = text.partition(":")
    connection.execute("INSERT INTO stored_parts VALUES (?, ?, 'recorded', '', ?, '')", [part_id, dump, str(part_id)])
    readings = []
    for position, metric in enumerate(metrics.split(";"), start=1):
        subject, measure, expression = re.fullmatch(r"\s*(?:([\w/]+) )?(\w+) = (.+)", metric, re.DOTALL).groups()
        layer = subject.split("/")[0] if subject else None
        connection.execute(
            "INSERT INTO stored_gauges VALUES (?, 0, 0, ?, ?, ?, ?, NULL)",
            [part_id, position, subject or ("loss" if measure == "loss" else "update"), measure, layer],
        )
        readings.append(f"({expression})::FLOAT")
    connection.execute(f"""
        INSERT INTO stored_vitals BY NAME
        SELECT {part_id} AS part_id, 0 AS sheet_id, step, step AS timestamp, [{", ".join(readings)}] AS readings
        FROM range({steps}) steps(step)
    """)


def set_up(connection, block):
    if "\n----" not in block:
        connection.execute(block)


def check(connection, block):
    query, divider, expected = block.partition("\n----")
    if expected.startswith(" error\n"):
        with pytest.raises(duckdb.Error, match=re.escape(expected.removeprefix(" error\n"))):
            connection.execute(query).fetchall()
    elif divider:
        found = [" | ".join(map(shown, row)) for row in connection.execute(query).fetchall()]
        assert found == expected.splitlines()[1:], query
    else:
        connection.execute(query)


def shown(value):
    return "NULL" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
