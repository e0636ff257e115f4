"""`dumpdb.replay`, which runs the failing step of a recording on today's code.

    program.py   Chooses the command, and runs the program with the saved step put in.
    outcome.py   Decides whether the step still fails, and words the answer.

recording/saved_step/ is the part that runs inside the program.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import xxhash

from dumpdb import api
from dumpdb.analysis_worker import register, retry_while_busy, saved_step_of
from dumpdb.database import Database
from dumpdb.errors import InputError, NotFoundError, unwarned
from dumpdb.formats.recorded.layout import REPLAY_FILE
from dumpdb.recording.saved_step import files
from dumpdb.recording.saved_step.findings import Findings
from dumpdb.recording.session.directories import begin_recording, is_replay, replay_directory
from dumpdb.recording.step_contents import SavedStep
from dumpdb.recording.trace.journal_writer import now
from dumpdb.replaying.outcome import Original, Replay, judge
from dumpdb.replaying.program import command_for, run_program

__all__ = ["Replay", "replay"]

_RECORDINGS_WITH_INCIDENTS = """
    SELECT dump, root FROM dumps
    WHERE dump IN (SELECT dump FROM incidents QUALIFY trigger <> 'spike' OR bool_and(trigger = 'spike') OVER ())
        AND NOT replaced
    ORDER BY dump
"""


def replay(
    database: "str | os.PathLike[str]" = "dump.duckdb",
    command: Sequence[str] = (),
    *,
    dump: str | None = None,
    incident: int | None = None,
    on_start: Callable[[str], None] = lambda command_line: None,
    environment: Mapping[str, str] | None = None,
) -> Replay:
    """Runs the failing step of a recording on today's code, in another process, and says whether it still fails.

    The program's set-up runs as usual. Its first step gets the saved state and batches, and then the process ends.

    Args:
        database: The file that holds the recording. The replay is recorded into it too.
        command: The script and its arguments, or `-m` and a module. By default it is the recorded command.
        dump: The recording's name, if the database has several with incidents.
        incident: The incident's number. By default it is the one that `why` explains.
        on_start: Called with the command line just before it is run.
        environment: The program's environment variables. By default they are this process's.
    """
    database = os.path.abspath(database)
    with api.open(database) as db, unwarned():
        original = _original(db, dump, incident)
    saved = _read(original)
    program = command_for(saved, original.path, command)
    requested = replay_directory(original.path.parent)
    earlier = _earlier_findings(requested, original.path)
    journal, _ = begin_recording(requested, now(), program.arguments)
    directory = journal.path.parent
    Findings(original.path.name).write(directory / REPLAY_FILE)  # Marks it as a replay, however it ends.
    register(str(directory), database)
    on_start(program.shown)
    environment = environment or os.environ
    status = run_program(program, saved, original.path, journal, database, requested, environment)

    findings = Findings.read(directory / REPLAY_FILE) or Findings(original.path.name)
    findings.setting_hashes.append(xxhash.xxh3_64_hexdigest(repr(sorted(environment.items())).encode()))
    if program.is_changed:
        findings.add_change("the command line")
    findings.write(directory / REPLAY_FILE)
    with unwarned():
        db = retry_while_busy(database, lambda: api.ingest(directory, database=database))
        return judge(db, original, saved, findings, earlier, status)


def _original(db: Database, dump: str | None, incident: int | None) -> Original:
    """Finds the incident to replay."""
    if dump is None:
        found = db.sql(_RECORDINGS_WITH_INCIDENTS).fetchall()
        names = [name for name, root in found if not is_replay(Path(root))]
        if not names:
            raise NotFoundError("No recording in the database has an incident. Name an earlier one with --dump.")
        if len(names) > 1:
            raise InputError(f"Several recordings have incidents: {', '.join(names)}. Choose one with --dump.")
        dump = names[0]
    explanation = db.why(dump=dump, incident=incident)
    if incident is None and not explanation.has_verdict:  # An incident that did no harm is explained only on request.
        query = "SELECT incident FROM incidents WHERE dump = ? ORDER BY trigger = 'spike', incident LIMIT 1"
        if not (first := db.sql(query, [dump]).fetchall()):
            raise NotFoundError(f"'{dump}' has no incident to replay. Record a failing job with `dumpdb run`.")
        return _original(db, dump, first[0][0])
    number = explanation[0].incident if incident is None else incident
    if number is None:
        raise InputError(f"'{dump}' has no saved step. Record the job again with this version of `dumpdb run`.")
    name = explanation[0].dump if explanation.has_verdict else dump
    return Original(name, number, saved_step_of(db, name, number), explanation)


def _read(original: Original) -> SavedStep:
    """Reads an incident's saved step. Raises InputError if it has none that one process can run."""
    about = f"Incident {original.incident} of '{original.dump}'"
    if not original.path.exists():
        verdict = original.explanation[0] if original.explanation.has_verdict else None
        if verdict and verdict.kind == "spike":
            raise InputError(
                f"{about} is a loss spike, and a replay tests only for a NaN or an error. "
                f"For its cause, run dumpdb why --incident {original.incident}."
            )
        if verdict and verdict.step is None:
            raise InputError(
                f"{about} is outside any training step, as in a validation. Run the program to test a fix."
            )
        raise InputError(
            f"{about} has no saved step in {original.path.parent}. Only the first one that spoils the state is always "
            "saved: record again with a larger --values-mb."
        )
    saved = files.read(original.path)
    if saved["state"]["is_sharded"]:
        raise InputError(
            f"{about} is in a sharded model, which one process cannot run. Use dumpdb.restore on all ranks."
        )
    if not saved["has_data"]:
        raise InputError(f"{about} was saved without its batches, because of --values-mb 0. Record again without that.")
    return saved


def _earlier_findings(requested: Path, saved_step: Path) -> list[Findings]:
    """Returns the findings of the earlier replays of a saved step."""
    directories = (path for path in requested.parent.iterdir() if path.name.startswith(requested.name))
    found = (Findings.read(directory / REPLAY_FILE) for directory in directories)
    return [findings for findings in found if findings and findings.saved_step == saved_step.name and findings.has_run]
