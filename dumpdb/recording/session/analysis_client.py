"""Asks `why` and `health` about a recording in another process, so that the program never loads DuckDB.

dumpdb/analysis_worker.py is that process. The request and the answer travel as JSON.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from dumpdb.recording.hooks import signals, waits

WORKER = "dumpdb.analysis_worker"
TIME_LIMIT_SECONDS = 60  # While the job waits for the answer.
TIME_LIMIT_AT_THE_END_SECONDS = 600
PACKAGE_PARENT = str(Path(__file__).parents[3])  # The directory from which another Python can import this dumpdb.


class AnalysisError(Exception):
    """The analysis process failed, or ran out of time."""


@dataclass(frozen=True)
class AnalysisRequest:
    """Asks the analysis process to ingest a recording's directory, and to answer questions about it."""

    directory: str
    database: str | None = None  # The file to ingest into. If it cannot be written, the answer comes from memory.
    # The recording has just begun, and replaces earlier ones of its name in the database.
    replaces_earlier: bool = False
    asks_why: bool = False
    incident: tuple[str, int] | None = None  # The name of its recording's files, and its number there.
    health: Mapping[str, object] | None = None  # The arguments of Database.health, if that is to be asked.
    is_urgent: bool = False  # The job is waiting, so the worker must not wait for the database.
    wants_alerts: bool = False
    is_final: bool = False  # The recording has ended, so no incident will be withdrawn.


class HealthFinding(NamedTuple):
    """One finding of `health`, with the line of text that reports it."""

    severity: str
    cause: str
    step: int
    line: str


class Alert(NamedTuple):
    """An incident or a warning, as the user's handler gets it."""

    key: str  # The same in every answer about the same event.
    row: Mapping[str, Any]


class SpikeReport(NamedTuple):
    """The verdict on a spike."""

    key: str  # As in Alert.
    text: str


@dataclass
class Analysis:
    """The answer of the analysis process."""

    options: str = ""  # The command-line options that select this recording, for `dumpdb why` and the like.
    outcome: str | None = None  # Of the asked incident, or else of the most severe one that fails `why --check`.
    is_harmed: bool = False  # Whether a NaN or an infinity has caused an incident that fails the check.
    is_spoiled: bool = False  # Whether any incident's outcome is `spoiled`.
    passes_check: bool = False
    verdict: str = ""  # The verdict with its source line and its remedy, or what `why` says if it has none.
    origin: str = ""  # Identifies the verdict's op, which may also explain later incidents.
    replay_command: str = ""  # The command that replays the verdict's step, if that has been saved.
    resume_advice: str = ""  # For a divergence, a sentence on the step to resume from.
    incidents: Sequence[str] = ()  # One line for each.
    missing: Sequence[str] = ()  # A sentence on missing workers, unless the verdict is about them.
    findings: Sequence[HealthFinding] = field(default_factory=list)
    spikes: Sequence[SpikeReport] = ()  # The first few. They come with `findings`.
    alerts: Sequence[Alert] = ()
    warning: str | None = None  # Why the database was not written.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Analysis":
        """Rebuilds an answer from its fields as JSON gives them."""
        analysis = cls(**fields)
        analysis.findings = [HealthFinding(*finding) for finding in analysis.findings]
        analysis.spikes = [SpikeReport(*spike) for spike in analysis.spikes]
        analysis.alerts = [Alert(*alert) for alert in analysis.alerts]
        return analysis


def analyze_in_subprocess(request: AnalysisRequest) -> Analysis:
    """Runs the analysis process, and waits for its answer. Raises AnalysisError if there is none."""
    limit = TIME_LIMIT_SECONDS if request.is_urgent else TIME_LIMIT_AT_THE_END_SECONDS
    try:
        with subprocess.Popen(
            [sys.executable, "-m", WORKER, json.dumps(asdict(request))],
            cwd=PACKAGE_PARENT,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=True,  # A signal to the job's process group is not meant for it.
        ) as worker:
            waits.hide_process(worker.pid)
            signals.hide_child(worker.pid)
            try:
                with signals.interruptible():
                    answer, error_output = worker.communicate(timeout=limit)
            finally:
                worker.kill()
                waits.note_end(worker.pid)
    except subprocess.TimeoutExpired:
        raise AnalysisError(f"The analysis took more than {limit} seconds.") from None
    except OSError as error:
        raise AnalysisError(f"The analysis could not be started: {error.strerror}.") from None
    if not answer:
        raise AnalysisError((error_output.strip() or "The analysis was ended from outside.").splitlines()[-1])
    return Analysis.from_json(json.loads(answer.splitlines()[-1]))
