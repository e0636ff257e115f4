"""Answers the recorder from another process. `python -m dumpdb.judging` takes and prints JSON."""

import json
import os
import shlex
import sys
import warnings

from dumpdb import api
from dumpdb.errors import DumpdbError, DumpdbWarning
from dumpdb.indexing.replacement import retire_earlier_recordings
from dumpdb.store.file import FileStore


def verdict_on(directory: str, database: str | None, instead_of: str | None) -> dict[str, object]:
    """`instead_of` is the directory that was asked for, if it was taken."""
    db = api.ingest(directory, database=database)
    dump = db.ingested[0].dump
    if database and instead_of:
        with FileStore(database).writing() as connection:
            retire_earlier_recordings(connection, dump, os.path.realpath(instead_of))
    found = db.why(dump=dump)
    command = shlex.join(
        ["dumpdb", "why", *(["--db", database, "--dump", dump] if database else ["--from", directory])]
    )
    if found:
        gist = found.story.partition("\n\n")[0]
        constants = {
            row[0] for row in db.sql("SELECT op_type FROM op_kinds WHERE kind IN ('constant', 'read')").fetchall()
        }
        told = {
            "story": gist,
            "command": command,
            "is_by_design": found[0].op_type in constants and found[0].made != "NaN",
        }
        return {"kind": found[0].kind, "harm_kind": found[0].harm_kind, **told}
    kind, story = (None, found.story) if found.passes_check else ("unknown", " ".join(found.gaps) or found.story)
    return {"kind": kind, "harm_kind": None, "story": story, "command": command}


if __name__ == "__main__":
    warnings.simplefilter("ignore", DumpdbWarning)
    try:
        print(json.dumps(verdict_on(*json.loads(sys.argv[1]))))
    except DumpdbError as error:
        sys.exit(str(error))
