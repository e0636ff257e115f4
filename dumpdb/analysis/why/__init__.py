"""Names the cause of a NaN or an infinity: runs the stages in sql/library/why/, and builds an `Explanation`.

The public macro `why` joins the same four sources of rows: the origins, the incidents that show no origin, a spike,
and the gaps of a dump that shows no harm. This module does not call it, for two reasons. The explanation needs columns
that the macro leaves out, such as the path. And DuckDB takes longer to plan these queries than to run them on most
dumps, so each query and each stage is run only if the answer needs it, whereas the macro always plans them all.
tests/analysis/test_why_in_stock_duckdb.py and tests/sql/stage_checks.py check that the two give the same rows.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from dumpdb.analysis.health.rule_stages import warnings_task
from dumpdb.analysis.spike import explain_spike
from dumpdb.analysis.why import sample_wording, wording
from dumpdb.analysis.why.explanation import Explanation, PathEntry
from dumpdb.errors import InputError, NotFoundError
from dumpdb.query import lookup
from dumpdb.query.rows import Row, rows_of
from dumpdb.query.session import Scope, Session
from dumpdb.query.stage_runner import StageRunner, Task, running_stages
from dumpdb.query.stages import Stage, stages_of
from dumpdb.store.scripts import literal

__all__ = ["Explanation", "why"]


class _Question(NamedTuple):
    """What `why` was asked about."""

    tensor: str | None
    scope: Scope
    incident: int | None = None

    @property
    def is_general(self) -> bool:
        """Whether it is about whole dumps, and not about one tensor or run."""
        return not self.tensor and self.scope.run is None

    @property
    def arguments(self) -> str:
        """The arguments of the macro `_why_runs_to_explain`, as SQL."""
        texts = (f"{literal(value)}::VARCHAR" for value in (self.tensor, self.scope.dump))
        numbers = (f"{literal(value)}::INTEGER" for value in (self.scope.run, self.incident))
        return ", ".join([*texts, *numbers])


class _Evidence(NamedTuple):
    """The rows that answer a question, for one dump or for several."""

    origins: Sequence[Row]  # From `_why_rows`, in the order of their rank.
    bad_tensors: Sequence[Row]  # From `_why_bad_tensors`, in the order of their runs.
    incidents: Sequence[Row]  # From the view `incidents`.
    incidents_without_origin: Sequence[Row]  # From `_why_incidents_without_origin`.
    input_ranges: Sequence[Row]  # From `_why_input_ranges` for each dump's verdict, with the column dump.

    def of_dump(self, dump: str | None) -> "_Evidence":
        """Returns the rows that belong to one dump."""
        return _Evidence(*([row for row in rows if row.dump == dump] for rows in self))


def why(
    session: Session, tensor: str | None, scope: Scope, incident: int | None = None, cites_health: bool = True
) -> Explanation:
    """Explains the first harm of each dump in a scope, or else the given tensor or incident.

    With `cites_health`, the warnings of `health` are added where nothing is harmed or training has diverged.
    """
    session.check(scope)
    if tensor is not None and incident is not None:
        raise InputError("Name a tensor or an incident, and not both.")
    if tensor is not None:
        latest = lookup.tensor_dumps(session, tensor, scope)[-1]
        tensor = latest.tensor_name
        scope = Scope(latest.dump, scope.run)
    question = _Question(tensor, scope, incident)

    with running_stages(session) as runner:
        return _merge(list(_explain_dumps(runner, question, cites_health)))


def _explain_dumps(runner: StageRunner, question: _Question, cites_health: bool) -> Iterator[Explanation]:
    """Yields the explanation of each dump that a question is about."""
    session, scope = runner.session, question.scope
    asked = Stage("why_asked", f"FROM _why_runs_to_explain({question.arguments})", reads_stages=False)
    runner.define([asked, *stages_of("why/why", "_why_verdicts", None, [asked.name])])
    runner.start(runner.stage("why_candidates"))
    dumps = _dump_names(session, scope)
    incidents = _incidents(session, question)
    bad_tensors = session.rows("FROM _why_bad_tensors($dump, $run) ORDER BY dump, run, reason", **scope.parameters)

    @cache
    def start_health(dump: str | None) -> Task | None:
        if cites_health and _has_enough_steps_for_health(session, dump):
            return runner.start(warnings_task(runner, dump), is_urgent=False)
        return None

    if runner.has_few_rows and len(dumps) == 1 and question.is_general and not _begins_with_nan(bad_tensors):
        start_health(dumps[0])  # It is likely to be cited, and can run while the trace leaves a thread idle.
    evidence = _gather_evidence(runner, question, bad_tensors, incidents)

    for dump in dumps:
        explanation = _explain_dump(session, question._replace(scope=Scope(dump, scope.run)), evidence.of_dump(dump))
        if explanation is None:
            continue
        # The warnings of `health` are relevant to a divergence, and to a whole dump that has no verdict.
        is_about_health = explanation[0].kind == "divergence" if explanation.has_verdict else question.is_general
        if is_about_health and (warnings := start_health(dump)):
            explanation.warnings = list(runner.finish(warnings))
            if len(dumps) > 1:
                runner.discard(warnings)
        yield explanation


def _begins_with_nan(bad_tensors: Sequence[Row]) -> bool:
    """Returns whether the first bad run has a NaN in its forward pass, and no infinity that could be an overflow."""
    reasons = {row.reason for row in bad_tensors if row.run == bad_tensors[0].run}
    return "nan" in reasons and "infinity" not in reasons


def _gather_evidence(
    runner: StageRunner, question: _Question, bad_tensors: Sequence[Row], incidents: Sequence[Row]
) -> _Evidence:
    """Traces the origins of all the question's dumps at once."""
    origins: Sequence[Row] = []
    input_ranges: Sequence[Row] = []
    if _may_have_origins(runner, bad_tensors, incidents):
        rows = runner.start(runner.query("FROM why_rows ORDER BY rank"))
        verdicts = runner.rows("SELECT dump, run, node_name AS node FROM why_blamed WHERE rank = 1")
        query = "SELECT $dump AS dump, * FROM _why_input_ranges($dump, $run, $node)"
        ranges = [runner.start(runner.query(query, **verdict)) for verdict in verdicts]
        origins = runner.finish(rows)
        input_ranges = [row for task in ranges for row in runner.finish(task)]
    without_origin: Sequence[Row] = []
    if {row.dump for row in incidents} - {row.dump for row in origins}:
        without_origin = runner.session.rows(f"FROM _why_incidents_without_origin({question.arguments})")
    return _Evidence(origins, bad_tensors, incidents, without_origin, input_ranges)


