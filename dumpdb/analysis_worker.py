"""The process that ingests a recording and runs `why` and `health` for the recorder.

It is a separate process so that the training program never loads DuckDB. `python -m dumpdb.analysis_worker REQUEST`
takes an AnalysisRequest as JSON, and prints an Analysis as JSON. The other end is recording/session/analysis_client.py.
"""

import json
import math
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from dumpdb import api
from dumpdb.analysis.health.findings import CANNOT_TELL, finding_line
from dumpdb.database import Database
from dumpdb.errors import BusyError, DumpdbError, DumpdbWarning, InputError, StorageError, StoreError, unwarned
from dumpdb.formats.recorded.layout import saved_step_file
from dumpdb.indexing.replaced_recordings import earlier_recordings, retire, retire_moved_recordings
from dumpdb.query.rows import Row
from dumpdb.recording.session.analysis_client import Alert, Analysis, AnalysisRequest, HealthFinding, SpikeReport
from dumpdb.recording.trace.journal_writer import PATTERN
from dumpdb.store.file import FileStore
from dumpdb.store.write_ahead_log import log_path

Result = TypeVar("Result")

_NUMBER_OF_INCIDENT = "SELECT incident FROM _core_numbered_incidents() WHERE dump = ? AND part_name = ? AND number = ?"
_FILES_OF_INCIDENT = """
    SELECT root, directory, i.part_name, number
    FROM _core_numbered_incidents() i JOIN stored_parts USING (part_id) JOIN stored_dumps d ON d.dump = i.dump
    WHERE i.dump = ? AND incident = ?
"""
_MISSING_WORKERS = "SELECT message FROM _core_missing_worker_gaps(?)"
_SPOILING_INCIDENTS = "FROM incidents WHERE dump = ? AND outcome = 'spoiled'"
_HARMFUL_INCIDENTS = "FROM incidents WHERE dump = ? AND _core_is_harmful_outcome(outcome) AND trigger <> 'error'"
_FIRST_SPIKES = """
    SELECT event_key, min(incident) FROM _core_incident_events(?, true) JOIN incidents USING (dump, incident)
    WHERE trigger = 'spike' GROUP BY event_key ORDER BY 2 LIMIT 5
"""
_INCIDENTS_TO_ALERT = """
    SELECT event_key, i.* FROM _core_incident_events(?, ?) JOIN incidents i USING (dump, incident) ORDER BY incident
"""


def register(directory: str, database: str) -> None:
    """Ingests a recording that has just begun, and marks the finished recordings of the same name as replaced.

    The new recording is stored as unfinished, so the database cannot report a clean job even if the job is killed.
    An earlier attempt that was killed is ingested to its end first, since the new one may resume it.
    """

    def ingest_and_retire() -> None:
        with unwarned():
            dump = api.ingest(directory, database=database, jobs=1).ingested[0].dump
        with FileStore(database).writing() as connection:
            earlier = earlier_recordings(connection, dump)
            retire(connection, (recording for recording in earlier if not recording.is_unfinished))
        if killed := [recording for recording in earlier if recording.is_unfinished]:
            with unwarned(), suppress(InputError, StorageError):
                api.ingest([recording.root for recording in killed], database=database, jobs=1)
            with FileStore(database).writing() as connection:
                retire(connection, killed)

    retry_while_busy(database, ingest_and_retire)


def retry_while_busy(database: str, work: Callable[[], Result]) -> Result:
    """Calls `work`, and retries after each BusyError for as long as the database file keeps changing.

    Many jobs may share one database. If the file has not changed, the process that holds its lock is not making
    progress, and the BusyError is raised.
    """
    while True:
        before = _modification_times(database)
        try:
            return work()
        except BusyError:
            if _modification_times(database) == before:
                raise


def answer(request: AnalysisRequest) -> Analysis:
    """Carries out the recorder's request. If the database file is unusable, it ingests into memory and warns."""
    if request.database is None:
        return _analyze(request, None)
    if request.replaces_earlier:
        register(request.directory, request.database)
        return Analysis()
    try:
        if request.is_urgent:
            os.environ["DUMPDB_WAIT"] = "0.5"
            return _analyze(request, request.database)
        return retry_while_busy(request.database, lambda: _analyze(request, request.database))
    except StoreError as error:
        analysis = _analyze(request, None)
        analysis.warning = f"The recording was not ingested: {error}"
        return analysis


def _analyze(request: AnalysisRequest, database: str | None) -> Analysis:
    """Ingests the recording into `database`, or into memory if that is None, and runs `why` and `health` if asked."""
    if database and not request.is_urgent and len(list(Path(request.directory).glob(PATTERN))) > 1:
        with FileStore(database).writing() as connection:
            retire_moved_recordings(connection, request.directory)
    db = api.ingest(request.directory, database=database)
    dump = db.ingested[0].dump
    command_options = ["--db", database, "--dump", dump] if database else ["--from", request.directory]
    analysis = Analysis(shlex.join(command_options))
    verdicts: dict[int | None, str] = {}  # By the number of their incident.
    if request.asks_why:
        incident = None
        if request.incident:
            ((incident,),) = db.sql(_NUMBER_OF_INCIDENT, [dump, *request.incident]).fetchall()
        incident = _add_verdict(analysis, db, dump, incident)
        verdicts[incident] = analysis.verdict
    warning_alerts: list[Alert] = []
    if request.health is not None:
        analysis.findings, warning_alerts = _ask_health(db, dump, request.health)
        spikes = db.sql(_FIRST_SPIKES, [dump]).fetchall()
        verdicts |= {number: db.why(dump=dump, incident=number).verdict_text for _, number in spikes}
        analysis.spikes = [SpikeReport(key, verdicts[number]) for key, number in spikes]
    if request.wants_alerts:
        alerts = (*_incident_alerts(db, dump, request.is_final, verdicts), *warning_alerts)
        analysis.alerts = [Alert(key, {**row, "recording": request.directory}) for key, row in alerts]
    return analysis


