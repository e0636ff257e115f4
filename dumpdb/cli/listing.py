"""Prints rows of `data`, however many."""

import sys

from dumpdb.cli.output import print_answer, print_notes
from dumpdb.cli.streams import while_read
from dumpdb.query.datum import Datum
from dumpdb.query.matches import Matches
from dumpdb.query.rows import Answer

_TELLING = ("dump", "device", "debug_op", "occurrence")


def data_columns(rows: Answer[Datum] | Matches, *more: str) -> list[str]:
    """The columns of `data` that fit a terminal. Those that tell rows apart are shown only where they do."""
    same = rows.shared(_TELLING) if rows else _TELLING
    telling = [name for name in _TELLING if name not in same]
    first = [name for name in telling if name == "dump"]
    return [*first, "run", "rel_timestamp", "tensor_name", *telling[len(first) :], "op_type", "dtype", "shape", *more]


def print_data(rows: Answer[Datum] | Matches, output_format: str, *more: str) -> None:
    """A table ends in the columns `more`; the other formats show all."""
    columns = data_columns(rows, *more) if output_format == "table" else rows.columns
    if isinstance(rows, Answer):
        print_answer(rows, output_format, columns)
        return
    from dumpdb.cli.lines import print_matches

    with while_read(sys.stdout):
        print_matches(rows, columns, output_format)
    print_notes(rows.notes)
