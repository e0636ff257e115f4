"""On the dumps of the corpus, `why` and `health` give the rows of their macros when run stage by stage."""

import duckdb
import pytest

from dumpdb.analysis.health.rule_stages import findings_task
from dumpdb.query.session import session_of
from dumpdb.query.stage_runner import running_stages
from dumpdb.store import rule_files
from tests.sql.stage_checks import assert_health_agrees, assert_why_agrees, checked
from tests.support import ingest, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::dumpdb.DumpdbWarning")

FOLDERS = ("causes", "verdicts/dumps", "links/dumps", "debugger_v2/dumps", "recordings", "health")
QUICK = ("recordings/keras_divergence",)


def roots():
    for folder in FOLDERS:
        archive, _, inner = folder.partition("/")
        for root in sorted(path for path in (unpacked(archive) / inner).iterdir() if path.is_dir()):
            name = f"{folder}/{root.name}"
            yield pytest.param(root, id=name, marks=[] if name in QUICK else [pytest.mark.slow])


@pytest.mark.parametrize("root", list(roots()))
def test_the_rows_are_those_of_the_macros(root, tmp_path):
    ingest(root, database=tmp_path / "one.duckdb").close()
    with duckdb.connect(tmp_path / "one.duckdb", read_only=True) as connection:
        assert_why_agrees(connection)
        assert_health_agrees(connection)


def test_a_family_of_rules_can_be_worded_without_the_others():
    """Python leaves families out of the union of their values, which must not take a column or its type from others."""
    db = ingest(unpacked("recordings") / "bad_state")
    with db, session_of(db._store) as session, checked(), running_stages(session) as runner:
        runner.finish(findings_task(runner, None, {}, counts_units=False))
        tables = {family.name: runner.stage(f"health_rule_{family.name}").table for family in rule_files.families()}

        def types_of(*names):
            union = session.connection.sql(rule_files.union_of({name: tables[name] for name in names}))
            return dict(zip(union.columns, union.types, strict=True))

        together = types_of(*tables)
        for family in rule_files.families():
            alone = types_of(family.name)
            assert alone == {column: together[column] for column in alone}, family.name
            session.rows(f"""
                SELECT {family.describe} FROM (
                    SELECT v AS first_row, v AS worst_row, 1 AS step_count, 1 AS subject_count, '' AS in_batch
                    FROM (
                        SELECT *, true AS is_warning, true AS reaches_threshold, value AS badness
                        FROM ({rule_files.union_of({family.name: tables[family.name]})})
                    ) v
                )
            """)
