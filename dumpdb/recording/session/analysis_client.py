"""The recorder's words go to stderr, and its questions to another process, so that the program never loads DuckDB."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dumpdb.text import printable

_HOME = str(Path(__file__).parents[3])


class Finding(NamedTuple):
    severity: str
    cause: str
    step: int
    line: str


class Verdict(NamedTuple):
    options: str  # Those that make a command answer about this recording.
    kind: str | None = None  # None if nothing is harmed.
    harm_kind: str | None = None
    story: str = ""
    is_by_design: bool = False  # It is an infinity that the program wrote down.
    findings: Sequence[Finding] = ()


def say(text: str) -> None:
    with suppress(OSError, ValueError):
        print(*map(printable, text.split("\n")), sep="\n", file=sys.stderr or sys.__stderr__, flush=True)


def judge(
    directory: Path,
    database: str | None = None,
    instead_of: Path | None = None,
    why: bool = True,
    health: Mapping[str, object] | None = None,
) -> Verdict:
    """What `why` says of a recording, and `health` if given its arguments. It is ingested into `database` or memory."""
    question = json.dumps([directory, database, instead_of, why, health], default=str)
    done = subprocess.run(
        [sys.executable, "-m", "dumpdb.analysis_worker", question],
        cwd=_HOME,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if not done.stdout:
        raise RuntimeError((done.stderr.strip() or "The ingest was stopped.").splitlines()[-1])
    verdict = Verdict(**json.loads(done.stdout))
    return verdict._replace(findings=[Finding(*each) for each in verdict.findings])
