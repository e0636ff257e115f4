"""Answers the recorder from another process. `python -m dumpdb.analysis_worker` takes and prints JSON."""

import json
import os
import shlex
import sys
import warnings
from typing import Any

from dumpdb import api
from dumpdb.analysis.health.findings import CANNOT_TELL, told
from dumpdb.database import Database
from dumpdb.errors import DumpdbError, DumpdbWarning
from dumpdb.indexing.replacement import retire_earlier_recordings
from dumpdb.store.file import FileStore


def answer(
    directory: str, database: str | None, instead_of: str | None, why: bool, health: dict[str, Any] | None
) -> dict[str, object]:
    """`instead_of` is the directory that was asked for, if it was taken. `health` holds the arguments of that call."""
    db = api.ingest(directory, database=database)
    dump = db.ingested[0].dump
    if database and instead_of:
        with FileStore(database).writing() as connection:
            retire_earlier_recordings(connection, dump, os.path.realpath(instead_of))
    found: dict[str, object] = _verdict(db, dump) if why else {}
    found["options"] = shlex.join(["--db", database, "--dump", dump] if database else ["--from", directory])
    if health is not None:
        found["findings"] = _findings(db, dump, health)
    return found


def _findings(db: Database, dump: str, health: dict[str, Any]) -> list[tuple[str, str, int, str]]:
    causes = dict(db.sql("SELECT rule, cause FROM health_rules").fetchall())
    try:
        found, failures = db.health(dump=dump, **health), []
    except DumpdbError as error:  # A rule of the user's must not cost them the rest.
        found = db.health(dump=dump, thresholds=health.get("thresholds"))
        failures = [("warning", "failed_rule", 0, str(error))]
    rows = found.warnings if found.gaps else [row for row in found if row.rule != CANNOT_TELL]
    return [(row.severity, causes.get(row.rule, row.rule), row.step, told(row)) for row in rows] + failures


def _verdict(db: Database, dump: str) -> dict[str, object]:
    found = db.why(dump=dump)
    found.warnings = []  # The recorder sums them up itself.
    if not found:
        if found.passes_check:
            return {"story": found.story}
        return {"kind": "unknown", "story": " ".join(found.gaps) or found.story}
    constants = {row[0] for row in db.sql("SELECT op_type FROM op_kinds WHERE kind IN ('constant', 'read')").fetchall()}
    return {
        "kind": found[0].kind,
        "harm_kind": found[0].harm_kind,
        "story": found.story.partition("\n\n")[0],
        "is_by_design": found[0].op_type in constants and found[0].made != "NaN",
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", DumpdbWarning)
    try:
        print(json.dumps(answer(*json.loads(sys.argv[1]))))
    except DumpdbError as error:
        sys.exit(str(error))
