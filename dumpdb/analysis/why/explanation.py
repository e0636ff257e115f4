"""`Explanation`, the answer of `why`: its rows, and the text that `dumpdb why` prints for them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from dumpdb.analysis.health.findings import finding_line
from dumpdb.analysis.why.wording import detail_lines, verdict_lines
from dumpdb.query.rows import Row, Verdict, rows_of
from dumpdb.text import printable

# The columns of the public macro `why`, in its order.
COLUMNS = (
    *("run", "node_name", "op_type", "made", "cause", "forward_op", "nan_node", "harm_run", "harm_kind", "harm_node"),
    *("by_design", "caveat", "dump", "device", "output_slot", "occurrence", "source_file", "source_line"),
    *("source_text", "kind", "layer", "phase", "step", "epoch", "batch", "worker", "variable", "input_name"),
    *("first_bad_index", "cure", "incident", "outcome", "sample", "dataset_index", "library_file", "library_line"),
    *("library_text", "fault", "public_function", "global_step", "evidence"),
)

_DIVERGENCE_START = re.compile(r"Training diverged from step ([0-9]+) on")


class PathEntry(NamedTuple):
    """One step of the path from an origin to its harm: a bad tensor, or an op that writes a variable."""

    run: int
    node_name: str
    output_slot: int | None
    occurrence: int | None
    op_type: str | None
    device: str
    holds: str | None  # Such as NaN or -Inf; None for an op that dumps nothing.


class Explanation(Verdict):
    """The answer of `why`: a list with one row per origin of a NaN or an infinity. The first row is the verdict.

    Its text comes in three lengths, each of which includes the one before: `headline`, `verdict_text` and `story`.

    Attributes:
        headline: One line that says where and why the bad value began, or that no harm was found.
        path: The bad tensors from the verdict's op to the harm.
        growth: The minimum and maximum of each input of that op, in each run leading up to the verdict.
        set_aside: The number of bad tensors that did no harm.
        reasons: Sentences that say which tensors were set aside, and why.
        warnings: The warnings of `health`. They are looked up only if nothing is harmed or training has diverged.
        incident_lines: One line for each incident of a recording.
        sample_lines: The texts and ids of the verdict's sample, or the dataset's rows in its batch.
    """

    def __init__(self, origins: Iterable[Row], headline: str, path: Iterable[PathEntry] = ()) -> None:
        public_values = ([origin.get(column) for column in COLUMNS] for origin in origins)
        super().__init__(rows_of(COLUMNS, public_values), COLUMNS)
        self.headline = headline
        self.path = rows_of(PathEntry._fields, path)
        self.growth = rows_of(("run", "tensor_name", "min", "max", "has_inf_or_nan", "occurrences"), ())
        self.set_aside = 0
        self.reasons: list[str] = []
        self.warnings: list[Row] = []
        self.incident_lines: list[str] = []
        self.sample_lines: list[str] = []

    @property
    def has_verdict(self) -> bool:
        """Whether there is at least one row: an origin, or an incident of a recording whose origin was not found."""
        return len(self) > 0

    @property
    def is_harmed(self) -> bool:
        """Whether a NaN or an infinity did harm. Incidents with the outcome `skipped` or `finite` do not count."""
        return any(row.outcome not in ("skipped", "finite") for row in self)

    @property
    def passes_check(self) -> bool:
        """Whether nothing is harmed, and nothing could have been missed."""
        return not self.is_harmed and not self.gaps

    @property
    def origin(self) -> Row | None:
        """The verdict's row if it names an op or an input, and otherwise None."""
        return self[0] if self.has_verdict and self[0].node_name is not None else None

    @property
    def resume_advice(self) -> str | None:
        """For a divergence, a sentence on the step to resume from. The state just before the NaN is no good."""
        start = _DIVERGENCE_START.search(self[0].cause or "") if self.has_verdict else None
        if not start:
            return None
        return f"The weights had diverged by then, so resume from a checkpoint of step {start[1]} or earlier."

    @property
    def verdict_text(self) -> str:
        """The short text that the recorder prints: `headline`, then the verdict's source lines, evidence and cure.

        Without a verdict, `reasons` follow the headline instead.
        """
        lines = verdict_lines(self[0]) if self.has_verdict else self.reasons
        return "\n".join(map(printable, [self.headline, *lines, *self.sample_lines]))

    @property
    def health_warning_lines(self) -> list[str]:
        """`warnings` as lines of text under a heading, or an empty list if there are none.

        If there is a verdict, the warning `not_finite` is left out, since it reports the same NaN.
        """
        lines = [
            f"  {finding_line(row)}" for row in self.warnings if not (self.has_verdict and row.rule == "not_finite")
        ]
        opening = (
            "dumpdb health saw it coming:" if self.has_verdict else "But training is not well. dumpdb health warns:"
        )
        return [opening, *lines] if lines else []

    @property
    def default_columns(self) -> list[str]:
        """The columns that a table of the rows shows by default."""
        columns = (
            ["run", "node_name", "op_type", "made", "cause"]
            if self.origin or not self.has_verdict
            else ["incident", "kind"]
        )
        return ["dump", *columns] if len({row.dump for row in self}) > 1 else columns

    @property
    def footer_lines(self) -> list[str]:
        """The lines that `print(explanation)` shows below the table: `story`, the notes and the gaps."""
        return ["", *self.story.split("\n"), *super().footer_lines]

    @property
    def story(self) -> str:
        """The full text that `dumpdb why` prints below its table.

        It is `verdict_text`, followed by the path, the inputs' ranges, the incidents and the warnings of `health`.
        """
        lines = list(detail_lines(self[0], self.path, self.growth, self.reasons)) if self.has_verdict else []
        for paragraph in (self.incident_lines, self.health_warning_lines):
            if paragraph and self.has_verdict:
                lines.append("")
            lines += paragraph
        return "\n".join([self.verdict_text, *map(printable, lines)])
