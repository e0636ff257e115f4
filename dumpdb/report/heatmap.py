"""Chooses the colour and the tooltip of each cell of the heat map."""

import math
from dataclasses import dataclass

from dumpdb.query.rows import Row
from dumpdb.report.grid import Grid
from dumpdb.report.wording import number, runs_between
from dumpdb.text import counted

_MOST_LABELS = 10


@dataclass(frozen=True)
class Cell:
    style: str
    tooltip: str


def heat_rows(grid: Grid) -> dict[str, list[Cell]]:
    spans = {start: runs_between(start, grid.bins.end_of(start)) for start in grid.bins.starts}
    return {
        name: [_cell(cells.get(start), span) for start, span in spans.items()] for name, cells in grid.cells.items()
    }


def column_labels(grid: Grid) -> list[tuple[int, int]]:
    """A run, and the number of columns that its label spans."""
    starts = grid.bins.starts
    step = math.ceil(len(starts) / _MOST_LABELS)
    return [(starts[index], min(step, len(starts) - index)) for index in range(0, len(starts), step)]


def _cell(cell: Row | None, span: str) -> Cell:
    if cell is None:
        return Cell("absent", f"{span}: nothing dumped")
    facts = [counted(cell.tensors, "tensor")]
    counts = {"with NaN": cell.with_nan, "bad": cell.bad, "unknown": cell.unknown}
    facts += [f"{count:,} {label}" for label, count in counts.items() if count]
    if cell.magnitude is not None:
        facts.append(f"magnitude up to {number(cell.magnitude)}")
    return Cell(_style(cell), f"{span}: {', '.join(facts)}")


def _style(cell: Row) -> str:
    if cell.bad:
        tone, count = ("nan", cell.with_nan) if cell.with_nan else ("inf", cell.bad)
        return tone if 4 * count >= cell.tensors else f"{tone} few"
    if cell.unknown:
        return "unknown"
    if cell.magnitude is None:
        return "finite"
    return f"size{sum(cell.magnitude >= limit for limit in (1, 10, 1e2, 1e4, 1e8))}"
