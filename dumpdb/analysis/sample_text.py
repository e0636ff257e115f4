"""Formats rows of the view `samples` as text, for the verdicts on a NaN and on a spike."""

import json
from collections.abc import Sequence

from dumpdb.query.rows import Row

_MOST_ROWS = 16  # Of a batch, that are listed.


def rows_of_batch(samples: Sequence[Row], batch_name: str = "The batch") -> list[str]:
    """Returns, for each dataset, a line that lists the rows of it that a batch holds."""
    lines = []
    known = [row for row in samples if row.dataset_index is not None]
    for dataset in dict.fromkeys(row.dataset for row in known):
        indexes = list(dict.fromkeys(row.dataset_index for row in known if row.dataset == dataset))
        listed = ", ".join(map(str, indexes[:_MOST_ROWS]))
        more = f" and {len(indexes) - _MOST_ROWS:,} more" if len(indexes) > _MOST_ROWS else ""
        noun = "row" if len(indexes) == 1 else "rows"
        name = f" `{dataset}`" if dataset else ""
        lines.append(f"{batch_name} holds {noun} {listed}{more} of the dataset{name}; see the view samples.")
    return lines[:_MOST_ROWS]


def listed_fields(fields: str) -> str:
    """Formats a sample's texts and ids, given as JSON. One that is named by a number is an item of a tuple."""
    return ", ".join(
        f"{f'[{name}]' if name.isdigit() else name} = {value!r}" for name, value in json.loads(fields).items()
    )