def _incident_alerts(db: Database, dump: str, is_final: bool, verdicts: Mapping[int | None, str]) -> Iterator[Alert]:
    """Yields an alert for each incident, with the row of the view `incidents` and the verdict if there is one."""
    found = db.sql(_INCIDENTS_TO_ALERT, [dump, is_final])
    rows = [(key, dict(zip(found.columns[1:], values, strict=True))) for key, *values in found.fetchall()]
    spikes: dict[int, str] = {}
    if any(row["trigger"] == "spike" for _, row in rows):  # The job may be waiting, and spikes() is slow to plan.
        spikes = dict(db.sql("SELECT incident, message FROM spikes(?)", [dump]).fetchall())
    for key, row in rows:
        verdict = verdicts.get(row["incident"]) or spikes.get(row["incident"])
        yield Alert(key, {"alert": "incident", **row, "verdict": verdict})


def _add_verdict(analysis: Analysis, db: Database, dump: str, incident: int | None) -> int | None:
    """Fills in `analysis` from what `why` says about the incident, or by default about the most severe one.

    Returns the number of the incident that the verdict is about.
    """
    found = db.why(dump=dump, incident=incident, cites_health=False)
    analysis.passes_check = found.passes_check
    analysis.incidents = found.incident_lines
    if found.has_verdict:
        analysis.outcome = found[0].outcome
        analysis.verdict = found.verdict_text
        analysis.resume_advice = found.resume_advice or ""
        analysis.replay_command = _replay_command(db, dump, found[0].incident, analysis.options)
        if found.origin:
            analysis.origin = f"{found.origin.run}/{found.origin.node_name}"
        else:  # The verdict is the incident's own line.
            analysis.incidents = [line for line in analysis.incidents if found.headline not in line]
        analysis.is_harmed = bool(db.sql(_HARMFUL_INCIDENTS, [dump]).fetchall())
        analysis.is_spoiled = bool(db.sql(_SPOILING_INCIDENTS, [dump]).fetchall())
        analysis.missing = [message for (message,) in db.sql(_MISSING_WORKERS, [dump]).fetchall()]
        return found[0].incident  # type: ignore[no-any-return]
    analysis.verdict = " ".join(found.gaps) or found.verdict_text
    return None


def _replay_command(db: Database, dump: str, incident: int | None, options: str) -> str:
    """Returns the command that replays an incident, or an empty text if its step has not been saved."""
    if incident is None or not saved_step_of(db, dump, incident).exists():
        return ""
    return f"dumpdb replay {options}" + (f" --incident {incident}" if incident else "")


def saved_step_of(db: Database, dump: str, incident: int) -> Path:
    """Returns the path at which an incident's step is saved, if it is."""
    ((root, directory, name, number),) = db.sql(_FILES_OF_INCIDENT, [dump, incident]).fetchall()
    return Path(root, directory, saved_step_file(name, number))


def _ask_health(db: Database, dump: str, arguments: Mapping[str, Any]) -> tuple[list[HealthFinding], list[Alert]]:
    """Calls Database.health with `arguments`. Returns the findings for the recorder to print, and the alerts."""
    causes = dict(db.sql("SELECT rule, cause FROM health_rules").fetchall())
    failures = []
    try:
        found = db.health(dump=dump, **arguments)
    except DumpdbError as error:  # A failing rule of the user's must not hide what the built-in rules find.
        found = db.health(dump=dump, thresholds=arguments.get("thresholds"))
        failures.append(HealthFinding("warning", "failed_rule", 0, str(error)))
    rows = found.warnings if found.gaps else [row for row in found if row.rule != CANNOT_TELL]
    findings = [
        HealthFinding(row.severity, causes.get(row.rule, row.rule), row.step, finding_line(row)) for row in rows
    ]
    alerts = [
        Alert(f"warning/{causes.get(row.rule, row.rule)}", {"alert": "warning", **_as_json(row, found.columns)})
        for row in found.warnings
        if row.rule != "not_finite"  # It repeats an incident.
    ]
    return findings + failures, alerts


def _as_json(row: Row, columns: Sequence[str]) -> dict[str, Any]:
    """Returns a row as a dictionary, with None for the numbers that JSON does not have."""
    values = (row[column] for column in columns)
    finite = (None if isinstance(value, float) and not math.isfinite(value) else value for value in values)
    return dict(zip(columns, finite, strict=True))


def _modification_times(database: str) -> list[int]:
    """Returns the modification times of the database file and of its write-ahead log, where they exist."""
    times = []
    for path in (database, log_path(database)):
        with suppress(OSError):
            times.append(os.stat(path).st_mtime_ns)
    return times


if __name__ == "__main__":
    warnings.simplefilter("ignore", DumpdbWarning)
    try:
        print(json.dumps(asdict(answer(AnalysisRequest(**json.loads(sys.argv[1]))))))
    except DumpdbError as error:
        sys.exit(str(error))
