"""Decides whether a replayed step still fails, and words the answer."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dumpdb.analysis.why.explanation import Explanation
from dumpdb.database import Database
from dumpdb.recording.saved_step.findings import Findings, listed
from dumpdb.recording.step_contents import SavedStep
from dumpdb.text import counted, printable

CLEAN, FAILS, CANNOT_TELL = range(3)
_SUSPICIOUS_FACTOR = 100  # A loss or a gradient that differs from the healthy one by this much gets a remark.

# The loss and the gradients' norm of each step that trains one of the given variables, and has them all finite.
_STEP_TOTALS = """
    SELECT greatest(step, any_value(global_step)), sum(value) FILTER (measure = 'loss'),
        sqrt(sum(value * value) FILTER (measure = 'gradient_norm'))
    FROM vitals
    WHERE dump = $dump AND worker IS NOT DISTINCT FROM $worker AND step BETWEEN $last - 1000 AND $last
    GROUP BY step
    HAVING bool_and(isfinite(value) OR measure NOT IN ('loss', 'gradient_norm'))
        AND (len($trained) = 0 OR bool_or(list_contains($trained, subject)))
    ORDER BY step DESC LIMIT 1
"""
_UNWATCHED = """
    SELECT message FROM problems
    WHERE dump = ? AND kind IN (SELECT kind FROM _core_problem_kinds WHERE effect = 'training_hidden')
"""
# The variables that have a gradient in a step. The last parameter leaves out those whose gradient is 0.
_TRAINED = """
    SELECT subject FROM vitals
    WHERE dump = ? AND worker IS NOT DISTINCT FROM ? AND step = ?
        AND measure = 'gradient_norm' AND NOT (? AND value = 0)
"""
_UNCONFIRMED = "No replay of this step has failed yet. To be sure that the change is what mends it, replay without it."
_OTHER_FIX = "If your fix is in a data or config file, replay once without it, so that the two can be compared."
_NO_DATASET = (
    "The step ran on the saved data, since today's dataset cannot give the same rows again. "
    "The saved batch cannot show a fix in the dataset."
)


class Original(NamedTuple):
    """The incident that is replayed."""

    dump: str
    incident: int
    path: Path  # Of its saved step.
    explanation: Explanation


class StepTotals(NamedTuple):
    """A step's loss, and the norm of all its gradients."""

    step: int
    loss: float | None
    gradient_norm: float | None


@dataclass(frozen=True)
class Replay:
    """The answer of `dumpdb.replay`. Printing it gives the text that `dumpdb replay` prints.

    Attributes:
        status: 0 if the step is clean, 1 if it still fails, and 2 if the replay cannot tell.
        lines: The answer, then what was matched and what was not.
        dump: The name of the replay's own recording.
        database: The Database that holds it, and the original.
        totals: The step's `loss` and `gradient_norm`, if they are finite.
        healthy_totals: The same for the job's last healthy step.
    """

    status: int
    lines: Sequence[str]
    dump: str
    database: Database
    totals: StepTotals | None = None
    healthy_totals: StepTotals | None = None

    def __str__(self) -> str:
        return "\n".join(map(printable, "\n".join(self.lines).split("\n")))


def judge(
    db: Database,
    original: Original,
    saved: SavedStep,
    findings: Findings,
    earlier: Sequence[Findings],
    exit_status: int,
) -> Replay:
    """Returns the answer for the replay that `db` has just ingested. `earlier` are those of the same step before it."""
    dump = db.ingested[0].dump
    position = saved["steps"][-1]["position"]
    step = f"step {max(position['step'] or 0, position['global_step'] or 0)}"
    if not findings.has_run:
        return Replay(CANNOT_TELL, [f"Cannot tell: {_why_not_run(db, dump, step, exit_status)}"], dump, db)
    judge = _Judge(db, dump, original, saved, findings, step)
    status, lines = judge.failure() if findings.has_failed else judge.success(earlier)
    return Replay(status, [*lines, *judge.details(status)], dump, db, judge.totals, judge.healthy_totals)


