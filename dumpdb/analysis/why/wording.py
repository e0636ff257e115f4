"""The sentences for the rows of `why`."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import PureWindowsPath

from dumpdb.query.rows import Row
from dumpdb.query.session import Scope
from dumpdb.text import counted

_PATH_HEAD, _PATH_TAIL = 6, 4
_MOST_INCIDENTS = 10
_HARMS = {
    "fetch": "is fetched",
    "variable": "is written to a variable",
    "result": "is a result of the program",
    "guard": "meets a guard of the program",
    "stall": "makes the program skip the update",
    "skip": "makes the program skip the update",
}
_REASONS = {
    "infinity": "they hold only infinities, as a mask does, and spoil no variable, loss or metric",
    "nan": "their NaN is masked or dropped before it spoils a variable, a loss or a metric",
    "gradient": "they are gradients that were masked, or whose update was skipped while training went on",
}


def headline(verdict: Row) -> str:
    op = f" ({verdict.op_type})" if verdict.op_type else ""
    places = [
        verdict.forward_op and f"in the gradient of {verdict.forward_op}",
        f"in {Scope(verdict.dump, verdict.run)}",
        verdict.in_loop and verdict.occurrence is not None and f"occurrence {verdict.occurrence}",
        verdict.worker is not None and f"on worker {verdict.worker}",
        verdict.step is not None and f"at step {verdict.step}",
        verdict.epoch is not None and f"epoch {verdict.epoch}, batch {verdict.batch}",
        verdict.layer and verdict.kind != "divergence" and f"in layer {verdict.layer}",
    ]
    stall = _stall(**verdict.stall) if verdict.stall else ""
    if verdict.is_recorded:
        return stall + _in_the_users_terms(verdict)
    began = "is first seen" if verdict.is_read or verdict.kind == "input" else "began"
    return (
        f"{stall}The {verdict.made} {began} at {verdict.node_name}{op}, "
        f"{', '.join(place for place in places if place)}. {verdict.cause}."
    )


def _says_something(function: str | None) -> bool:
    return bool(function and function.isidentifier() and function not in ("call", "__call__", "forward"))


def _in_the_users_terms(verdict: Row) -> str:
    """A recording knows the batch, its samples and the names of inputs and variables."""
    when = [
        verdict.worker is not None and f"worker {verdict.worker}",
        verdict.epoch is not None and f"epoch {verdict.epoch}",
        verdict.batch is not None and f"{'validation ' * (verdict.step is None)}batch {verdict.batch}",
    ]
    step = "outside any training step" if verdict.step is None else f"step {verdict.step}"
    origin = "; all count from 0" * (verdict.epoch is not None)  # Keras's progress bar counts epochs from 1.
    moment = f"{', '.join(each for each in when if each)} ({step}{origin})" if any(when) else step
    sample = f"sample {verdict.sample}"
    if verdict.kind == "input" and verdict.input_name:
        what = f"{f'{sample} of ' * (verdict.sample is not None)}input `{verdict.input_name}` holds {verdict.made}"
    else:
        places = [
            verdict.layer and verdict.kind != "divergence" and f"in layer `{verdict.layer}`",
            verdict.phase == "backward" and "gradient" not in verdict.cause and "in the backward pass",
            verdict.phase == "update" and "in the update",
            _says_something(verdict.source_function) and f"in `{verdict.source_function}`",
            verdict.source_file and f"at {PureWindowsPath(verdict.source_file).name}:{verdict.source_line}",
        ]
        cause = re.sub("^(The|An?|Training) ", lambda word: word[0].lower(), verdict.cause)
        what = ", ".join([cause, *(str(each) for each in places if each)])
        if verdict.blank_input:
            what = f"{sample} of input `{verdict.blank_input}` is all zeros; {what}"
        elif verdict.sample is not None and verdict.kind != "divergence":
            what += f", for {sample}"
    has_spoiled = verdict.variable and verdict.kind != "divergence" and verdict.outcome != "skipped"
    spoils = f"; it spoils `{verdict.variable}`" if has_spoiled else ""
    return f"{moment[0].upper()}{moment[1:]}: {what}{spoils}."


def _stall(since: int, skipped: int) -> str:
    return f"Training has stalled: {counted(skipped, 'update was', 'updates were')} skipped from step {since} on. "


def reasons(harmless: Sequence[Row]) -> list[str]:
    """A sentence for each reason among some rows of `bad_tensors`, which are in the order of their runs."""
    sentences = []
    for reason, text in _REASONS.items():
        if rows := [row for row in harmless if row.reason == reason]:
            tensors, runs = counted(sum(row["count"] for row in rows), "tensor"), counted(len(rows), "run")
            sentences.append(
                f"Set aside: {tensors} in {runs}, from {rows[0].first_node} in run {rows[0].run} on; {text}."
            )
    return sentences


def no_harm(tensor: str | None, scope: Scope, set_aside: int, has_gaps: bool, watched_steps: int | None) -> str:
    """`watched_steps` is for a whole recording."""
    if tensor:
        return f"{tensor} is not seen to be bad in {scope}."
    harmless = f" {counted(set_aside, 'bad tensor was', 'bad tensors were')} set aside as harmless." * bool(set_aside)
    if has_gaps:
        return f"No harm was found in {scope}, but it cannot be ruled out.{harmless}"
    if watched_steps is not None:
        return f"No NaN or infinity did harm in the {counted(watched_steps, 'step')} of {scope}.{harmless}"
    if set_aside:
        return f"No NaN or infinity does harm in {scope}.{harmless}"
    return f"No tensor in {scope} holds a NaN or an infinity."


def incident_lines(incidents: Sequence[Row]) -> list[str]:
    """Returns a line on each incident. Of many, the ones that did harm are listed."""
    by_gravity = sorted(incidents, key=lambda row: (row.outcome != "spoiled", row.outcome != "recovered"))
    listed = sorted(by_gravity[:_MOST_INCIDENTS], key=lambda row: row.incident)
    lines = [f"Incident {row.incident} ({row.outcome}): {row.message}" for row in listed]
    if more := len(incidents) - len(listed):
        lines.append(f"The view incidents has {more:,} more.")
    return lines


def verdict_lines(verdict: Row) -> Iterator[str]:
    if verdict.source_file:
        yield f"  {verdict.source_file}:{verdict.source_line}  {verdict.source_text or ''}".rstrip()
    if verdict.cure:
        yield verdict.cure
    if verdict.caveat:
        yield verdict.caveat
    if verdict.nan_node:
        yield f"The infinity turned to NaN at {verdict.nan_node}."


def detail_lines(verdict: Row, path: Sequence[Row], growth: Sequence[Row], reasons: Sequence[str]) -> Iterator[str]:
    if len(path) > 1 or verdict.harm_kind:
        harm = f" to where it {_HARMS[verdict.harm_kind]}" if path[-1].run == verdict.harm_run else ""
        yield from ("", f"Path from the origin{harm}:", *_path(path))
    if len({row.run for row in growth}) > 1:
        yield from ("", "Its inputs, run by run:")
        for name, rows in groupby(growth, key=lambda row: row.tensor_name):
            yield from (f"  {name}", *(f"    run {row.run}: {_range(row)}" for row in rows))
    if reasons:
        yield from ("", *reasons)


def _path(path: Sequence[Row]) -> list[str]:
    several_runs = path[0].run != path[-1].run

    def line(step: Row) -> str:
        op = step.op_type or "unknown op"
        turn = f", occurrence {step.occurrence}" if step.occurrence else ""
        return f"  {step.holds or '':<4}  {f'run {step.run}  ' * several_runs}{step.node_name} ({op}{turn})"

    if len(path) <= _PATH_HEAD + _PATH_TAIL + 1:
        return [line(step) for step in path]
    left_out = f"        ... {len(path) - _PATH_HEAD - _PATH_TAIL} more"
    return [*map(line, path[:_PATH_HEAD]), left_out, *map(line, path[-_PATH_TAIL:])]


def _range(row: Row) -> str:
    if row.min is None:
        return "nothing finite"
    text = f"{row.min:.4g} to {row.min if row.max is None else row.max:.4g}"
    text += ", and values that are not finite" if row.has_inf_or_nan else ""
    return text + (" (all turns)" if row.occurrences > 1 else "")
