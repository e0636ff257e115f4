"""What `why` returns."""

from collections.abc import Iterable
from typing import NamedTuple

from dumpdb.query.rows import Answer, Row, rows_of


class Origin(NamedTuple):
    run: int
    node_name: str
    op_type: str | None
    made: str
    cause: str
    forward_op: str | None = None  # The op that a gradient op belongs to.
    nan_node: str | None = None  # Where the origin's infinity turned to NaN.
    harm_run: int | None = None
    harm_kind: str | None = None
    harm_node: str | None = None
    by_design: bool = False
    caveat: str | None = None
    dump: str = ""
    device: str = ""
    output_slot: int | None = None
    occurrence: int | None = None
    source_file: str | None = None
    source_line: int | None = None
    source_text: str | None = None


class Step(NamedTuple):
    run: int
    node_name: str
    output_slot: int | None
    occurrence: int | None
    op_type: str | None
    device: str
    holds: str | None  # None for an op that dumps nothing, such as one that writes a variable.


class Explanation(Answer[Row]):
    """One row per origin, the verdict first.

    `headline` says it in a sentence. `path` leads from the verdict to the harm, `growth` holds the range of its
    inputs over the runs before, and `set_aside` counts the bad tensors that did no harm.
    """

    def __init__(self, origins: Iterable[Origin], headline: str, path: Iterable[Step] = ()) -> None:
        super().__init__(rows_of(Origin._fields, origins), Origin._fields)
        self.headline = headline
        self.path = rows_of(Step._fields, path)
        self.growth = rows_of(("run", "tensor_name", "min", "max", "has_inf_or_nan", "occurrences"), ())
        self.set_aside = 0


def holds(tensor: Row) -> str:
    """What is wrong with a bad tensor, as far as the dump tells."""
    if tensor.has_nan:
        return "NaN"
    if tensor.has_nan is None:
        return "Inf or NaN"
    return "Inf" if tensor.has_pos_inf == tensor.has_neg_inf else "+Inf" if tensor.has_pos_inf else "-Inf"


def step_of(run: int, tensor: Row) -> Step:
    return Step(
        run, tensor.node_name, tensor.output_slot, tensor.occurrence, tensor.op_type, tensor.device, holds(tensor)
    )
