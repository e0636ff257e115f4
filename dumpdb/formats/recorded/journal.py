"""Reads a recording's journal: the log of events that says which runs, metrics, incidents and source files it has."""

import json
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dumpdb.formats.arrow_tables import SCHEMAS, table
from dumpdb.formats.problems import Damaged, Problem, lost
from dumpdb.formats.recorded import layout, schemas
from dumpdb.formats.recorded.streams import batches, checked
from dumpdb.sources.base import Source

_FIRST_VERSION_WITH_INCIDENTS = 2
_REQUIRED_FACTS = ("timestamp", "trigger", "is_loss", "was_updated", "is_ongoing", "is_from_peer", "repeats")


@dataclass
class JournalContents:
    """The state of a recording after all the events of its journal have been applied."""

    worker: int | None = None
    group: tuple[str | None, int | None, int | None] = None, None, None  # The job's id, this rank, and the rank count.
    # Rows of the `gauges` table, without the worker: what each position of a step's readings means.
    gauges: list[tuple[int, int, int, str, str, str | None]] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)  # The number in each run's file names, in order.
    samples: dict[int, list[Any]] = field(default_factory=dict)  # Of each run, by its number.
    sources: dict[str, tuple[int, list[str]]] = field(default_factory=dict)  # By path: ownership and lines.
    problems: list[Problem] = field(default_factory=list)
    steps: int | None = None  # Known once the recording has ended.
    version: int = 0  # Of the recording format.
    requested: str | None = None  # The directory that the user asked for.
    started: int | None = None
    command: list[str] | None = None
    error: str | None = None  # The error that ended the program, if any.
    incidents: dict[int, dict[str, Any]] = field(default_factory=dict)  # The latest event of each, by its number.
    observations: list[tuple[int, str, str, float, str | None, str | None]] = field(default_factory=list)
    tables: dict[str, pa.Table] = field(default_factory=dict)  # Those of `_incident_tables`.

    def _apply(self, path: str, event: str, content: Any) -> None:
        """Updates the state with one event, and ignores an event that it does not know. `path` is the journal's."""
        if event == "start":
            self.worker = content["worker"] and int(content["worker"])
            self.requested, self.started, self.command = map(content.get, ("requested", "started", "command"))
        elif event == "rank":
            self.worker = int(content["worker"])
            if content.get("workers"):
                self.group = str(content["job"]), self.worker, int(content["workers"])
        elif event == "restart":
            self.incidents = {number: facts | {"is_ongoing": False} for number, facts in self.incidents.items()}
        elif event == "incident":
            self.incidents[int(content["number"])] = content
        elif event == "dismissal":
            del self.incidents[content["number"]]
        elif event == "observation":
            fact = int(content["step"]), str(content["subject"]), str(content["measure"]), float(content["value"])
            self.observations.append((*fact, content["layer"], content["detail"]))
        elif event == "sheet":
            sheet = int(content["sheet_id"]), int(content.get("training", 0))
            self.gauges += [
                (*sheet, position, str(subject), str(measure), layer and str(layer))
                for position, (subject, measure, layer) in enumerate(content["gauges"], 1)
            ]
        elif event == "source":
            self.sources[str(content["file_path"])] = int(content["ownership"]), list(map(str, content["lines"]))
        elif event == "run":
            self.runs.append(int(content["number"]))
            self.samples[self.runs[-1]] = content.get("samples", [])
        elif event == "withdrawal":
            self.runs.remove(content["number"])
        elif event == "gap":
            self.problems.append(Problem(path, "note", str(content["kind"]), str(content["message"])))
        elif event == "end":
            self.steps, self.error = int(content["steps"]), content.get("error")


def read_journal(source: Source, path: str) -> JournalContents:
    """Reads a journal up to its end or its first damage. Damage becomes one of the result's problems."""
    journal = JournalContents()
    try:
        try:
            for batch in batches(source, path, schemas.JOURNAL_SCHEMA):
                with checked():
                    journal.version = int(batch.schema.metadata[layout.VERSION_KEY])
                    for row in batch.to_pylist():
                        journal._apply(path, row["event"], json.loads(row["content"]))
        finally:
            if journal.version >= _FIRST_VERSION_WITH_INCIDENTS:
                with checked():
                    journal.tables = _incident_tables(journal, path.removesuffix(f".{layout.JOURNAL}"))
    except (Damaged, OSError) as error:
        journal.problems.append(lost(path, error))
    return journal


def _as_json(fields: Any) -> str | None:
    """Returns a sample's fields as JSON. A file's name may hold lone surrogates, which become question marks."""
    if not fields:
        return None
    return json.dumps(dict(fields), ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()


def _incident_tables(journal: JournalContents, name: str) -> dict[str, pa.Table]:
    """Builds the tables `recordings`, `incidents`, `samples` and `observations` for the recording called `name`."""
    incidents, samples = [], []
    for number, facts in journal.incidents.items():
        ops_file = None if facts["run"] is None else layout.ops_file(name, facts["run"])
        incidents.append(facts | {"worker": journal.worker, "ops_file": ops_file})
        for position, index, loss, batch, dataset, fields, *step in (
            journal.samples.get(facts["run"]) or facts["samples"]
        ):
            samples.append((number, position, index, loss, batch, dataset, _as_json(fields), next(iter(step), None)))
        if any(facts[column] is None for column in _REQUIRED_FACTS):
            raise ValueError(facts)
    recording = journal.requested, journal.started, journal.command, journal.error, *journal.group
    columns = SCHEMAS["incidents"].names
    return {
        "recordings": table("recordings", [recording]),
        "incidents": table("incidents", [[facts.get(column) for column in columns] for facts in incidents]),
        "samples": table("samples", samples),
        "observations": table(
            "observations", ((position, journal.worker, *row) for position, row in enumerate(journal.observations))
        ),
    }