def _may_have_origins(runner: StageRunner, bad_tensors: Sequence[Row], incidents: Sequence[Row]) -> bool:
    """Runs the first stages of the trace, as far as it takes to tell whether the others can have rows."""
    has_replayed_error = any(row.trigger in ("error", "guard") and row.run is not None for row in incidents)
    if not (bad_tensors or has_replayed_error) or not runner.has_rows("why_candidates"):
        return False
    runner.start(runner.stage("why_cross_run"))  # It can run beside why_starts.
    # The op that raised an incident's error is an origin even if no bad value does harm.
    return runner.has_rows("why_starts") or (bool(incidents) and runner.has_rows("why_origins"))


def _incidents(session: Session, question: _Question) -> Sequence[Row]:
    """Returns the incidents that a question is about."""
    query = f"FROM incidents WHERE {Scope.CONDITION} ORDER BY dump, incident"
    has_any = session.value("SELECT count(*) FROM stored_incidents")  # Planning the view takes far longer.
    incidents = session.rows(query, **question.scope.parameters) if has_any else []
    if question.incident is None:
        return incidents
    wanted = [row for row in incidents if row.incident == question.incident]
    if not wanted:
        hint = f"Its incidents are 0 to {max(row.incident for row in incidents)}." if incidents else "It has none."
        raise NotFoundError(f"There is no incident {question.incident} in {question.scope}. {hint}")
    return wanted


def _dump_names(session: Session, scope: Scope) -> list[str | None]:
    """Returns the names of the dumps in a scope, or [None] for an empty database, so that it still gets an answer."""
    query = f"SELECT DISTINCT dump FROM stored_dumps LEFT JOIN stored_runs USING (dump) WHERE {Scope.CONDITION}"
    return sorted(session.column(query, **scope.parameters)) or [None]


def _explain_dump(session: Session, question: _Question, evidence: _Evidence) -> Explanation | None:
    """Returns the explanation for one dump, or None if the dump lacks the incident that was asked about."""
    tensor, scope, incident = question
    harmless = [] if tensor else _harmless_tensors(session, evidence)
    set_aside = sum(row["count"] for row in harmless)
    if evidence.origins:
        explanation = _explain_origins(session, evidence.origins, tensor, scope)
        columns = explanation.growth.columns
        explanation.growth = rows_of(columns, ([row[name] for name in columns] for row in evidence.input_ranges))
    elif evidence.incidents_without_origin:
        rows = evidence.incidents_without_origin
        explanation = Explanation(rows, f"{rows[0].cause}.")
        explanation.sample_lines = sample_wording.sample_lines(session, rows[0])
        explanation.gaps = session.missing_data_gaps(scope)
    elif incident is None:
        explanation = _explain_no_harm(session, tensor, scope, set_aside)
    elif spike := explain_spike(session, scope.dump, incident):
        explanation = Explanation([spike.row], f"{spike.row.cause}.")
        explanation.sample_lines = spike.sample_lines
    else:
        return None
    if explanation.has_verdict and not explanation.is_harmed:
        # The incident was harmless, so any gap may hide the real harm.
        explanation.gaps = _gaps(session, tensor, scope)
    explanation.set_aside = set_aside
    explanation.reasons = wording.set_aside_lines(harmless)
    if not tensor:
        explanation.incident_lines = wording.incident_lines(evidence.incidents)
    return explanation