def _why_not_run(db: Database, dump: str, step: str, exit_status: int) -> str:
    ((error,),) = db.sql(
        "SELECT max(error) FROM stored_recordings JOIN stored_parts USING (part_id) WHERE dump = ?", [dump]
    ).fetchall()
    if error:
        return f"the program raised {error.rstrip('.')}, before it had run {step}."
    if gaps := db.sql(_UNWATCHED, [dump]).fetchall():
        return f"the program did not run {step}. {gaps[0][0]}"
    ending = f"ended with status {exit_status}" if exit_status > 0 else "did not reach the line at which it began"
    return f"{step} has not run, since the program {ending}."


class _Judge:
    """Words the answer for a replay that has reached its step."""

    def __init__(
        self, db: Database, dump: str, original: Original, saved: SavedStep, findings: Findings, step: str
    ) -> None:
        self._db = db
        self._dump = dump
        self._original = original
        self._saved = saved
        self._findings = findings
        self._step = step
        self._original_run, worker, self._original_outcome = db.sql(
            "SELECT run, worker, outcome FROM incidents WHERE dump = ? AND incident = ?",
            [original.dump, original.incident],
        ).fetchall()[0]
        ((self._run,),) = db.sql("SELECT max(run) FROM runs WHERE dump = ?", [dump]).fetchall()
        last_step, own_worker = db.sql("SELECT max(step), max(worker) FROM vitals WHERE dump = ?", [dump]).fetchall()[0]
        self._worker, self._last_step = worker, (own_worker, last_step)
        failing = saved["steps"][-1]
        self.totals = None if findings.has_failed else self._totals(dump, own_worker, last_step, [])
        self.healthy_totals = self._totals(
            original.dump, worker, (failing["position"]["step"] or 0) - 1, failing["trained"]
        )

    def failure(self) -> tuple[int, list[str]]:
        """Returns the status and the first lines for a step that had an incident."""
        ((number, trigger, outcome),) = self._db.sql(
            "SELECT incident, trigger, outcome FROM incidents WHERE dump = ? ORDER BY trigger = 'metric', 1 LIMIT 1",
            [self._dump],
        ).fetchall()
        found = self._db.why(dump=self._dump, incident=number)
        if trigger == "error" and not self._is_same_error():
            return CANNOT_TELL, [f"Cannot tell: {self._step} now ends in another error.", found.verdict_text]
        is_in_saved_data = found.has_verdict and found[0].kind == "input" and self._findings.bypasses_dataset
        if is_in_saved_data and self._findings.changes:
            return CANNOT_TELL, [
                f"Cannot tell: the bad value of {self._step} is in the saved data.",
                found.verdict_text,
            ]
        lines = [f"{self._step.capitalize()} still fails.", found.verdict_text]
        if outcome == "skipped" and self._original_outcome != "skipped":
            lines.append("The program leaves out this update, so the state stays clean. The bad value is still made.")
        return FAILS, lines

    def success(self, earlier: Sequence[Findings]) -> tuple[int, list[str]]:
        """Returns the status and the first lines for a step without an incident."""
        findings = self._findings
        gaps = self._db.sql(_UNWATCHED, [self._dump])
        opening = f"Cannot tell: {self._step} is clean, but"
        if obstacles := [*findings.obstacles, *self._untrained(), *(message for (message,) in gaps.fetchall())]:
            return CANNOT_TELL, [f"{opening} it is not the saved step in full.", *obstacles, *self._comparison()]
        if self._original.explanation.resume_advice:
            return CANNOT_TELL, [
                f"{opening} training diverged over many steps, so one step proves nothing.",
                *self._comparison(),
            ]
        failed = [other for other in earlier if other.has_failed]
        if failed and not findings.changes and all(other.setting_hashes != findings.setting_hashes for other in failed):
            findings.add_change("a file that the program reads, or its environment")
        if not findings.changes:
            return CANNOT_TELL, [f"{opening} the code is the same.", self._what_differs(), *self._comparison()]
        unchanged = [other for other in earlier if not other.changes]
        if unchanged and not failed:
            return CANNOT_TELL, [f"{opening} it was clean on the unchanged code too.", *self._comparison()]
        unconfirmed = [] if failed else [_UNCONFIRMED]
        return CLEAN, [f"{self._step.capitalize()} is clean.", *self._comparison(), *unconfirmed]

    def details(self, status: int) -> list[str]:
        """Returns the lines on what was matched, what was not, and what to do next."""
        findings, saved = self._findings, self._saved
        lines = [f"Put in: {', '.join(dict.fromkeys(findings.matched))}."] if findings.matched else []
        if findings.changes:
            lines.append(f"Changed since the recording: {', '.join(findings.changes)}.")
        lines += findings.notes
        if len(saved["steps"]) > 1:
            lines.append(f"The replay began {counted(len(saved['steps']) - 1, 'step')} earlier, at the saved state.")
        if findings.device and findings.device != saved["state"]["device"]:
            lines.append(
                f"The job ran on {saved['state']['device']}, and this replay on {findings.device}, which has other "
                "random numbers and kernels. Confirm the result on the job's device."
            )
        if rank := saved["program"]["rank"]:
            lines.append(f"Only rank {rank['RANK']} ran, without the gradients of the others.")
        if findings.bypasses_dataset and status != CLEAN and findings.changes:
            lines.append(_NO_DATASET)
        if advice := self._original.explanation.resume_advice:
            lines += [advice] if status != FAILS else [f"One step cannot show a fix for a divergence. {advice}"]
        if self._run is not None and self._original_run is not None:
            sides = f"{self._original.dump}@{self._original_run}", f"{self._dump}@{self._run}"
            lines.append(f"To compare it with the failing step, run: dumpdb diff {shlex.join(sides)} --by layer")
        return lines

    def _comparison(self) -> list[str]:
        """Returns the loss and the gradient norm beside the healthy ones, with a remark if they look wrong."""
        own, healthy = self.totals, self.healthy_totals
        if not own:
            return []
        lines, remarks = [], []
        for label, name in (("Loss", "loss"), ("Gradient norm", "gradient_norm")):
            value, before = getattr(own, name), healthy and getattr(healthy, name)
            if value is None:
                continue
            beside = (
                f" (step {healthy.step}, the last healthy one: {before:.4g})" if healthy and before is not None else ""
            )
            lines.append(f"  {label}: {value:.4g}{beside}")
            if value == 0 and before != 0:
                remarks.append(f"The {label.lower()} is 0, so the change may only hide the NaN.")
            elif before and abs(math.log(abs(value / before))) > math.log(_SUSPICIOUS_FACTOR):
                remarks.append(
                    f"The {label.lower()} is {abs(value / before):.2g} times the healthy one. Check the fix."
                )
        return [*lines, *remarks]

    def _untrained(self) -> list[str]:
        """Returns a sentence if today's step left out weights that the failing one trained, as before an unfreezing."""
        step = self._saved["steps"][-1]["position"]["step"]
        sides = (self._original.dump, self._worker, step, True), (self._dump, *self._last_step, False)
        recorded, own = ({name for (name,) in self._db.sql(_TRAINED, list(side)).fetchall()} for side in sides)
        if not own or len(recorded - own) <= len(own - recorded) + self._findings.unused_variables:
            return []
        return [f"Today's step does not train {listed(sorted(recorded - own))}, as the failing step did."]

    def _what_differs(self) -> str:
        """Returns the sentences on why the same code may not fail again."""
        recorded, device = self._saved["state"]["device"], self._findings.device
        reasons = []
        if device and device != recorded:
            reasons.append(f"the device ({recorded} then, {device} now), and with it the random numbers")
        reasons += [
            "random numbers from a generator of the program's own",
            "the order of sums, which threads, compiled code and GPU kernels may change",
            "a Python value that depends on the step, such as an annealed temperature",
        ]
        return (
            f"What may differ from the job: {'; '.join(reasons)}. A fault of the hardware is possible too. {_OTHER_FIX}"
        )

    def _is_same_error(self) -> bool:
        query = (
            "SELECT split_part(error, ':', 1) FROM _core_incidents_with_facts() WHERE dump = ? AND error IS NOT NULL"
        )
        own, recorded = (self._db.sql(query, [dump]).fetchall() for dump in (self._dump, self._original.dump))
        return own[:1] == recorded[:1]

    def _totals(self, dump: str, worker: int | None, last: int | None, trained: Sequence[str]) -> StepTotals | None:
        parameters = {"dump": dump, "worker": worker, "last": last, "trained": list(trained)}
        found = self._db.sql(_STEP_TOTALS.replace("$trained", "$trained::VARCHAR[]"), parameters).fetchall()
        return StepTotals(*found[0]) if found else None
