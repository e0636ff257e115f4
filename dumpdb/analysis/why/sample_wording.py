"""Words which data a verdict's fault happened on: the sample of the batch, its row of the dataset, and the input.

A sample's own texts appear only in `sample_lines`, which the report leaves out.
"""

import json
from typing import Any

from dumpdb.analysis.sample_text import listed_fields, rows_of_batch
from dumpdb.query.rows import Row
from dumpdb.query.session import Session

_FAULTS_OF_THE_UPDATE = ("float16_optimizer_state", "invalid_learning_rate", "large_update", "unconstrained_parameter")
_SIZES = ("magnitude", "others")


def bad_input(verdict: Row) -> str:
    """Returns the part of a sentence that says which input came in bad."""
    facts = _facts_of(verdict)
    what = f"input `{verdict.input_name}` holds {verdict.made}"
    if verdict.sample is None:
        return f"{what} in all {facts['batch_size']} samples" if "batch_size" in facts else what
    return f"sample {verdict.sample} of {what}"


def with_sample(cause: str, verdict: Row) -> str:
    """Adds to the part of a sentence that gives an op's fault the sample on which the op failed."""
    facts = _facts_of(verdict)
    if not _is_about_data(verdict):
        return cause
    if verdict.sample is None:
        return f"{cause}, for all {facts['batch_size']} samples" if "batch_size" in facts else cause
    if unusual := _unusual_input(facts):
        return f"sample {verdict.sample} of {unusual}; {cause}"
    return f"{cause}, for sample {verdict.sample}"


def dataset_sentence(verdict: Row) -> str:
    """Returns, after a space, the sentence that gives the sample's row of its dataset. Empty if nothing is known."""
    facts = _facts_of(verdict)
    if verdict.sample is None or not _is_about_data(verdict):
        return ""
    parts = []
    if verdict.dataset_index is not None:
        verb = "arrived like that from" if verdict.kind == "input" else "is"
        parts.append(f"{verb} row {verdict.dataset_index} of the dataset `{facts.get('dataset')}`")
    if "bad_samples" in facts:
        parts.append(f"is the first of {facts['bad_samples']} such samples in the batch")
    return f" Sample {verdict.sample} {', and '.join(parts)}." if parts else ""


def sample_lines(session: Session, verdict: Row) -> list[str]:
    """Returns the texts and ids of the verdict's sample or, if it names no row of a dataset, the rows of its batch."""
    if verdict.incident is None or verdict.get("phase") == "update" or not _is_about_data(verdict):
        return []
    facts = _facts_of(verdict)
    sample, index = verdict.get("sample"), verdict.get("dataset_index")  # An incident with no origin has neither.
    samples = session.rows(
        "SELECT sample, dataset, dataset_index, fields::VARCHAR AS fields FROM samples "
        "WHERE dump = $dump AND incident = $incident AND batch IS NOT DISTINCT FROM $batch ORDER BY ALL",
        dump=verdict.dump,
        incident=verdict.incident,
        batch=facts.get("sample_batch") if sample is not None else verdict.batch,
    )
    lines = []
    if index is None:
        lines += rows_of_batch(samples)
    place = sample, index
    own = [row for row in samples if sample is not None and (row.sample, row.dataset_index) == place]
    if len(own) == 1 and own[0].fields:
        lines.append(f"Sample {sample} has {listed_fields(own[0].fields)}.")
    return lines


def _facts_of(verdict: Row) -> dict[str, Any]:
    """Returns the attributes of the verdict's op, which docs/recording-format.md lists."""
    return dict(json.loads(verdict.get("attributes") or "{}"))


def _is_about_data(verdict: Row) -> bool:
    """Returns whether it matters which sample a fault shows on. Where the weights are at fault, any would fail."""
    if verdict.kind == "divergence":
        return "blank_input" in _facts_of(verdict)
    return verdict.kind != "state" and verdict.get("fault") not in _FAULTS_OF_THE_UPDATE


def _unusual_input(facts: dict[str, Any]) -> str | None:
    """Returns a phrase such as "input `x` is all zeros", or None if no input of the sample stands out."""
    if outlier := facts.get("outlier"):
        name = f"input `{outlier['input']}`" if outlier["input"] else "the input"
        own, others = (f"{outlier[key]:,.0f}" if 100 <= outlier[key] < 1e7 else f"{outlier[key]:.3g}" for key in _SIZES)
        return f"{name} is an outlier, of magnitude {own} where the others reach {others}"
    if "blank_input" in facts:
        return f"input `{facts['blank_input']}` is all {facts.get('blank_value', 'zeros')}"
    return None