def _harmless_tensors(session: Session, evidence: _Evidence) -> list[Row]:
    """Returns the rows of `evidence.bad_tensors` to report as harmless: those from runs before the first harm."""
    if evidence.incidents and not evidence.origins:
        return []
    first_harmful_run = _first_harmful_run(session, evidence.origins[0]) if evidence.origins else math.inf
    # The line on each incident covers the bad tensors of its run, which are most of those in a recording.
    incident_runs = {incident.run for incident in evidence.incidents}
    return [row for row in evidence.bad_tensors if row.run < first_harmful_run and row.run not in incident_runs]


def _first_harmful_run(session: Session, verdict: Row) -> int:
    """Returns the first run whose bad tensors may be part of a verdict's harm."""
    if verdict.stall is not None:  # A stall begins before the step that is traced.
        query = "SELECT min(run) FROM runs WHERE dump = $dump AND step >= $step"
        return int(session.value(query, dump=verdict.dump, step=verdict.stall["since"]))
    if verdict.phase == "input":  # The input pipeline works ahead of the step that fails.
        return 0
    return int(verdict.run)


def _explain_origins(session: Session, origins: Sequence[Row], tensor: str | None, scope: Scope) -> Explanation:
    verdict = origins[0]
    explanation = Explanation(origins, wording.headline(verdict), _path(verdict))
    explanation.sample_lines = sample_wording.sample_lines(session, verdict)
    explanation.gaps = session.missing_data_gaps(scope)
    if tensor:
        explanation.notes.append(f"Traced from {tensor} in {Scope(scope.dump, explanation.path[-1].run)}.")
    return explanation


def _path(verdict: Row) -> Iterator[PathEntry]:
    """Yields the bad tensors from the origin to the harm, including ops that write a variable and dump no tensor."""
    if verdict.output_slot is None:
        yield PathEntry(verdict.run, verdict.node_name, None, None, verdict.op_type, verdict.device, None)
    for value in verdict.path or ():  # An op that raised has no path.
        yield PathEntry(*(value[column] for column in PathEntry._fields))
        harm = value["harm"]
        if harm and harm["op"]:
            yield PathEntry(value["run"], harm["node"], None, None, harm["op"], value["device"], None)


def _explain_no_harm(session: Session, tensor: str | None, scope: Scope, set_aside: int) -> Explanation:
    gaps = _gaps(session, tensor, scope)
    watched_steps = session.value(
        "SELECT coalesce(last_watched_step + 1, 0) FROM _core_recordings() WHERE dump = $dump AND $run IS NULL",
        **scope.parameters,
    )
    headline = wording.no_harm_headline(tensor, scope, set_aside, bool(gaps), watched_steps)
    error = session.value(
        "SELECT max(error) FROM stored_recordings JOIN stored_parts USING (part_id) WHERE dump = $dump", dump=scope.dump
    )
    if error:
        headline += f" The program was ended by {error.rstrip('.')}."
    explanation = Explanation([], headline)
    explanation.gaps = gaps
    return explanation


def _gaps(session: Session, tensor: str | None, scope: Scope) -> list[str]:
    """Returns a sentence on each thing that could hide harm in a scope."""
    arguments = f"{literal(scope.dump)}::VARCHAR, {literal(scope.run)}::INTEGER"
    return session.column(
        f"WITH asked AS MATERIALIZED (FROM _why_runs_to_explain({_Question(tensor, scope).arguments})) "
        f"SELECT message FROM _core_gaps_of_runs('asked', {arguments}) ORDER BY kind, message"
    )


def _has_enough_steps_for_health(session: Session, dump: str | None) -> bool:
    """Returns whether a dump has tensor magnitudes or vitals for step 2 or a later step.

    For a shorter dump `health` is skipped: planning its query takes longer than answering `why` for a small dump.
    """
    late_vitals = "FROM _core_recordings() WHERE dump = $dump AND last_watched_step >= 2"
    late_magnitudes = """
        SELECT 1 FROM stored_tensors
        SEMI JOIN (FROM stored_runs JOIN _core_run_steps USING (run_id) WHERE dump = $dump AND step >= 2) USING (run_id)
        WHERE max IS NOT NULL LIMIT 1
    """
    return any(session.rows(query, dump=dump) for query in (late_vitals, late_magnitudes))


def _merge(explanations: list[Explanation]) -> Explanation:
    """Combines the explanations of several dumps into the most severe one, and returns it.

    It receives the rows and gaps of the others. Their headlines, incidents and health warnings become its notes.
    """

    def severity_rank(explanation: Explanation) -> int:
        if explanation.is_harmed:
            return 0
        if explanation.has_verdict:  # A harmless incident.
            return 1
        return 2 if explanation.gaps else 3

    merged, *others = sorted(explanations, key=severity_rank)
    for other in others:
        merged += other
        merged.gaps += other.gaps
        merged.notes += [other.headline, *other.incident_lines, *other.health_warning_lines]
        merged.set_aside += other.set_aside
    return merged
