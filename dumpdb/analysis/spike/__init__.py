"""Explains a loss spike: whether the data or the model's state is at fault. The analysis is in sql/library/spike/."""

from typing import NamedTuple

from dumpdb.analysis.sample_text import listed_fields, rows_of_batch
from dumpdb.query.rows import Row
from dumpdb.query.session import Session
from dumpdb.text import counted

_MOST_LISTED = 16
_SAMPLES = """
    SELECT step, batch, sample, dataset, dataset_index, loss, fields::VARCHAR AS fields FROM samples
    WHERE dump = $dump AND incident = $incident ORDER BY loss DESC NULLS LAST, step, batch, sample, dataset_index
"""


class SpikeVerdict(NamedTuple):
    """The row of `why` for a spike, and the lines that list its samples. The report leaves those out."""

    row: Row
    sample_lines: list[str]


def explain_spike(session: Session, dump: str | None, incident: int) -> SpikeVerdict | None:
    """Returns the verdict on an incident of a dump, or None if that is no spike."""
    question = {"dump": dump, "incident": incident}
    rows = session.rows("FROM _spike_verdicts($dump, $incident)", **question)
    if not rows:
        return None
    verdict = rows[0]
    samples = session.rows(_SAMPLES, **question)
    if verdict.fault == "spike_rows":
        return SpikeVerdict(verdict, _culprit_lines(verdict, samples))
    if verdict.fault == "spike_batch":
        return SpikeVerdict(verdict, rows_of_batch(samples))
    if verdict.fault == "spike_gradient":
        before = [row for row in samples if row.step < verdict.step]
        return SpikeVerdict(verdict, rows_of_batch(before, "The batch of that update"))
    return SpikeVerdict(verdict, [])


def _culprit_lines(verdict: Row, samples: list[Row]) -> list[str]:
    """Returns a line on each sample that holds the excess loss, the worst first, and one on the others."""
    places = {(culprit["step"], culprit["batch"], culprit["sample"], culprit["loss"]) for culprit in verdict.culprits}
    is_culprit = [(row.step, row.batch, row.sample, row.loss) in places for row in samples]
    culprits = [row for row, flag in zip(samples, is_culprit, strict=True) if flag]
    others = [row.loss for row, flag in zip(samples, is_culprit, strict=True) if not flag and row.loss is not None]
    names_batch = len({row.batch for row in samples}) > 1
    lines = []
    for row in culprits[:_MOST_LISTED]:
        place = f"Sample {row.sample}" + (f" of batch {row.batch}" if names_batch else "")
        if later := row.step - verdict.step:
            place += f", {counted(later, 'step')} later,"
        if row.dataset_index is not None:
            place += f" (row {row.dataset_index}" + (f" of `{row.dataset}`)" if row.dataset else ")")
        lines.append(
            f"  {place} has a loss of {row.loss:.3g}" + (f": {listed_fields(row.fields)}" if row.fields else ".")
        )
    if len(culprits) > _MOST_LISTED:
        lines.append(f"  The view samples has {len(culprits) - _MOST_LISTED:,} more.")
    if others:
        lines.append(f"  No other sample has more than {max(others):.3g}.")
    return lines
