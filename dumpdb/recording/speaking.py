"""The recorder's words go to stderr, and its questions to another process, so that the program never loads DuckDB."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dumpdb.text import printable

_HOME = str(Path(__file__).parents[2])


class Verdict(NamedTuple):
    kind: str | None  # None if nothing is harmed.
    harm_kind: str | None
    story: str
    command: str  # What to type for the rest.
    is_by_design: bool = False  # It is an infinity that the program wrote down.


def say(text: str) -> None:
    with suppress(OSError, ValueError):
        print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr or sys.__stderr__, flush=True)


def judge(directory: Path, database: str | None = None, instead_of: Path | None = None) -> Verdict:
    """What `why` says of a recording. It is ingested into `database`, or else into memory."""
    done = subprocess.run(
        [sys.executable, "-m", "dumpdb.judging", json.dumps([directory, database, instead_of], default=str)],
        cwd=_HOME,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not done.stdout:
        raise RuntimeError((done.stderr.strip() or "The ingest was stopped.").splitlines()[-1])
    return Verdict(**json.loads(done.stdout))
