"""Exports for TensorBoard: the measures of each step as scalars, and the incidents and warnings as text."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from dumpdb.analysis.health import health
from dumpdb.analysis.health.dump_measures import MEASURE_CTE_NAMES, measure_ctes
from dumpdb.errors import InputError, NotFoundError
from dumpdb.formats.event_files import EventWriter
from dumpdb.query.destinations import output_directory
from dumpdb.query.rows import Answer, Row, rows_of
from dumpdb.query.session import Scope, Session
from dumpdb.sources.base import reason

COLUMNS = ("dump", "worker", "file", "scalars", "texts")
_FILE_NAME = "events.out.tfevents.0.dumpdb"
_STEPS_AT_ONCE = 100
# The norms of single variables are most of the data, and TensorBoard shows at most 1,000 steps of a tag. So they are
# thinned to about that many. Their totals are given for every step.
_SCALARS = """
    WITH {ctes},
    attempts AS (FROM _health_attempts('asked')),
    times AS (SELECT step, max(timestamp) / 1e6 AS seconds FROM _health_joined_steps('attempts') GROUP BY step),
    measured AS NOT MATERIALIZED (FROM _health_joined_measures({names})),
    totals AS MATERIALIZED (
        SELECT worker, step, measure || '/all' AS tag, sqrt(sum(value ** 2)) AS value
        FROM measured WHERE ends_with(measure, 'norm') GROUP BY worker, step, measure
    ),
    scalars AS (
        SELECT worker, step, measure || '/' || subject AS tag, value FROM measured
        WHERE NOT ends_with(measure, 'norm') OR step % (SELECT 1 + count(DISTINCT step) // 1001 FROM totals) = 0
        UNION ALL FROM totals
    )
    SELECT worker, step, any_value(seconds), list(tag), list(value)
    FROM scalars LEFT JOIN times USING (step) GROUP BY worker, step ORDER BY worker, step
"""
_INCIDENTS = """
    SELECT i.worker, coalesce(greatest(i.step, global_step), 0), 'incidents/' || incident,
        format('Incident {} ({}): {}', incident, outcome, coalesce(s.message, i.message))
    FROM incidents i LEFT JOIN spikes($dump) s USING (dump, incident) WHERE dump = $dump ORDER BY incident
"""
# How far the steps of a resumed job's history are ahead of those that it counted itself.
_STEP_OFFSET = """
    SELECT coalesce(greatest(max(global_step - step), 0), 0) FROM stored_vitals JOIN stored_parts USING (part_id)
    WHERE dump = $dump
"""
Text = tuple[int, str, str]  # A step, a tag and a message.


def export_tensorboard(session: Session, directory: str | os.PathLike[str], dump: str | None) -> Answer[Row]:
    """Writes one event file for each dump and worker, in place of that of an earlier export. Returns a row for each."""
    session.check(Scope(dump))
    root = output_directory(directory)
    names = session.column("FROM _health_selected_dumps($dump) WHERE dump IS NOT NULL ORDER BY 1", dump=dump)
    try:
        written = [row for name in names for row in _export_dump(session, root, name)]
    except OSError as error:
        raise InputError(f"{root} cannot be written: {reason(error)}. Make room, or export to another place.") from None
    if not written:
        raise NotFoundError(f"There are no measures of a training in {Scope(dump)}. dumpdb health says why.")
    answer = rows_of(COLUMNS, written)
    answer.gaps = session.missing_data_gaps(Scope(dump))
    return answer


def _export_dump(session: Session, root: Path, dump: str) -> Iterator[tuple[str, int | None, str, int, int]]:
    texts = _texts_of(session, dump)
    query = _SCALARS.format(ctes=measure_ctes(session, dump, counts_units=False), names=MEASURE_CTE_NAMES)
    session.connection.execute(f"CREATE OR REPLACE TEMP TABLE exported_steps AS {query}")
    workers = {*session.column("SELECT DISTINCT worker FROM exported_steps"), *texts}
    for worker in sorted(workers, key=lambda worker: -1 if worker is None else worker):
        folder = root / re.sub(r"^\.", "%2E", quote(dump, safe=" "))  # A name such as `..` must stay below the root.
        folder /= "" if worker is None else f"worker-{worker}"
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".draft-{os.getpid()}"  # TensorBoard reads any file with `tfevents` in its name.
        try:
            with draft.open("wb") as file:
                count = _write_events(session, EventWriter(file), worker, texts[worker])
            draft.replace(folder / _FILE_NAME)
        finally:
            draft.unlink(missing_ok=True)
        yield dump, worker, str(folder / _FILE_NAME), count, len(texts[worker])


def _texts_of(session: Session, dump: str) -> defaultdict[int | None, list[Text]]:
    """Returns the incidents and the warnings of a dump, by worker."""
    texts: defaultdict[int | None, list[Text]] = defaultdict(list)
    for worker, step, tag, message in session.connection.execute(_INCIDENTS, {"dump": dump}).fetchall():
        texts[worker].append((step, tag, message))
    offset = session.value(_STEP_OFFSET, dump=dump)
    for row in health(session, dump).warnings:
        texts[row.worker].append((row.step + offset, f"warnings/{row.rule}", row.message))
    return texts


def _write_events(session: Session, writer: EventWriter, worker: int | None, texts: list[Text]) -> int:
    """Writes the scalars and the texts of one worker, and returns the number of scalars."""
    count = 0
    times = dict.fromkeys((step for step, _, _ in texts), now := time.time())
    steps = session.connection.execute("FROM exported_steps WHERE worker IS NOT DISTINCT FROM ?", [worker])
    while rows := steps.fetchmany(_STEPS_AT_ONCE):
        for _, step, seconds, tags, values in rows:
            writer.add_scalars(step, seconds or now, zip(tags, values, strict=True))
            count += len(tags)
            if step in times:
                times[step] = seconds or now
    for step, tag, message in texts:
        # An indented block is shown as it is, so a name in the message cannot become markup.
        writer.add_text(step, times[step], tag, "    " + " ".join(message.splitlines()))
    return count
